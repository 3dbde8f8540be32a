"""A batch starts a child job for each checkpoint, waits for the children, and collects their outcomes."""

from contextlib import suppress
from functools import partial

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from blockport.converters.operations.batch.targets import blame_target
from blockport.converters.operations.batch.task import evidence_of, outcome_of
from blockport.errors import UnavailableError, UsageError
from blockport.service.jobs.engine import rows
from blockport.service.jobs.engine.kind import JobKind
from blockport.service.jobs.engine.run import Publish, Run
from blockport.service.jobs.engine.schemas import PARENT_QUEUE, JobState
from blockport.service.jobs.engine.tables import JobRow
from blockport.service.jobs.kinds.batch.plan import Planned, plan_batch, plan_children
from blockport.service.jobs.kinds.batch.schemas import BatchEntry, BatchRequest, BatchResult
from blockport.service.jobs.kinds.conversion.job import CONVERSION
from blockport.service.jobs.kinds.conversion.schemas import ConversionResult
from blockport.service.jobs.kinds.planning import digest
from blockport.service.zoo.catalogue import find_newest
from blockport.service.zoo.names import ModelName
from blockport.service.zoo.tables import RevisionRow

_POLL_SECONDS = 0.25
_CHILDREN_AT_ONCE = 50
_PAUSE_SECONDS = 0.1


def _run(run: Run, request: BatchRequest) -> Publish:
    with run.claim.edit() as (_, row):
        stored = row.entries
    entries = _create_children(run, _plan(run, request)) if stored is None else [BatchEntry(**each) for each in stored]
    run.report("checkpoints", done := len(entries) - _count_unfinished(run), len(entries))
    while done < len(entries):
        run.check(after=_POLL_SECONDS)
        previous = done
        with suppress(UnavailableError):  # To fail here would cancel every child.
            done = len(entries) - _count_unfinished(run)
        if done != previous:
            run.report("checkpoints", max(done, 0), len(entries))
    with run.zoo.data.database.read() as session:
        result = BatchResult(items=list(map(partial(_outcome, session), entries)))
    return lambda _: result


def _plan(run: Run, request: BatchRequest) -> list[Planned]:
    planned, taken = list[Planned](), dict[str, str]()
    run.report("searching", 0, 0)
    for entry, child in plan_children(run.zoo, run.settings, request, run.job.warnings):
        run.check()
        output = child and child.request.model_dump()["destination"].lower()
        if output and (rival := taken.setdefault(output, entry.path)) != entry.path:
            error = f"Its output would be {output}, as that of {rival} is. Rename one of them."
            failure = {"status": "failed", "error": error, "error_type": "conflict"}
            planned.append((entry.model_copy(update=failure), None))
        else:
            planned.append((entry, child))
    if not planned:
        raise UsageError(f"No checkpoint under {request.folder} matches. Check `folder`, `include` and `exclude`.")
    return planned


def _create_children(run: Run, planned: list[Planned]) -> list[BatchEntry]:
    """Create and queue the child jobs, a few in each transaction, so that other writers need not wait for them all."""
    entries = list[BatchEntry]()
    for start in range(0, len(planned), _CHILDREN_AT_ONCE):
        run.check(after=_PAUSE_SECONDS if start else 0)
        with run.claim.edit() as (session, parent):
            some = planned[start : start + _CHILDREN_AT_ONCE]
            entries += [_ensure_child(run, session, parent, *each) for each in some]
    documents = [entry.model_dump(mode="json") for entry in entries]
    with run.claim.edit() as (_, parent):
        parent.entries = documents
    return entries


def _ensure_child(
    run: Run, session: Session, parent: JobRow, entry: BatchEntry, submission: rows.Submission | None
) -> BatchEntry:
    """A child's id follows from its checkpoint, so a run that takes over after a crash finds those that exist."""
    child_id = digest([parent.id, parent.attempt, entry.path])[:32]
    if row := session.scalar(select(JobRow).filter_by(id=child_id)):
        return BatchEntry(**row.entries[0]) if row.entries else entry.model_copy(update={"job": child_id})
    if submission is None:
        return entry
    row, entry = rows.new_row(CONVERSION, submission), entry.model_copy(update={"job": child_id})
    row.id, row.parent_serial = child_id, parent.serial
    output = ModelName.parse(submission.request.model_dump()["destination"])
    before = find_newest(session, output)
    if rows.take_shortcut(session, row, submission):
        # The newest revision is another if the output was copied from another model.
        replaced = before.reference if before and before is not find_newest(session, output) else None
        entry = entry.model_copy(update={"status": "unchanged", "replaced": replaced})
        row.entries = [entry.model_dump(mode="json")]
    else:
        rows.queue(session, row, run.settings)
    session.add(row)
    return entry


def _count_unfinished(run: Run) -> int:
    with run.zoo.data.database.read() as session:
        parent = session.scalars(select(JobRow.serial).filter_by(id=run.job.id)).one()
        return session.scalars(rows.unfinished_children(parent).with_only_columns(func.count())).one()


def _outcome(session: Session, entry: BatchEntry) -> BatchEntry:
    if entry.job is None:
        return entry
    child = JobState.model_validate(session.scalars(select(JobRow).filter_by(id=entry.job)).one())
    if child.result is None:
        error = child.error.detail if child.error else "Its job was cancelled. Submit the batch again to convert it."
        evidence = evidence_of(child.error.report if child.error else None)
        code = child.error.code if child.error else "cancelled"
        return blame_target(
            entry.model_copy(update={"status": "failed", "error": error, "error_type": code, **evidence})
        )
    result = ConversionResult.model_validate(child.result)
    outcome, unchanged = outcome_of(result.report), entry.status == "unchanged"
    return entry.model_copy(
        update={
            "status": "unchanged" if unchanged else "converted",
            "replaced": entry.replaced if unchanged else _predecessor(session, result.revision),
            "destination": result.reference,
            **outcome,
            "warnings": list(dict.fromkeys(entry.warnings + outcome["warnings"] + child.warnings)),
        }
    )


def _predecessor(session: Session, revision: str) -> str | None:
    """Return the revision that was the model's newest until this one came. It stays in the model's history."""
    if (row := session.scalar(select(RevisionRow).filter_by(id=revision))) is None:
        return None
    older = select(RevisionRow).filter_by(model_serial=row.model_serial).where(RevisionRow.serial < row.serial)
    found = session.scalar(older.order_by(RevisionRow.serial.desc()).limit(1))
    return found.reference if found else None


BATCH = JobKind(
    name="batch",
    route="/batches",
    description="Convert many models of the zoo, or every checkpoint in a folder of the server, "
    "each in a child job.\n\n"
    "One that fails does not stop the rest. A repeat skips what is finished and unchanged.",
    request=BatchRequest,
    result=BatchResult,
    plan=plan_batch,
    run=_run,
    queue=PARENT_QUEUE,
)
