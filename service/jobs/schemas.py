"""What the API says about jobs. Results are stored in these shapes too."""

import datetime
from collections import Counter
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, computed_field, field_validator

from blockport.converters.core.report import BatchItem, ConversionReport, ParityReport
from blockport.service.http.problems import Problem
from blockport.service.jobs.kinds.requests import (
    BatchRequest,
    ConversionRequest,
    ExportRequest,
    ImportRequest,
    ParityRequest,
)
from blockport.service.zoo.schemas import RevisionLink

Kind = Literal["conversion", "batch", "parity-check", "import", "export"]
Queue = Literal["cpu", "gpu", "batches"]
Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
UNFINISHED: tuple[Status, ...] = ("queued", "running")


class Result(BaseModel):
    def problem(self) -> Problem | None:
        """Why the job counts as failed, although it ran to its end."""
        return None


class ConversionResult(RevisionLink, Result):
    report: ConversionReport


class ParityResult(RevisionLink, Result):
    report: ParityReport

    def problem(self) -> Problem | None:
        for name, check in self.report.checks.items():
            if check.status == "failed":
                return Problem.named(422, "verification-failed", f"The {name} check failed. {check.detail}")
        for name in self.report.unfinished:
            detail = f"The {name} check could not be made. {self.report.checks[name].detail}"
            return Problem.named(422, "verification-failed", detail)
        return None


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


class ImportResult(RevisionLink, Result):
    source: str = Field(description="The commit that was fetched, as `hf://owner/name@commit`.")


class ExportResult(Result):
    destination: str = Field(description="The commit that holds the files, as `hf://owner/name@commit`.")
    removed: list[str] | None = Field(
        default=None,
        description="The old files that the commit removed, since they would shadow the new weights. "
        "Null if the release that ran the job did not record them.",
    )


_SHAPES: dict[str, dict[str | None, type[BaseModel]]] = {
    "conversion": {"request": ConversionRequest, "result": ConversionResult},
    "batch": {"request": BatchRequest, "result": BatchResult},
    "parity-check": {"request": ParityRequest, "result": ParityResult},
    "import": {"request": ImportRequest, "result": ImportResult},
    "export": {"request": ExportRequest, "result": ExportResult},
}


class Progress(BaseModel):
    stage: str = Field(description="For a conversion: `writing`, then `verifying`. For a batch: `checkpoints`.")
    done: int = Field(description="Counts within the stage, up to `total`.")
    total: int


class Job(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: str
    kind: Kind = Field(description="It decides the shapes of `request` and `result`.")
    status: Status
    queue: Queue
    waiting_for: str | None = Field(default=None, description="Why it has not started, if not just for its turn.")
    worker: str | None = Field(default=None, description="The process that runs it or ran it last, as in the logs.")
    parent: str | None = Field(description="The id of the batch that it is part of.")
    attempt: int = Field(description="1, and one more for each retry.")
    created_at: datetime.datetime
    started_at: datetime.datetime | None
    finished_at: datetime.datetime | None
    request: ConversionRequest | BatchRequest | ParityRequest | ImportRequest | ExportRequest = Field(
        description="With the source revision and every default filled in."
    )
    warnings: list[str]
    progress: Progress | None
    result: ConversionResult | BatchResult | ParityResult | ImportResult | ExportResult | None = Field(
        description="Once it has succeeded. A batch or a parity check that ran to its end has one even if it failed."
    )
    error: Problem | None = Field(description="Once it has failed.")

    @field_validator("request", "result", mode="before")
    @classmethod
    def _shaped_by_kind(cls, value: object, info: ValidationInfo) -> object:
        if value is None or "kind" not in info.data:
            return value
        return _SHAPES[info.data["kind"]][info.field_name].model_validate(value)
