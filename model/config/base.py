"""Every config class validates strictly, and its errors give the path of the key at fault."""

import difflib
from collections.abc import Iterable
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator
from pydantic_core import CoreSchema, ErrorDetails, PydanticCustomError, core_schema

from blockport.errors import ConfigError
from blockport.model.config.removed import REMOVED_KEYS

Size = Annotated[int, Field(gt=0, lt=2**31)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Probability = Annotated[float, Field(ge=0, le=1)]
Activation = Literal["gelu", "gelu_exact", "silu", "relu", "squared_relu", "sigmoid", "identity"]
"""As in Fast-LLM, `gelu` is the tanh approximation."""

T = TypeVar("T")
TrainingOnly = Annotated[T, "training only"]
"""This marks a field that does not change what a float32 model computes in evaluation. Conversions may drop it."""

KeyPath = tuple[str | int, ...]


class InvalidConfigError(ConfigError):
    """The error keeps each problem's path, so that a format's reader can restate it with that format's keys."""

    def __init__(self, problems: list[tuple[KeyPath, str]]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        return "; ".join(f"{dotted(path)}: {text}" if path else text for path, text in self.problems)


def omitted_while(default: T) -> T:
    """Give a field this default, and leave the field out of a stored config for as long as it has that value.

    Every option that is added to a released config class needs this, with a default that switches it off. Models
    that do not use the option are then stored as before, and older releases refuse only the models that do.
    """
    return Field(default=default, exclude_if=lambda value: value == default)


def dotted(path: Iterable[str | int]) -> str:
    return ".".join(map(str, path))


def nearest(name: str, candidates: Iterable[str]) -> str:
    return difflib.get_close_matches(name, list(candidates), n=1, cutoff=0)[0]


def reject(key: str | None, problem: str) -> PydanticCustomError:
    """Make the error for a validator to raise about one key, or about its whole section if `key` is None."""
    return PydanticCustomError("blockport", "{problem}", {"key": key, "problem": problem})


def require_multiple(config: "Config", name: str, divisor_name: str) -> None:
    value, divisor = getattr(config, name), getattr(config, divisor_name)
    if value is not None and divisor is not None and value % divisor:
        raise reject(name, f"{name} ({value}) must be a multiple of {divisor_name} ({divisor}); change either")


def require_at_most(config: "Config", name: str, limit_name: str) -> None:
    value, limit = getattr(config, name), getattr(config, limit_name)
    if value is not None and limit is not None and value > limit:
        raise reject(name, f"{name} ({value}) must not be above {limit_name} ({limit}); change either")


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, data: object, *, partial: bool = False) -> Self:
        """Validate plain data. `partial` skips `check`, for a config that takes some values from another file."""
        try:
            return cls.model_validate(data, context={"partial": partial})
        except ValidationError as error:
            raise InvalidConfigError([_problem(details) for details in error.errors()]) from None

    @classmethod
    @cache
    def training_fields(cls) -> frozenset[str]:
        """Name the fields that are marked `TrainingOnly`. Every other field is part of the architecture."""
        return frozenset(name for name, field in cls.model_fields.items() if "training only" in field.metadata)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def fill(self, **defaults: Any) -> Self:
        """Return a copy in which those of the named options that are None have the given values."""
        return self.replace(**{name: value for name, value in defaults.items() if getattr(self, name) is None})

    def check(self) -> None:
        """Raise `reject(...)` if the fields contradict each other. Unset options may still be None."""

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        if key in REMOVED_KEYS:
            return f"this is a Fast-LLM 0.2 key; use {REMOVED_KEYS[key]}, or run `blockport migrate-config` on the file"
        return f"unknown key; remove it, or use the nearest valid one, `{nearest(key, cls.model_fields)}`"

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        fields = cls.model_fields
        if isinstance(data, dict) and (unknown := [str(key) for key in data if key not in fields]):
            raise reject(unknown[0], cls.explain_unknown(unknown[0]))
        return data

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        if not (info.context or {}).get("partial"):
            self.check()
        return self


class Variant(Config):
    """The `type` key chooses among the subclasses of a direct subclass. Giving `type` a default registers one."""

    variants: ClassVar[dict[str, type["Variant"]]]
    built_in: ClassVar[dict[str, type["Variant"]]]
    """This keeps blockport's own classes, even those whose name in `variants` a user's class has taken."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        if Variant in cls.__bases__:
            cls.variants, cls.built_in = {}, {}
        elif "type" in cls.model_fields and isinstance(name := cls.model_fields["type"].default, str):
            if cls.__module__.startswith("blockport."):
                cls.built_in.setdefault(name, cls)
            holder = cls.variants.setdefault(name, cls)
            # A user's class must keep working when a later release gives its name to a built-in one.
            if holder is cls.built_in.get(name) and not issubclass(cls, holder):
                cls.variants[name] = cls

    @classmethod
    def variant_for(cls, name: str, keys: Iterable[str]) -> type["Variant"]:
        """Choose the class of this name. A user's class comes first, unless only the built-in one has these keys."""
        chosen = cls.variants[name]
        ours, stated = cls.built_in.get(name, chosen), set(keys)
        if ours is not chosen and stated <= ours.model_fields.keys() and not stated <= chosen.model_fields.keys():
            return ours
        return chosen

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        owners = [f"`{name}`" for name, variant in cls.variants.items() if key in variant.model_fields]
        if not owners:
            return super().explain_unknown(key)
        return (
            f"type `{cls.model_fields['type'].default}` has no `{key}`, which belongs to {' and '.join(owners)}; "
            f"remove it, or use the nearest valid key, `{nearest(key, cls.model_fields)}`"
        )


class ByType:
    """A field with this annotation takes any subclass, even a later one. `default` serves for a missing `type`."""

    def __init__(self, default: str | None = None) -> None:
        self.default = default

    def __get_pydantic_core_schema__(self, family: type[Variant], _handler: object) -> CoreSchema:
        def choose(value: Any, info: ValidationInfo) -> Variant:
            if isinstance(value, family):
                return value
            if not isinstance(value, dict):
                raise reject(None, f"expected a section with a `type`, found {value!r:.80}; write {{type: NAME}}")
            name = value.get("type", self.default)
            if not isinstance(name, str) or name not in family.variants:
                found = "none" if name is None else f"{name!r:.80}"
                raise reject("type", f"expected one of {', '.join(family.variants)}, found {found}; choose one")
            return family.variant_for(name, value).model_validate(value, context=info.context)

        placeholder = {"family": family.__name__, "default_type": self.default}
        return core_schema.with_info_plain_validator_function(
            choose, metadata={"pydantic_js_functions": [lambda *_: dict(placeholder)]}
        )


def _problem(details: ErrorDetails) -> tuple[KeyPath, str]:
    path = details["loc"]
    if details["type"] == "blockport":
        key = details["ctx"]["key"]
        return (path if key is None else (*path, key)), details["msg"]
    if details["type"] == "missing":
        return path, "this key is required; add it"
    expected = "should be a section of keys" if details["type"] == "model_type" else details["msg"]
    return path, f"{expected.removeprefix('Input ')}, found {details['input']!r:.80}; correct the value"
