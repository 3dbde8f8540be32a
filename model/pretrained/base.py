"""Every task's model is built, loaded, saved and run by this base class."""

import copy
import dataclasses
import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from blockport.errors import CheckpointError, UsageError
from blockport.model import document
from blockport.model.context import Context
from blockport.model.float32 import float32_tensors
from blockport.model.language_model import OUTPUT, STORED_NAMES, WORDS, LanguageModel, run_decoder
from blockport.model.layers.embeddings import checked_ids
from blockport.model.layers.vision import Images, encode_images
from blockport.model.packing import Packing
from blockport.model.pretrained.cache import BlockportCache
from blockport.model.pretrained.config import BlockportConfig

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class Decoded:
    hidden: Tensor
    """This is the last block's output after the final norm."""
    hidden_states: tuple[Tensor, ...] | None
    cache: BlockportCache | None
    context: Context


class BlockportPreTrainedModel(PreTrainedModel):  # type: ignore[no-untyped-call]
    """A subclass adds its own layers, and then calls `post_init`."""

    config_class = BlockportConfig
    supports_gradient_checkpointing = True
    _is_stateful = True
    _no_split_modules: ClassVar[list[str]] = ["Block"]  # type: ignore[misc]
    _output_name: ClassVar[str] = "output_weights"
    """This names the parameter that holds the output matrix."""
    _gradient_checkpointing_func: Callable[..., Tensor]

    def __init__(self, config: BlockportConfig) -> None:
        super().__init__(config)
        self.gradient_checkpointing = False
        model = config.resolved.get_layer()
        # Each module is registered once, under its stored name, so that transformers sees no shared tensors. The
        # model that they came from is kept in a tuple, where torch does not register it.
        self._model = (model,)
        words = model.embeddings.word_embeddings_weight
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, device="meta")
        self.embed_tokens.weight = words
        self.embeddings = _with_parameters(model.embeddings, word_embeddings_weight=None)
        uses = model.config.uses()
        self._block_paths = [use.owner for use in uses[: config.num_hidden_layers]]
        for use in uses:
            if use.borrows_body:
                borrower = model.get_submodule(f"{use.path}.input_block")
                vars(borrower)["body"] = borrower._modules.pop("body")
        owners = [use.path.split(".") for use in uses if use.path == use.owner]
        for part in ("decoder", "prediction_blocks"):
            blocks = {index: model.get_submodule(f"{part}.{index}") for name, index in owners if name == part}
            self.add_module(part, nn.ModuleDict(blocks))
        self.final_norm, self.output_weights = model.head.final_norm, model.head.output_weights
        for name, child in model.named_children():
            if name != "head":  # `device_map` would mistake that name for the tied `lm_head`.
                self._modules.setdefault(name, child)
        self._keep_in_fp32_modules_strict = float32_tensors(dict(self.named_parameters()), config.carried)
        self.register_load_state_dict_pre_hook(_accept_stored_names)  # type: ignore[no-untyped-call]

    @property
    def language_model(self) -> LanguageModel:
        """Return this model as `blockport.load` would, for `all_heads`, `parameter_groups` and `blockport.save`."""
        (model,) = self._model
        self._untie_if_different(self.state_dict())
        model.config = self.config.resolved
        model.embeddings = _with_parameters(self.embeddings, word_embeddings_weight=self.embed_tokens.weight)
        model.head.final_norm = self.final_norm
        model.head.output_weights = None if self.config.tie_word_embeddings else attrgetter(self._output_name)(self)
        model.attachments = dataclasses.replace(model.attachments, carried=self.config._all_carried())
        return model

    @classmethod
    def _stored_names(cls) -> dict[str, str]:
        """transformers needs the two matrices in modules of their own, so a few parameters have other stored names."""
        return {**STORED_NAMES, cls._output_name: "head.output_weights"}

    @classmethod
    def from_pretrained(cls, *arguments: Any, **options: Any) -> Any:
        """Unlike other models, this one refuses a checkpoint that lacks a tensor, apart from a classifier's own."""
        wanted = options.pop("output_loading_info", False)
        options.setdefault("use_kernels", False)  # The model has its own back ends.
        stored = cls._stored_names()
        renames = {f"^{re.escape(stored[name])}$": name for name in stored}
        options["key_mapping"] = {**(options.get("key_mapping") or {}), **renames}
        loaded: Any = super().from_pretrained(*arguments, output_loading_info=True, **options)
        model, loading = loaded
        if missing := sorted(set(loading["missing_keys"]) - {document.CLASSIFIER_WEIGHT}):
            raise CheckpointError(
                f"{model.name_or_path}: expected {stored.get(missing[0], missing[0])}, but found no such tensor. "
                "Copy or download the checkpoint again."
            )
        # transformers 5 lists each mismatched name with its shapes.
        resized = {each if isinstance(each, str) else each[0] for each in loading["mismatched_keys"]}
        if resized := resized - {document.CLASSIFIER_WEIGHT}:
            raise CheckpointError(
                f"{model.name_or_path}: {min(resized)} does not have the shape that the config asks for. "
                "Load the model as it is, and change its vocabulary with resize_token_embeddings."
            )
        if model.output_weights is not None:
            model.output_weights.requires_grad_(False)
        return loaded if wanted else model

    def save_pretrained(
        self,
        save_directory: Any,
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        *arguments: Any,
        **options: Any,
    ) -> None:
        """Write a native checkpoint. A model that runs standalone code saves that code with it."""
        if not self._hf_peft_config_loaded:
            state_dict = dict(self.state_dict() if state_dict is None else state_dict)
            if any(tensor.is_meta for tensor in state_dict.values()):
                # transformers would look for offloaded tensors under their stored names.
                state_dict = import_module("accelerate.utils.modeling").get_state_dict_offloaded_model(self)
            self._untie_if_different(state_dict)
            if self.config.tie_word_embeddings:
                state_dict.pop(OUTPUT, None)
            state_dict = {self._stored_names().get(name, name): tensor for name, tensor in state_dict.items()}
            options["save_original_format"] = False
            code = getattr(__spec__.loader, "standalone_file", document.SHIM)
            Path(save_directory).mkdir(parents=True, exist_ok=True)
            (Path(save_directory) / document.SHIM_FILE).write_bytes(code)
        super().save_pretrained(save_directory, is_main_process, state_dict, *arguments, **options)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """`save_pretrained` writes the code, so transformers has none to copy."""

    def train(self, mode: bool = True) -> Self:
        self._model[0].train(mode)
        super().train(mode)
        return self

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embed_tokens

    def set_input_embeddings(self, value: nn.Embedding) -> None:  # type: ignore[override]
        self.embed_tokens, self.config.vocab_size = value, len(value.weight)
        if (idle := self.output_weights) is not None and len(idle) != len(value.weight):
            # A model without a language head still saves that matrix, so it must keep the size of the vocabulary.
            added = idle.mean(0).expand(max(len(value.weight) - len(idle), 0), -1)
            idle.data = torch.cat([idle[: len(value.weight)], added]).detach()

    def _init_weights(self, module: nn.Module) -> None:
        """Initialise only the layers that transformers or a task adds. The config has initialised the others."""
        ours = (self.embed_tokens, getattr(self, "lm_head", None))
        if type(module) in (nn.Linear, nn.Embedding) and module not in ours:
            nn.init.normal_(module.get_parameter("weight"), std=0.02)

    def _untie_if_different(self, state: dict[str, Tensor]) -> None:
        """PEFT can train one of two tied matrices alone, and then both must be stored."""
        if self.config.tie_word_embeddings and WORDS in state and OUTPUT in state:
            words, output = state[WORDS], state[OUTPUT]
            self.config.tie_word_embeddings = words.data_ptr() == output.data_ptr() or words.equal(output.to(words))

    def _decode(
        self,
        input_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        use_cache: bool | None,
        output_hidden_states: bool | None,
        others: dict[str, Any],
    ) -> Decoded:
        """Run everything up to the final norm. As elsewhere in transformers, the mask covers the cached tokens too."""
        if others.get("output_attentions"):
            raise UsageError("A blockport model does not take output_attentions. Call it without that argument.")
        cache = others.get("past_key_values") if others.get("cache") is None else others["cache"]
        if cache is not None and not isinstance(cache, BlockportCache):
            raise UsageError(
                f"A blockport model keeps its own kind of cache, found a {type(cache).__name__}. "
                "Pass the cache that it returned, or none."
            )
        checkpointed = self.gradient_checkpointing and self.training and torch.is_grad_enabled() and cache is None
        cache = BlockportCache() if cache is None and use_cache and not checkpointed else cache
        ids = _token_grid(input_ids, inputs_embeds, self.config.hidden_size)
        mask = None if attention_mask is None else attention_mask[:, -ids.size(-1) :]
        context = _with_packing(Context.start(ids, self._model[0].backend, mask, cache), position_ids, ids, cache)
        images = Images(others.get("pixel_values"), others.get("image_sizes"))
        if images.pixel_values is not None and input_ids is None:
            raise UsageError("Images go where input_ids has the image token. Pass input_ids, and no inputs_embeds.")
        ids, features = encode_images(getattr(self, "vision_encoder", None), images, ids, context)
        if inputs_embeds is None:
            inputs_embeds = self.embed_tokens(checked_ids(ids, self.config.vocab_size, context))
        context = replace(context, embeddings=self.embeddings(inputs_embeds, context, features))

        blocks: list[Callable[[Tensor, Context], Tensor]] = [self.get_submodule(path) for path in self._block_paths]
        if checkpointed:
            blocks = [partial(self._run_checkpointed, block) for block in blocks]
        every = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        *earlier, last = deque(run_decoder(blocks, context, cache), maxlen=None if every else 1)
        if cache is not None:
            cache.seen += ids.size(1)
        hidden = self.final_norm(last)
        return Decoded(hidden, (*earlier, hidden) if every else None, cache, context)

    def _run_checkpointed(self, block: Callable[[Tensor, Context], Tensor], hidden: Tensor, context: Context) -> Tensor:
        def run(hidden: Tensor, embeddings: Tensor) -> Tensor:
            return block(hidden, replace(context, embeddings=embeddings))

        # A reentrant checkpoint passes gradients only to the tensors among its arguments, and computes none
        # unless one of those needs them, which under PEFT none does.
        hidden = hidden if hidden.requires_grad else hidden.detach().requires_grad_()
        return self._gradient_checkpointing_func(run, hidden, context.embeddings)


def _with_parameters(module: M, **parameters: Any) -> M:
    """Return a twin of the module that shares everything with it, except for these parameters."""
    twin = copy.copy(module)
    twin._parameters = {**module._parameters, **parameters}
    for name in parameters:
        vars(twin).pop(name, None)  # A plain attribute would hide the parameter.
    return twin


def _accept_stored_names(model: BlockportPreTrainedModel, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """`Trainer` resumes by passing a checkpoint's tensors to `load_state_dict`."""
    for name, stored in model._stored_names().items():
        if prefix + stored in state:
            state[prefix + name] = state.pop(prefix + stored)
    if model._output_name == OUTPUT and model.config.tie_word_embeddings and prefix + WORDS in state:
        state.setdefault(prefix + OUTPUT, state[prefix + WORDS])


def _token_grid(input_ids: Tensor | None, inputs_embeds: Tensor | None, hidden_size: int) -> Tensor:
    """Return the ids, or zeros in the shape that they would have."""
    if inputs_embeds is None and input_ids is not None:
        return input_ids
    if inputs_embeds is None or input_ids is not None:
        raise UsageError("The model takes either input_ids or inputs_embeds. Pass exactly one of them.")
    if inputs_embeds.shape[2:] != (hidden_size,) or not inputs_embeds.is_floating_point():
        raise UsageError(
            f"inputs_embeds must be floats of shape [batch, time, {hidden_size}], found {inputs_embeds.dtype} of shape "
            f"{list(inputs_embeds.shape)}. Make them with model.get_input_embeddings()."
        )
    return inputs_embeds.new_zeros(inputs_embeds.shape[:2], dtype=torch.int64)


def _with_packing(context: Context, position_ids: Tensor | None, ids: Tensor, cache: object) -> Context:
    """Positions follow from the mask and the cache, so `position_ids` only tells where packed sequences begin."""
    if position_ids is None:
        return context
    tokens = torch.ones_like(ids, dtype=torch.bool) if context.mask is None else context.mask
    if (packing := Packing.find(position_ids, tokens)) is None:
        return context
    if cache is not None:
        raise UsageError("A cache holds one sequence in each row, but position_ids restart. Pass use_cache=False.")
    return replace(context, positions=packing.positions, packing=packing)
