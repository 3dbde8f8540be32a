"""This module assembles the whole model from its embeddings, blocks and heads."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from blockport.errors import UsageError
from blockport.model import generation
from blockport.model.attachments import Attachments
from blockport.model.cache import Cache
from blockport.model.config.model import ModelConfig
from blockport.model.config.section import known
from blockport.model.context import Context, check_token_tensor
from blockport.model.kernels import check_backend_name
from blockport.model.kernels.functions import upcast
from blockport.model.layers.embeddings import check_token
from blockport.model.layers.vision import Images, ImageSizes, encode_images

IGNORED_LABEL = -100
WORDS, OUTPUT = "embed_tokens.weight", "lm_head.weight"
STORED_NAMES = {
    WORDS: "embeddings.word_embeddings_weight",
    "final_norm.weight": "head.final_norm.weight",
    "final_norm.bias": "head.final_norm.bias",
}
"""These parameters have other names in transformers than here and in a checkpoint, and so has the output matrix."""


class LanguageModel(nn.Module):
    """The model's parameters and state dict are exactly `config.tensors()`. A shared or tied tensor appears once."""

    attachments = Attachments()
    """`blockport.load` sets these, and `blockport.save` writes them."""

    def __init__(self, config: ModelConfig, backend: str | None = None) -> None:
        super().__init__()
        check_backend_name(backend)
        self.config = config = config.resolve()
        self.backend = backend
        hidden_size, uses = config.hidden_size, config.uses()
        self.embeddings = config.embeddings.get_layer(hidden_size)
        owned = {use.path: use.config.get_layer(hidden_size) for use in uses if use.owner == use.path}
        for use in uses:
            if use.borrows_body:
                owned[use.path].get_submodule("input_block").body = owned[use.first].get_submodule("input_block.body")
        blocks = [owned[use.owner] for use in uses]
        self.decoder = nn.ModuleList(blocks[: len(config.layout)])
        self.prediction_blocks = nn.ModuleList(blocks[len(config.layout) :])
        vocab_size = None if config.tied_embedding_weight else config.embeddings.vocab_size
        self.head = config.head.get_layer(hidden_size, vocab_size)
        self.prediction_heads = nn.ModuleList(config.head.get_layer(hidden_size, None) for _ in self.prediction_blocks)
        self.vision_encoder = config.vision_encoder.get_layer(hidden_size) if config.vision_encoder else None
        config.freeze_if_unscaled(self)
        self.register_state_dict_post_hook(_drop_repeats)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_accept_transformers_names)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_restore_repeats)  # type: ignore[no-untyped-call]

    @property
    def output_weights(self) -> Tensor:
        own = self.head.output_weights
        return self.embeddings.word_embeddings_weight if own is None else own

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        *,
        last_only: bool = False,
        pixel_values: Tensor | None = None,
        image_sizes: ImageSizes | None = None,
    ) -> Tensor:
        """Return logits of shape [batch, time, vocabulary]. With a cache, pass only the new tokens and their mask.

        `pixel_values` holds normalised images, padded to one size: [image, 3, height, width]. `image_sizes` gives
        each one's own height and width. Their features replace the image tokens, in order, through the whole batch.
        """
        context = Context.start(input_ids, self.backend, attention_mask, cache)
        hidden, *_ = self._decode(input_ids, context, cache, Images(pixel_values, image_sizes))
        logits: Tensor = self.head(hidden[:, -1:] if last_only else hidden, self.output_weights)
        return logits

    def all_heads(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        pixel_values: Tensor | None = None,
        image_sizes: ImageSizes | None = None,
    ) -> Tensor:
        """Return the logits of every prediction head, of shape [batch, time, head, vocabulary]."""
        context = Context.start(input_ids, self.backend, attention_mask)
        return torch.stack(list(self._heads(input_ids, context, Images(pixel_values, image_sizes))), 2)

    def loss(
        self,
        input_ids: Tensor,
        labels: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        pixel_values: Tensor | None = None,
        image_sizes: ImageSizes | None = None,
    ) -> Tensor:
        """Return the weighted sum of each head's mean cross-entropy, plus the experts' auxiliary losses.

        Labels line up with `input_ids`, which they default to: at position t, head j predicts label t + 1 + j.
        Image tokens are not predicted.
        """
        losses: list[Tensor] = []
        context = replace(Context.start(input_ids, self.backend, attention_mask), losses=losses)
        if pixel_values is not None and self.vision_encoder is not None:
            labels = input_ids if labels is None else labels
            check_token_tensor(labels, "labels")
            labels = labels.masked_fill(labels == self.vision_encoder.config.image_token, IGNORED_LABEL)
        labels = self._checked_labels(input_ids if labels is None else labels, input_ids, context.mask)
        weights = self.config.head.prediction_loss_coefficient or [1.0] * self.config.prediction_heads
        heads = self._heads(input_ids, context, Images(pixel_values, image_sizes))
        for ahead, (logits, weight) in enumerate(zip(heads, weights, strict=True), 1):
            targets = F.pad(labels, (0, ahead), value=IGNORED_LABEL)[:, ahead:]
            if context.mask is not None:
                targets = targets.masked_fill(~context.mask, IGNORED_LABEL)
            total = F.cross_entropy(upcast(logits).flatten(0, 1), targets.flatten(), reduction="sum")
            losses.append(weight * total / (targets != IGNORED_LABEL).sum().clamp(min=1))
        return torch.stack(losses).sum()

    def parameter_groups(self, lr: float, weight_decay: float) -> list[dict[str, Any]]:
        """Group the trainable parameters for an optimizer, by their `lr_scale` and `weight_decay`."""
        specs = self.config.tensors()
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                spec = specs[name]
                decay = weight_decay if spec.weight_decay is True else float(spec.weight_decay)
                groups.setdefault((lr * spec.lr_scale, decay), []).append(parameter)
        return [{"params": members, "lr": rate, "weight_decay": decay} for (rate, decay), members in groups.items()]

    def stream(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int = generation.DEFAULT_NEW_TOKENS,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_tokens: Collection[int] = (),
        *,
        pixel_values: Tensor | None = None,
        image_sizes: ImageSizes | None = None,
    ) -> Iterator[list[int | None]]:
        """Yield at each step every row's new token, or None once the row has ended. A stop token is not yielded."""
        sampler = generation.Sampler(temperature, top_k, top_p, seed)
        return generation.stream(self, prompts, max_new_tokens, sampler, stop_tokens, Images(pixel_values, image_sizes))

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int = generation.DEFAULT_NEW_TOKENS,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_tokens: Collection[int] = (),
        *,
        pixel_values: Tensor | None = None,
        image_sizes: ImageSizes | None = None,
    ) -> list[list[int]]:
        """Return the new tokens of each prompt, up to but without its first stop token. Temperature 0 is greedy."""
        sampler = generation.Sampler(temperature, top_k, top_p, seed)
        steps = list(
            generation.stream(self, prompts, max_new_tokens, sampler, stop_tokens, Images(pixel_values, image_sizes))
        )
        return [[token for step in steps if (token := step[row]) is not None] for row in range(len(prompts))]

    def _decode(
        self, input_ids: Tensor, context: Context, cache: Cache | None, images: Images
    ) -> tuple[Tensor, Tensor, Context]:
        """Return the output of the last decoder block, that block's input, and the context in which it ran."""
        input_ids, features = encode_images(self.vision_encoder, images, input_ids, context)
        context = replace(context, embeddings=self.embeddings(input_ids, context, features))
        last_two = deque(run_decoder(self.decoder, context, cache), maxlen=2)
        return last_two[-1], last_two[0], context

    def _heads(self, input_ids: Tensor, context: Context, images: Images) -> Iterator[Tensor]:
        hidden, previous, context = self._decode(input_ids, context, None, images)
        yield self.head(hidden, self.output_weights)
        for index, (block, head) in enumerate(zip(self.prediction_blocks, self.prediction_heads, strict=True)):
            yield head(block(previous, context.enter(f"prediction_blocks.{index}", None)), self.output_weights)

    def _checked_labels(self, labels: Tensor, input_ids: Tensor, mask: Tensor | None) -> Tensor:
        check_token_tensor(labels, "labels")
        if labels.shape != input_ids.shape:
            raise UsageError(
                f"labels must have the shape of input_ids, {list(input_ids.shape)}, found {list(labels.shape)}. "
                f"Give a label for each token, and {IGNORED_LABEL} for one to ignore."
            )
        name = "Token id" if labels is input_ids else "Label"
        if mask is not None:
            labels = labels.masked_fill(~mask, IGNORED_LABEL)
        for extreme in labels.masked_fill(labels == IGNORED_LABEL, 0).aminmax():
            check_token(int(extreme), self.config.embeddings.vocab_size, name)
        return labels.long()


def run_decoder(
    blocks: Iterable[Callable[[Tensor, Context], Tensor]], context: Context, cache: Cache | None
) -> Iterator[Tensor]:
    """Yield the context's embeddings and then each block's output. After the last, the cache counts the new tokens."""
    hidden = known(context.embeddings)
    yield hidden
    for index, block in enumerate(blocks):
        hidden = block(hidden, context.enter(f"decoder.{index}", cache))
        yield hidden
    if cache is not None:
        batch, time, _ = hidden.shape
        read = context.positions.new_full((batch,), time) if context.mask is None else context.mask.sum(1)
        cache.lengths = read if cache.lengths is None else cache.lengths + read


def _accept_transformers_names(model: LanguageModel, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Take the state dict of the model in transformers too, which lists a tied matrix twice."""
    words, output = state.get(prefix + WORDS), state.get(prefix + OUTPUT)
    if model.config.tied_embedding_weight and words is not None and output is not None and words.equal(output):
        del state[prefix + OUTPUT]
    for name, stored in {**STORED_NAMES, OUTPUT: "head.output_weights"}.items():
        if prefix + name in state:
            state[prefix + stored] = state.pop(prefix + name)


def _repeats(model: LanguageModel, prefix: str) -> Iterator[tuple[str, str]]:
    """Yield each tensor name in a later use of a shared block, with the name under which it is stored."""
    for use in model.config.uses():
        for name, _ in model.get_submodule(use.path).named_parameters():
            if (stored := use.stored_name(name)) != f"{use.path}.{name}":
                yield f"{prefix}{use.path}.{name}", prefix + stored


def _drop_repeats(model: LanguageModel, state: dict[str, Tensor], prefix: str, _: object) -> None:
    for repeat, _ in _repeats(model, prefix):
        del state[repeat]


def _restore_repeats(model: LanguageModel, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for repeat, stored in _repeats(model, prefix):
        if stored in state:
            state.setdefault(repeat, state[stored])
