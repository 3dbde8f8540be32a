"""What each kind of job is asked to do. Requests are stored in these shapes too."""

import datetime
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from blockport.converters.core.options import ConvertOptions, ReadOptions
from blockport.service.zoo.schemas import MAX_MESSAGE

_MAX_PATTERNS = 1000
_PRINTABLE = r"^[^\x00-\x1f]*$"

Text = Annotated[str, Field(min_length=1, max_length=4096, pattern=_PRINTABLE)]
Device = Annotated[
    str,
    Field(
        pattern=r"^(cpu|cuda(:[0-9]{1,3})?)$",
        description="Where to run the models: `cpu`, `cuda` or `cuda:N`. A job for CUDA waits for a GPU worker.",
    ),
]
Source = Annotated[str, Field(description="`owner/name`, or `owner/name@revision` with an id or a tag.")]
Destination = Annotated[str, Field(description="The `owner/name` of the model that gets the new revision.")]


def _body(example: dict[str, str | list[str]]) -> ConfigDict:
    # FastAPI warns about a body model that is built late.
    return ConfigDict(extra="forbid", defer_build=False, json_schema_extra={"examples": [example]})  # type: ignore[list-item]


class ConversionFields(ConvertOptions):
    verify: bool = Field(
        default=True,
        description="Compare the logits of source and output before publishing. "
        "If this is left out and the server has no torch, the job runs unverified and warns.",
    )
    tokenizer: str | None = Field(
        default=None, description="A model of the zoo, as `owner/name[@revision]`, whose tokenizer to add."
    )
    device: Device = "cpu"

    @property
    def options(self) -> ConvertOptions:
        return ConvertOptions(**{name: getattr(self, name) for name in ConvertOptions.model_fields})


class ConversionRequest(ConversionFields):
    model_config = _body({"source": "team/legacy", "to": "fast-llm", "destination": "team/current"})

    source: Source
    destination: Destination


class BatchRequest(ConversionFields):
    model_config = _body({"models": ["team/*"], "to": "fast-llm", "destination": "migrated"})

    models: list[Text] | None = Field(
        default=None,
        min_length=1,
        max_length=100_000,
        description="Each is `owner/name[@revision]`, or `owner/*` for all of an owner's.",
    )
    folder: Text | None = Field(default=None, description="An absolute path under one of BLOCKPORT_BATCH_ROOTS.")
    destination: str = Field(description="The owner that gets a model for each checkpoint.")
    suffix: str = Field(default="", max_length=32, description="Added to the name of each of those models.")
    include: list[Text] = Field(default=[], max_length=_MAX_PATTERNS, description="Only paths that match a glob.")
    exclude: list[Text] = Field(default=[], max_length=_MAX_PATTERNS, description="No paths that match a glob.")
    latest: bool = Field(default=False, description="Only the last finished step of each run in the folder.")
    code_dates: dict[Text, datetime.date] = Field(
        default={}, max_length=_MAX_PATTERNS, description="By glob. The longest that matches wins over `code_date`."
    )

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.models is None) == (self.folder is None):
            raise ValueError("Give either `models` or `folder`")
        return self


class ParityRequest(ReadOptions):
    model_config = _body({"source": "team/current", "other": "team/legacy"})

    source: Source
    other: str | None = Field(default=None, description="A revision to compare it with, named as `source` is.")
    reference: Text | None = Field(
        default=None,
        description="A safetensors file with `input_ids` and recorded `logits`: its path in the source's revision, "
        "or `owner/name[@revision]:path`.",
    )
    kernels: bool = Field(default=False, description="Compare each fast back end with the reference, and time it.")
    device: Device = "cpu"


class ImportRequest(ReadOptions):
    model_config = _body({"source": "hf://openai-community/gpt2", "destination": "team/gpt2"})

    source: str = Field(description="A model of the Hub: `owner/name[@revision]`, with or without `hf://`.")
    destination: Destination


class ExportRequest(BaseModel):
    model_config = _body({"source": "team/current", "destination": "hf://my-org/hybrid"})

    source: Source
    destination: str = Field(description="A model of the Hub: `owner/name[@branch]`, with or without `hf://`.")
    private: bool = Field(
        default=True, description="Create the model as private, and refuse one that is public already."
    )
    message: Text | None = Field(default=None, max_length=MAX_MESSAGE, description="Of the commit.")
