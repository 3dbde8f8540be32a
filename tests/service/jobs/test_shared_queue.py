"""No owner's jobs can hold up, shut out or strand those of another."""

import contextlib
import threading
from queue import Queue

import pytest
from dbos import DBOS, DBOSClient

from blockport.errors import UnavailableError
from blockport.service.access.caller import LOCAL_USER
from blockport.service.infra.errors import QueueFullError
from blockport.service.infra.limits import Limits
from blockport.service.infra.presence import Presence
from blockport.service.jobs.engine import rows
from blockport.service.jobs.engine.queue import close, open_queue, withdraw
from blockport.service.jobs.engine.rows import Submission
from blockport.service.jobs.engine.store import JobStore
from blockport.service.jobs.kinds.conversion.schemas import ConversionRequest
from blockport.service.jobs.kinds.registry import KINDS
from support.service.backing import PATIENCE


def url_of(database):
    return database.engine.url.render_as_string(hide_password=False)


def waiting_tickets(database):
    """The ids of the jobs that DBOS has yet to deliver."""
    client = DBOSClient(system_database_url=url_of(database))
    try:
        found = client.list_workflows(status="ENQUEUED", load_input=False, load_output=False)
    finally:
        client.destroy()
    return {each.workflow_id.partition(".")[0] for each in found}


@pytest.fixture
def store(new_server):
    with new_server().database() as database:
        DBOS.migrate(url_of(database))
        yield JobStore(database, KINDS)


def submission(owner, device="cpu"):
    request = ConversionRequest(
        source="team/old", destination=f"{owner}/new", to="fast-llm", verify=device != "cpu", device=device
    )
    return Submission(request, inputs=[], writes=[owner])


def submit(store, owner, device="cpu", kind="conversion"):
    return store.create(LOCAL_USER, KINDS[kind], submission(owner, device)).id


@contextlib.contextmanager
def delivering(store, slots):
    """Yields a function that waits for the next job to start, and returns its id and a function that ends it."""
    started, closing = Queue(), threading.Event()
    endings = []

    def work(job_id, ticket):
        claim = store.claim(job_id, ticket, "worker")
        endings.append(ending := threading.Event())
        started.put((job_id, ending.set))
        if not closing.is_set():
            ending.wait(PATIENCE)
        claim.fail(UnavailableError("It has had its turn."))

    with open_queue(store.database, Presence(store.database), slots, work):
        try:
            yield lambda: started.get(timeout=PATIENCE)
        finally:
            closing.set()
            for each in endings:
                each.set()
            close(PATIENCE)


@pytest.mark.slow
def test_owners_with_a_backlog_take_turns_however_late_they_come(store):
    early = [submit(store, "early") for _ in range(20)]
    with delivering(store, {"cpu": 1}) as next_job:
        for _ in range(3):
            next_job()[1]()
        _, end = next_job()
        late = [submit(store, "late") for _ in range(20)]
        order = []
        for _ in range(4):
            end()
            job_id, end = next_job()
            order.append(job_id)

    assert order == [late[0], early[4], late[1], early[5]]


@pytest.mark.slow
def test_a_stream_of_newcomers_does_not_starve_a_backlog(store):
    backlog = [submit(store, "patient") for _ in range(2)]
    with delivering(store, {"cpu": 1}) as next_job:
        order = []
        for number in range(3):
            job_id, end = next_job()
            order.append(job_id)
            submit(store, f"newcomer-{number}")
            end()

    assert order[::2] == backlog


@pytest.mark.slow
def test_one_owners_batches_leave_slots_for_the_others(store):
    for _ in range(20):
        submit(store, "flood", kind="batch")
    with delivering(store, {"batches": 17}) as next_job:
        for _ in range(16):
            next_job()
        other = submit(store, "other", kind="batch")

        assert next_job()[0] == other


@pytest.mark.slow
def test_a_ticket_is_delivered_again_if_its_run_could_not_be_recorded(store, caplog):
    job_id, claims = submit(store, "team"), Queue()

    def work(job_id, ticket):
        claims.put(store.claim(job_id, ticket, "worker"))
        if claims.unfinished_tasks == 1:
            raise UnavailableError("The database does not answer.")

    with open_queue(store.database, Presence(store.database), {"cpu": 1}, work):
        first, second = (claims.get(timeout=PATIENCE) for _ in range(2))
        close(PATIENCE)

    assert (first.job.id, second.job.id) == (job_id, job_id)
    assert first.run != second.run
    assert "Traceback" not in caplog.text


@pytest.mark.slow
def test_a_ticket_that_is_withdrawn_as_it_is_delivered_logs_no_traceback(store, caplog):
    submit(store, "team")
    delivered, withdrawn = Queue(), threading.Event()

    def work(_, ticket):
        delivered.put(ticket)
        withdrawn.wait(PATIENCE)

    with open_queue(store.database, Presence(store.database), {"cpu": 1}, work):
        withdraw([delivered.get(timeout=PATIENCE)])
        withdrawn.set()
        close(PATIENCE)

    assert "Traceback" not in caplog.text


@pytest.mark.slow
def test_a_job_goes_ahead_of_a_flood_whose_cancelled_jobs_leave_the_queue(server, owner):
    server.upload_folder(f"{owner}/old")
    first, child = server.start_frozen(f"{owner}/old", f"{owner}/first")
    flood = [server.convert(f"{owner}/old", f"{owner}/{n}", max_shard_size=10**8 + n).json()["id"] for n in range(6)]
    other = server.convert(f"{owner}/old", f"{owner}-other/new", to="blockport").json()["id"]

    for job_id in flood[1:]:
        server.http.post(f"/v1/jobs/{job_id}/cancel")

    with server.database() as database:
        assert waiting_tickets(database) & {*flood, other} == {flood[0], other}
    child.resume()
    starts = [server.finished(job_id)["started_at"] for job_id in (first, other, flood[0])]
    assert starts == sorted(starts)


def test_jobs_that_wait_for_a_gpu_fill_only_their_owners_gpu_queue(store):
    store = JobStore(store.database, KINDS, Limits(max_queued_jobs=2))
    accepted = {submit(store, "flood", "cuda") for _ in range(2)}

    with pytest.raises(QueueFullError, match="2 queued jobs of one owner"):
        submit(store, "flood", "cuda")

    accepted |= {submit(store, "flood"), submit(store, "other"), submit(store, "other", "cuda")}
    # No server ran, so each ticket was committed with its job, and the refused one was not.
    assert waiting_tickets(store.database) == accepted


@pytest.mark.slow
def test_a_job_without_a_ticket_is_found_behind_any_number_that_wait_for_a_gpu(start_server):
    """The release left a job so if it was killed between recording and queueing it."""
    server = start_server()
    server.upload_folder("team/old")
    server.kill()
    jobs = [rows.new_row(KINDS["conversion"], submission("team", each)) for each in ["cuda"] * 505 + ["cpu"]]
    job_id = jobs[-1].id
    with server.database() as database, database.write() as session:
        for row in jobs:
            row.status = "queued"
        session.add_all(jobs)

    assert server.start().finished(job_id)["status"] == "succeeded"
