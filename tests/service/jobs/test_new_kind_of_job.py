"""A package adds a kind of job with one module and one entry point."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from blockport.service.jobs.kinds.registry import KINDS


@pytest.mark.slow
def test_a_toy_kind_works_through_the_api_the_pages_and_the_metrics(start_server, refusal, example_files, tmp_path):
    (info := tmp_path / "site" / "toy_kind-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: toy-kind\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[blockport.job_kinds]\nfile-count = toy_kind:FILE_COUNT\n")
    shutil.copy(Path(__file__).with_name("toy_kind.py"), info.parent)
    server = start_server(PYTHONPATH=str(info.parent))
    server.upload("team/old", example_files)

    refusal(server.http.post("/v1/file-counts", json={"source": "team/none"}), 404, "not-found")
    assert server.http.post("/v1/file-counts", json={}).status_code == 422
    job = server.finished(server.http.post("/v1/file-counts", json={"source": "team/old"}).json()["id"])

    assert (job["kind"], job["status"], job["result"]) == ("file-count", "succeeded", {"files": len(example_files)})
    schema = server.http.get("/openapi.json").json()["components"]["schemas"]["Job"]["properties"]
    assert "file-count" in schema["kind"]["enum"]
    assert {"$ref": "#/components/schemas/FileCountResult"} in schema["result"]["anyOf"]
    assert "File count" in server.http.get("/jobs").text
    assert f"files: {len(example_files)}" in server.http.get(f"/jobs/{job['id']}").text
    metrics = server.http.get("/metrics").text
    assert 'blockport_jobs_ended_total{kind="file-count",status="succeeded"} 1' in metrics
    assert f"blockport_counted_files_total {len(example_files)}" in metrics

    server.kill()
    shutil.rmtree(info.parent)
    assert server.start().http.get("/v1/jobs").json()["items"] == []


def test_the_modules_that_kinds_preload_exist():
    # A fork server passes over a wrong name, and every job would then be slower.
    names = [name for kind in KINDS.values() for name in (*kind.preload, *kind.preload_with_torch)]
    assert names
    assert [name for name in names if find_spec(name) is None] == []
