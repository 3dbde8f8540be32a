"""`POST /v1/conversions` gives the same files as a local conversion, and refuses bad requests before queuing."""

import io
import json
import shutil
import tarfile

import psutil
import pytest
import yaml

import blockport
from blockport.converters.core.report import REPORT_FILE
from blockport.converters.operations.convert import convert
from support.checkpoints import EXAMPLE, EXAMPLE_LOGITS, fixture

WITHOUT_TORCH = ("-c", "import sys; sys.modules['torch'] = None; from blockport.cli.main import main; main()")


def test_upload_convert_poll_download(server, owner, tmp_path):
    source = server.upload_folder(f"{owner}/old")

    accepted = server.convert(f"{owner}/old", f"{owner}/new", verify=None)
    assert accepted.status_code == 202
    assert server.http.get(accepted.headers["location"]).json()["id"] == accepted.json()["id"]
    job = server.finished(accepted.json()["id"])
    assert job["status"] == "succeeded", job["error"]
    assert job["progress"]["done"] == job["progress"]["total"] > 0

    result, report = job["result"], job["result"]["report"]
    assert report["verified"]
    assert report["source"]["path"] == f"{owner}/old@{source['revision']}"
    assert report["destination"] == f"{owner}/new@{result['revision']}"

    with tarfile.open(fileobj=io.BytesIO(server.http.get(result["archive_url"]).content)) as archive:
        archive.extractall(tmp_path / "new", filter="data")
    assert blockport.verify(tmp_path / "new", reference=EXAMPLE_LOGITS).verified

    revision = server.http.get(f"/v1/models/{owner}/new/revisions/main").json()
    assert (revision["revision"], revision["verified"]) == (result["revision"], True)
    assert len(server.http.get("/v1/models", params={"owner": owner, "parity": "passed"}).json()["items"]) == 1
    assert revision["lineage"]["source"] == report["source"]["path"]
    assert revision["lineage"]["options"]["to"] == "fast-llm"
    assert [stored["report"] for stored in revision["reports"]] == [report]
    assert REPORT_FILE not in [file["path"] for file in revision["files"]]
    assert "scratch" not in json.dumps([job, revision])
    server.wait_for(lambda: not server.scratch)
    if psutil.LINUX:
        assert not [each.path for each in psutil.Process(server.process.pid).memory_maps() if "libtorch" in each.path]


def test_options_give_the_same_files_as_a_local_conversion(server, owner, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "old")
    (tmp_path / "old" / "tokenizer.json").write_text("{}")
    options = {"to": "blockport", "dtype": "bf16", "max_shard_size": "30KB", "standalone": True}
    convert(tmp_path / "old", tmp_path / "new", **options)
    expected = {path.name: path.read_bytes() for path in (tmp_path / "new").iterdir() if path.name != REPORT_FILE}
    server.upload_folder(f"{owner}/old", tmp_path / "old")

    server.finished(server.convert(f"{owner}/old", f"{owner}/new", **options).json()["id"])

    url = f"/v1/models/{owner}/new/revisions/main"
    revision = server.http.get(url).json()
    paths = [file["path"] for file in revision["files"]]
    assert {path: server.http.get(f"{url}/files/{path}").content for path in paths} == expected
    assert "tokenizer.json" in paths
    assert b"class LanguageModel" in expected["modeling_blockport.py"]
    assert not revision["verified"]


def test_the_source_is_pinned_when_the_request_is_made(server, owner):
    first = server.upload_folder(f"{owner}/old", code_date="2025-09-01")
    blocker, _ = server.start_frozen(f"{owner}/old", f"{owner}/blocker")
    waiting = server.convert(f"{owner}/old", f"{owner}/new").json()
    server.upload_folder(f"{owner}/old", fixture("legacy/hybrid_m").checkpoint)
    server.http.post(f"/v1/jobs/{blocker}/cancel")

    job = server.finished(waiting["id"])

    assert job["result"]["report"]["source"]["path"] == f"{owner}/old@{first['revision']}"
    assert job["request"]["code_date"] == "2025-09-01"


def test_an_ambiguous_checkpoint_is_kept_and_converts_once_it_is_dated(server, owner, tmp_path, refusal):
    # In late 0.3 a logit scale changed its meaning, and nothing in the files tells which one holds.
    convert(EXAMPLE, tmp_path / "old", to="fast-llm")
    metadata = yaml.safe_load((tmp_path / "old" / "metadata.yaml").read_text())
    metadata["config"]["base_model"]["head"] |= {"type": "language_model_head", "logits_scale_factor": 2.0}
    (tmp_path / "old" / "metadata.yaml").write_text(yaml.safe_dump(metadata))

    undated = server.upload_folder(f"{owner}/old", tmp_path / "old")
    assert undated["architecture"] is None
    assert "`code_date`" in undated["architecture_error"]
    assert "`code_date`" in refusal(server.convert(f"{owner}/old", f"{owner}/new"), 422, "ambiguous-checkpoint")

    job = server.convert(f"{owner}/old", f"{owner}/new", code_date="2026-01-01").json()
    assert server.finished(job["id"])["status"] == "succeeded"
    assert server.upload_folder(f"{owner}/old", tmp_path / "old", code_date="2026-01-01")["architecture"]


def test_an_unfit_target_is_refused_before_a_job_exists(server, owner, refusal):
    server.upload_folder(f"{owner}/mamba", fixture("legacy/hybrid_m").checkpoint)
    jobs = server.http.get("/v1/jobs").json()

    detail = refusal(server.convert(f"{owner}/mamba", f"{owner}/new"), 422, "unsupported-target")

    assert "fast-llm-0.3" in detail
    assert server.http.get("/v1/jobs").json() == jobs
    assert server.scratch == []


@pytest.mark.parametrize(
    ("change", "status", "code", "mention"),
    [
        ({"to": "gguf"}, 422, "invalid-request", "fast-llm-0.3"),
        ({"to": None}, 422, "invalid-request", "to: Field required"),
        ({"dtpe": "bf16"}, 422, "invalid-request", "dtpe"),
        ({"max_shard_size": "lots"}, 422, "invalid-request", "max_shard_size"),
        ({"destination": "new"}, 422, "invalid-request", "owner/name"),
        ({"destination": "team/../new"}, 422, "invalid-request", "not a model name"),
        ({"device": "/dev/null"}, 422, "invalid-request", "device"),
        ({"source": "nobody/old@"}, 422, "invalid-request", "names no revision"),
        ({"source": "nobody/old"}, 404, "not-found", "nobody/old"),
    ],
)
def test_bad_requests(server, refusal, change, status, code, mention):
    body = {"source": "nobody/old", "destination": "nobody/new"} | change
    assert mention in refusal(server.convert(**body), status, code)


def test_a_body_that_is_not_json(server, refusal):
    def post(content, content_type):
        return server.http.post("/v1/conversions", content=content, headers={"Content-Type": content_type})

    assert "not valid JSON" in refusal(post("{", "application/json"), 422, "invalid-request")
    assert "application/json" in refusal(post("{}", "application/x-www-form-urlencoded"), 422, "invalid-request")


@pytest.mark.slow
def test_without_torch_bytes_are_compared_and_only_an_explicit_run_is_refused(start_server, refusal):
    server = start_server(program=WITHOUT_TORCH)
    server.upload_folder("team/old")

    same = server.finished(server.convert("team/old", "team/same", verify=None).json()["id"])["result"]["report"]
    assert (same["verified"], same["checks"]["logits"]["identical"]) == (True, True)
    for fields in ({"verify": True, "dtype": "float16"}, {"verify": None, "full_run": True}):
        assert "torch" in refusal(server.convert("team/old", "team/new", **fields), 422, "missing-dependency")
    accepted = server.convert("team/old", "team/new", verify=None, dtype="float16").json()

    (warning,) = accepted["warnings"]
    assert "torch" in warning
    report = server.finished(accepted["id"])["result"]["report"]
    assert warning in report["warnings"]
    assert not report["verified"]


def test_a_tokenizer_is_a_model_of_the_zoo_and_never_a_path(server, owner, refusal):
    server.upload_folder(f"{owner}/old")
    for tokenizer in ("/srv/tokenizers/small", "hf://team/model", ""):
        refusal(server.convert(f"{owner}/old", f"{owner}/new", tokenizer=tokenizer), 422, "invalid-request")
    without = server.convert(f"{owner}/old", f"{owner}/new", tokenizer=f"{owner}/old")
    assert f"{owner}/old@" in refusal(without, 422, "invalid-request")


def test_a_failed_check_publishes_nothing_and_keeps_its_report(server, owner, example_files):
    metadata, (name, weights) = example_files
    header_end = 8 + int.from_bytes(weights[:8], "little")
    not_numbers = weights[:header_end] + b"\xff" * (len(weights) - header_end)
    server.upload(f"{owner}/old", [metadata, (name, not_numbers)])

    job = server.finished(server.convert(f"{owner}/old", f"{owner}/new", verify=True).json()["id"])

    assert (job["status"], job["error"]["type"]) == ("failed", "urn:blockport:verification-failed")
    assert job["error"]["report"]["checks"]["logits"]["status"] == "failed"
    assert "scratch" not in json.dumps(job)
    assert server.history(f"{owner}/new") == []
