"""This module reads `adapter_config.json`, and answers by PEFT's rules which modules it adapts and by what scale."""

import math
from typing import Annotated, Any, Self

import regex
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError

from blockport.converters.io.documents import read_document
from blockport.converters.io.source import Source
from blockport.errors import ConfigError

MERGE_WITH_PEFT = "Merge the adapter with PEFT's `merge_and_unload`, and convert the result."

_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "velora_config": "VeLoRA",
    "layer_replication": "replicated layers",
    "trainable_token_indices": "trainable tokens",
    "megatron_config": "Megatron's parallel layers",
}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
"""The other values of `init_lora_weights`, such as PiSSA's, also change the weights of the base model."""
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode", "peft_version"),
    *("lora_dropout", "runtime_config", "megatron_core", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    # The stored tensors show what these did, and PEFT takes `fan_in_fan_out` from the class of each layer.
    *("bias", "lora_bias", "modules_to_tie", "target_modules_to_tie", "fan_in_fan_out"),
}
_PATTERN_SECONDS = 2

_Rank = Annotated[int, Field(gt=0)]
_Alpha = Annotated[float, Field(allow_inf_nan=False)]


class LoraConfig(BaseModel):
    """The fields have the names and defaults of PEFT's class."""

    model_config = ConfigDict(frozen=True, strict=True, extra="ignore", defer_build=True)

    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, _Alpha] = {}
    target_modules: str | list[str] = []
    exclude_modules: str | list[str] = []
    target_parameters: list[str] = []
    layers_to_transform: int | list[int] = []
    layers_pattern: str | list[str] = []
    modules_to_save: list[str] = []
    ensure_weight_tying: bool = False
    _file: str = PrivateAttr("")

    @classmethod
    def read(cls, path: Source) -> Self:
        stated = {key: value for key, value in read_document(path).items() if value is not None}
        if variant := _variant(stated):
            raise ConfigError(f"{path}: {variant}. blockport merges only plain LoRA. {MERGE_WITH_PEFT}")
        try:
            config = cls.model_validate(stated)
        except ValidationError as error:
            fault = error.errors()[0]
            raise ConfigError(
                f"{path}: {fault['loc'][0]}: {fault['msg'].lower()}, found {fault['input']!r:.80}. "
                "Restore the file that PEFT wrote."
            ) from None
        config._file = str(path)
        return config

    def rank(self, name: str) -> int:
        return next((rank for key, rank in self.rank_pattern.items() if self._ends_with(key, name)), self.r)

    def scale(self, name: str) -> float:
        alphas = (alpha for key, alpha in self.alpha_pattern.items() if self._ends_with(key, name))
        return next(alphas, self.lora_alpha) / (math.sqrt(self.rank(name)) if self.use_rslora else self.rank(name))

    def adapts_module(self, name: str) -> bool:
        if self._lists(self.exclude_modules, name) or self.copies(name):
            return False
        if isinstance(self.target_modules, str):
            return self.target_modules.lower() == "all-linear" or self._lists(self.target_modules, name)
        return name in self.target_modules or (self._lists(self.target_modules, name) and self._in_a_chosen_layer(name))

    def adapts_parameter(self, name: str) -> bool:
        return self._lists(self.target_parameters, name)

    def copies(self, name: str) -> bool:
        """Tell whether this module is, or lies in, one of which PEFT trains a whole copy."""
        return any(self._match(rf"(.*\.)?(?:{each})(\..*)?", name) for each in self.modules_to_save)

    def _lists(self, entries: str | list[str], name: str) -> bool:
        """A string is a pattern for the whole name, and a list holds the ends of names."""
        if isinstance(entries, str):
            return bool(self._match(entries, name))
        return any(f".{name}".endswith(f".{entry}") for entry in entries)

    def _in_a_chosen_layer(self, name: str) -> bool:
        chosen = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        lists = [self.layers_pattern] if isinstance(self.layers_pattern, str) else self.layers_pattern
        starts = [rf"(?:.*?\.)??(?:{each})" for each in lists if each] or [r".*?\.[^.]*"]
        found = (match for start in starts if (match := self._match(rf"{start}\.(?P<layer>\d+)\..*", name)))
        return not chosen or next((int(match["layer"]) for match in found), None) in chosen

    def _ends_with(self, pattern: str, name: str) -> bool:
        return bool(self._match(rf"(.*\.)?({pattern})", name))

    def _match(self, pattern: str, name: str) -> Any:
        """The patterns come from the file, and Python's own `re` could take years over one."""
        try:
            return regex.fullmatch(pattern, name, timeout=_PATTERN_SECONDS)
        except (regex.error, TimeoutError, RecursionError) as error:
            raise ConfigError(
                f"{self._file}: the pattern {pattern!r:.200} cannot be matched: {error}. Correct it, or list the "
                "modules by name."
            ) from None


def _variant(stated: dict[str, Any]) -> str | None:
    """Say which setting makes this something other than plain LoRA. An unknown one may belong to a newer variant."""
    if (kind := stated.get("peft_type")) != "LORA":
        return f"peft_type: expected 'LORA', found {kind!r:.80}"
    if (start := stated.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        return f"init_lora_weights: found {start!r:.80}, with which PEFT changes the base model's weights too"
    known = {*LoraConfig.model_fields, *_WITHOUT_EFFECT, "peft_type", "init_lora_weights"}
    for key in (key for key, value in stated.items() if value and key not in known):
        what = f"the adapter uses {_VARIANTS[key]}" if key in _VARIANTS else "this setting is unknown"
        return f"{key:.80}: {what}"
    return None
