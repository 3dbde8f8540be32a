"""`POST /v1/parity-checks`, and the GPU queue."""

import datetime
import json

import pytest
import torch
from safetensors.numpy import load_file, save
from sqlalchemy import update

from blockport.service.presence import Presence, ProcessRow, is_served
from blockport.service.storage.embedded import open_data_dir
from support import EXAMPLE_LOGITS

WITH_A_FALSE_GPU = (
    "import runpy, blockport.service.jobs.devices as devices; devices.has_cuda = lambda _: True; "
    "runpy.run_module('blockport', run_name='__main__')"
)


def check(server, **body):
    return server.http.post("/v1/parity-checks", json=body)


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


def test_refusals(server, owner, refusal):
    source = server.upload_folder(f"{owner}/old")["model"]
    assert "`other`" in refusal(check(server, source=source), 422, "invalid-request")
    refusal(check(server, source=source, kernels=True, device="tpu"), 422, "invalid-request")
    refusal(check(server, source=source, other=f"{owner}/none"), 404, "not-found")
    refusal(check(server, source=source, reference="../../blockport.db"), 404, "not-found")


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
