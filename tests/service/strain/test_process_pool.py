"""Heavy work leaves the server's process, each token gets a share of the pool, and work ends with its client."""

import asyncio
import contextlib
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import psutil
import pytest
from fastapi import Depends, FastAPI

from blockport.converters.io.processes.fork_server import ForkServer
from blockport.service.http import requesters
from blockport.service.infra import pool as pools
from blockport.service.infra.errors import BusyTokenError, ClientLeftError, LimitError, WorkerLostError
from support.checkpoints import EXAMPLE
from support.service.backing import wait_for


@dataclass
class Client:
    token_id: str
    left: bool = False
    asked: int = 0
    waiting = contextlib.nullcontext

    def has_left(self):
        self.asked += 1
        return self.left

    def call(self, pool, function):
        pools.requester.set(self)
        return pool.call(function)


@pytest.fixture(scope="module")
def fork_server():
    with contextlib.closing(ForkServer(pools.__name__)) as started:
        yield started


def test_a_token_cannot_take_every_process_and_its_work_ends_when_it_leaves(fork_server, monkeypatch):
    monkeypatch.setattr(pools, "MAX_CALLS_PER_TOKEN", 3)
    pool, flood = pools.ProcessPool(fork_server, 2**40, size=2), [Client("flood") for _ in range(3)]
    with ThreadPoolExecutor(4) as threads:
        try:
            pid = threads.submit(Client("flood").call, pool, os.getpid).result()
            endless = [threads.submit(each.call, pool, signal.pause) for each in flood]
            wait_for(lambda: all(each.asked for each in flood), str)

            assert threads.submit(Client("other").call, pool, os.getpid).result() not in (pid, os.getpid())
            with pytest.raises(BusyTokenError, match="3 heavy requests"):
                threads.submit(Client("flood").call, pool, os.getpid).result()
        finally:
            for each in flood:
                each.left = True
        assert [type(each.exception()) for each in endless] == [ClientLeftError] * 3
        assert not psutil.pid_exists(pid)
        assert threads.submit(Client("flood").call, pool, partial(abs, -1)).result() == 1


def test_a_process_that_died_is_replaced_and_work_that_kills_it_is_refused(fork_server):
    pool = pools.ProcessPool(fork_server, 2**40, size=2)
    os.kill(first := pool.call(os.getpid), signal.SIGKILL)

    assert pool.call(os.getpid) != first
    with pytest.raises(WorkerLostError):
        pool.call(partial(os._exit, 3))


def test_work_that_takes_too_much_memory_is_stopped(fork_server):
    with pytest.raises(LimitError, match="1,000 bytes"):
        pools.ProcessPool(fork_server, 1000, size=2).call(signal.pause)


def test_a_flood_of_migrations_holds_up_nobody_else_and_ends_with_its_connections(guarded, owner):
    text = (EXAMPLE / "metadata.yaml").read_text()
    heavy = (text + "\nextra:\n" + "".join(f"  key{number}: [1, 2]\n" for number in range(40_000))).encode()
    head = (
        f"POST /v1/configs/migrate?to=fast-llm HTTP/1.1\r\nHost: here\r\nX-Request-ID: {owner}\r\n"
        f"Authorization: Bearer {guarded.token('read', owner)[1]}\r\nContent-Length: {len(heavy)}\r\n\r\n"
    )

    def statuses():
        return [each["status"] for each in guarded.events if each.get("request_id") == owner and "status" in each]

    with contextlib.ExitStack() as stack:
        for _ in range(60):  # That is more than the server has threads for requests.
            address = guarded.http.base_url.host, guarded.http.base_url.port
            stack.enter_context(socket.create_connection(address)).sendall(head.encode() + heavy)
        assert [guarded.http.get(path).status_code for path in ("/readyz", "/v1/models")] == [200, 200]
        assert guarded.http.post("/v1/configs/migrate?to=fast-llm", content=text).status_code == 200
        assert len(statuses()) < 20

    guarded.wait_for(lambda: len(statuses()) == 60)
    assert statuses().count(499) > 40


def test_a_token_has_a_share_of_the_threads_and_a_request_that_was_left_is_not_begun():
    app, begun, gate = FastAPI(dependencies=[Depends(requesters.take_turn)]), [], asyncio.Event()
    app.add_middleware(requesters.tracking_requesters)

    @app.get("/{name}")
    async def work(name: str):
        begun.append(name)
        if name == "flood":
            await gate.wait()

    async def ask(name):
        async def receive():
            return {"type": "http.disconnect"}

        scope = {"type": "http", "method": "GET", "path": f"/{name}", "query_string": b"", "headers": []}
        await app(scope | {"state": {"caller": Client(name)}}, receive, lambda _: asyncio.sleep(0))

    async def crowd():
        flood = asyncio.gather(*(ask("flood") for _ in range(45)), return_exceptions=True)
        while len(begun) < requesters.THREADS_PER_TOKEN:
            await asyncio.sleep(0)
        await ask("other")
        gate.set()
        return await flood

    outcomes = asyncio.run(asyncio.wait_for(crowd(), 60))
    assert begun == ["flood"] * 10 + ["other"]
    assert [type(each) for each in outcomes].count(ClientLeftError) == 35


def test_a_body_that_would_be_slow_to_parse_is_refused_unparsed(guarded, owner, refusal):
    body = {"source": "a/b", "destination": "a/c", "to": "hf"} | {f"key{number}": 0 for number in range(6000)}

    assert refusal(guarded.http.post("/v1/conversions", json=body), 422, "invalid-request").count("key") == 20
    assert "300,000 values" in refusal(guarded.http.post("/v1/batches", json=[0] * 400_000), 413, "too-large")
    with guarded.acting_as(guarded.token("read", owner)[1]) as http:
        assert "5,000 values" in refusal(http.post("/v1/conversions", json=body), 413, "too-large")
    with guarded.acting_as(None) as http:
        assert "without a token" in refusal(
            http.post("/sign-in", content="%20" * 30_000, headers={"Origin": guarded.url}), 413, "too-large"
        )


def test_a_long_form_and_a_long_card_are_handled_like_short_ones(server, owner):
    server.upload_folder(f"{owner}/model")
    card = "Some *words*, é.\n\n" * 4000

    assert server.http.post(f"/models/{owner}/model/card", data={"card": card}).status_code == 303
    assert server.http.get(f"/models/{owner}/model").text.count("Some <em>words</em>, é.") == 4000
