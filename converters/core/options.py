"""The options of a conversion, shared by Python, the command line and REST."""

import datetime
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, ValidationError, WrapValidator
from pydantic_core import PydanticCustomError

from blockport.errors import UsageError

StrPath = str | os.PathLike[str]
Progress = Callable[[str, int, int], None]
"""Takes a stage, such as `writing`, how much of it is done, and its total. Any thread may call it."""

Target = Literal[
    "blockport",
    "fast-llm",
    "fast-llm-0.3",
    "fast-llm-0.2-split",
    "fast-llm-resume",
    "hf",
    "hf:llama",
    "hf:mistral",
    "hf:qwen2",
    "hf:qwen3",
    "hf:mixtral",
    "hf:starcoder2",
    "hf:gpt2",
    "hf:mamba",
    "hf:falcon_mamba",
    "hf:mamba2",
    "hf:jamba",
    "hf:bamba",
    "hf:granitemoehybrid",
    "hf:nemotron_h",
    "hf:apriel_hybrid_ssm",
    "hf:apriel2_text",
]
TARGETS: tuple[Target, ...] = get_args(Target)

_DTYPE_ALIASES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "half": "float16", "float": "float32"}


def dtype_name(value: object) -> str:
    """The plain name of a type given as `bf16`, `bfloat16` or `torch.bfloat16`."""
    name = str(value).lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


StorageType = Annotated[Literal["float32", "bfloat16", "float16"], BeforeValidator(dtype_name)]

_SIZE = re.compile(r"\s*(\d+(_\d+)*|\d+\.0|\d*\.?\d+\s*[a-z]+)\s*", re.IGNORECASE)


def _read_size(value: object, parse: Callable[[object], ByteSize]) -> ByteSize:
    """pydantic stops at the first character that it does not expect, and so takes `1,5GB` for one byte."""
    if _SIZE.fullmatch(value) if isinstance(value, str) else not isinstance(value, bool):
        with suppress(ValidationError):
            return parse(value)
    raise PydanticCustomError(
        "byte_size", "Write a size above zero, such as 500MB or 1.5GB, with a dot for decimals and no other separator"
    )


Size = Annotated[ByteSize, WrapValidator(_read_size)]
"""A size is a whole number of bytes, or a number with a unit."""
PositiveSize = Annotated[ByteSize, Field(gt=0), WrapValidator(_read_size)]

_ADVICE = {
    "code_date": " Write the date as YYYY-MM-DD.",
    "context_length": " Give a whole number of tokens, such as 4096.",
}


class ReadOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    code_date: datetime.date | None = Field(
        default=None, description="The date of the Fast-LLM commit that wrote the source, for files that cannot tell."
    )

    @classmethod
    def parse(cls, **values: Any) -> Self:
        """Validate keyword arguments, of which None means the default."""
        try:
            return cls(**{name: value for name, value in values.items() if value is not None})
        except ValidationError as error:
            faults = ((str(each["loc"][0]), each["input"], each["msg"]) for each in error.errors())
            problems = (f"Invalid {name} {value!r}: {why}.{_ADVICE.get(name, '')}" for name, value, why in faults)
            raise UsageError(" ".join(problems)) from None


class MigrateOptions(ReadOptions):
    to: Literal["blockport", "fast-llm", "fast-llm-0.3", "fast-llm-0.2-split"] = Field(
        description="The spelling to write."
    )


class ConvertOptions(ReadOptions):
    to: Target = Field(description="The format to write.")
    verify: bool = Field(default=False, description="Compare the logits of source and output before publishing.")
    dtype: StorageType | None = Field(default=None, description="Cast the weights. By default no bit changes.")
    max_shard_size: PositiveSize = Field(
        default=ByteSize(5 * 10**9), description="The largest weight file, in bytes or with a unit: `2GB`."
    )
    device: str = Field(default="cpu", description="Where to verify: `cpu`, `cuda` or `cuda:N`.")
    context_length: int | None = Field(
        default=None, gt=0, lt=2**31, description="The longest sequence that the model is for, which Fast-LLM omits."
    )
    keep_optimizer: bool = Field(default=False, description="Carry Adam moments and the step count.")
