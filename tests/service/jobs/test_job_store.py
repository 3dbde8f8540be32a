"""The job store handles races that are too narrow to bring about from outside a server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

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
        yield JobStore(database, KINDS)


def claim(store):
    (ticket,) = store.queued()
    return store.claim(ticket.job_id, ticket.attempt, ticket.turn, "worker")


@pytest.fixture
def job(store):
    return store.create(LOCAL_USER, KINDS["conversion"], Submission(REQUEST, inputs=[], writes=["team"]))


def must_not_publish(session):
    raise AssertionError("published")


def test_a_replaced_run_cannot_publish(store, job):
    stale = claim(store)
    store.take_back(job.id, stale.run, "It died.")
    fresh = claim(store)

    with pytest.raises(ClaimLostError):
        stale.succeed(must_not_publish)
    assert store.take_back(job.id, stale.run, "Another process noticed too.") is None
    fresh.check()


def test_of_workers_that_get_the_same_ticket_one_runs_the_job(store, job):
    with ThreadPoolExecutor(8) as pool:
        claims = list(pool.map(lambda number: store.claim(job.id, 1, 0, str(number)), range(8)))

    assert len(list(filter(None, claims))) == 1


def test_a_cancelled_attempt_stays_over_after_a_retry(store, job):
    stale = claim(store)
    store.cancel(LOCAL_USER, job.id)
    store.retry(LOCAL_USER, job.id)

    assert store.claim(job.id, 1, 0, "worker") is None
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


def test_crashes_park_a_job_and_orderly_stops_do_not(store, job):
    for _ in range(2 * MAX_CRASHES):
        claim(store).release()
    tickets = [store.take_back(job.id, claim(store).run, "Its worker died.") for _ in range(MAX_CRASHES)]

    assert [bool(ticket) for ticket in tickets] == [True, True, False]
    error = store.get(LOCAL_USER, job.id).error
    assert (error.type, error.detail.endswith("Its worker died.")) == ("urn:blockport:worker-lost", True)
    store.retry(LOCAL_USER, job.id)
    assert store.take_back(job.id, claim(store).run, "Its worker died.")


def test_a_job_that_was_recorded_but_never_queued_is_found(start_server):
    server = start_server()
    server.upload_folder("team/old")
    server.kill()
    with server.database() as database:
        submission = Submission(REQUEST.model_copy(update={"verify": False}), ["team/old"], ["team"])
        job = JobStore(database, KINDS).create(LOCAL_USER, KINDS["conversion"], submission)

    assert server.start().finished(job.id)["status"] == "succeeded"
