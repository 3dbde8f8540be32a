"""This module chooses inputs from the configs, so that a wrong weight or setting changes some output."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.parity.execution.expert_routing import FEWEST_TOKENS
from blockport.converters.parity.execution.images import ShownImages, add_images
from blockport.converters.parity.execution.parts import Sublayer
from blockport.converters.runtime.text import holds_tokenizer, load_tokenizer
from blockport.errors import BlockportError
from blockport.model.config import MixerConfig, ModelConfig, MoEConfig
from blockport.model.config.latent_attention import AnyAttentionConfig
from blockport.model.config.rotary import ScaledRotaryConfig, ThetaRotaryConfig

LONGEST_SEQUENCE = 1024
LONGEST_WINDOW = 8192
"""This limit is higher because a window is tried on one sublayer, which costs far less than the whole model."""
_KERNEL_CHUNK = 64
_EXTRA_TOKENS = 16
_SHORT = 16
_TINY = 1e-4
_FARTHEST_POSITION = 1 << 17

_TEXT = (
    "The harbour opened at dawn, and by seven the first crane had lifted 42 containers onto the quay. Nobody asked "
    'what was inside them. "Count them twice," said the clerk, "and write down where each one came from." Her log '
    "went back to 1987; its oldest pages listed coffee, copper wire and, once, a piano.\n\n"
    "def total(weights):\n    return sum(w for w in weights if w > 0)\n\n"
    "Le soir, la marée monte et les bateaux repartent vers le nord. If a ship leaves at 18:30 and sails for nine "
    "hours, it arrives at half past three in the morning, when the town is still asleep."
)


@dataclass(frozen=True)
class Tokens:
    ids: Tensor
    """The shape is [1, time]."""
    description: str
    not_exercised: list[str]
    shown: ShownImages | None = None

    @property
    def for_script(self) -> dict[str, object]:
        """The script that records logits takes these, and draws pixels of its own."""
        sizes = self.shown and torch.as_tensor(self.shown.images.image_sizes).tolist()
        return {"tokens": self.ids[0].tolist(), "image_sizes": sizes}


def _mixers(config: ModelConfig) -> list[MixerConfig]:
    blocks = {use.name: use.config for use in config.uses()}.values()
    return [mixer for block in blocks for mixer in block.all_mixers]


def has_rotary(config: ModelConfig) -> bool:
    return any(isinstance(getattr(mixer, "rotary", None), ThetaRotaryConfig) for mixer in _mixers(config))


def _mixtures(config: ModelConfig) -> list[MoEConfig]:
    blocks = {use.name: use.config for use in config.uses()}.values()
    return [
        leaf for block in blocks if block.mlp for leaf in block.mlp.leaves().values() if isinstance(leaf, MoEConfig)
    ]


def _spans(config: ModelConfig, windows: bool) -> Iterator[tuple[int, str]]:
    """Yield each length that a sequence should exceed, with what it is the length of."""
    for mixer in _mixers(config):
        yield getattr(getattr(mixer, "convolution_layer", None), "kernel_size", 0), "convolution"
        if not isinstance(mixer, AnyAttentionConfig):
            yield max(_KERNEL_CHUNK, getattr(mixer, "chunk_size", 0)), "chunk"
        elif windows and mixer.window_size:
            yield mixer.window_size, "window"


def unreached(config: ModelConfig, length: int, *, windows: bool) -> list[str]:
    """List what a sequence of this length leaves untested."""
    spans = sorted(set(_spans(config, windows)))
    gaps = [f"The end of a {what} of {size:,} tokens." for size, what in spans if size >= length]
    if any(moe.shared_experts and moe.routing == "sinkhorn" for moe in _mixtures(config)):
        gaps.append("The shared experts, which sinkhorn routing never uses.")
    return gaps


def choose_tokens(checkpoints: Sequence[Checkpoint], *, windows: bool, images: bool = False) -> Tokens:
    """Choose one sequence for these checkpoints. It starts with real text if one of them has a tokenizer.

    With `windows`, it is longer than the attention windows. A check that tries each window by itself does not need
    that. With `images`, it has some for the first checkpoint's vision encoder, if there is one.
    """
    configs = [checkpoint.config for checkpoint in checkpoints]
    tables = [
        each.embeddings.num_position_embeddings for each in configs if each.embeddings.position_embeddings.enabled
    ]
    limit = min([LONGEST_SEQUENCE + _EXTRA_TOKENS, *tables])
    spans = [span for config in configs for span in _spans(config, windows)]
    length = min(max([_KERNEL_CHUNK, *(size for size, _ in spans if size < limit)]) + _EXTRA_TOKENS, limit)
    gaps = [gap for config in configs for gap in unreached(config, length, windows=windows)]

    vocabulary = min(config.embeddings.vocab_size for config in configs)
    text: list[int] = []
    if folder := next(filter(holds_tokenizer, (each.folder for each in checkpoints if each.folder)), None):
        try:
            text = [token for token in load_tokenizer(folder)(_TEXT)["input_ids"] if token < vocabulary]
        except BlockportError as error:
            gaps.append(f"Real text: {error}")
        except Exception as error:  # The tokenizers library raises plain Exception for text that it cannot encode.
            gaps.append(f"Real text: the tokenizer failed with {error!s:.200}")
    text = text[: max(length - _EXTRA_TOKENS, length // 2)]
    drawn = torch.randint(vocabulary, (length - len(text),), generator=torch.Generator().manual_seed(0))
    description = f"{len(text)} tokens of text and {len(drawn)} random ones" if text else f"{length} random tokens"
    ids, shown = text + drawn.tolist(), None
    if vision := configs[0].vision_encoder:
        ids = [(token + 1) % vocabulary if token == vision.image_token else token for token in ids]
        if images:
            ids, shown = add_images(ids, vision, limit)
            description += ", with random images of unequal sizes" if shown else ""
            gaps += [] if shown else ["The vision encoder, since the model has too few positions for images."]
    return Tokens(torch.tensor([ids]), description, gaps, shown)


@dataclass(frozen=True)
class Trial:
    """A trial is one input on which a single sublayer is compared."""

    label: str
    """A failure's message describes the input with these words, such as "on very small inputs"."""
    hidden: Tensor
    stride: int = 1
    """This is the distance between positions. Rotary embeddings see only distances, so an offset would test nothing."""
    round_robin: bool = False
    tail: int = 0
    """Only this many of the last tokens are compared, or all of them if it is 0."""


def tiny_input(hidden: Tensor, length: int = _SHORT) -> Trial:
    """Scale the input down, since a norm's epsilon matters only for inputs about as small as its square root."""
    short = hidden[:, :length]
    size = short.square().mean(-1, keepdim=True).sqrt().clamp(min=1e-30)
    return Trial("on very small inputs, where a norm's epsilon counts", short * (_TINY / size))


def _resample(hidden: Tensor, length: int) -> Tensor:
    picks = torch.randint(hidden.size(1), (length,), generator=torch.Generator().manual_seed(0))
    return hidden[:, picks.to(hidden.device)]


def every_expert(hidden: Tensor, sublayer: Sublayer) -> Trial:
    mlp = sublayer.config.mlp
    moe = next(leaf for leaf in (mlp.leaves() if mlp else {}).values() if isinstance(leaf, MoEConfig))
    length = math.ceil(FEWEST_TOKENS * moe.routed_experts / moe.experts_per_token)
    return Trial("when every expert is given tokens", _resample(hidden, length), round_robin=True)


def _attention(sublayers: Sequence[Sublayer]) -> list[AnyAttentionConfig]:
    return [mixer for each in sublayers for mixer in each.config.all_mixers if isinstance(mixer, AnyAttentionConfig)]


def windows(sublayers: Sequence[Sublayer]) -> list[list[int | None]]:
    """List the windows of the first attention of each sublayer, then those of the second, and so on."""
    sides = (_attention([each]) for each in sublayers)
    return [[mixer.window_size for mixer in peers if mixer] for peers in zip_longest(*sides)]


def shorter_windows(sublayers: Sequence[Sublayer]) -> list[int]:
    return sorted({min(filter(None, peers)) for peers in windows(sublayers) if any(peers)})


def long_range_trials(hidden: Tensor, sublayers: Sequence[Sublayer]) -> Iterator[Trial]:
    """Yield the trials for rotary embeddings and attention windows, whose faults show only at long range."""
    if rotaries := [each.rotary for each in _attention(sublayers) if isinstance(each.rotary, ThetaRotaryConfig)]:
        scaled = (each for each in rotaries if isinstance(each, ScaledRotaryConfig))
        reach = int(max([_FARTHEST_POSITION, *(each.original_context_length * each.scale_factor for each in scaled)]))
        yield Trial(f"at positions up to {reach:,}", hidden[:, :_SHORT], stride=reach // (_SHORT - 1))
    for window in shorter_windows(sublayers):
        if hidden.size(1) - _EXTRA_TOKENS < window <= LONGEST_WINDOW:
            beyond = _resample(hidden, window + _EXTRA_TOKENS)
            yield Trial(f"beyond a window of {window:,} tokens", beyond, tail=2 * _EXTRA_TOKENS)
