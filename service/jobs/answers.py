"""This module writes jobs as JSON, and streams the lists of their reports into it."""

from collections.abc import Iterator, Sequence

from pydantic_core import to_json

from blockport.service.http.paging import Page
from blockport.service.jobs.engine.schemas import JobState
from blockport.service.jobs.engine.store import JobStore
from blockport.service.jobs.schemas import Job
from blockport.service.storage.reports import spliced

_JOBS_AT_ONCE = 25


def jobs_json(store: JobStore, jobs: Sequence[JobState], *, summary: bool = False) -> Iterator[bytes]:
    """Yield the jobs, with commas between them. Only a few jobs' lists are in memory at a time."""
    for start in range(0, len(jobs), _JOBS_AT_ONCE):
        some = jobs[start : start + _JOBS_AT_ONCE]
        ended = [job.id for job in some if job.result or job.error]
        whole = store.with_report_lists(ended) if ended and not summary else {}
        for number, job in enumerate(some, start):
            yield b"," * (number > 0)
            yield from _job_json(*whole.get(job.id, (job, None)))


def page_json(store: JobStore, page: Page[JobState], *, summary: bool) -> Iterator[bytes]:
    yield b'{"items":['
    yield from jobs_json(store, page.items, summary=summary)
    yield b'],"next_cursor":%b}' % to_json(page.next_cursor)


def _job_json(job: JobState, lists: bytes | None) -> Iterator[bytes]:
    document = Job.model_validate(job).model_dump(mode="json", by_alias=True)
    return spliced(document, [((document["result"] or document["error"])["report"], lists)] if lists else [])
