"""A batch of any size holds the database's writer only briefly, and still has each child exactly once."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from dbos import DBOS
from sqlalchemy import Engine, event, select

from blockport.service.access.caller import LOCAL_USER
from blockport.service.infra.limits import Limits
from blockport.service.jobs.engine.rows import Submission
from blockport.service.jobs.engine.run import WorkerStoppingError
from blockport.service.jobs.engine.schemas import Result
from blockport.service.jobs.engine.store import JobStore
from blockport.service.jobs.engine.tables import JobRow
from blockport.service.jobs.kinds.batch.job import _CHILDREN_AT_ONCE, _create_children
from blockport.service.jobs.kinds.batch.schemas import BatchEntry, BatchRequest
from blockport.service.jobs.kinds.conversion.schemas import ConversionRequest
from blockport.service.jobs.kinds.registry import KINDS

COUNT = _CHILDREN_AT_ONCE + 10


@pytest.fixture
def store(new_server):
    with new_server().database() as database:
        DBOS.migrate(database.engine.url.render_as_string(hide_password=False))
        yield JobStore(database, KINDS)


@pytest.fixture
def batch(store):
    request = BatchRequest(models=["old/*"], destination="new", to="fast-llm")
    return store.create(LOCAL_USER, KINDS["batch"], Submission(request, inputs=[], writes=["new"])).id


def planned(number):
    """The first checkpoint has been converted before."""
    request = ConversionRequest(source=f"old/{number}", destination=f"new/{number}", to="fast-llm")
    child = Submission(request, inputs=[], writes=["new"], shortcut=None if number else lambda _: (Result(), []))
    return BatchEntry(path=request.source, status="ready"), child


def create_children(store, batch, check=lambda after: None):
    claim = store.claim(batch, f"{batch}.1.1", "worker")
    run = SimpleNamespace(claim=claim, check=check, settings=Limits())
    return _create_children(run, list(map(planned, range(COUNT))))


def children(store):
    with store.database.read() as session:
        query = select(JobRow.id, JobRow.status).where(JobRow.parent_serial.is_not(None)).order_by(JobRow.serial)
        return dict(session.execute(query).all())


@contextmanager
def statements():
    seen = []

    def note(_connection, _cursor, statement, *_):
        seen.append(statement)

    event.listen(Engine, "before_cursor_execute", note)
    try:
        yield seen
    finally:
        event.remove(Engine, "before_cursor_execute", note)


def test_a_batch_that_stopped_between_two_transactions_creates_only_the_rest(store, batch):
    def stop(after):
        if after:
            raise WorkerStoppingError

    with pytest.raises(WorkerStoppingError):
        create_children(store, batch, stop)
    assert len(children(store)) == _CHILDREN_AT_ONCE

    entries = create_children(store, batch)

    assert [entry.job for entry in entries] == list(children(store))
    assert [entry.status for entry in entries] == ["unchanged"] + ["ready"] * (COUNT - 1)
    assert len(store.tickets("queued")) == COUNT - 1


def test_cancelling_a_batch_takes_no_query_for_each_child(store, batch):
    create_children(store, batch)

    with statements() as seen:
        store.cancel(LOCAL_USER, batch)

    assert list(children(store).values()) == ["succeeded"] + ["cancelled"] * (COUNT - 1)
    assert len([each for each in seen if not each.startswith("INSERT INTO changes")]) < 20
