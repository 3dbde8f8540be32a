"""Settings, logs, metrics, and the commands that check and move a zoo."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from blockport.errors import UsageError
from blockport.service.infra.settings import Settings
from support.checkpoints import ROOT
from support.processes import Process, Server

FLEET = {"DATABASE_URL": "postgresql://me:secret@127.0.0.1/zoo", "BUCKET": "s3://zoo"}


def metrics(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        (sample.name.removeprefix("blockport_"), *(sample.labels[name] for name in sorted(sample.labels))): sample.value
        for family in families
        for sample in family.samples
    }


def test_the_manual_lists_exactly_the_settings():
    section = (ROOT / "docs/deployment.md").read_text().partition("## Settings")[2].partition("\n## ")[0]
    names = [
        name
        for row in section.splitlines()
        if row.startswith("| `")
        for name in re.findall(r"`(\w+)`", row.split("|")[1])
    ]
    assert sorted(names) == sorted(name.upper() for name in Settings.model_fields)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"BUCKET": "s3://zoo"}, "BLOCKPORT_DATABASE_URL must be too"),
        ({"DATABASE_URL": FLEET["DATABASE_URL"]}, "BLOCKPORT_BUCKET must be too"),
        (FLEET | {"DATABASE_URL": "mysql://me:secret@127.0.0.1/zoo"}, "must look like postgresql://"),
        (FLEET | {"DATABASE_URL": "secret"}, "must look like postgresql://"),
        (FLEET | {"BUCKET": "gs://zoo"}, "BLOCKPORT_BUCKET cannot be 'gs://zoo'"),
        (FLEET | {"BUCKET": "s3://zoo/../other"}, "s3://BUCKET/FOLDER"),
        (FLEET | {"S3_SECRET_ACCESS_KEY": "secret"}, "BLOCKPORT_S3_ACCESS_KEY_ID must be too"),
        (FLEET | {"S3_ENDPOINT": "http://me:secret@127.0.0.1"}, "cannot hold credentials"),
        ({"MAX_JOB_MEMORY": "lots"}, "BLOCKPORT_MAX_JOB_MEMORY cannot be 'lots'"),
        ({"WORKER_TIMEOUT_SECONDS": "0"}, "BLOCKPORT_WORKER_TIMEOUT_SECONDS cannot be"),
    ],
)
def test_a_bad_setting_is_named_and_no_secret_is_shown(monkeypatch, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(f"BLOCKPORT_{name}", value)
    with pytest.raises(UsageError, match=re.escape(cause)) as caught:
        Settings.load()
    assert "secret" not in str(caught.value)


def test_a_misspelt_setting_is_pointed_out(monkeypatch):
    monkeypatch.setenv("BLOCKPORT_CONCURENT_JOBS", "8")
    monkeypatch.setenv("BLOCKPORT_TOKEN", "of a client")
    (warning,) = Settings.load().misspellings()
    assert "Did you mean BLOCKPORT_CONCURRENT_JOBS?" in warning


@pytest.mark.parametrize("arguments", [["worker"], ["serve", "--no-worker"], ["storage", "move", "."]])
def test_a_fleets_commands_say_what_they_need(arguments, tmp_path):
    done = Process(tmp_path, []).command(*arguments)
    assert (done.returncode, "BLOCKPORT_DATABASE_URL and BLOCKPORT_BUCKET" in done.stderr) == (2, True)


def test_a_request_can_be_followed_into_its_job(server, owner):
    server.upload_folder(f"{owner}/old")
    body = {"source": f"{owner}/old", "destination": f"{owner}/new", "to": "fast-llm", "verify": False}
    response = server.http.post("/v1/conversions", json=body, headers={"X-Request-ID": owner})
    job = server.finished(response.json()["id"])
    server.wait_for(lambda: [each for each in server.events if each.get("request_id") == owner][3:])

    assert response.headers["x-request-id"] == owner
    events = {each["message"]: each for each in server.events if each.get("request_id") == owner}
    assert events["POST /v1/conversions 202"]["status"] == 202
    assert (events["The job succeeded"]["job_id"], events["The job succeeded"]["process"]) == (job["id"], job["worker"])
    unfit = server.http.get("/nothing%0Ahere", headers={"X-Request-ID": 'a "b"'})
    assert re.fullmatch("[0-9a-f]{16}", unfit.headers["x-request-id"])
    assert all(map(json.loads, server.log.splitlines()))


def test_metrics_cover_the_queue_and_what_jobs_have_done_and_outlive_a_restart(start_server):
    server = start_server(BLOCKPORT_CONCURRENT_JOBS="1")
    server.upload_folder("team/old")
    first, child = server.start_frozen("team/old", "team/first", verify=True)
    second = server.convert("team/old", "team/second", to="blockport").json()["id"]
    busy = metrics(server)
    server.http.post(f"/v1/jobs/{second}/cancel")
    child.resume()
    report = server.finished(first)["result"]["report"]
    server.kill()

    idle = metrics(server.start())

    assert [busy["queue_depth", "cpu", status] for status in ("queued", "running")] == [1, 1]
    assert (busy["processes", "cpu"], busy["processes", "gpu"]) == (1, 0)
    assert busy["http_bytes_total", "received"] > 100_000
    assert busy["http_request_seconds_count", "POST", "/v1/conversions", "202"] == 2
    assert idle["queue_depth", "cpu", "queued"] == 0
    assert [idle["jobs_ended_total", "conversion", status] for status in ("succeeded", "cancelled")] == [1, 1]
    assert idle["job_seconds_bucket", "conversion", "+Inf"] == idle["job_seconds_count", "conversion"] == 1
    assert idle["job_seconds_sum", "conversion"] >= report["seconds"]
    assert idle["converted_bytes_total", "fast-llm"] == sum(report["files"].values())
    assert idle[("stored_bytes",)] == busy[("stored_bytes",)] + sum(report["files"].values())
    assert idle["parity_checks_total", "logits", "passed"] == idle["parity_checks_total", "independent", "skipped"] == 1


def test_the_check_names_damaged_blobs_and_the_files_that_use_them(start_server, example_files):
    server = start_server()
    extras = [("flipped.txt", b"original"), ("cut.txt", b"all of it"), ("lost.txt", b"here")]
    revision = server.upload("team/model", [*example_files, *extras]).json()["revision"]
    assert "5 stored files" in server.command("storage", "check").stdout
    for name, content in [("flipped.txt", b"0riginal"), ("cut.txt", b"all"), ("lost.txt", None)]:
        sha256 = server.files("team/model")[name]
        if server.backing:
            ((key,),) = server.sql(f"SELECT key FROM blobs WHERE sha256 = '{sha256}'")
            path, client = f"{server.zoo_name}/{key}/000000", server.backing.store.client
            client.put(path, content) if content else client.delete(path)
        else:
            (path := server.data_dir / "blobs" / sha256[:2] / sha256).unlink()
            content and path.write_bytes(content)

    done = server.command("storage", "check", "--json")

    assert done.returncode == 1
    found = {each["files"][0]: each["problem"] for each in json.loads(done.stdout)["damaged"]}
    assert found.keys() == {f"team/model@{revision}:{name}" for name, _ in extras}
    assert "has the hash" in found[f"team/model@{revision}:flipped.txt"]
    assert server.http.get("/v1/models/team/model/revisions/main/files/lost.txt").status_code == 503

    assert len(server.announce("team/model", b"original", example_files[0][1])) == 1
    assert server.upload("team/model", [*example_files, *extras]).json()["revision"] == revision
    assert server.command("storage", "check").returncode == 0
    server.wait_for(lambda: server.blobs == set(server.files("team/model").values()))


def test_a_data_directory_moves_into_a_fleet_whole(backing, closing, tmp_path):
    old = closing(Server(tmp_path / "old", BLOCKPORT_CONCURRENT_JOBS="1"))
    _, secret = old.token("admin")
    old.start().http.headers["Authorization"] = f"Bearer {secret}"
    old.upload_folder("team/old")
    old.finished(old.convert("team/old", "team/new").json()["id"])
    old.http.put("/v1/models/team/new/tags/v1", json={"revision": "main"})
    running, _ = old.start_frozen("team/old", "team/running", shards=2, max_shard_size="20KB")
    queued = old.convert("team/old", "team/queued", to="blockport").json()["id"]
    paths = ["/v1/models/team/new", "/v1/models/team/new/revisions/v1", "/v1/models/team/new/revisions/v1/archive"]
    before = [old.http.get(path).content for path in paths]
    new = closing(Server(tmp_path / "new", backing))
    assert "in use by another" in new.command("storage", "move", old.data_dir).stderr
    old.kill()

    done = new.command("storage", "move", old.data_dir)

    assert (done.returncode, "Copied 2 models" in done.stdout) == (0, True), done.stderr
    assert new.start().http.get("/v1/models").status_code == 401
    new.http.headers["Authorization"] = f"Bearer {secret}"
    assert [new.http.get(path).content for path in paths] == before
    assert [new.finished(job_id)["status"] for job_id in (running, queued)] == ["succeeded"] * 2
    assert "resumes after 2 finished shards" in new.log
    new.upload_folder("team/more")
    assert new.command("storage", "check").returncode == 0
    assert "already has models" in new.command("storage", "move", old.data_dir).stderr
