"""This module gives the trainer's `args` and Megatron-Bridge's run config one spelling: that of `TransformerConfig`."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from blockport.converters.containers.pytorch.pickles import describe
from blockport.converters.core.draft import CORRECT_IT, UNSUPPORTED, Leaf
from blockport.converters.core.log import ConversionLog
from blockport.converters.io.documents import read_document
from blockport.converters.io.source import Source
from blockport.errors import ConfigError

T = TypeVar("T")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a name"}
_LONGEST = 4096

_IN_ARGS = {
    "layernorm_epsilon": "norm_epsilon",
    "layernorm_zero_centered_gamma": "apply_layernorm_1p",
    "hybrid_layer_pattern": "hybrid_override_pattern",
    "num_moe_experts": "num_experts",
    "gated_linear_unit": "swiglu",
    "rope_scaling": "use_rope_scaling",
    "bias_activation_fusion": "bias_gelu_fusion",
    "yarn_rotary_scaling_factor": "rotary_scaling_factor",
    "yarn_mscale": "mscale",
    "yarn_mscale_all_dim": "mscale_all_dim",
}
_IN_BRIDGE = {"hybrid_layer_pattern": "hybrid_override_pattern", "max_position_embeddings": "seq_length"}

# Any other provider or layer spec may run code of its own, whose mathematics the config does not show.
_PROVIDERS = re.compile(
    r"(GPT|Mamba|Hybrid|MLA|Llama(2|3|31|32)?|CodeLlama|Mistral(Small3)?|Qwen(2|25|3|3MoE|3Next)|Nemotron(3|4|H|3?Nano)?"
    r"|NVIDIAMamba(Hybrid)?|DeepSeek(V2|V2Lite|V3)?|Moonlight|KimiK2|GLM(MoE|45|45Air))"
    r"(ModelConfig|(Model)?Provider([0-9]\w*)?)"
)
_LAYER_SPECS = re.compile(
    r"(default|transformer_engine|local)_layer_spec|get_gpt_(decoder_block|layer_local|layer_with_transformer_engine)_spec"
    r"|get_transformer_block_with_experimental_attention_variant_spec"
    r"|(get_default_|transformer_engine_)?(mamba|hybrid)_(inference_)?stack_spec"
)


class Settings:
    """Each value is checked when it is asked for, since a pickle can hold anything under any name."""

    def __init__(self, values: Mapping[Any, Any], log: ConversionLog, provider: str | None = None) -> None:
        self.log = log
        self.provider = provider
        """This is the name of Bridge's class for the model. The trainer's `args` have none."""
        self._values = values
        self._other_names = _IN_BRIDGE if provider else _IN_ARGS

    def __contains__(self, name: str) -> bool:
        return self.key(name) in self._values

    def key(self, name: str) -> str:
        """Return the source's own name for a setting."""
        other = self._other_names.get(name)
        return other if other and self._values.get(name) is None and other in self._values else name

    def raw(self, name: str) -> object:
        return self._values.get(self.key(name))

    def optional(self, name: str, kind: type[T]) -> T | None:
        if (value := self.raw(name)) is None:
            return None
        if not _is_plain(value) or not (type(value) is kind or (kind is float and type(value) is int)):
            raise self.refuse(name, f"expected {_KINDS[kind]}, found {_shown(value)}", CORRECT_IT)
        checked: T = kind(value)  # type: ignore[call-arg]
        return checked

    def get(self, name: str, default: T) -> T:
        value = self.optional(name, type(default))
        return default if value is None else value

    def flag(self, name: str) -> bool:
        return self.get(name, False)

    def count(self, name: str, default: int | None = None, most: int = 2**31 - 1) -> int:
        value = self.optional(name, int)
        if (value := default if value is None else value) is None or not 0 < value <= most:
            raise self.refuse(name, f"expected a number from 1 to {most:,}, found {value}", CORRECT_IT)
        return value

    def numbers(self, name: str, length: int) -> list[int]:
        values = self.raw(name)
        if not isinstance(values, list | tuple) or len(values) != length or not all(map(_is_whole, values)):
            raise self.refuse(name, f"expected a list of {length} whole numbers, found {_shown(values)}", CORRECT_IT)
        return list(values)

    def target(self, name: str) -> str | None:
        """Return the last part of the name of a function that Bridge refers to. It is never imported."""
        match self.raw(name):
            case None:
                return None
            case {"_target_": str(path)} | str(path):
                return path.rpartition(".")[2][:200]
        raise self.refuse(name, "expected the name of a function, found something else", CORRECT_IT)

    def leaf(self, value: object, *names: str, reason: str | None = None) -> Leaf:
        """Return a native value that the report traces back to these settings."""
        return Leaf(value, self.sources(*names), reason)

    def take(self, name: str, default: object) -> Leaf:
        return self.leaf(self.get(name, default), name)

    def size(self, name: str, default: int | None = None) -> Leaf:
        return self.leaf(self.count(name, default), name)

    def sources(self, *names: str) -> tuple[str, ...]:
        stated = {self.key(name): value for name in names if (value := self.raw(name)) is not None}
        self.log.source.update({key: value if _is_plain(value) else _shown(value) for key, value in stated.items()})
        return tuple(stated)

    def require(self, name: str, *allowed: object, lacks: str) -> None:
        """Refuse a setting that has none of the allowed values. `lacks` names what blockport's model does not have."""
        value = self.raw(name)
        if value is not None and not (_is_plain(value) and value in allowed):
            raise self.refuse(name, f"it is {_shown(value)}, but blockport's model has no {lacks}")

    def refuse(self, name: str, problem: str, remedy: str = UNSUPPORTED) -> ConfigError:
        return ConfigError(f"{self.log.name}: {self.key(name)}: {problem}. {remedy}.")


def from_args(values: Mapping[Any, Any], where: Source) -> Settings:
    settings = Settings(values, ConversionLog(f"{where} (args)"))
    match settings.raw("spec"):
        case None | []:
            pass
        case [str(module), str(name)] if module.startswith("megatron.core.models.") and _LAYER_SPECS.fullmatch(name):
            pass
        case other:
            raise settings.refuse("spec", f"it is {_shown(other)}, a layer spec whose code blockport does not know")
    return settings


def from_run_config(path: Source) -> Settings:
    model = read_document(path).get("model")
    if not isinstance(model, dict) or not isinstance(target := model.get("_target_"), str):
        raise ConfigError(f"{path}: expected a section `model` with a `_target_`, found none. {CORRECT_IT}.")
    nested = model.get("transformer")
    values = {**(nested if isinstance(nested, dict) else {}), **model}
    settings = Settings(values, ConversionLog(str(path)), provider=target.rpartition(".")[2] or target)
    for name in ("_target_", "_builder_"):
        stated = settings.get(name, target)
        last = stated.rpartition(".")[2].replace("Builder", "Config")
        if not stated.startswith("megatron.") or not _PROVIDERS.fullmatch(last):
            raise settings.refuse(name, f"it is {stated!r:.200}, a class whose code blockport does not know")
    for name in ("transformer_layer_spec", "mamba_stack_spec", "hybrid_stack_spec"):
        if (spec := settings.target(name)) and not _LAYER_SPECS.fullmatch(spec):
            raise settings.refuse(name, f"it is {spec!r}, a layer spec whose code blockport does not know")
    return settings


def _is_whole(value: object) -> bool:
    return isinstance(value, int) and abs(value) < 2**63


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return len(value) <= _LONGEST and all(not isinstance(each, list | tuple) and _is_plain(each) for each in value)
    return _is_whole(value) or isinstance(value, float) or (isinstance(value, str) and len(value) <= _LONGEST)


def _shown(value: object) -> str:
    match value:
        case {"_target_": str(path)}:
            return f"{path!a:.200}"
    return f"{value!a:.200}" if value is None or _is_plain(value) else describe(value)
