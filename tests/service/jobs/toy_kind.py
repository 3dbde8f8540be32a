"""This kind of job counts the files of a revision. It is all that a package needs to write to add a kind."""

from functools import partial

from pydantic import BaseModel

from blockport.service.jobs.engine.kind import JobKind
from blockport.service.jobs.engine.rows import Submission
from blockport.service.jobs.engine.schemas import Result
from blockport.service.jobs.engine.tallies import tally
from blockport.service.jobs.kinds.planning import readable
from blockport.service.zoo.names import parse_reference


class FileCountRequest(BaseModel):
    source: str


class FileCountResult(Result):
    files: int


def plan(zoo, settings, caller, request):
    source = readable(zoo, caller, request.source).reference
    return Submission(FileCountRequest(source=source), inputs=[source], writes=[])


def count(paths, parent):
    return len(paths)


def run(run, request):
    revision = run.zoo.revision(*parse_reference(request.source))
    files = run.in_child(partial(count, [file.path for file in revision.files]))

    def publish(session):
        tally(session, "counted_files", amount=files)
        return FileCountResult(files=files)

    return publish


FILE_COUNT = JobKind(
    name="file-count",
    route="/file-counts",
    description="Count the files of a revision.",
    request=FileCountRequest,
    result=FileCountResult,
    plan=plan,
    run=run,
    counters={"counted_files": ("Files that jobs have counted.", [])},
)
