"""`POST /v1/batches` and `blockport batch --server`."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import pytest
from safetensors.numpy import load_file, save_file

from blockport.service.infra.names import check_name
from blockport.service.zoo.names import name_from_path
from support.checkpoints import EXAMPLE, EXAMPLE_LOGITS, fixture


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("archive")


@pytest.fixture(scope="module")
def lab(new_server, root):
    """It has one slot, and room for one job in its queue."""
    server = new_server(BLOCKPORT_BATCH_ROOTS=str(root), BLOCKPORT_CONCURRENT_JOBS="1", BLOCKPORT_MAX_QUEUED_JOBS="1")
    with contextlib.closing(server.start()):
        yield server


def plant(folder, *, ok=True, damaged=False):
    shutil.copytree(EXAMPLE, folder)
    if ok:
        (folder / "ok").touch()
    if damaged:
        os.truncate(folder / "model_0.safetensors", 1000)
    return folder


def start(server, **body):
    return server.http.post("/v1/batches", json={"to": "fast-llm", "verify": False} | body)


def run(server, **body):
    response = start(server, **body)
    assert response.status_code == 202, response.text
    return server.finished(response.json()["id"])


def statuses(result):
    return {item["path"]: item["status"] for item in result["items"]}


def children(server, job_id):
    return server.http.get("/v1/jobs", params={"parent": job_id}).json()["items"]


@pytest.mark.slow
def test_a_folder_with_good_bad_and_unfinished_checkpoints(lab, root, owner, tmp_path):
    folder = root / owner
    plant(folder / "a/checkpoint/1")
    good = plant(folder / "a/checkpoint/2")
    plant(folder / "a/checkpoint/3", ok=False)
    plant(folder / "broken", damaged=True)
    plant(folder / "old")
    (folder / "away").symlink_to(plant(tmp_path / "outside"))
    (plant(folder / "leaky") / "tokenizer.json").symlink_to(tmp_path / "outside/metadata.yaml")
    body = {"folder": str(folder), "destination": owner, "latest": True, "exclude": ["old"]}
    body["code_dates"] = {"broken": "2025-01-02"}

    job = run(lab, **body)

    expected = {"a/checkpoint/2": "converted", "a/checkpoint/3": "unfinished", "broken": "failed", "leaky": "failed"}
    assert statuses(job["result"]) == expected | {"away": "unreadable"}
    assert (job["status"], job["error"]["type"]) == ("failed", "urn:blockport:batch-incomplete")
    assert job["progress"] == {"stage": "checkpoints", "done": 5, "total": 5}
    converted, _, away, broken, leaky = job["result"]["items"]
    assert (away["size"], "link to a folder" in away["error"]) == (None, True)
    assert "tokenizer.json is a link that leads out" in leaky["error"]
    assert "model_0.safetensors" in broken["error"]
    assert "scratch" not in json.dumps(job)
    dates = {child["id"]: child["request"]["code_date"] for child in children(lab, job["id"])}
    assert dates == {converted["job"]: None, broken["job"]: "2025-01-02"}
    model = f"{owner}/{owner}.a.checkpoint.2"
    revision = lab.http.get(f"/v1/models/{model}/revisions/main").json()
    assert converted["destination"] == f"{model}@{revision['revision']}"
    assert revision["lineage"]["source"] == f"folder:{owner}/a/checkpoint/2"

    shutil.rmtree(folder / "leaky")
    body |= {"include": ["a"], "code_dates": {}}
    again = run(lab, **body)
    assert (again["status"], again["result"]["counts"]) == ("succeeded", {"unchanged": 1, "unfinished": 1})
    os.utime(good / "metadata.yaml", (1, 1))
    assert run(lab, **body)["result"]["counts"] == {"converted": 1, "unfinished": 1}
    assert len(lab.history(model)) == 2


@pytest.mark.slow
def test_rows_name_the_revision_that_they_displace_and_weights_that_cannot_be_read(lab, root, owner):
    plant(root / owner / "good")
    (root / owner / "lora").mkdir()
    (root / owner / "lora/adapter_model.safetensors").write_bytes(bytes(10))
    body = {"folder": str(root / owner), "destination": owner}

    first = run(lab, **body)
    assert (first["status"], statuses(first["result"])) == ("succeeded", {"good": "converted", "lora": "unreadable"})
    good, lora = first["result"]["items"]
    assert (good["replaced"], lora["size"], lora["job"]) == (None, 10, None)
    assert "PEFT adapter" in lora["error"]

    second = run(lab, **body, to="blockport")["result"]["items"][0]
    assert (second["status"], second["replaced"]) == ("converted", good["destination"])
    assert run(lab, **body, to="blockport")["result"]["items"][0]["replaced"] is None

    # An output that another model has already is copied, and displaces a revision all the same.
    body["suffix"] = "-copy"
    copies = [run(lab, **body, to=to)["result"]["items"][0] for to in ("fast-llm", "blockport")]
    assert [each["replaced"] for each in copies] == [None, copies[0]["destination"]]


def test_only_folders_under_the_roots_can_be_named(lab, server, root, owner, tmp_path, refusal):
    (root / f"{owner}-link").symlink_to(tmp_path)
    for name in (tmp_path, root / "..", root / f"{owner}-link", f"{root}-sibling", tmp_path / "missing"):
        assert "BLOCKPORT_BATCH_ROOTS" in refusal(start(lab, folder=str(name), destination=owner), 403, "forbidden")
    for name in ("missing", "x" * 300):
        refusal(start(lab, folder=f"{root}/{name}", destination=owner), 404, "not-found")
    for body in ({"folder": "relative"}, {"folder": f"{root}/\0"}, {}, {"folder": str(root), "models": ["a/b"]}):
        refusal(start(lab, destination=owner, **body), 422, "invalid-request")
    assert "no folders" in refusal(start(server, folder=str(root), destination=owner), 403, "forbidden")


@pytest.mark.slow
def test_models_of_the_zoo_are_cancelled_with_their_parent_and_retried(lab, owner, refusal):
    for name in ("a", "b", "c"):
        lab.upload_folder(f"{owner}/{name}")
    assert "its own output" in refusal(start(lab, models=[f"{owner}/a"], destination=owner), 422, "invalid-request")
    body = {"models": [f"{owner}/*"], "destination": owner, "suffix": "-new", "exclude": ["c"]}
    lab.arm()
    job_id = start(lab, **body).json()["id"]
    process = lab.frozen_child()
    assert start(lab, **body).json()["id"] == job_id
    refusal(lab.http.delete(f"/v1/models/{owner}/b"), 409, "conflict")

    lab.http.post(f"/v1/jobs/{job_id}/cancel")
    assert [(child["status"], child["parent"]) for child in children(lab, job_id)] == [("cancelled", job_id)] * 2
    assert not process.is_running()

    lab.http.post(f"/v1/jobs/{job_id}/retry")
    assert statuses(lab.finished(job_id)["result"]) == {f"{owner}/a": "converted", f"{owner}/b": "converted"}
    assert run(lab, **body)["result"]["counts"] == {"unchanged": 2}
    assert lab.http.delete(f"/v1/models/{owner}/b").status_code == 204


@pytest.mark.slow
def test_a_batch_survives_a_killed_server(start_server, tmp_path):
    for name in ("a", "b"):
        plant(tmp_path / name)
    server = start_server(BLOCKPORT_BATCH_ROOTS=str(tmp_path), BLOCKPORT_CONCURRENT_JOBS="1")
    server.arm()
    job_id = start(server, folder=str(tmp_path), destination="team").json()["id"]
    server.frozen_child()
    server.kill()

    job = server.start().finished(job_id)

    assert statuses(job["result"]) == {"a": "converted", "b": "converted"}
    assert len(children(server, job_id)) == 2
    assert [len(server.history(f"team/{name}")) for name in "ab"] == [1, 1]


@pytest.mark.parametrize("path", ["a b/1", "a--b", "-", "é", "x" * 300, "run.git", ".hidden/1"])
def test_any_path_gives_a_name_of_its_own(path):
    names = {
        check_name(name_from_path(each, suffix), "a name") for each in (path, path + " ") for suffix in ("", "-v2")
    }
    assert len(names) == 4


@pytest.mark.slow
def test_a_remote_batch_is_a_local_one(server, owner, tmp_path):
    plant(tmp_path / "in/my run")
    plant(tmp_path / "in/my run/checkpoint/7")
    plant(tmp_path / "in/my run/checkpoint/8", ok=False)
    plant(tmp_path / "in/broken", damaged=True)

    def batch(out, *more):
        command = [sys.executable, "-m", "blockport", "batch", "in", out, "--to", "fast-llm", "--json", *more]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert done.returncode == 1, done.stderr
        return json.loads(done.stdout)

    def contents(out):
        paths = (path for path in (tmp_path / out).rglob("*") if path.is_file())
        return {path.relative_to(tmp_path / out): path.suffix == ".json" or path.read_bytes() for path in paths}

    remote = ("--server", server.url, "--owner", owner)
    there, here = batch("there", *remote), batch("here")

    assert there["counts"] == {"converted": 2, "unfinished": 1, "failed": 1}
    for field in ("path", "status", "format", "era", "size", "warnings"):
        assert [item[field] for item in there["items"]] == [item[field] for item in here["items"]]
    assert contents("there") == contents("here")
    assert len(server.http.get("/v1/models", params={"owner": owner}).json()["items"]) == 4
    assert batch("there", *remote)["counts"] == {"unchanged": 2, "unfinished": 1, "failed": 1}
    replaced = [item["replaced"] for item in batch("there", *remote, "--to", "blockport", "--exclude", "7")["items"]]
    assert replaced == [None, "the fast-llm output of in/my run", None]


def test_several_targets_are_tried_in_order(lab, root, owner):
    folder = root / owner
    plant(folder / "a/export/fast_llm/1", ok=False)
    shutil.copytree(fixture("legacy/hybrid_m").checkpoint, folder / "b")
    plant(folder / "c", damaged=True)
    body = {"folder": str(folder), "destination": owner, "include_unfinished": True}
    items = run(lab, to="fast-llm,fast-llm-0.3", **body)["result"]["items"]
    assert [(item["status"], item["target"], item["error_type"]) for item in items] == [
        ("converted", "fast-llm", None),
        ("converted", "fast-llm-0.3", None),
        ("failed", "fast-llm", "invalid-checkpoint"),
    ]
    assert "`ok` file" in items[0]["warnings"][0]

    models = [items[1]["destination"]]
    (item,) = run(lab, to=["fast-llm-resume", "fast-llm"], models=models, destination=owner, suffix="-2")["result"][
        "items"
    ]
    assert (item["error_type"], item["fits"]) == ("unsupported-target", items[1]["fits"])
    assert "blockport" in item["fits"]
    assert start(lab, to="fast-llm,nothing", **body).status_code == 422


@pytest.mark.slow
def test_each_checkpoint_of_a_folder_meets_its_recording(lab, root, owner):
    folder = root / owner
    for name in ("recorded", "bare", "linked"):
        plant(folder / name)
    shutil.copy(EXAMPLE_LOGITS, folder / "recorded.safetensors")
    (folder / "linked.safetensors").symlink_to(EXAMPLE_LOGITS)
    body = {"folder": str(folder), "destination": owner, "reference": "{name}.safetensors"}
    bare, linked, recorded = run(lab, **body)["result"]["items"]
    assert ("no recording" in bare["error"], "leads out" in linked["error"]) == (True, True)
    assert (recorded["status"], recorded["evidence"]) == ("converted", "independent")
    assert statuses(run(lab, **body)["result"])["recorded"] == "unchanged"

    logits = load_file(EXAMPLE_LOGITS)
    save_file(logits | {"logits": logits["logits"] + 1}, folder / "recorded.safetensors")
    assert run(lab, **body)["result"]["items"][2]["error_type"] == "verification-failed"


@pytest.mark.slow
def test_each_model_meets_its_recording(lab, owner, example_files):
    lab.upload(f"{owner}/bare", example_files)
    lab.upload(f"{owner}/recorded", [*example_files, ("logits.safetensors", EXAMPLE_LOGITS.read_bytes())])
    body = {"models": [f"{owner}/*"], "destination": owner, "suffix": "-new"}
    assert start(lab, **body, reference="../logits.safetensors").status_code == 422
    bare, recorded = run(lab, **body, reference="logits.safetensors")["result"]["items"]
    assert (bare["error_type"], recorded["evidence"]) == ("invalid-checkpoint", "independent")
