"""The job store handles races that are too narrow to bring about from outside a server."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from dbos import DBOS

from blockport.service.access.caller import LOCAL_USER
from blockport.service.jobs.engine.claim import MAX_CRASHES, ClaimLostError
from blockport.service.jobs.engine.rows import Submission
from blockport.service.jobs.engine.store import JobStore
from blockport.service.jobs.kinds.conversion.schemas import ConversionRequest
from blockport.service.jobs.kinds.registry import KINDS
from blockport.service.zoo.tables import ModelRow

REQUEST = ConversionRequest(source="team/old", destination="team/new", to="fast-llm")


@pytest.fixture
def store(new_server):
    with new_server().database() as database:
        DBOS.migrate(database.engine.url.render_as_string(hide_password=False))
        yield JobStore(database, KINDS)


def claim(store, worker="worker"):
    ((job_id, ticket),) = store.tickets("queued").items()
    return store.claim(job_id, ticket, worker)


@pytest.fixture
def job(store):
    return store.create(LOCAL_USER, KINDS["conversion"], Submission(REQUEST, inputs=[], writes=["team"]))


def must_not_publish(session):
    raise AssertionError("published")


def test_a_replaced_run_cannot_publish(store, job):
    stale = claim(store)
    store.take_back(job.id, "worker", "It died.")
    fresh = claim(store, "successor")

    with pytest.raises(ClaimLostError):
        stale.succeed(must_not_publish)
    assert not store.take_back(job.id, "worker", "Another process noticed too.")
    fresh.check()


def test_of_workers_that_get_the_same_ticket_one_runs_the_job(store, job):
    ticket = store.tickets("queued")[job.id]
    with ThreadPoolExecutor(8) as pool:
        claims = list(pool.map(lambda number: store.claim(job.id, ticket, str(number)), range(8)))

    assert len(list(filter(None, claims))) == 1


def test_a_cancelled_attempt_stays_over_after_a_retry(store, job):
    ticket = store.tickets("queued")[job.id]
    stale = claim(store)
    store.cancel(LOCAL_USER, job.id)
    store.retry(LOCAL_USER, job.id)

    assert store.claim(job.id, ticket, "worker") is None
    with pytest.raises(ClaimLostError):
        stale.succeed(must_not_publish)
    assert store.get(LOCAL_USER, job.id).status == "queued"


def test_a_publication_that_fails_halfway_leaves_no_rows(store, job):
    def publish(session):
        session.add(ModelRow(key="team/new", owner_key="team", id="team/new"))
        session.flush()
        raise OSError

    with pytest.raises(OSError):  # noqa: PT011
        claim(store).succeed(publish)

    with store.database.read() as session:
        assert session.query(ModelRow).count() == 0
    assert store.get(LOCAL_USER, job.id).status == "running"


def crash(store):
    job_id = claim(store).job.id
    store.take_back(job_id, "worker", "Its worker died.")
    return store.get(LOCAL_USER, job_id).status


def test_crashes_park_a_job_and_orderly_stops_do_not(store, job):
    for _ in range(2 * MAX_CRASHES):
        claim(store).release()

    assert [crash(store) for _ in range(MAX_CRASHES)] == ["queued", "queued", "failed"]
    error = store.get(LOCAL_USER, job.id).error
    assert (error.type, error.detail.endswith("Its worker died.")) == ("urn:blockport:worker-lost", True)
    store.retry(LOCAL_USER, job.id)
    assert crash(store) == "queued"
