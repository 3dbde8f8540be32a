"""These types describe a job of any kind."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from blockport.converters.core.report import BatchItem, CheckedReport
from blockport.service.http.problems import Problem
from blockport.service.zoo.schemas import CREATOR_DESCRIPTION, RevisionLink

Queue = Literal["cpu", "gpu", "batches"]
PARENT_QUEUE: Queue = "batches"
"""The jobs of this queue only start child jobs and wait for them."""
Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
UNFINISHED: tuple[Status, ...] = ("queued", "running")


@dataclass(frozen=True)
class Summary:
    """A job's page shows this of the job's result."""

    lines: Sequence[str] = ()
    """A line that is a revision, `owner/name@id`, becomes a link."""
    revision: RevisionLink | None = None
    """The page offers this revision for download."""
    report_is_stored: bool = False
    """The job's report is the first of that revision's reports, and the page links to it there."""
    checkpoints: Sequence[tuple[BatchItem, str | None]] = ()
    """Each row of a table of checkpoints comes with the id of its child job, if it has one."""


class Result(BaseModel):
    """Each kind's result extends this class. A field `report` that holds a `CheckedReport` gets a report page."""

    report_lists: bytes | None = Field(default=None, exclude=True, repr=False)
    """If `report` is the summary of a packed report, these are its lists."""

    def problem(self) -> Problem | None:
        """Return the reason why the job counts as failed although it ran to its end, if there is one."""
        return None

    def summary(self) -> Summary:
        return Summary([f"{name}: {value}" for name, value in self.model_dump(mode="json").items()])


def report_of(outcome: Result | Problem | None) -> CheckedReport | None:
    """Return the report in a job's result or in its error, if there is one."""
    report = getattr(outcome, "report", None)
    return report if isinstance(report, CheckedReport) else None


class Progress(BaseModel):
    stage: str = Field(description="For a conversion: `writing`, then `verifying`. For a batch: `checkpoints`.")
    done: int = Field(description="Counts within the stage, up to `total`.")
    total: int


class JobState(BaseModel):
    """The engine knows a job in this form, in which the request and the result are plain JSON."""

    model_config = ConfigDict(from_attributes=True)

    id: str
    kind: str
    status: Status
    queue: Queue
    waiting_for: str | None = Field(default=None, description="Why it has not started, if not just for its turn.")
    worker: str | None = Field(default=None, description="The process that runs it or ran it last, as in the logs.")
    parent: str | None = Field(description="The id of the batch that it is part of.")
    attempt: int = Field(description="1, and one more for each retry.")
    created_at: datetime.datetime
    created_by: str | None = Field(default=None, description=CREATOR_DESCRIPTION)
    started_at: datetime.datetime | None
    finished_at: datetime.datetime | None
    request: Any
    warnings: list[str]
    progress: Progress | None
    result: Any
    error: Problem | None = Field(description="Once it has failed.")
