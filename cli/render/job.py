"""This module renders a server's jobs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from blockport.cli.render.checks import render_verification
from blockport.cli.render.conversion import render_conversion
from blockport.cli.render.diff import render_diff
from blockport.cli.render.text import printable, remarks, table
from blockport.converters.core.display import some

if TYPE_CHECKING:
    from blockport import RemoteJob
    from blockport.service.jobs.engine.schemas import JobState

_INPUTS = ("source", "other", "first", "second", "folder")


def render_jobs(jobs: Sequence["JobState"]) -> str:
    rows = [
        (job.id, job.kind, job.status, f"{job.created_at.astimezone():%Y-%m-%d %H:%M}", _subject(job)) for job in jobs
    ]
    return table([("ID", "KIND", "STATUS", "CREATED", "MODELS"), *rows], "") if rows else "No job matches."


def _subject(job: "JobState") -> str:
    inputs = [*filter(None, map(job.request.get, _INPUTS)), *(job.request.get("models") or ())]
    names = some(str(each).partition("@")[0] for each in inputs)
    return " -> ".join(filter(None, [names, job.request.get("destination")]))


def render_job(job: "RemoteJob[Any]") -> str:
    """Render a job that has ended: its report or its summary, and then its status."""
    from blockport.converters.core.report import ConversionReport, ParityReport
    from blockport.converters.operations.diff.report import DiffReport

    result, error, warnings = job.result, job.state.error, job.state.warnings
    match report := getattr(result or error, "report", None):
        case ConversionReport():
            lines = [render_conversion(report)]
            warnings = [text for text in warnings if text not in report.warnings]
        case ParityReport():
            lines = [render_verification(report)]
        case DiffReport():
            lines = [render_diff(report, everything=False)]
        case _ if result is not None:
            summary = result.summary()
            rows = [(item.path, item.status, item.error or item.destination or "") for item, _ in summary.checkpoints]
            lines = [table(rows, "")] * bool(rows) + list(map(printable, summary.lines))
        case _:
            lines = []
    ending = f"Job {job.id} {'was cancelled' if job.status == 'cancelled' else job.status}."
    lines += [*remarks([], warnings), "", printable(f"{ending} {error.detail}" if error else ending)]
    return "\n".join(lines).lstrip("\n")
