"""This module works out what the pages show of a job, on its own page and in a list."""

from dataclasses import dataclass
from typing import Any, Self

from blockport.converters.core.report import CheckedReport
from blockport.service.access.caller import Caller
from blockport.service.jobs.engine.schemas import UNFINISHED, JobState, Summary, report_of
from blockport.service.jobs.schemas import Job
from blockport.service.web.filters import model_url, with_query

_PAGES = {"batch": "/batch", "import": "/import"}
_TABS = {"conversion": "convert", "edit": "edit", "parity-check": "verify", "export": "export", "diff": "compare"}


@dataclass(frozen=True)
class JobView:
    job: Job
    asked: dict[str, Any]
    """This is the job's request as plain data."""
    controllable: bool
    """The caller may cancel and retry the job."""

    @classmethod
    def of(cls, state: JobState, caller: Caller) -> Self:
        """A caller who sees a job reaches all its owners, so only the token's right decides on control."""
        job = Job.model_validate(state)
        asked = job.request.model_dump(mode="json")
        for_admins = job.kind == "export" or asked.get("folder") or str(asked.get("source")).startswith("/")
        return cls(job, asked, caller.right == "admin" or (caller.right == "write" and not for_admins))

    @property
    def live(self) -> bool:
        return self.job.status in UNFINISHED

    @property
    def summary(self) -> Summary:
        return self.job.result.summary() if self.job.result else Summary()

    @property
    def report(self) -> CheckedReport | None:
        """A conversion that failed a check published nothing, so its report is only in its error."""
        return report_of(self.job.result) or report_of(self.job.error)

    @property
    def warnings(self) -> list[str]:
        """These are the warnings of the job and of any report that it made."""
        report = getattr(self.job.result or self.job.error, "report", None)
        return list(dict.fromkeys([*self.job.warnings, *getattr(report, "warnings", ())]))

    @property
    def source(self) -> str:
        models = self.asked.get("models") or [None]
        return str(self.asked.get("source") or self.asked.get("first") or self.asked.get("folder") or models[0] or "")

    @property
    def is_about_a_revision(self) -> bool:
        """This is true if the job's source is a revision, among whose pages the job's form is."""
        return self.job.kind in _TABS and not self.source.startswith("/")

    @property
    def form_url(self) -> str | None:
        """This address offers the job's form again, filled in. A plugin's job or a folder's child has no form."""
        if self.job.kind in _PAGES:
            return with_query(_PAGES[self.job.kind], again=self.job.id)
        if not self.is_about_a_revision:
            return None
        model, _, revision = self.source.partition("@")
        query = {"other": self.asked["second"]} if self.job.kind == "diff" else {"again": self.job.id}
        return model_url(model, revision, _TABS[self.job.kind], **query)
