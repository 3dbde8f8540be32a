"""This module holds the readers' options, and the types of option that several operations share."""

import datetime
import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    WrapValidator,
)
from pydantic_core import PydanticCustomError

from blockport.converters.io.documents import parse_document
from blockport.errors import ConfigError, UsageError

StrPath = str | os.PathLike[str]
Progress = Callable[[str, int, int], None]
"""This callback takes a stage, such as `writing`, how much of it is done, and its total. Any thread may call it."""

_DTYPE_ALIASES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "half": "float16", "float": "float32"}


def dtype_name(value: object) -> str:
    """Return the plain name of a type given as `bf16`, `bfloat16` or `torch.bfloat16`."""
    name = str(value).lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


StorageType = Annotated[Literal["float32", "bfloat16", "float16"], BeforeValidator(dtype_name)]

_SIZE = re.compile(r"\s*(\d+(_\d+)*|\d+\.0|\d*\.?\d+\s*[a-z]+)\s*", re.IGNORECASE)


def _read_size(value: object, parse: Callable[[object], ByteSize]) -> ByteSize:
    """Parse a size strictly. pydantic alone stops at the first unexpected character, and reads `1,5GB` as one byte."""
    if _SIZE.fullmatch(value) if isinstance(value, str) else not isinstance(value, bool):
        with suppress(ValidationError):
            return parse(value)
    raise PydanticCustomError(
        "byte_size", "Write a size above zero, such as 500MB or 1.5GB, with a dot for decimals and no other separator"
    )


Size = Annotated[ByteSize, WrapValidator(_read_size)]
"""A size is a whole number of bytes, or a number with a unit."""
PositiveSize = Annotated[ByteSize, Field(gt=0), WrapValidator(_read_size)]


def _read_config(value: object) -> object:
    """Take a config or its text, but never a path. Infinity gets transformers' spelling, since JSON has none."""
    if isinstance(value, str):
        try:
            value = parse_document(value, "its text") if value.strip() else None
        except ConfigError as error:
            raise PydanticCustomError("config", "{why}", {"why": str(error).rstrip(".")}) from None
    if not isinstance(value, Mapping):
        return value
    return json.loads(json.dumps(dict(value), default=str), parse_constant=lambda name: {"__float__": name})


_ADVICE = {
    "code_date": " Write the date as YYYY-MM-DD.",
    "gpus": " Give the number of GPUs that will train, such as 8.",
    "context_length": " Give a whole number of tokens, such as 4096.",
}


class RevisionOptions(BaseModel):
    """A revision of the zoo keeps these reader options beside its files."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    code_date: datetime.date | None = Field(
        default=None, description="The date of the Fast-LLM commit that wrote the source, for files that cannot tell."
    )

    def stated(self) -> dict[str, Any]:
        """Return the options that have a value, as keyword arguments."""
        return self.model_dump(exclude_none=True)

    @classmethod
    def parse(cls, **values: Any) -> Self:
        """Validate keyword arguments, of which None means the default."""
        try:
            return cls(**{name: value for name, value in values.items() if value is not None})
        except ValidationError as error:
            faults = ((str(each["loc"][0]), each["input"], each["msg"]) for each in error.errors())
            problems = (f"Invalid {name} {value!r:.200}: {why}.{_ADVICE.get(name, '')}" for name, value, why in faults)
            raise UsageError(" ".join(problems)) from None


class ReadOptions(RevisionOptions):
    """Every reader gets these options as one value. Each must default to None."""

    source_config: Annotated[dict[str, JsonValue] | None, BeforeValidator(_read_config)] = Field(
        default=None,
        exclude_if=lambda value: value is None,
        description="The content of a Hugging Face or native config, for weights that store no architecture.",
    )
    text_only: Annotated[bool | None, AfterValidator(lambda value: value or None)] = Field(
        default=None,
        exclude_if=lambda value: value is None,
        description="Take the language model out of a vision-language model, and leave the rest behind.",
    )


def read_options(*holders: object) -> ReadOptions:
    """Collect the reader options that these objects have as attributes. The first that has a value supplies it."""
    stated = ((name, getattr(each, name, None)) for each in reversed(holders) for name in ReadOptions.model_fields)
    return ReadOptions(**{name: value for name, value in stated if value is not None})
