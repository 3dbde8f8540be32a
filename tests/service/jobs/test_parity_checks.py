"""`POST /v1/parity-checks`, and the GPU queue."""

import datetime
import json
import re
import sqlite3
import tarfile
from contextlib import closing

import pytest
import torch
from safetensors.numpy import load_file, save
from sqlalchemy import select, update

import blockport
from blockport.service.infra.presence import Presence, ProcessRow, is_served
from blockport.service.storage.disk.embedded import open_data_dir
from blockport.service.zoo.catalogue import describe_revision
from blockport.service.zoo.evidence import standing, verdict
from blockport.service.zoo.tables import RevisionRow
from support.checkpoints import EXAMPLE_LOGITS, ROOT

WITH_A_FALSE_GPU = (
    "import runpy, blockport.service.jobs.process.devices as devices; devices.has_cuda = lambda _: True; "
    "runpy.run_module('blockport', run_name='__main__')"
)


def check(server, **body):
    return server.http.post("/v1/parity-checks", json=body)


@pytest.mark.slow
def test_the_report_is_stored_and_decides_the_revisions_parity(server, owner, example_files):
    recorded = load_file(EXAMPLE_LOGITS)
    files = [("checks/right.safetensors", save(recorded))]
    files += [("checks/wrong.safetensors", save(recorded | {"logits": recorded["logits"] + 1}))]
    reference = "{model}@{revision}".format(**server.upload(f"{owner}/old", example_files + files).json())
    url = f"/v1/models/{owner}/old/revisions/main"
    server.finished(server.convert(f"{owner}/old", f"{owner}/new").json()["id"])

    job = check(server, source=f"{owner}/old", other=f"{owner}/new", reference="checks/right.safetensors").json()
    job = server.finished(job["id"])
    report = job["result"]["report"]
    assert (job["status"], job["queue"]) == ("succeeded", "cpu")
    assert {report["checks"][name]["status"] for name in ("logits", "independent")} == {"passed"}
    assert (report["source"]["path"], report["reference"]) == (reference, f"{reference}:checks/right.safetensors")
    assert "scratch" not in json.dumps(job)
    revision = server.http.get(url).json()
    assert (revision["parity"], revision["reports"][0]["kind"]) == ("passed", "parity")
    assert revision["reports"][0]["report"] == report

    job = check(server, source=f"{owner}/new", reference=f"{owner}/old:checks/wrong.safetensors").json()
    job = server.finished(job["id"])
    assert (job["status"], job["error"]["type"]) == ("failed", "urn:blockport:verification-failed")
    revision = server.http.get(url.replace("old", "new")).json()
    assert (revision["parity"], [each["kind"] for each in revision["reports"]]) == ("failed", ["conversion", "parity"])
    assert revision["reports"][1]["report"] == job["result"]["report"]


def make_llama(folder, seed):
    norm = {"normalization": {"type": "rms_norm"}}
    mixer = {"type": "attention", "heads": 2, "rotary": {"type": "default"}}
    block = {"mixer": mixer, "mlp": {"intermediate_size": 16, "gated": True}, **norm}
    config = {"hidden_size": 16, "embeddings": {"vocab_size": 300}, "blocks": {"a": block}, "head": norm}
    blockport.init(config | {"add_linear_biases": False}, folder, seed=seed)
    return folder


def upload_llama(server, model, folder, seed):
    """Upload a small model, with a recording that it does not match."""
    wrong = {"input_ids": torch.zeros(1, 4).long().numpy(), "logits": torch.linspace(5, 9, 1200).view(1, 4, -1).numpy()}
    files = [(path.name, path.read_bytes()) for path in make_llama(folder, seed).iterdir()]
    assert server.upload(model, [*files, ("checks/wrong.safetensors", save(wrong))]).status_code == 201
    return model


@pytest.mark.slow
def test_only_its_source_or_other_code_decides_a_revisions_parity(server, owner, tmp_path):
    old, unrelated = (upload_llama(server, f"{owner}/m{seed}", tmp_path / str(seed), seed) for seed in (1, 2))
    new = f"{owner}/new"
    server.finished(server.convert(old, new).json()["id"])
    steps = [
        ({"other": new}, "unverified"),
        ({"other": old}, "passed"),
        ({"other": unrelated}, "passed"),
        ({"other": old, "reference": f"{old}:checks/wrong.safetensors"}, "failed"),
        ({"kernels": True}, "failed"),
        ({"other": new}, "failed"),
    ]
    for count, (body, expected) in enumerate(steps, 2):
        server.finished(check(server, source=new, **body).json()["id"])
        revision = server.http.get(f"/v1/models/{new}/revisions/main").json()
        assert (revision["parity"], len(revision["reports"])) == (expected, count), body

    server.finished(check(server, source=old, other=new).json()["id"])
    assert server.http.get(f"/v1/models/{old}/revisions/main").json()["parity"] == "unverified"


def test_a_check_that_could_not_be_made_fails_the_job_and_decides_nothing(server, owner, tmp_path):
    blocks = {"unused": {"mixer": {"type": "attention", "heads": 2}}}
    config = {"hidden_size": 16, "embeddings": {"vocab_size": 30}, "blocks": blocks, "num_blocks": 0}
    blockport.init(config, tmp_path / "no blocks")
    model = server.upload_folder(f"{owner}/empty", tmp_path / "no blocks")["model"]
    job = server.finished(check(server, source=model, kernels=True).json()["id"])
    assert job["status"] == "failed"
    assert job["error"]["detail"].startswith("The kernels check could not be made. A model without blocks")
    revision = server.http.get(f"/v1/models/{model}/revisions/main").json()
    assert (revision["parity"], len(revision["reports"])) == ("unverified", 1)


def test_transformers_passes_a_revision_only_when_it_is_what_was_asked_for(tmp_path):
    blockport.convert(make_llama(tmp_path / "old", 1), stock := tmp_path / "new", to="hf:llama")
    reports = [blockport.verify(stock), blockport.verify(stock, stock), blockport.verify(stock, kernels=True)]
    assert {report.checks["independent"].status for report in reports} == {"passed"}
    assert [verdict(report, None) for report in reports] == ["passed", "unverified", "unverified"]


def test_the_verdicts_that_schema_0002_stored_are_corrected(tmp_path):
    """The database's own release wrote it. Each model is named for the checks that were run on it."""
    with tarfile.open(ROOT / "tests" / "frozen" / "verdicts-0002.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    with closing(sqlite3.connect(tmp_path / "blockport.db")) as connection:
        query = "SELECT models.id, parity FROM revisions JOIN models ON models.serial = model_serial"
        before = dict(connection.execute(query))
    with open_data_dir(tmp_path) as data, data.database.read() as session:
        after = {row.model.id: describe_revision(row) for row in session.scalars(select(RevisionRow))}
    assert {name.removeprefix("team/"): (before[name], each.parity) for name, each in after.items()} == {
        "old": ("unverified", "unverified"),
        "unrelated": ("unverified", "unverified"),
        "converted": ("passed", "passed"),
        "converted-logits-skipped": ("passed", "unverified"),
        "converted-then-unrelated": ("failed", "passed"),
        "source": ("passed", "passed"),
        "transformers": ("passed", "passed"),
        "kernels": ("passed", "unverified"),
        "itself": ("passed", "unverified"),
        "recording-then-kernels": ("passed", "failed"),
        "recording-with-unrelated": ("failed", "failed"),
    }
    assert not after["team/converted-logits-skipped"].reports[0].report.verified
    proven = {
        name.removeprefix("team/"): each.evidence for name, each in after.items() if each.evidence != "unverified"
    }
    assert proven == {
        "converted": "independent",
        "converted-then-unrelated": "independent",
        "source": "independent",
        "recording-then-kernels": "failed",
        "recording-with-unrelated": "failed",
    }
    for each in after.values():
        assert standing(each.reports, each.lineage and each.lineage.source).evidence == each.evidence


def test_the_page_of_a_cast_shows_the_figures_of_the_cast_model(server, owner, tmp_path):
    model = blockport.load(make_llama(tmp_path / "fresh", 1))
    rows = model.state_dict()["head.output_weights"]
    rows.mul_(0.02).add_(0.02)  # The tokens are then so nearly tied that rounding reorders them.
    blockport.save(model, tmp_path / "old")
    old = server.upload_folder(f"{owner}/old", tmp_path / "old")["model"]
    job = server.finished(server.convert(old, f"{owner}/new", dtype="bfloat16", verify=True).json()["id"])
    drift = job["result"]["report"]["checks"]["logits"]["drift"]
    assert drift["top1_agreement"] < 1
    for url in (f"/jobs/{job['id']}/report", f"/models/{owner}/new/report"):
        page = server.http.get(url).text
        assert re.findall(r"([\d.]+%) of positions", page) == [f"{drift['top1_agreement']:.2%}"]
        assert ", but for a cast to bfloat16" in page


def test_refusals(server, owner, refusal):
    source = server.upload_folder(f"{owner}/old")["model"]
    assert "`other`" in refusal(check(server, source=source), 422, "invalid-request")
    refusal(check(server, source=source, kernels=True, device="tpu"), 422, "invalid-request")
    refusal(check(server, source=source, other=f"{owner}/none"), 404, "not-found")
    refusal(check(server, source=source, reference="../../blockport.db"), 404, "not-found")


@pytest.mark.slow
def test_gpu_jobs_wait_for_a_gpu_worker_and_never_run_on_the_cpu(start_server):
    if torch.cuda.is_available():
        pytest.skip("This needs a machine without a GPU.")
    server = start_server()
    server.upload_folder("team/old")
    jobs = [
        check(server, source="team/old", kernels=True, device="cuda").json(),
        server.convert("team/old", "team/new", device="cuda", verify=True).json(),
    ]
    assert server.finished(server.convert("team/old", "team/plain").json()["id"])["status"] == "succeeded"
    for job in (*jobs, *(server.job(job["id"]) for job in jobs)):
        assert (job["status"], job["queue"]) == ("queued", "gpu")
        assert "GPU worker" in job["waiting_for"]
    assert server.http.post(f"/v1/jobs/{jobs[0]['id']}/cancel").json()["waiting_for"] is None
    server.kill()

    job = start_server(program=("-c", WITH_A_FALSE_GPU), **server.variables).finished(jobs[1]["id"])
    assert "0 CUDA devices" in job["error"]["detail"]


def test_a_worker_counts_until_it_leaves_or_falls_silent(tmp_path):
    def served():
        with data.database.read() as session:
            return is_served(session, "gpu")

    with open_data_dir(tmp_path) as data, data.presence.announced(["cpu"]):
        with Presence(data.database).announced(["gpu"]):
            assert served()
        assert not served()
        with Presence(data.database).announced(["gpu"]):
            with data.database.write() as session:
                long_ago = datetime.datetime.now(datetime.UTC) - datetime.timedelta(minutes=2)
                session.execute(update(ProcessRow).values(alive_until=long_ago))
            assert not served()


def test_identical_revisions_are_run_only_if_that_is_asked_for(server, owner):
    server.upload_folder(f"{owner}/old")
    server.upload_folder(f"{owner}/copy")
    for full_run in (False, True):
        accepted = check(server, source=f"{owner}/copy", other=f"{owner}/old", full_run=full_run)
        logits = server.finished(accepted.json()["id"])["result"]["report"]["checks"]["logits"]
        assert (logits["status"], logits["identical"]) == ("passed", not full_run)
