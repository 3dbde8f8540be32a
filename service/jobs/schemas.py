"""The API describes a job with this schema, which has a request and a result for each registered kind."""

from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, Field, ValidationInfo, field_validator

from blockport.service.jobs.engine.schemas import JobState, Result
from blockport.service.jobs.kinds.registry import KINDS

if TYPE_CHECKING:
    AnyKind = str
    AnyRequest = BaseModel
    AnyResult = Result
else:
    AnyKind = Literal[*KINDS]
    AnyRequest = reduce(or_, (kind.request for kind in KINDS.values()))
    AnyResult = reduce(or_, (kind.result for kind in KINDS.values()))


class Job(JobState):
    kind: AnyKind = Field(description="It decides the shapes of `request` and `result`.")
    request: AnyRequest = Field(description="With the source revision and every default filled in.")
    result: AnyResult | None = Field(
        description="Once it has succeeded. A batch or a parity check that ran to its end has one even if it failed."
    )

    @field_validator("request", "result", mode="before")
    @classmethod
    def _parse_for_kind(cls, value: object, info: ValidationInfo) -> object:
        if value is None or "kind" not in info.data:
            return value
        kind = KINDS[info.data["kind"]]
        return (kind.request if info.field_name == "request" else kind.result).model_validate(value)
