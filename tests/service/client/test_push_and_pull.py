"""Uploads in parts, and `push` and `pull`."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys

import pytest

from blockport import CheckpointError, Client, OutputError, RemoteError, UnavailableError, UsageError
from support.checkpoints import EXAMPLE

SIZE = 5_000_000


class StopError(Exception):
    pass


@pytest.fixture
def content(owner):
    return random.Random(owner).randbytes(SIZE)


@pytest.fixture
def folder(tmp_path, content):
    folder = shutil.copytree(EXAMPLE, tmp_path / "source")
    (folder / "extra").mkdir()
    (folder / "extra" / "é #1?.dat").write_bytes(content)
    (folder / "empty").touch()
    return folder


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_the_commands_skip_what_the_other_side_has(guarded, owner, folder, tmp_path):
    _, secret = guarded.token("write", owner)

    def run(*arguments):
        variables = os.environ | {"BLOCKPORT_SERVER": guarded.url, "BLOCKPORT_TOKEN": secret}
        command = [sys.executable, "-m", "blockport", *arguments]
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)

    assert json.loads(run("push", folder, f"{owner}/a", "-m", "First", "--json").stdout)["message"] == "First"
    assert "sent 0 bytes" in run("push", folder, f"{owner}/b").stdout
    refused = run("push", folder, "other/a")
    assert (refused.returncode, "rights" in refused.stderr) == (2, True)
    shutil.copytree(folder / "extra", tmp_path / "out" / "extra")
    assert "fetched 144.7 kB of 5.1 MB" in run("pull", f"{owner}/b", tmp_path / "out").stdout
    assert contents(tmp_path / "out") == contents(folder)


@pytest.mark.slow
def test_a_push_outlives_a_killed_server(start_server, folder, content, tmp_path):
    server = start_server(BLOCKPORT_PART_SIZE="500KB")
    port = server.http.base_url.port
    server.send_parts(server.announce("team/model", content)[0]["parts"][:4], content)
    lacking_after_restart = []

    def restart_once(stage, done, total):
        if stage == "uploading" and not lacking_after_restart:
            server.kill()
            lacking_after_restart.extend(server.start(port).announce("team/model", content))

    with Client(server.url) as client:
        client.push(folder, "team/model", progress=restart_once)
        client.pull("team/model", tmp_path / "out")

    assert min(part["offset"] for part in lacking_after_restart[0]["parts"]) >= 2_000_000
    assert (tmp_path / "out" / "extra" / "é #1?.dat").read_bytes() == content
    assert server.uploads == []


def test_parts_survive_a_broken_connection(server, owner, folder, content, refusal):
    (file,) = server.announce(f"{owner}/model", content)
    first, *middle, last = file["parts"]
    server.send_parts(reversed(middle), content)
    url = server.http.base_url
    with socket.create_connection((url.host, url.port)) as connection:
        head = f"PUT {first['url']} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {first['size']}\r\n\r\n"
        connection.sendall(head.encode() + bytes(1000))

    assert "500,000 bytes" in refusal(server.http.put(last["url"], content=b"short"), 422, "invalid-upload")
    refusal(server.http.put(last["url"], content=content[:500_001]), 422, "invalid-upload")
    refusal(server.http.put(last["url"].replace("/10?", "/11?")), 422, "invalid-upload")
    assert "lacks 2" in refusal(server.http.post(file["complete_url"]), 409, "conflict")

    with Client(server.url) as client:
        sent = client.push(folder, f"{owner}/model")
    assert 1_000_000 <= sent.moved < 1_500_000


@pytest.mark.slow
def test_a_wrong_hash_is_refused_and_a_late_part_changes_nothing(server, owner, example_files, content, refusal):
    (file,) = server.announce(f"{owner}/model", content)
    server.send_parts(file["parts"], bytes(SIZE))
    assert "sha256" in refusal(server.http.post(file["complete_url"]), 422, "invalid-upload")
    assert len(server.announce(f"{owner}/model", content)[0]["parts"]) == 10

    server.send_parts(file["parts"], content)
    assert [server.http.post(file["complete_url"]).status_code for _ in range(2)] == [204, 204]
    server.send_parts(file["parts"][:1], bytes(SIZE))

    assert server.command("storage", "check").returncode == 0
    refusal(server.commit(f"{owner}/model", [("../out", content)]), 422, "invalid-upload")
    refusal(server.commit(f"{owner}/model", [("lone.txt", content)]), 422, "invalid-checkpoint")


def test_a_pull_resumes_checks_and_does_not_overwrite(server, owner, folder, tmp_path):
    out, reference = tmp_path / "out", f"{owner}/model"

    def stop_halfway(stage, done, total):
        if stage == "downloading" and done > SIZE / 2:
            raise StopError

    with Client(server.url) as client:
        client.push(folder, reference)
        with pytest.raises(StopError):
            client.pull(reference, out, progress=stop_halfway)
        assert [path.name for path in out.iterdir()] == [".blockport-pull"]
        assert client.pull(reference, out).moved < 0.6 * SIZE
        assert contents(out) == contents(folder)

        (out / "empty").write_text("mine")
        with pytest.raises(OutputError, match="--overwrite"):
            client.pull(reference, out)
        (out / "model.safetensors").touch()
        done = client.pull(reference, out, overwrite=True)
        assert (done.moved, done.replaced, done.others) == (0, ("empty",), ("model.safetensors",))
        (out / "model.safetensors").unlink()
        assert contents(out) == contents(folder)

        with pytest.raises(StopError):
            client.pull(reference, tmp_path / "spoilt", progress=stop_halfway)
        max((tmp_path / "spoilt").glob("*/*"), key=lambda path: path.stat().st_size).write_bytes(b"rot")
        with pytest.raises(CheckpointError, match="sha256"):
            client.pull(reference, tmp_path / "spoilt")
        with pytest.raises(RemoteError, match="no revision or tag 'v9'"):
            client.pull(f"{reference}@v9", out)


def test_a_server_that_is_not_there():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with (
            Client(f"http://127.0.0.1:{deaf.getsockname()[1]}") as client,
            pytest.raises(UnavailableError, match="reach"),
        ):
            client.job("any")
    with pytest.raises(UsageError, match="http://HOST"):
        Client("localhost:8000")
