"""Unmodified Hugging Face clients can use the server as their Hub, and malformed requests are refused."""

import base64
import hashlib
import json
import os
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.checkpoints import ROOT


@pytest.fixture
def run_clients(guarded, owner, tmp_path):
    def run(scenarios, *, xet):
        variables = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        variables |= {
            "HF_ENDPOINT": guarded.url,
            "HF_HOME": str(tmp_path / "home"),
            "HF_TOKEN": guarded.token("admin", owner)[1],
            "HF_HUB_DISABLE_XET": "0" if xet else "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
            "HF_XET_TELEMETRY_ENABLED": "0",
            "PYTHONPATH": str(ROOT / "tests"),
        }
        command = [sys.executable, Path(__file__).with_name("hub_scenarios.py"), scenarios, owner]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr

    return run


@pytest.mark.slow
@pytest.mark.parametrize("xet", [True, False], ids=["xet", "lfs"])
def test_unmodified_clients_upload_and_load_by_name(guarded, run_clients, xet):
    logged, waiting = len(guarded.log), set(guarded.uploads)

    # Conversions ride along with one of the two, to import transformers once less.
    run_clients("files,models" if xet else "files,models,converted", xet=xet)

    log = guarded.log[logged:]
    assert ("/v1/xorbs/" in log, "/v1/uploads/parts/2" in log) == (xet, not xet)
    assert "Traceback" not in log
    # With Xet the client sends the unchanged folder again and then commits nothing, which leaves that to expire.
    assert len(set(guarded.uploads) - waiting) <= xet


def line(key, **value):
    return json.dumps({"key": key, "value": value}) + "\n"


def inline(path, content=b"x"):
    return line("file", path=path, content=base64.b64encode(content).decode())


@pytest.fixture
def repo(server, owner):
    server.http.post("/api/repos/create", json={"organization": owner, "name": "model"})
    return f"/api/models/{owner}/model"


def test_commits_made_at_once_all_count_and_add_up_to_a_checkpoint(server, owner, repo, example_files):
    url = f"/v1/models/{owner}/model/revisions/main"
    metadata, weights = example_files
    files = [metadata, *((f"{number}.txt", b"x") for number in range(5))]

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda file: server.http.post(f"{repo}/commit/main", content=inline(*file)), files))

    partial = server.http.get(url).json()
    assert {file["path"] for file in partial["files"]} == set(dict(files))
    assert (partial["architecture"], "scratch" in partial["architecture_error"]) == (None, False)
    assert server.convert(f"{owner}/model", f"{owner}/new").status_code == 422
    server.http.post(f"{repo}/commit/main", content=inline(*weights))
    assert server.http.get(url).json()["format"] == "fast_llm"


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("not json", 422),
        (line("rename", path="a"), 422),
        (line("file", path="a", content="é"), 422),
        (inline("../a"), 422),
        (inline("a") + inline("a/b"), 422),
        (line("lfsFile", path="a", oid="../../blockport.db"), 422),
        (line("deletedFile", path="absent"), 404),
    ],
)
def test_bad_commits(server, owner, repo, body, status):
    assert server.http.post(f"{repo}/commit/main", content=body).status_code == status
    assert server.history(f"{owner}/model") == []


@pytest.mark.parametrize(
    ("scheme", "data", "reason"),
    [(0, b"fake", "sha256"), (1, b"junk" * 4, "LZ4"), (9, b"data", "compression"), (0, b"dat", "size")],
)
def test_bad_xorbs(server, repo, refusal, scheme, data, reason):
    session = server.http.get(f"{repo}/xet-write-token/main").json()
    sha256 = hashlib.sha256(f"{repo}".encode()).digest()
    shard = b"HFRepoMetaData".ljust(48, b"\0") + struct.pack("<32sII8x", bytes(32), 1 << 30, 1)
    shard += struct.pack("<32s4xIII", bytes(32), 4, 0, 1) + struct.pack("<4Q16x", *struct.unpack(">4Q", sha256))
    shard += b"\xff" * 48

    def post(route, content):
        headers = {"Authorization": f"Bearer {session['accessToken']}"}
        return server.http.post(session["casUrl"] + route, content=content, headers=headers)

    assert "not been sent" in refusal(post("/v1/shards", shard), 422, "invalid-upload")
    post(f"/v1/xorbs/default/{'0' * 64}", struct.pack("<II", len(data) << 8, scheme | 4 << 8) + data)
    assert "cut short" in refusal(post("/v1/shards", shard[:100]), 422, "invalid-upload")
    assert post("/v1/shards", shard).json() == {"result": 1}
    commit = server.http.post(f"{repo}/commit/main", content=line("lfsFile", path="a", oid=sha256.hex()))
    assert reason in refusal(commit, 422, "invalid-upload")


def test_the_list_is_paged_by_links_and_filtered_by_tags(server, owner, repo):
    server.upload_folder(f"{owner}/hybrid")

    def names(response):
        return [model["id"].partition("/")[2] for model in response.json()]

    def listed(**query):
        return server.http.get("/api/models", params={"author": owner} | query)

    first = listed(limit=1)
    second = server.http.get(first.links["next"]["url"])
    assert (names(first), names(second), second.links) == (["hybrid"], ["model"], {})
    assert names(listed(filter=first.json()[0]["tags"])) == ["hybrid"]
    assert names(listed(filter="text-generation")) == names(listed(filter="parity:passed")) == []
    assert listed(pipeline_tag="text-generation").status_code == 422
