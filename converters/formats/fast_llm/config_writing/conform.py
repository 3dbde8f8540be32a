"""This module cuts a native config down to the fields that a Fast-LLM version has, and lists the obstacles."""

from typing import Any

from blockport.converters.core.draft import Draft, Leaf
from blockport.converters.formats.fast_llm.versions.dialects import Dialect
from blockport.model.config import (
    AffineLinearConfig,
    LinearConfig,
    OptionalParameterConfig,
    ParameterConfig,
)
from blockport.model.config.base import Config, dotted

_HANDED_DOWN = ("add_linear_biases", "init_std")
_OPTIONAL_SECTIONS = (ParameterConfig, LinearConfig, AffineLinearConfig)
_FIELD_CHOICES = {
    "activation": {"gelu", "silu", "relu", "squared_relu", "identity"},
    "routing": {"aux_loss", "sinkhorn"},
}
_MISTAKABLE_TYPES = {
    "mamba": "a Mamba 1 (not the grouped Mamba 2 that 0.4's configs call `mamba`)",
    "ssd": "of type `ssd` (the Mamba-2 of Dao and Gu, not Fast-LLM's Mamba 2)",
}


class Conformer:
    """This walks a config beside its draft.

    Every architectural field is written out, because Fast-LLM's defaults have changed between versions. Training
    options and single biases are written only where they differ from what the target would choose.
    """

    def __init__(self, dialect: Dialect, more_activations: tuple[str, ...] = ()) -> None:
        self.dialect = dialect
        self.obstacles: list[str] = []
        self._choices = {**_FIELD_CHOICES, "activation": {*_FIELD_CHOICES["activation"], *more_activations}}

    def visit(
        self, config: Config, usual: Any, draft: Draft, extras: Draft, path: tuple[str, ...] = (), biased: bool = False
    ) -> None:
        """`usual` is the same section with default training options, and `biased` the bias that a layer inherits."""
        fields = self.dialect.fields_of(config)
        if fields is None:
            kind = draft.get("type")
            what = _MISTAKABLE_TYPES.get(str(kind), f"of type `{kind}`")
            self.obstacles.append(f"{_place(path)} is {what}, which {self.dialect.name} lacks")
            return
        if "add_linear_biases" in type(config).model_fields:
            biased = "add_linear_biases" in fields and bool(getattr(config, "add_linear_biases", False))
        for key, value in config:
            default: Any = getattr(usual, key, None)
            if key not in fields:
                self._lacking(config, key, default, draft, path)
            elif value is None or (key in config.training_fields() and key != "chunk_size" and value == default):
                self._omit(draft, key)
            elif key == "initialization":
                self._initialization(value, draft, path)
            elif isinstance(value, Config):
                inherited = biased and (key == "bias" or not isinstance(value, OptionalParameterConfig))
                self.visit(value, default, draft.child(key), extras.child(key), (*path, key), inherited)
                if isinstance(value, _OPTIONAL_SECTIONS) and not draft.child(key).tree:
                    draft.pop(key)
            elif key in ("blocks", "mixers"):
                for name, child in value.items():
                    views = draft.child(key).child(name), extras.child(key).child(name)
                    self.visit(child, default[name], *views, (*path, key, name), biased)
            elif key == "enabled" and value == biased:
                self._omit(draft, key)
            elif key in self._choices and value not in self._choices[key]:
                self.obstacles.append(f"{_place(path)} has {key} `{value}`, which {self.dialect.name} lacks")
        for key in [key for key in extras if key not in type(config).model_fields]:
            if key in fields:
                extras.move(key, key, draft)
            extras.drop(key, f"{self.dialect.name} has no such setting.")

    def _omit(self, draft: Draft, key: str) -> None:
        """What the source stated stays, since in a partial config it overrides the pretrained model."""
        if not draft.sources(key) or key == "initialization":
            draft.drop(key, "It is the default.")

    def _initialization(self, scheme: Config, draft: Draft, path: tuple[str, ...]) -> None:
        if self.dialect.fields_of(scheme) is None or getattr(scheme, "value", 0) < 0:
            self._lose(draft, "initialization", path)
        else:
            draft.drop([f"initialization.{key}" for key, value in scheme if value is None], "Unset.")

    def _lacking(self, config: Config, key: str, usual: Any, draft: Draft, path: tuple[str, ...]) -> None:
        value = getattr(config, key)
        if key == "a_layer" and (value.input_multiplier, value.output_multiplier) != (1, 1):
            self.obstacles.append(f"{_place((*path, key))} sets a multiplier, which {self.dialect.name} lacks")
        elif key in _HANDED_DOWN or key == "a_layer":
            draft.drop(key, "It is written out on each layer instead.")
        elif key in config.training_fields() and value != usual:
            self._lose(draft, key, path)
        elif key in config.training_fields() or _is_neutral(config, key):
            draft.drop(key, "It is the default.")
        else:
            node = draft.node(key)
            shown = f" ({node.value})" if isinstance(node, Leaf) else ""
            self.obstacles.append(f"{_place(path)} sets {key}{shown}, which {self.dialect.name} lacks")

    def _lose(self, draft: Draft, key: str, path: tuple[str, ...]) -> None:
        draft.log.warn(f"Dropped {dotted((*path, key))}, a training option that {self.dialect.name} cannot express.")
        draft.drop(key, f"{self.dialect.name} cannot express it.")


def _is_neutral(config: Config, key: str) -> bool:
    value = getattr(config, key)
    if isinstance(value, OptionalParameterConfig):
        return not value.enabled
    return bool(value == type(config).model_fields[key].default)


def _place(path: tuple[str, ...]) -> str:
    if path[:1] != ("blocks",):
        return f"the {dotted(path) or 'model'}"
    return f"block `{path[1]}`" + (f": its {dotted(path[2:])}" if path[2:] else "")
