"""This module cuts a checkpoint into parts that are loaded one at a time, and pairs the parts of two checkpoints."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, TypeVar

from blockport.converters.core.checkpoint import Checkpoint, Weights
from blockport.converters.core.report import Stack
from blockport.converters.rewrites.common import OUTPUT, WORDS
from blockport.converters.tensors.compare import is_zero
from blockport.model.config import BlockConfig, EmbeddingsConfig, HeadConfig, MixerConfig, StochasticMixerConfig
from blockport.model.config.base import Config
from blockport.model.config.model import BlockUse
from blockport.model.config.section import known
from blockport.model.config.vision import ENCODER

Kind = Literal["embeddings", "mixer", "mlp", "output_scale", "head", "patches", "merger", "adapter"]
C = TypeVar("C", bound=Config)


@dataclass(frozen=True)
class Part(Generic[C]):
    """A part is the embeddings, a head, a sublayer of a block or an end of the vision encoder. It can run alone."""

    kind: Kind
    config: C
    hidden_size: int
    tensors: Weights
    """The keys are the parameter names in the part's own module."""
    names: dict[str, str]
    """This maps each key of `tensors` to that tensor's name in the checkpoint."""
    block: int | None = None
    block_name: str = ""
    inactive_mixers: dict[str, "Part[C]"] = field(default_factory=dict)
    """These are the mixers that a stochastic mixer holds but does not run at inference."""
    stack: Stack = "decoder"
    embedding_scale: float = 1.0
    """The decoder multiplies an adapter's output by this, so a conversion may move it into the adapter's weights."""

    @property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())


Sublayer = Part[BlockConfig]
"""A sublayer is a block's mixer, MLP or output scale. Its config is that of a block that holds nothing else."""


def _part(checkpoint: Checkpoint, kind: Kind, config: C, names: dict[str, str], stack: Stack = "decoder") -> Part[C]:
    tensors = {local: checkpoint.tensors[name] for local, name in names.items()}
    return Part(kind, config, _width(checkpoint, stack), tensors, names, stack=stack)


def _width(checkpoint: Checkpoint, stack: Stack) -> int:
    return checkpoint.config.hidden_size if stack == "decoder" else known(checkpoint.config.vision_encoder).hidden_size


def _below(checkpoint: Checkpoint, path: str) -> dict[str, str]:
    return {name.removeprefix(f"{path}."): name for name in checkpoint.tensors if name.startswith(f"{path}.")}


def embeddings(checkpoint: Checkpoint) -> Part[EmbeddingsConfig]:
    return _part(checkpoint, "embeddings", checkpoint.config.embeddings, _below(checkpoint, "embeddings"))


def heads(checkpoint: Checkpoint) -> list[Part[HeadConfig]]:
    config = checkpoint.config
    matrix = {"output_weights": WORDS if config.tied_embedding_weight else OUTPUT}
    return [_part(checkpoint, "head", config.head, _below(checkpoint, path) | matrix) for path in config.head_paths()]


def branches(checkpoint: Checkpoint) -> list[list[Sublayer]]:
    """List the sublayers that lead to each head: first the decoder's, then those of each extra head's block."""
    uses, depth = checkpoint.config.uses(), len(checkpoint.config.layout)
    groups = [uses[:depth], *([use] for use in uses[depth:])]
    return [[each for use in group for each in _sublayers(checkpoint, use)] for group in groups]


def encoder(checkpoint: Checkpoint) -> list[Part[Any]]:
    """List the parts of the vision encoder, if there is one, from the patch embeddings to the adapter."""
    if (vision := checkpoint.config.vision_encoder) is None:
        return []

    def end(kind: Kind, key: str) -> Part[Any]:
        return _part(checkpoint, kind, getattr(vision, key), _below(checkpoint, f"{ENCODER}.{key}"), "vision_encoder")

    sublayers = [each for use in vision.uses() for each in _sublayers(checkpoint, use, "vision_encoder")]
    merger = [end("merger", "merger")] if vision.merger else []
    adapter = replace(end("adapter", "adapter"), embedding_scale=checkpoint.config.embeddings.embedding_scale)
    return [end("patches", "embeddings"), *sublayers, *merger, adapter]


def align_encoders(first: Checkpoint, second: Checkpoint) -> list[tuple[Part[Any] | None, Part[Any] | None]]:
    """Pair the parts of two vision encoders in order. Either may be absent."""
    sides = encoder(first), encoder(second)
    mine, theirs = ({each.kind: each for each in side if each.block is None} for side in sides)
    ends = [(mine.get(kind), theirs.get(kind)) for kind in ("patches", "merger", "adapter") if kind in mine | theirs]
    return [*ends[:1], *align(*([each for each in side if each.block is not None] for side in sides)), *ends[1:]]


def every_sublayer(checkpoint: Checkpoint) -> list[Sublayer]:
    mains = (each for group in (encoder(checkpoint), *branches(checkpoint)) for each in group if each.block is not None)
    return [each for main in mains for each in (main, *main.inactive_mixers.values())]


def _sublayers(checkpoint: Checkpoint, use: BlockUse, stack: Stack = "decoder") -> Iterator[Sublayer]:
    block = use.config
    unscaled = block.replace(output_scale=block.output_scale.replace(enabled=False))

    def cut(kind: Kind, config: BlockConfig, inner: str = "") -> Sublayer:
        listed = config.tensors(_width(checkpoint, stack))
        names = {name: use.stored_name(re.sub(r"^mixer[.]", lambda _: f"mixer.{inner}", name)) for name in listed}
        return replace(_part(checkpoint, kind, config, names, stack), block=use.index, block_name=use.name)

    if block.mixer:
        mixers = {
            prefix: cut("mixer", unscaled.replace(mixer=leaf, mlp=None, pre_mlp_normalization=None), prefix)
            for prefix, leaf in _alternatives(block.mixer).items()
        }
        main = mixers.pop(_active(block.mixer))
        yield replace(
            main, inactive_mixers={prefix.removeprefix("mixers.")[:-1]: each for prefix, each in mixers.items()}
        )
    if block.mlp:
        yield cut("mlp", unscaled.replace(mixer=None, input_block=None, pre_mixer_normalization=None))
    if block.output_scale.enabled:
        yield cut("output_scale", block.replace(mixer=None, input_block=None, mlp=None))


def _alternatives(mixer: MixerConfig) -> dict[str, MixerConfig]:
    """List the mixers of which only one runs, by the prefix of their tensors. Parallel mixers stay together."""
    if not isinstance(mixer, StochasticMixerConfig):
        return {"": mixer}
    choices = mixer.mixers.items()
    return {
        f"mixers.{name}.{prefix}": each for name, choice in choices for prefix, each in _alternatives(choice).items()
    }


def _active(mixer: MixerConfig) -> str:
    if isinstance(mixer, StochasticMixerConfig) and mixer.main_mixer_name:
        return f"mixers.{mixer.main_mixer_name}.{_active(mixer.mixers[mixer.main_mixer_name])}"
    return ""


def align(first: Sequence[Sublayer], second: Sequence[Sublayer]) -> list[tuple[Sublayer | None, Sublayer | None]]:
    """Pair sublayers in order, whatever blocks they are grouped in. One without a partner is paired with None."""
    if [(each.block, each.kind) for each in first] == [(each.block, each.kind) for each in second]:
        return list(zip(first, second, strict=True))
    pairs: list[tuple[Sublayer | None, Sublayer | None]] = []
    left, right = list(reversed(first)), list(reversed(second))
    while left and right:
        if is_filler(left[-1]):
            pairs.append((left.pop(), None))
        elif is_filler(right[-1]):
            pairs.append((None, right.pop()))
        elif left[-1].kind == right[-1].kind:
            pairs.append((left.pop(), right.pop()))
        else:
            kinds = left[-1].kind, right[-1].kind
            surplus = kinds[0] == "output_scale" if "output_scale" in kinds else len(left) >= len(right)
            pairs.append((left.pop(), None) if surplus else (None, right.pop()))
    return [*pairs, *((each, None) for each in reversed(left)), *((None, each) for each in reversed(right))]


def is_filler(sublayer: Sublayer) -> bool:
    """Tell whether a sublayer adds nothing, because the output layers that its config declares are all zero."""
    mixer, mlp = sublayer.config.mixer, sublayer.config.mlp
    modules = [f"mixer.{name}" for name in mixer.output_tensors(sublayer.hidden_size) or ()] if mixer else []
    modules += [f"mlp.{prefix}{leaf.output_module}." for prefix, leaf in mlp.leaves().items()] if mlp else []
    last = [tensor for name, tensor in sublayer.tensors.items() if name.startswith(tuple(modules))]
    return bool(last) and not sublayer.inactive_mixers and all(map(is_zero, last))
