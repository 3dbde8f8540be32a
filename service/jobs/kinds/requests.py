"""The requests of several kinds of job share these fields."""

from typing import Annotated

from pydantic import ConfigDict, Field

_PRINTABLE = r"^[^\x00-\x1f]*$"

Text = Annotated[str, Field(min_length=1, max_length=4096, pattern=_PRINTABLE)]
Device = Annotated[
    str,
    Field(
        pattern=r"^(cpu|cuda(:[0-9]{1,3})?)$",
        description="Where to run the models: `cpu`, `cuda` or `cuda:N`. A job for CUDA waits for a GPU worker.",
    ),
]
Recording = Annotated[
    Text | None,
    Field(
        description="A safetensors file with `input_ids` and the source's recorded `logits`: "
        "its path in the source's revision, or `owner/name[@revision]:path`."
    ),
]
Source = Annotated[str, Field(description="`owner/name`, or `owner/name@revision` with an id or a tag.")]
Destination = Annotated[str, Field(description="The `owner/name` of the model that gets the new revision.")]


def request_config(example: dict[str, str | list[str]]) -> ConfigDict:
    # FastAPI warns about a body model that is built late.
    return ConfigDict(extra="forbid", defer_build=False, json_schema_extra={"examples": [example]})  # type: ignore[list-item]
