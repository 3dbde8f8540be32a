"""Downloads that end early, and servers that are killed while they store or free files."""

import hashlib
import json
import socket

import httpx
import psutil
import pytest

from blockport.service.storage.disk.embedded import open_data_dir
from blockport.service.zoo.maintenance import retention

# The garbage collector is off, so that only what the server itself lets go of is freed.
UNCOLLECTED = "import gc; gc.disable(); import runpy; runpy.run_module('blockport', run_name='__main__')"
KILLED_BEFORE_COMMIT = """
import os, runpy, sqlalchemy

@sqlalchemy.event.listens_for(sqlalchemy.Engine, "before_cursor_execute")
def watch(connection, cursor, statement, *_):
    if statement.startswith(os.environ["FATAL_STATEMENT"]):
        connection.info["doomed"] = True

@sqlalchemy.event.listens_for(sqlalchemy.Engine, "commit")
def die(connection):
    if connection.info.get("doomed"):
        os.kill(os.getpid(), 9)

runpy.run_module("blockport", run_name="__main__")
"""
LARGE = 40 * 2**20


def begin_download(server, path):
    url = server.http.base_url
    connection = socket.create_connection((url.host, url.port))
    connection.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode())
    assert b"200 OK" in connection.recv(100_000, socket.MSG_WAITALL)
    return connection


@pytest.mark.slow
def test_downloads_that_end_early_leave_nothing_behind(start_server, example_files):
    server = start_server(program=("-c", UNCOLLECTED))
    server.upload("team/model", [("a-large.dat", bytes(LARGE)), *example_files])
    process, revision = psutil.Process(server.process.pid), "/v1/models/team/model/revisions/main"
    paths = [f"{revision}/files/a-large.dat", f"{revision}/archive", "/team/model/resolve/main/a-large.dat"]

    for path in paths:
        begin_download(server, path).close()

    server.wait_for(lambda: set(paths) <= {event.get("path") for event in server.events})
    assert [file.path for file in process.open_files() if "/blobs/" in file.path] == []

    with begin_download(server, f"{revision}/archive") as connection, connection.makefile("rb") as rest:
        assert server.http.delete("/v1/models/team/model").status_code == 204
        assert len(rest.read()) < LARGE
    assert "Traceback" not in server.log
    assert "cut short" in server.log


def kill_during(server, request):
    with pytest.raises(httpx.TransportError):
        request()
    server.process.wait()
    server.variables["FATAL_STATEMENT"] = "none"


def check(server):
    done = server.command("storage", "check", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_a_server_killed_while_it_publishes_leaves_no_files(start_server):
    server = start_server(program=("-c", KILLED_BEFORE_COMMIT), FATAL_STATEMENT="INSERT INTO blobs")
    kill_during(server, lambda: server.upload_folder("team/model"))
    assert len(server.blobs) == 2
    if not server.backing:
        assert len(check(server).get("strays", [])) == 2

    server.start().wait_for(lambda: not server.blobs)


@pytest.mark.slow
def test_an_upload_in_parts_goes_on_after_a_kill_at_its_end(start_server):
    server, content = start_server(program=("-c", KILLED_BEFORE_COMMIT), FATAL_STATEMENT="INSERT INTO blobs"), b"abc"

    def attempt():
        for file in server.announce("team/model", content):
            server.send_parts(file["parts"], content)
            server.http.post(file["complete_url"])

    kill_during(server, attempt)
    server.start()
    attempt()
    attempt()

    assert server.announce("team/model", content) == []


@pytest.mark.slow
def test_a_server_killed_while_it_deletes_leaves_no_damage(start_server):
    server = start_server(
        program=("-c", KILLED_BEFORE_COMMIT), FATAL_STATEMENT="DELETE FROM blobs", BLOCKPORT_UPLOAD_SECONDS="1"
    )
    server.upload_folder("team/model")
    kill_during(server, lambda: server.http.delete("/v1/models/team/model"))

    assert check(server)["damaged"] == []
    server.start().wait_for(lambda: not server.blobs)


def test_a_file_that_no_crash_left_is_reported_and_kept(server, owner):
    sha256 = hashlib.sha256(owner.encode()).hexdigest()
    if server.backing:
        place = f"blobs/{owner}/0123"
        server.backing.store.client.put(f"{server.zoo_name}/{place}/000000", b"newer than the database")
    else:
        (place := server.data_dir / "blobs" / sha256[:2] / sha256).parent.mkdir(exist_ok=True)
        place.write_text(owner)
    server.upload_folder(f"{owner}/model")
    server.http.delete(f"/v1/models/{owner}/model")

    assert check(server).get("strays") == [str(place)]
    server.backing.store.client.delete(f"{server.zoo_name}/{place}/000000") if server.backing else place.unlink()


def test_a_transaction_that_failed_can_be_tried_again_after_tidying(tmp_path):
    with open_data_dir(tmp_path) as data, data.staging() as workspace:
        blob = workspace.stage([b"weights"])
        with data.database.write() as session:
            retention.store(session, data, [blob])
            session.rollback()

        data.tidy()

        with data.database.write() as session:
            stored = retention.store(session, data, [blob])[blob.sha256]
        assert list(data.blobs.read(stored, 0, stored.size)) == [b"weights"]
