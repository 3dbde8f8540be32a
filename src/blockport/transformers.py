"""This module makes the native format a transformers model. Importing it registers the model with the Auto classes."""

import dataclasses
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoConfig, AutoModelForCausalLM, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from blockport.converters.containers.folder import side_files
from blockport.converters.core.options import dtype_name
from blockport.converters.formats import native
from blockport.converters.formats.native import CONTEXT_KEY, TOKEN_KEYS
from blockport.converters.io.documents import dump_json
from blockport.converters.io.source import LocalSource
from blockport.converters.operations.attachments import read_attachments
from blockport.errors import CheckpointError, UsageError
from blockport.model.attachments import Attachments
from blockport.model.cache import Cache, KeyValueCache
from blockport.model.config import ModelConfig
from blockport.model.language_model import LanguageModel

# transformers renamed this argument during version 5.
_CACHE = "cache" if "cache" in {each.name for each in dataclasses.fields(CausalLMOutputWithPast)} else "past_key_values"
_NATIVE_KEYS = (*ModelConfig.model_fields, "format_version")
_UNSUPPORTED = ("inputs_embeds", "output_attentions", "output_hidden_states")


class BlockportConfig(PretrainedConfig):  # type: ignore[no-untyped-call]
    """This config takes the keys of a native `config.json`. `resolved` is its `ModelConfig`."""

    model_type = native.MODEL_TYPE
    has_no_defaults_at_init = True

    def __init__(self, **settings: Any) -> None:
        stated = {name: settings.pop(name) for name in _NATIVE_KEYS if name in settings}
        if not stated:
            # Version 4 builds a config without arguments to learn its defaults, and takes this error for "none".
            raise ValueError("A BlockportConfig needs the keys of a native config.")
        config = native.parse_config(stated, native.CONFIG_FILE)
        self.settings = config.model_dump()
        self.carried = settings.pop("carried", None) or {}
        self.hidden_size, self.vocab_size = config.hidden_size, config.embeddings.vocab_size
        self.num_hidden_layers = len(config.layout)
        if config.embeddings.position_embeddings.enabled:
            settings.setdefault(CONTEXT_KEY, config.embeddings.num_position_embeddings)
        # The model ties its own head, and stores one matrix.
        super().__init__(**{**dict.fromkeys(TOKEN_KEYS), "use_cache": True, **settings, "tie_word_embeddings": False})

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """The code stays in the package, so there is none to copy into a saved folder."""

    @property
    def resolved(self) -> ModelConfig:
        return ModelConfig.parse(self.settings)

    def _all_carried(self) -> dict[str, Any]:
        """Return the settings that travel with the checkpoint, with the current token ids and context length."""
        stated = {name: getattr(self, name, None) for name in (*TOKEN_KEYS, CONTEXT_KEY)}
        return native.parse_carried({"carried": self.carried, **stated}, native.CONFIG_FILE)

    def to_json_string(self, *_: Any, **__: Any) -> str:
        """Write the native `config.json`, so that the output of `save_pretrained` stays a native checkpoint."""
        dtype = dtype_name(self.dtype or "float32")
        return dump_json(native.stored_document(self.resolved, self._all_carried(), dtype))


class BlockportCache(Cache):
    """This is the native cache with the methods that transformers' `generate` calls."""

    is_compileable = False
    is_croppable = False
    seen = 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.seen

    def reorder_cache(self, rows: Tensor) -> None:
        def select(value: Any) -> Any:
            if isinstance(value, KeyValueCache):
                value.buffers, value.padding = select(value.buffers), select(value.padding)
            elif isinstance(value, dict):
                return {key: select(child) for key, child in value.items()}
            elif isinstance(value, list | tuple):
                return type(value)(select(child) for child in value)
            return value.index_select(0, rows.to(value.device)) if isinstance(value, Tensor) else value

        self.lengths, self.states = select(self.lengths), select(self.states)


class BlockportForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[no-untyped-call]
    config_class = BlockportConfig
    _is_stateful = True
    _no_split_modules: ClassVar[list[str]] = ["Block"]  # type: ignore[misc]

    def __init__(self, config: BlockportConfig) -> None:
        super().__init__(config)
        model = config.resolved.get_layer()
        # Each module is registered once, under its stored name, so that transformers sees no shared tensors. The
        # model that runs them is kept in a tuple, where torch does not register it.
        self._model = (model,)
        self.embeddings, self.head, self.prediction_heads = model.embeddings, model.head, model.prediction_heads
        for use in model.config.uses():
            if use.borrows_body:
                borrower = model.get_submodule(f"{use.path}.input_block")
                vars(borrower)["body"] = borrower._modules.pop("body")
        owners = [use.path.split(".") for use in model.config.uses() if use.path == use.owner]
        for part in ("decoder", "prediction_blocks"):
            blocks = {index: model.get_submodule(f"{part}.{index}") for name, index in owners if name == part}
            self.add_module(part, nn.ModuleDict(blocks))
        self.post_init()  # type: ignore[no-untyped-call]

    @property
    def language_model(self) -> LanguageModel:
        """Return this model as `blockport.load` would, for `all_heads`, `parameter_groups` and `blockport.save`."""
        (model,) = self._model
        model.attachments = dataclasses.replace(model.attachments, carried=self.config._all_carried())
        return model

    @classmethod
    def from_pretrained(cls, *arguments: Any, **options: Any) -> Any:
        """Unlike other models, this one refuses a checkpoint that lacks a tensor."""
        wanted = options.pop("output_loading_info", False)
        options.setdefault("use_kernels", False)  # The model has its own back ends.
        loaded: Any = super().from_pretrained(*arguments, output_loading_info=True, **options)
        model, loading = loaded
        if missing := sorted(loading["missing_keys"]):
            raise CheckpointError(
                f"{model.name_or_path}: expected {missing[0]}, but found no such tensor. "
                "Copy or download the checkpoint again."
            )
        model.language_model.attachments = _side_files_of(model.name_or_path, options.get("subfolder") or "")
        return loaded if wanted else model

    def save_pretrained(self, save_directory: Any, *arguments: Any, **options: Any) -> None:
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        (Path(save_directory) / native.SHIM_FILE).write_bytes(native.SHIM)
        super().save_pretrained(save_directory, *arguments, **options)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """The code stays in the package, so there is none to copy into a saved folder."""

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def _init_weights(self, module: nn.Module) -> None:
        """Do nothing, since building the model from its config has initialised the weights."""

    def train(self, mode: bool = True) -> Self:
        self._model[0].train(mode)
        super().train(mode)
        return self

    def get_input_embeddings(self) -> nn.Embedding:
        layer = nn.Embedding(self.config.vocab_size, self.config.hidden_size, device="meta")
        layer.weight = self.embeddings.word_embeddings_weight
        return layer

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, use_cache: bool = True, **others: Any
    ) -> dict[str, Any]:
        cache = others.get(_CACHE) if use_cache else None
        new = input_ids if cache is None else input_ids[:, cache.get_seq_length() :]
        asked = {name: others[name] for name in _UNSUPPORTED if name in others}
        inputs = {"input_ids": new, "attention_mask": attention_mask, "use_cache": use_cache, "logits_to_keep": 1}
        return {**inputs, _CACHE: cache, **asked}

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        past_key_values: BlockportCache | None = None,
        cache: BlockportCache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **others: Any,
    ) -> Any:
        """As elsewhere in transformers, the mask covers the cached tokens too. Positions follow from it."""
        for name in _UNSUPPORTED:
            if others.get(name) is not None and others[name] is not False:
                raise UsageError(f"A blockport model does not take {name}. Call it without that argument.")
        cache = past_key_values if cache is None else cache
        if cache is not None and not isinstance(cache, BlockportCache):
            raise UsageError(
                f"A blockport model keeps its own kind of cache, found a {type(cache).__name__}. "
                "Pass the cache that it returned, or none."
            )
        cache = BlockportCache() if cache is None and use_cache else cache
        time = input_ids.size(-1)
        mask = None if attention_mask is None else attention_mask[:, -time:]
        _require_plain_positions(others.get("position_ids"), mask)
        logits = self._model[0](input_ids, mask, cache, last_only=logits_to_keep == 1 and labels is None)
        if cache is not None:
            cache.seen += time
        loss = None if labels is None else _loss(logits, labels, others.get("num_items_in_batch"))
        fields: dict[str, Any] = {"loss": loss, "logits": logits[:, -logits_to_keep:], _CACHE: cache}
        output = CausalLMOutputWithPast(**fields)
        return output.to_tuple() if others.get("return_dict") is False else output


def _side_files_of(name: str, subfolder: str) -> Attachments:
    """transformers fetches and reads only a model's config and weights, so the rest must not stop it."""
    folder = Path(name, subfolder)
    if not name or not folder.is_dir():
        reason = "from_pretrained does not fetch them. Copy them, or open the model with blockport.load."
        return Attachments(missing={f"the tokenizer and other side files of {name}": reason})
    try:
        return read_attachments({}, side_files(LocalSource(folder), {native.CONFIG_FILE, native.SHIM_FILE})[0])
    except CheckpointError as error:
        return Attachments(missing={f"the tokenizer and other side files of {name}": str(error)})


def _loss(logits: Tensor, labels: Tensor, count: Tensor | int | None) -> Tensor:
    """When it accumulates gradients, `Trainer` counts the labels of all its batches and leaves the division to us."""
    scores, targets = logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten().to(logits.device)
    if count is None:
        return F.cross_entropy(scores, targets)
    return F.cross_entropy(scores, targets, reduction="sum") / torch.as_tensor(count, device=logits.device)


def _require_plain_positions(positions: Tensor | None, mask: Tensor | None) -> None:
    """Positions that restart mark packed sequences, which would otherwise run into each other unnoticed."""
    if positions is not None:
        jumps = torch.diff(positions) != 1
        if (jumps if mask is None else jumps & mask[:, 1:].bool() & mask[:, :-1].bool()).any():
            raise UsageError(
                "position_ids must count up by one: a blockport model takes one sequence in each row. "
                "Pad the sequences, and do not pack them."
            )


AutoConfig.register(native.MODEL_TYPE, BlockportConfig, exist_ok=True)
AutoModelForCausalLM.register(BlockportConfig, BlockportForCausalLM, exist_ok=True)
