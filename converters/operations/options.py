"""Python, the command line and REST share these options of a conversion."""

from typing import Any, Self

from pydantic import ByteSize, Field

from blockport.converters.core.options import PositiveSize, ReadOptions, StorageType
from blockport.converters.formats import registry
from blockport.converters.formats.standalone import check_standalone_target


def _list_targets(schema: dict[str, Any]) -> None:
    schema["enum"] = list(registry.targets())


class ConvertOptions(ReadOptions):
    # The type does not check the target, since a stored conversion stays readable after its plugin is removed.
    to: str = Field(description="The format to write.", json_schema_extra=_list_targets)
    verify: bool = Field(default=False, description="Compare the logits of source and output before publishing.")
    full_run: bool = Field(default=False, description="Verify by running every sublayer, even the identical ones.")
    dtype: StorageType | None = Field(default=None, description="Cast the weights. By default no bit changes.")
    max_shard_size: PositiveSize = Field(
        default=ByteSize(5 * 10**9), description="The largest weight file, in bytes or with a unit: `2GB`."
    )
    device: str = Field(default="cpu", description="Where to verify: `cpu`, `cuda` or `cuda:N`.")
    context_length: int | None = Field(
        default=None, gt=0, lt=2**31, description="The longest sequence that the model is for, if the source omits it."
    )
    keep_optimizer: bool = Field(default=False, description="Carry Adam moments and the step count.")
    standalone: bool = Field(
        default=False, description="For `hf` and `blockport`, add the code that transformers needs without blockport."
    )

    @classmethod
    def parse(cls, **values: Any) -> Self:
        options = super().parse(**values)
        registry.format_of(options.to)
        if options.standalone:
            check_standalone_target(options.to)
        return options
