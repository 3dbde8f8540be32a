"""The server goes on working with many streams, writers and connections, and on a full disk."""

import asyncio
import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import event, text, update

from blockport.service.access.gate import Gate
from blockport.service.access.tokens import Tokens
from blockport.service.app import create_app
from blockport.service.jobs import watch
from blockport.service.jobs.engine.tables import JobRow
from blockport.service.storage.disk.embedded import open_data_dir
from blockport.service.zoo.catalogue import Zoo
from support.service.processes import Server
from support.service.zoos import store_example


@pytest.fixture
def database(tmp_path):
    with open_data_dir(tmp_path) as data:
        yield data.database


def test_500_streams_share_a_few_queries_and_wake_only_for_what_concerns_them(database, monkeypatch):
    monkeypatch.setattr(watch, "_POLL_SECONDS", 0)
    token, _ = Tokens(database).create("reader", "read", None)
    ids, queries = [f"{number:032}" for number in range(500)], []
    with database.write() as session:
        fields = {"kind": "diff", "status": "queued", "queue": "cpu", "inputs": [], "request": {}, "warnings": []}
        session.add_all(JobRow(id=each, **fields) for each in ids)
    event.listen(database.engine, "before_cursor_execute", lambda *_: queries.append(1))

    async def follow():
        watcher = watch.Watch(database)
        stamps = await asyncio.gather(*(watcher.changed(each, ()) for each in ids))
        assert 0 < len(queries) < 20
        streams = [asyncio.create_task(watcher.changed(*each)) for each in zip(ids, stamps, strict=True)]
        with database.write() as session:
            session.execute(update(JobRow).filter_by(id=ids[7]).values(progress={"done": 1}))
        woken, _ = await asyncio.wait(streams, timeout=60, return_when=asyncio.FIRST_COMPLETED)
        assert woken == {streams[7]}
        Tokens(database).revoke(token.id)
        assert not (await asyncio.wait(streams, timeout=60))[1]

    asyncio.run(follow())


def test_100_writers_never_find_the_database_locked(database):
    with database.write() as session:
        session.execute(text("CREATE TABLE counter AS SELECT 0 AS value"))

    def write(_):
        with database.write() as session:
            session.execute(text("PRAGMA busy_timeout=0"))  # From now on, meeting the lock is an error at once.
            session.execute(text("UPDATE counter SET value = value + 1"))

    with ThreadPoolExecutor(100) as threads:
        list(threads.map(write, range(200)))
    with database.read() as session:
        assert session.scalar(text("SELECT value FROM counter")) == 200


@pytest.mark.slow
def test_more_connections_than_descriptors_do_not_stop_the_server(tmp_path, closing):
    limited = (
        "import resource, runpy; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)); "
        "runpy.run_module('blockport', run_name='__main__')"
    )
    server = closing(Server(tmp_path, program=("-c", limited))).start()
    address = server.http.base_url.host, server.http.base_url.port
    unfinished = b"POST /v1/conversions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"

    for sent in (b"", b"GET /v1/mod", unfinished):
        with contextlib.ExitStack() as stack:
            for _ in range(280):
                stack.enter_context(socket.create_connection(address)).sendall(sent)
            assert server.http.get("/readyz", headers={"Connection": "close"}).status_code == 200
            if not sent:
                server.upload_folder("team/model")
    assert "Too many open files" not in server.log


@pytest.mark.parametrize("route", ["", "/revisions/main"])
def test_a_full_disk_is_not_ready_and_deleting_frees_it(small_disk, route, refusal):
    with open_data_dir(small_disk / "data") as data:
        zoo = Zoo(data)
        http = TestClient(create_app(zoo, None, Gate(data.database, loopback=True)), "http://localhost")
        for name in ("first", "second"):
            store_example(zoo, f"team/{name}", padding=os.urandom(1_500_000))
        assert http.get("/readyz").status_code == 200

        for name in ("first", "second"):  # The second time shows that the reserve has been restored.
            with (small_disk / name).open("wb", buffering=0) as file, contextlib.suppress(OSError):
                while True:
                    file.write(bytes(4096))
            assert "disk is full" in refusal(http.get("/readyz"), 503, "unavailable")
            assert http.put(f"/v1/models/team/{name}/tags/v1", json={"revision": "main"}).status_code == 507

            assert http.delete(f"/v1/models/team/{name}{route}").status_code == 204
            assert http.get("/readyz").status_code == 200
