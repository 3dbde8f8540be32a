"""These are the models that the Auto classes build: the bare decoder, the language model and the classifier."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import GenerationMixin
from transformers.modeling_outputs import (
    BaseModelOutputWithPast,
    CausalLMOutputWithPast,
    SequenceClassifierOutputWithPast,
)

from blockport.errors import UsageError
from blockport.model.config.section import known
from blockport.model.kernels.functions import cast
from blockport.model.language_model import IGNORED_LABEL, OUTPUT, WORDS
from blockport.model.layers.vision import Images, ImageSizes
from blockport.model.pretrained.base import BlockportPreTrainedModel, Decoded
from blockport.model.pretrained.cache import CACHE_ARGUMENT, BlockportCache
from blockport.model.pretrained.config import BlockportConfig


class BlockportModel(BlockportPreTrainedModel):
    """This model returns hidden states. It keeps an untied output matrix frozen, so that it saves a whole model."""

    def __init__(self, config: BlockportConfig) -> None:
        super().__init__(config)
        self.post_init()  # type: ignore[no-untyped-call]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        **others: Any,
    ) -> Any:
        decoded = self._decode(
            input_ids, inputs_embeds, attention_mask, position_ids, use_cache, output_hidden_states, others
        )
        return _output(BaseModelOutputWithPast, decoded, others, last_hidden_state=decoded.hidden)


class BlockportForCausalLM(BlockportPreTrainedModel, GenerationMixin):  # type: ignore[no-untyped-call]
    _output_name = OUTPUT
    _tied_weights_keys: ClassVar[dict[str, str]] = {OUTPUT: WORDS}  # type: ignore[misc]

    def __init__(self, config: BlockportConfig) -> None:
        super().__init__(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False, device="meta")
        self.lm_head.weight = self.embed_tokens.weight if self.output_weights is None else self.output_weights
        self.output_weights = None
        # A saved optimizer knows parameters only by their order, in which the head comes before the blocks.
        for name in ("final_norm", "prediction_heads", "decoder", "prediction_blocks"):
            self._modules[name] = self._modules.pop(name)
        self.post_init()  # type: ignore[no-untyped-call]

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        use_cache: bool = True,
        inputs_embeds: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_sizes: ImageSizes | None = None,
        **others: Any,
    ) -> dict[str, Any]:
        cache = others.get(CACHE_ARGUMENT) if use_cache else None
        seen = 0 if cache is None else cache.get_seq_length()
        if inputs_embeds is not None and seen < inputs_embeds.size(1):
            new = {"inputs_embeds": inputs_embeds[:, seen:]}
        else:
            # After a prompt of embeddings, input_ids holds only the generated tokens.
            new = {"input_ids": input_ids[:, min(seen, input_ids.size(1) - 1) :]}
        asked: dict[str, Any] = {
            name: others[name] for name in ("output_attentions", "output_hidden_states") if name in others
        }
        if not seen:  # Once a cache holds the prompt, it holds the images too.
            asked |= {"pixel_values": pixel_values, "image_sizes": image_sizes}
        inputs = {"attention_mask": attention_mask, "use_cache": use_cache, "logits_to_keep": 1}
        return {**new, **inputs, CACHE_ARGUMENT: cache, **asked}

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        past_key_values: BlockportCache | None = None,
        cache: BlockportCache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: bool | None = None,
        pixel_values: Tensor | None = None,
        image_sizes: ImageSizes | None = None,
        **others: Any,
    ) -> Any:
        others |= {"past_key_values": past_key_values, "cache": cache, **Images(pixel_values, image_sizes)._asdict()}
        decoded = self._decode(
            input_ids, inputs_embeds, attention_mask, position_ids, use_cache, output_hidden_states, others
        )
        hidden = decoded.hidden[:, -logits_to_keep:] if labels is None else decoded.hidden
        logits = self._model[0].head.finish(self.lm_head(cast(hidden, self.lm_head.weight.dtype)))
        if labels is not None and (packing := decoded.context.packing):
            labels = labels.masked_fill(packing.starts.to(labels.device), IGNORED_LABEL)
        loss = None if labels is None else _next_token_loss(logits, labels, others.get("num_items_in_batch"))
        return _output(CausalLMOutputWithPast, decoded, others, loss=loss, logits=logits[:, -logits_to_keep:])


class BlockportForSequenceClassification(BlockportPreTrainedModel):
    """This model scores each row's last token, which it finds from the mask or else from `pad_token_id`."""

    accepts_loss_kwargs = False  # The loss is a mean over rows, so `Trainer` must divide it when it accumulates.

    def __init__(self, config: BlockportConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.score = nn.Linear(config.hidden_size, known(config.num_labels), bias=False)
        self.post_init()  # type: ignore[no-untyped-call]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        **others: Any,
    ) -> Any:
        if attention_mask is None and input_ids is not None and self.config.pad_token_id is not None:
            tokens = input_ids != self.config.pad_token_id
            attention_mask = (tokens.cumsum(1) > 0) & (tokens.flip(1).cumsum(1).flip(1) > 0)
        decoded = self._decode(
            input_ids, inputs_embeds, attention_mask, position_ids, use_cache, output_hidden_states, others
        )
        if decoded.context.packing:
            raise UsageError("A classifier scores one sequence in each row, but position_ids restart. Do not pack.")
        hidden, mask = decoded.hidden, decoded.context.mask
        last = -1 if mask is None else mask.cumsum(1).argmax(1).to(hidden.device)
        pooled = hidden[torch.arange(len(hidden), device=hidden.device), last]
        logits = self.score(cast(pooled, self.score.weight.dtype))
        loss = None if labels is None else self.loss_function(labels=labels, pooled_logits=logits, config=self.config)
        return _output(SequenceClassifierOutputWithPast, decoded, others, loss=loss, logits=logits)


def _output(kind: Any, decoded: Decoded, options: dict[str, Any], **fields: Any) -> Any:
    output = kind(**fields, hidden_states=decoded.hidden_states, **{CACHE_ARGUMENT: decoded.cache})
    return output.to_tuple() if options.get("return_dict") is False else output


def _next_token_loss(logits: Tensor, labels: Tensor, count: Tensor | int | None) -> Tensor:
    """When it accumulates gradients, `Trainer` counts the labels of all its batches and leaves the division to us."""
    scores, targets = logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten().to(logits.device)
    if count is None:
        return F.cross_entropy(scores, targets)
    return F.cross_entropy(scores, targets, reduction="sum") / torch.as_tensor(count, device=logits.device)
