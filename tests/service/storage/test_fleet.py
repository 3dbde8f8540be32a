"""Several processes on Postgres and a bucket, each with a disk of its own."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
from safetensors.torch import load_file

import blockport
from blockport.converters.core.report import REPORT_FILE
from blockport.errors import UnavailableError
from blockport.service.storage.bucket.client import SEGMENT_SIZE
from blockport.service.zoo.maintenance import retention
from support.checkpoints import fixtures
from support.service.backing import free_port
from support.service.processes import Server, is_gone

LLAMA = {
    "hidden_size": 1024,
    "embeddings": {"vocab_size": 2000},
    "add_linear_biases": False,
    "blocks": {
        "attention": {
            "mixer": {"type": "attention", "heads": 8, "rotary": {"type": "default"}},
            "mlp": {"intermediate_size": 1500, "gated": True},
            "normalization": {"type": "rms_norm"},
        }
    },
    "num_blocks": 1,
    "head": {"normalization": {"type": "rms_norm"}},
}


@pytest.fixture
def new_api(backing, closing, tmp_path):
    def new(name="api", **variables):
        return closing(Server(tmp_path / name, backing, arguments=backing.services["api"]["command"], **variables))

    return new


@pytest.fixture
def api(new_api):
    return new_api().start()


def test_processes_that_start_together_on_an_empty_database_share_one_zoo(new_api, closing, example_files):
    first = new_api("first")
    second = new_api("second", **first.variables | {"BLOCKPORT_DATA_DIR": str(first.folder / "other")})
    workers = [closing(first.worker(name)) for name in ("a", "b")]
    for process in [*(each.launch("--port", "0") for each in (first, second)), *(each.launch() for each in workers)]:
        process.wait()

    # One server takes the parts, and the other joins them.
    for _, content in example_files:
        (file,) = first.announce("team/old", content)
        first.send_parts(file["parts"], content)
        assert second.http.post(file["complete_url"]).status_code == 204
    assert second.commit("team/old", example_files).status_code == 201
    with ThreadPoolExecutor(4) as pool:
        accepted = list(pool.map(lambda api: api.convert("team/old", "team/new").json(), [first, second] * 2))
    jobs = [first.finished(each["id"]) for each in accepted]

    assert {job["result"]["revision"] for job in jobs} == set(second.history("team/new"))
    assert len(second.history("team/new")) == 1
    assert {job["worker"] for job in jobs} - {None} <= {worker.name for worker in workers}
    assert {event["level"] for process in (first, second, *workers) for event in process.events} == {"INFO"}


def test_equal_requests_at_once_make_one_copy_of_an_earlier_output(api, closing):
    api.upload_folder("team/old")
    closing(api.worker("worker")).start()
    api.finished(api.convert("team/old", "team/first").json()["id"])

    for name in ("a", "b", "c"):
        with ThreadPoolExecutor(6) as pool:
            jobs = list(pool.map(api.convert, ["team/old"] * 6, [f"team/{name}"] * 6))
        assert [job.json()["result"]["revision"] for job in jobs] == api.history(f"team/{name}") * 6


def test_a_job_says_that_it_waits_for_a_worker(api, closing):
    api.upload_folder("team/old")
    job = api.convert("team/old", "team/new").json()
    assert "`blockport worker`" in job["waiting_for"]

    worker = closing(api.worker("late", BLOCKPORT_WORKER_PORT=str(port := free_port()))).start()

    assert api.finished(job["id"])["worker"] == worker.name
    assert worker.command("ready", f"http://127.0.0.1:{port}").returncode == 0
    assert httpx.get(f"http://127.0.0.1:{port}/v1/models", trust_env=False).status_code == 404


def test_a_paused_worker_loses_its_job_and_can_harm_nothing_when_it_wakes(api, closing):
    api.upload_folder("team/old")
    paused = closing(api.worker("paused")).start()
    job_id, child = api.start_frozen("team/old", "team/new", on=paused, shards=2, max_shard_size="20KB")
    paused.process.send_signal(signal.SIGSTOP)
    child.resume()  # It writes its next shard, and waits for its parent.

    successor = closing(api.worker("successor")).start()
    job = api.finished(job_id)
    assert (job["status"], job["worker"]) == ("succeeded", successor.name)
    assert "resumes after 2 finished shards" in successor.log
    paused.process.send_signal(signal.SIGCONT)

    paused.wait_for(lambda: "has moved to another worker" in paused.log and is_gone(child) and not paused.scratch)
    assert api.job(job_id) == job
    assert api.history("team/new") == [job["result"]["revision"]]
    assert api.blobs == {*api.files("team/old").values(), *api.files("team/new").values()}
    assert api.command("storage", "check").returncode == 0
    successor.kill()
    assert api.finished(api.convert("team/old", "team/later", to="blockport").json()["id"])["worker"] == paused.name


def test_what_a_process_wrote_before_it_was_taken_for_dead_cannot_be_published(new_api):
    api = new_api()
    with api.storage() as data, data.staging() as workspace:
        blob = workspace.stage([b"weights"])  # This process has never said that it is alive.
        assert api.blobs == {blob.key}
        api.start().wait_for(lambda: not api.blobs)

        with pytest.raises(UnavailableError, match="taken for dead"), data.database.write() as session:
            retention.store(session, data, [blob])
        workspace.stage([b"more"])
    assert api.blobs == set()


def test_a_worker_that_is_paused_in_a_transaction_loses_its_locks(api):
    api.upload_folder("team/old")
    with api.database() as database, pytest.raises(UnavailableError), database.write() as session:  # noqa: PT012
        session.connection().exec_driver_sql("SELECT * FROM models FOR UPDATE")
        assert api.http.put("/v1/models/team/old/tags/v1", json={"revision": "main"}).status_code == 200


def test_a_job_that_keeps_killing_its_worker_is_parked(api, closing):
    api.upload_folder("team/old")
    job_id, worker = api.convert("team/old", "team/new").json()["id"], closing(api.worker("doomed"))

    for _ in range(3):
        worker.arm()
        child = worker.start().frozen_child()
        worker.kill()
        worker.wait_for(lambda: is_gone(child))  # noqa: B023

    job = api.finished(job_id)
    assert (job["status"], job["error"]["type"]) == ("failed", "urn:blockport:worker-lost")
    assert f"Its worker, {worker.name}, died" in job["error"]["detail"]


def test_cancelling_reaches_a_job_on_another_machine(api, closing):
    api.upload_folder("team/old")
    worker, before = closing(api.worker("far")).start(), api.blobs
    job_id, child = api.start_frozen("team/old", "team/new", on=worker, shards=2, max_shard_size="20KB")

    assert api.http.post(f"/v1/jobs/{job_id}/cancel").json()["status"] == "cancelled"

    worker.wait_for(lambda: is_gone(child) and not worker.scratch and api.blobs == before)


def test_a_drained_worker_hands_its_job_on_with_the_finished_shards(api, closing):
    api.upload_folder("team/old")
    leaving = closing(api.worker("leaving", BLOCKPORT_DRAIN_SECONDS="0.5")).start()
    job_id, _ = api.start_frozen("team/old", "team/new", on=leaving, shards=4, max_shard_size="20KB")
    staying = closing(api.worker("staying")).start()

    leaving.process.terminate()

    assert leaving.process.wait(120) == 0
    assert api.finished(job_id)["worker"] == staying.name
    assert "resumes after 4 finished shards" in staying.log
    assert api.sql("SELECT crashes, faults FROM jobs") == [(0, 0)]
    assert list(leaving.data_dir.glob("*/*")) == []


def test_a_passing_fault_is_retried_with_back_off_and_a_refusal_is_not(api, closing, example_files):
    metadata, (name, weights) = example_files
    api.upload("team/vast", [metadata, (name, weights[:-4] + b"\x00\x00\x00\x7f")])
    api.upload_folder("team/old")
    refused = api.convert("team/vast", "team/never", dtype="float16").json()["id"]
    healed, given_up = (api.convert("team/old", f"team/{to}", to=to).json()["id"] for to in ("fast-llm", "blockport"))
    ((key,),) = api.sql(f"SELECT key FROM blobs WHERE sha256 = '{api.files('team/old')[name]}'")
    api.backing.store.client.delete(path := f"{api.zoo_name}/{key}/000000")

    worker = closing(api.worker("worker", BLOCKPORT_JOB_RETRIES="3")).start()

    api.wait_for(lambda: "Another try. The store lacks" in (api.job(healed)["waiting_for"] or ""))
    errors = [api.finished(job_id)["error"]["type"] for job_id in (refused, healed, given_up)]
    assert errors == ["urn:blockport:invalid-request", *["urn:blockport:unavailable"] * 2]
    messages = {
        each: [event["message"] for event in worker.events if event.get("job_id") == each]
        for each in (refused, given_up)
    }
    assert messages[refused].count("The conversion started") == 1
    delays = [float(message.split()[7]) for message in messages[given_up] if "tried again" in message]
    assert len(delays) == 3
    assert delays[0] < delays[2]

    api.http.post(f"/v1/jobs/{healed}/retry")
    api.wait_for(lambda: api.job(healed)["waiting_for"])
    api.backing.store.client.put(path, weights)
    assert api.finished(healed)["status"] == "succeeded"


def test_weights_are_converted_and_verified_without_passing_through_scratch(api, closing, tmp_path):
    """The worker may write no file of over 7 MB: a little more than the one transposed tensor, of 50 MB in all."""
    blockport.init(LLAMA, source := tmp_path / "llama", to="hf:llama")
    (source / REPORT_FILE).unlink()
    assert max(path.stat().st_size for path in source.iterdir()) > 2 * SEGMENT_SIZE
    api.upload_folder("team/llama", source)
    small_disk = (
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (7_000_000,) * 2); import blockport.__main__"
    )
    closing(api.worker("small", program=("-c", small_disk), BLOCKPORT_JOB_RETRIES="0")).start()

    job = api.finished(api.convert("team/llama", "team/new", verify=True).json()["id"])

    assert job["error"] is None
    assert {check["status"] for check in job["result"]["report"]["checks"].values()} == {"passed"}
    blockport.convert(source, tmp_path / "local", to="fast-llm")
    url, expected = (
        "/v1/models/team/new/revisions/main/files/model_0.safetensors",
        tmp_path / "local/model_0.safetensors",
    )
    assert api.http.get(url).content == expected.read_bytes()
    across = api.http.get(url, headers={"Range": f"bytes={SEGMENT_SIZE - 3}-{SEGMENT_SIZE + 2}"})
    assert across.content == expected.read_bytes()[SEGMENT_SIZE - 3 : SEGMENT_SIZE + 3]


@pytest.mark.parametrize("kind", ["zip", "legacy", "distributed"])
def test_every_container_is_read_from_the_bucket(kind, backing, closing, tmp_path):
    if kind == "distributed":
        source = next(
            each for each in fixtures("distributed") if len(list(each.checkpoint.glob("rank_*"))) > 1
        ).checkpoint
    else:
        small = LLAMA | {"hidden_size": 64}
        blockport.init(small, source := tmp_path / "pickled", to="hf:llama")
        weights = {name: tensor for path in source.glob("*.safetensors") for name, tensor in load_file(path).items()}
        for path in [*source.glob("model*"), source / REPORT_FILE]:
            path.unlink()
        torch.save(weights, source / "pytorch_model.bin", _use_new_zipfile_serialization=kind == "zip")
    blockport.convert(source, tmp_path / "local", to="blockport")
    api = closing(Server(tmp_path / "server", backing)).start()

    api.upload_folder("team/old", source)

    assert api.finished(api.convert("team/old", "team/new", to="blockport").json()["id"])["error"] is None
    (name,) = (path.name for path in (tmp_path / "local").glob("*.safetensors"))
    assert (
        api.http.get(f"/v1/models/team/new/revisions/main/files/{name}").content
        == (tmp_path / "local" / name).read_bytes()
    )


def test_wrong_settings_are_refused_at_the_start_without_showing_a_secret(api, backing):
    other = backing.new_zoo()
    cases = [
        ({"BLOCKPORT_DATABASE_PASSWORD": "hunter2"}, "password authentication failed"),
        ({"BLOCKPORT_DATABASE_URL": f"postgresql://me:hunter2@127.0.0.1:{free_port()}/zoo"}, "Connection refused"),
        ({"BLOCKPORT_S3_SECRET_ACCESS_KEY": "hunter2"}, "refuses the credentials"),
        ({"BLOCKPORT_BUCKET": other["BLOCKPORT_BUCKET"]}, "lacks the files of the zoo"),
        ({"BLOCKPORT_DATABASE_URL": other["BLOCKPORT_DATABASE_URL"]}, "belongs to another zoo"),
    ]
    for variables, cause in cases:
        done = api.command("worker", **variables)
        assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
        assert "hunter2" not in done.stderr
        assert "Traceback" not in done.stderr
    if not torch.cuda.is_available():
        assert "no CUDA device" in api.command("worker", "--queue", "gpu").stderr


def test_a_database_url_may_list_several_hosts(backing, closing, tmp_path):
    server = closing(Server(tmp_path, backing))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hosts = f"@127.0.0.1:{deaf.getsockname()[1]},"
        server.variables["BLOCKPORT_DATABASE_URL"] = server.variables["BLOCKPORT_DATABASE_URL"].replace("@", hosts)
        server.start().upload_folder("team/old")
        assert server.finished(server.convert("team/old", "team/new").json()["id"])["status"] == "succeeded"
