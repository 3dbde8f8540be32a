"""A server's conversions take a reference from the zoo, and their judges from the operator's settings."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save
from typer.testing import CliRunner

from blockport.cli.main import app
from blockport.errors import UsageError
from blockport.service.infra.settings import Settings
from support.checkpoints import EXAMPLE, EXAMPLE_LOGITS
from support.judges import replaying_judge


def convert(server, owner, **body):
    request = {"source": f"{owner}/old", "destination": f"{owner}/new", "to": "fast-llm", **body}
    return server.http.post("/v1/conversions", json=request)


def witnesses(job):
    assert job["status"] == "succeeded", job["error"]
    found = job["result"]["report"]["checks"]["independent"]["witnesses"]
    return [(each["kind"], each["side"], each["status"]) for each in found]


def test_a_conversion_must_agree_with_its_reference(server, owner, example_files, refusal):
    recorded = load_file(EXAMPLE_LOGITS)
    files = [("checks/right.safetensors", save(recorded))]
    files += [("checks/wrong.safetensors", save(recorded | {"logits": recorded["logits"] + 1}))]
    source = "{model}@{revision}".format(**server.upload(f"{owner}/old", example_files + files).json())

    refusal(convert(server, owner, reference="checks/absent.safetensors"), 404, "not-found")
    job = server.finished(convert(server, owner, reference=f"{owner}/old:checks/wrong.safetensors").json()["id"])
    assert (job["status"], job["error"]["type"]) == ("failed", "urn:blockport:verification-failed")
    assert server.http.get(f"/v1/models/{owner}/new/revisions/main").status_code == 404

    assert witnesses(server.finished(convert(server, owner).json()["id"])) == []
    job = server.finished(convert(server, owner, reference="checks/right.safetensors", verify=False).json()["id"])
    assert witnesses(job) == [("reference", "source", "passed")]
    assert job["result"]["report"]["reference"] == f"{source}:checks/right.safetensors"


def test_a_batch_sends_each_recording_to_the_server(server, owner, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "runs/a")
    shutil.copy(EXAMPLE_LOGITS, tmp_path / "runs/a.safetensors")
    command = ["batch", str(tmp_path / "runs"), str(tmp_path / "out"), "--to", "fast-llm", "--json", "--owner", owner]
    command += ["--server", server.url, "--reference", "{name}.safetensors"]
    for status in ("converted", "unchanged"):
        assert json.loads(CliRunner().invoke(app, command).stdout)["counts"] == {status: 1}
    report = json.loads((tmp_path / "out/a/blockport_report.json").read_text())
    assert report["checks"]["independent"]["status"] == "passed"


@pytest.mark.slow
def test_only_the_operator_names_judges(start_server, owner, example_files, tmp_path):
    python = replaying_judge(tmp_path / "python", EXAMPLE_LOGITS)
    server = start_server(BLOCKPORT_JUDGES=f"fast-llm={python}, fast-llm-0.3={tmp_path}/absent, hf={python}")
    server.upload(f"{owner}/old", example_files)
    assert convert(server, owner, judge=str(python)).status_code == 422

    job = server.finished(convert(server, owner).json()["id"])
    assert witnesses(job) == [("judge", "output", "passed")]
    assert str(python) not in json.dumps(job)
    seen = json.loads((tmp_path / "python.json").read_text())
    assert seen["files"] == job["result"]["report"]["files"]
    assert not [name for name in seen["variables"] if name.startswith("BLOCKPORT_")]

    job = server.finished(convert(server, owner, to="fast-llm-0.3").json()["id"])
    assert job["status"] == "failed"
    assert "could not be made" in job["error"]["detail"]
    assert str(tmp_path) not in json.dumps(job)
    # No stock type holds this model, so `hf` gives the native format, which no judge runs.
    assert witnesses(server.finished(convert(server, owner, to="hf").json()["id"])) == []


@pytest.mark.parametrize("value", ["/usr/bin/python", "fast-llm=python", "fastllm=/usr/bin/python"])
def test_a_malformed_list_of_judges_is_refused(value, monkeypatch):
    monkeypatch.setenv("BLOCKPORT_JUDGES", value)
    with pytest.raises(UsageError, match="BLOCKPORT_JUDGES cannot be"):
        Settings.load()
