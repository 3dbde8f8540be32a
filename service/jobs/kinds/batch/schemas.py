"""A batch's request and result have these shapes, in the API and in the database."""

import datetime
from collections import Counter
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, computed_field, model_validator

from blockport.converters.core.report import BatchItem
from blockport.converters.formats import registry
from blockport.service.http.problems import Problem
from blockport.service.jobs.engine.schemas import Result, Summary
from blockport.service.jobs.kinds.conversion.schemas import ConversionFields
from blockport.service.jobs.kinds.requests import Text, request_config

_MAX_PATTERNS = 1000


def _join(to: object) -> object:
    return ",".join(to) if isinstance(to, list) and all(isinstance(name, str) for name in to) else to


def _list_targets(schema: dict[str, Any]) -> None:
    one = {"type": schema.pop("type"), "enum": list(registry.targets())}
    schema["anyOf"] = [one, {"type": "string", "pattern": ","}, {"type": "array", "items": one, "minItems": 1}]


class BatchRequest(ConversionFields):
    model_config = request_config({"models": ["team/*"], "to": "fast-llm", "destination": "migrated"})

    to: Annotated[Text, BeforeValidator(_join)] = Field(
        description="The format to write. Of several, in a list or separated by commas, each checkpoint gets the first "
        "that fits.",
        json_schema_extra=_list_targets,
    )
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
    include_unfinished: bool = Field(default=False, description="Also steps that lack an `ok` file but are whole.")
    reference: Text | None = Field(
        default=None,
        description="The file name of each checkpoint's recorded logits, in its revision, or in or next to its folder. "
        "`{name}` stands for the model's or the folder's name. It implies `verify`.",
    )
    code_dates: dict[Text, datetime.date] = Field(
        default={}, max_length=_MAX_PATTERNS, description="By glob. The longest that matches wins over `code_date`."
    )

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.models is None) == (self.folder is None):
            raise ValueError("Give either `models` or `folder`")
        return self


class BatchEntry(BatchItem):
    job: str | None = Field(default=None, description="The id of its child job, unless there was nothing to try.")


class BatchResult(Result):
    items: list[BatchEntry]

    @computed_field(description="The number of items with each status.")  # type: ignore[prop-decorator]
    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(item.status for item in self.items))

    def problem(self) -> Problem | None:
        if not (failed := self.counts.get("failed")):
            return None
        detail = f"{failed} of {len(self.items)} checkpoints failed. Read each one's reason in the job's `result`."
        return Problem.named(422, "batch-incomplete", detail)

    def summary(self) -> Summary:
        counts = ", ".join(f"{count} {status}" for status, count in self.counts.items())
        return Summary([f"{counts}."], checkpoints=[(item, item.job) for item in self.items])
