"""Jobs can be followed, cancelled and retried, and they survive the death of a process or of the server."""

import json
import signal
import socket

import pytest

from blockport.converters.io.processes.child import Supervisor
from blockport.converters.io.processes.fork_server import ForkServer
from blockport.service.infra.errors import WorkerLostError
from blockport.service.jobs.engine.store import JobStore
from blockport.service.jobs.kinds.registry import KINDS
from blockport.service.jobs.process.calls import call_in_child
from support.service.processes import is_gone


def test_cancel_kills_the_process_and_retry_finishes_the_job(server, owner, refusal):
    logged = len(server.log)
    server.upload_folder(f"{owner}/old")
    job_id, child = server.start_frozen(f"{owner}/old", f"{owner}/new")
    queued_id = server.convert(f"{owner}/old", f"{owner}/never").json()["id"]
    assert [job["id"] for job in server.http.get("/v1/jobs?status=running").json()["items"]] == [job_id]
    assert server.job(queued_id)["status"] == "queued"
    refusal(server.http.post(f"/v1/jobs/{job_id}/retry"), 409, "conflict")

    for each in (queued_id, job_id, job_id):
        assert server.http.post(f"/v1/jobs/{each}/cancel").json()["status"] == "cancelled"

    server.wait_for(lambda: is_gone(child) and not server.scratch)
    assert server.history(f"{owner}/new") == []

    assert server.http.post(f"/v1/jobs/{job_id}/retry").status_code == 202
    job = server.finished(job_id)
    assert (job["status"], job["attempt"]) == ("succeeded", 2)
    assert server.history(f"{owner}/new") == [job["result"]["revision"]]
    assert server.history(f"{owner}/never") == []
    refusal(server.http.post(f"/v1/jobs/{job_id}/cancel"), 409, "conflict")
    refusal(server.http.post(f"/v1/jobs/{job_id}/retry"), 409, "conflict")
    assert "Traceback" not in server.log[logged:]


def test_a_job_that_keeps_dying_is_parked_until_it_is_retried(server, owner):
    server.upload_folder(f"{owner}/old")
    job_id, child = server.start_frozen(f"{owner}/old", f"{owner}/new")

    for _ in range(2):
        server.arm()
        child.kill()
        child = server.frozen_child()
    child.kill()

    job = server.finished(job_id)
    assert (job["status"], job["error"]["type"]) == ("failed", "urn:blockport:worker-lost")
    assert "died 3 times" in job["error"]["detail"]
    assert "out of memory" in job["error"]["detail"]
    assert server.scratch == []
    assert server.http.post(f"/v1/jobs/{job_id}/retry").json()["error"] is None
    assert server.finished(job_id)["status"] == "succeeded"


@pytest.mark.slow
@pytest.mark.parametrize("verify", [False, True])
def test_jobs_go_on_after_the_process_that_forks_them_is_killed(server, owner, verify):
    server.upload_folder(f"{owner}/old")
    job_id, child = server.start_frozen(f"{owner}/old", f"{owner}/new", verify=verify)
    assert any("libtorch" in each.path for each in child.memory_maps()) == verify

    child.parent().kill()
    child.kill()

    assert server.finished(job_id)["result"]["report"]["verified"] == verify


def test_an_import_that_kills_the_forking_process_counts_as_a_crash(tmp_path, monkeypatch, closing):
    (tmp_path / "fatal.py").write_text("import os; os._exit(1)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(WorkerLostError, match="died as it started"):
        call_in_child(closing(ForkServer("fatal")), str, Supervisor())


def test_a_refusal_in_the_job_names_the_file_and_not_the_server(server, owner, example_files):
    # Only the values show that this cast overflows, so the request is accepted.
    metadata, (name, weights) = example_files
    server.upload(f"{owner}/old", [metadata, (name, weights[:-4] + b"\x00\x00\x00\x7f")])

    job = server.finished(server.convert(f"{owner}/old", f"{owner}/new", dtype="float16").json()["id"])

    assert (job["status"], job["result"]) == ("failed", None)
    assert "float16" in job["error"]["detail"]
    assert "scratch" not in job["error"]["detail"]
    assert server.history(f"{owner}/new") == []
    assert server.scratch == []


def test_events_follow_a_job_to_its_end(server, owner):
    server.upload_folder(f"{owner}/old")
    job_id, child = server.start_frozen(f"{owner}/old", f"{owner}/new")

    with server.http.stream("GET", f"/v1/jobs/{job_id}/events") as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        events = (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:"))
        assert next(events)["status"] == "running"
        child.resume()
        *_, last = events

    assert last["status"] == "succeeded"
    assert last == server.job(job_id)


@pytest.mark.parametrize(
    ("method", "route"), [("GET", ""), ("GET", "/events"), ("POST", "/cancel"), ("POST", "/retry")]
)
def test_an_unknown_job(server, refusal, method, route):
    assert "nothing" in refusal(server.http.request(method, f"/v1/jobs/nothing{route}"), 404, "not-found")


@pytest.mark.slow
def test_a_restart_after_kill_9_resumes_and_finishes_each_job_once(start_server):
    server = start_server(BLOCKPORT_CONCURRENT_JOBS="1")
    server.upload_folder("team/old")
    running_id, child = server.start_frozen("team/old", "team/running", shards=3, max_shard_size="20KB", verify=True)
    queued_id = server.convert("team/old", "team/queued", max_shard_size="20KB").json()["id"]

    server.kill()

    server.wait_for(lambda: is_gone(child))
    assert server.scratch
    server.start()
    jobs = [server.finished(job_id) for job_id in (running_id, queued_id)]
    assert [(job["status"], job["attempt"]) for job in jobs] == [("succeeded", 1)] * 2
    assert jobs[0]["result"]["report"]["verified"]
    assert "resumes after 3 finished shards" in server.log
    for job in jobs:
        assert server.history(job["result"]["model"]) == [job["result"]["revision"]]
    files = {name: server.files(f"team/{name}") for name in ("old", "running", "queued")}
    assert files["running"] == files["queued"]
    kept = {sha256 for listing in files.values() for sha256 in listing.values()}
    server.wait_for(lambda: not server.scratch and server.blobs <= kept)
    assert server.blobs == kept


def test_cancelling_frees_the_finished_shards(server, owner):
    server.upload_folder(f"{owner}/old")
    before = server.blobs
    job_id, _ = server.start_frozen(f"{owner}/old", f"{owner}/new", shards=2, max_shard_size="21KB", dtype="float16")
    assert len(server.blobs - before) >= 2

    server.http.post(f"/v1/jobs/{job_id}/cancel")

    assert (server.blobs, server.scratch) == (before, [])


@pytest.mark.slow
def test_a_large_batch_does_not_starve_a_single_conversion(server, owner):
    for number in range(4):
        server.upload_folder(f"{owner}/{number}")
    server.arm()
    body = {"models": [f"{owner}/*"], "destination": f"{owner}-new", "to": "fast-llm", "verify": False}
    batch_id = server.http.post("/v1/batches", json=body).json()["id"]
    child = server.frozen_child()
    single_id = server.convert(f"{owner}/0", f"{owner}/single", to="blockport").json()["id"]

    child.resume()

    single = server.finished(single_id)
    assert server.finished(batch_id)["status"] == "succeeded"
    children = server.http.get("/v1/jobs", params={"parent": batch_id}).json()["items"]
    assert sum(each["started_at"] < single["started_at"] for each in children) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "value"), [("SECONDS", "1"), ("MEMORY", "1MB")])
def test_a_job_past_a_limit_is_stopped_for_good(start_server, limit, value):
    server = start_server(**{f"BLOCKPORT_MAX_JOB_{limit}": value})
    server.upload_folder("team/old")

    server.arm()
    job = server.finished(server.convert("team/old", "team/new").json()["id"])

    assert (job["status"], job["error"]["type"]) == ("failed", "urn:blockport:job-limit")
    assert f"BLOCKPORT_MAX_JOB_{limit}" in job["error"]["detail"]
    assert server.log.count("The conversion started") == 1
    server.wait_for(lambda: not server.scratch)


def waiting(server):
    with server.database() as database:
        return list(JobStore(database, KINDS).tickets("queued"))


@pytest.mark.slow
def test_sigterm_lets_running_jobs_finish_and_starts_no_more(start_server):
    server = start_server(BLOCKPORT_CONCURRENT_JOBS="1")
    server.upload_folder("team/old")
    running_id, child = server.start_frozen("team/old", "team/running")
    queued_id = server.convert("team/old", "team/queued", to="blockport").json()["id"]

    # As a service manager does, to every process.
    for process in (server.process, child.parent(), child):
        process.send_signal(signal.SIGTERM)
    server.wait_for(lambda: "Waiting up to 60 s" in server.log)
    child.resume()

    assert server.process.wait(timeout=120) == 0
    assert [each["job_id"] for each in server.events if each["message"] == "The job succeeded"] == [running_id]
    assert waiting(server) == [queued_id]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "seconds"), [(signal.SIGTERM, "0.5"), (signal.SIGINT, "600")])
def test_a_job_that_cannot_be_waited_for_goes_back_in_the_queue(start_server, number, seconds):
    server = start_server(BLOCKPORT_DRAIN_SECONDS=seconds)
    server.upload_folder("team/old")
    job_id, child = server.start_frozen("team/old", "team/new")
    url = server.http.base_url

    with (
        socket.create_connection((url.host, url.port)) as upload,
        server.http.stream("GET", f"/v1/jobs/{job_id}/events"),
    ):
        before = len(server.scratch)
        upload.sendall(
            b"POST /v1/models/team/slow/revisions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n"
            b"Content-Type: multipart/form-data; boundary=x\r\n\r\n--x\r\n"
        )
        server.wait_for(lambda: len(server.scratch) > before)
        server.process.send_signal(number)
        assert server.process.wait(timeout=120) == 0

    assert is_gone(child)
    assert server.scratch == []
    assert waiting(server) == [job_id]
    assert {each["level"] for each in server.events} == {"INFO"}
    assert "Traceback" not in server.log
