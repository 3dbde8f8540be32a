"""Python, the command line and REST share these options of an edit."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, ByteSize, Field, JsonValue
from pydantic_core import PydanticCustomError

from blockport.converters.core.options import PositiveSize, ReadOptions, StorageType
from blockport.converters.operations.options import ConvertOptions
from blockport.model.config.model import MAX_BLOCKS

_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")


def _invalid(problem: str) -> PydanticCustomError:
    return PydanticCustomError("blocks", "{problem}", {"problem": problem})


def _numbers(value: object) -> list[int]:
    """Read `3,7-9`, a number, or a list of either."""
    items = value if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) else [value]
    numbers: set[int] = set()
    for part in (part for item in items for part in str(item).split(",")):
        match = _RANGE.fullmatch(part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < 2 * MAX_BLOCKS:
            raise _invalid("Count blocks from 0, and write their numbers and rising ranges as in 3,7-9")
        numbers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(numbers)


def _choices(value: object) -> dict[int, str]:
    """Read `1,3=gdn`, a list of such, or a mapping such as `{"1,3": "gdn"}`."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        pairs = [str(item).partition("=")[::2] for item in (value if isinstance(value, list | tuple) else [value])]
    choices: dict[int, str] = {}
    for blocks, mixer in pairs:
        if not isinstance(mixer, str) or not mixer.strip():
            raise _invalid("Name the blocks and then the mixer, as in 1,3=gdn")
        for block in _numbers(blocks):
            if choices.setdefault(block, mixer.strip()) != mixer.strip():
                raise _invalid(f"Block {block} is given two mixers. Give it one")
    return dict(sorted(choices.items()))


Blocks = Annotated[list[int], BeforeValidator(_numbers, json_schema_input_type=str | list[int])]
Choices = Annotated[dict[int, str], BeforeValidator(_choices, json_schema_input_type=str | dict[str, str])]


class EditOptions(ReadOptions):
    """Every block number counts the source's blocks from 0, whatever else the edit drops."""

    drop_blocks: Blocks = Field(default=[], description="The blocks to remove, such as `3,7-9`.")
    replace: Choices = Field(default={}, description="Blocks and the type of their new mixer: `1,3=mamba_2`.")
    select: Choices = Field(default={}, description="Stochastic blocks and the mixer that they keep: `0-5=gdn`.")
    vocab_size: int | None = Field(default=None, gt=0, lt=2**31, strict=True, description="Pad or trim to this size.")
    config: dict[str, JsonValue] | None = Field(default=None, description="The native config of the model to build.")
    derive: bool = Field(default=True, description="Start a new mixer from the attention that it replaces.")
    seed: int = Field(default=0, ge=0, lt=2**63, strict=True, description="The same seed gives the same new weights.")
    check: bool = Field(default=True, description="Compare the untouched blocks, and measure how far the logits moved.")
    to: str = Field(default="blockport", description="The format to write.")
    dtype: StorageType | None = Field(default=None, description="Cast the weights. By default no kept bit changes.")
    max_shard_size: PositiveSize = Field(
        default=ByteSize(5 * 10**9), description="The largest weight file, in bytes or with a unit: `2GB`."
    )
    device: str = Field(default="cpu", description="Where to run the check: `cpu`, `cuda` or `cuda:N`.")
    standalone: bool = Field(default=False, description=ConvertOptions.model_fields["standalone"].description)
    context_length: int | None = Field(
        default=None, gt=0, lt=2**31, description=ConvertOptions.model_fields["context_length"].description
    )

    @property
    def writing(self) -> ConvertOptions:
        """These options write the edited model."""
        shared: dict[str, Any] = {name: value for name, value in self if name in ConvertOptions.model_fields}
        return ConvertOptions.parse(**shared)
