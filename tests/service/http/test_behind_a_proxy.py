"""A slow commit keeps its connection alive, and an error that comes late is still an error."""

import contextlib
import re
import time

import httpx
import pytest
from huggingface_hub import HfApi

import blockport
from blockport.service.zoo.schemas import size_warnings
from support.checkpoints import EXAMPLE
from support.service.processes import Server

# Here every commit is slow enough for a heartbeat, and a file of over 100 kB is too large for Hub clients.
PROGRAM = """
from blockport.service.http import heartbeat
from blockport.service.zoo import schemas
heartbeat._SECONDS, schemas._LARGEST_HUB_DOWNLOAD = 0.0005, 100_000
import blockport.__main__
"""


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    with contextlib.closing(Server(tmp_path_factory.mktemp("server"), program=("-c", PROGRAM)).start()) as server:
        yield server


def test_only_a_caller_that_asks_gets_spaces(slow, owner, example_files):
    files = [("files", file) for file in example_files]
    plain, asked = (
        slow.http.post(f"/v1/models/{owner}/model/revisions{query}", files=files) for query in ("", "?heartbeat=true")
    )
    assert (plain.status_code, plain.text[0], asked.status_code, asked.text[0]) == (201, "{", 200, " ")
    assert plain.json() == asked.json()


def test_a_late_error_cuts_the_connection_and_reaches_our_client(slow, owner, tmp_path):
    with pytest.raises(httpx.RemoteProtocolError):
        slow.http.post(f"/v1/models/{owner}/model/revisions?heartbeat=true", files=[("files", ("lone.txt", b"x"))])
    (tmp_path / "lone.txt").write_text("x")
    with blockport.Client(slow.url) as client:
        with pytest.raises(blockport.CheckpointError):
            client.push(tmp_path, f"{owner}/model")
        assert client.push(EXAMPLE, f"{owner}/model").revision.format == "fast_llm"


def test_a_hub_client_reads_past_the_spaces_and_notices_a_late_error(slow, owner):
    api, repo = HfApi(endpoint=slow.url, token="none"), f"{owner}/model"
    api.create_repo(repo)
    commit = api.upload_file(path_or_fileobj=b"text", path_in_repo="notes.txt", repo_id=repo)
    assert slow.history(repo) == [commit.oid]
    with pytest.raises(Exception, match="incomplete chunked read|ended prematurely"):
        api.delete_file("absent.txt", repo)


@pytest.mark.slow
def test_an_idle_connection_stays_open(slow):
    with httpx.Client(base_url=slow.url, limits=httpx.Limits(keepalive_expiry=60), trust_env=False) as http:
        first = http.get("/healthz").extensions["network_stream"]
        time.sleep(6)
        assert http.get("/healthz").extensions["network_stream"] is first


def test_a_file_too_large_for_hub_clients_is_warned_of(slow, owner):
    assert size_warnings({"fits": 50 * 10**9}) == []
    assert "this server: vast. Fetch" in size_warnings({"fits": 1, "vast": 50 * 10**9 + 1})[0]
    (warning,) = slow.upload_folder(f"{owner}/old")["warnings"]
    assert re.search(rf"{owner}/old@\w+: {re.escape(warning)}", slow.log)
    job = slow.finished(slow.convert(f"{owner}/old", f"{owner}/new").json()["id"])
    assert "over 50 GB" in job["result"]["report"]["warnings"][-1]
