"""Measure how a server treats 100 mixed clients while one of them floods it with jobs.

    python benchmarks/sharing.py [--clients 100] [--backlog 1700] [--seconds 30]

Each client has an owner and a token of its own. The flooder queues its backlog first, and then keeps sending on eight
connections. One client runs tiny conversions one after another. The rest list, read, download, tag and upload, with a
pause of about a second between requests.

If BLOCKPORT_DATABASE_URL and BLOCKPORT_BUCKET name a new fleet, the server runs there.
"""

import argparse
import os
import random
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import datetime
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import httpx
from harness import EXAMPLE, describe_machine, scratch, serving

from blockport.service.access.tokens import Tokens
from blockport.service.infra.settings import Settings
from blockport.service.storage.opening import open_database

FLOOD_CONNECTIONS = 8
FILES = [("files", (path.name, path.read_bytes())) for path in EXAMPLE.iterdir()]

_numbers = count()


class Client:
    def __init__(self, http: httpx.Client, owner: str, token: str) -> None:
        self.owner, self.model = owner, f"/v1/models/{owner}/old"
        self.statuses: list[int] = []
        self._http, self._headers = http, {"Authorization": f"Bearer {token}"}

    def send(self, method: str, path: str, **arguments: Any) -> httpx.Response:
        response = self._http.request(method, path, headers=self._headers, **arguments)
        self.statuses.append(response.status_code)
        return response

    def upload(self) -> None:
        self.send("POST", f"{self.model}/revisions", files=[*FILES, ("files", ("notes.txt", os.urandom(8).hex()))])

    def convert(self) -> httpx.Response:
        """Make each request differ in an option, so that none is answered with an earlier output."""
        number = next(_numbers)
        body = {"source": f"{self.owner}/old", "destination": f"{self.owner}/{number}", "to": "fast-llm"}
        return self.send("POST", "/v1/conversions", json=body | {"verify": False, "max_shard_size": 10**9 + number})

    def run_job(self) -> dict[str, Any]:
        job: dict[str, Any] = self.convert().raise_for_status().json()
        while job["finished_at"] is None:
            time.sleep(0.2)
            job = self.send("GET", f"/v1/jobs/{job['id']}").raise_for_status().json()
        assert job["status"] == "succeeded", job["error"]
        return job

    def browse(self) -> None:
        time.sleep(random.expovariate(1))
        reads = ["/v1/models", "/v1/jobs", "/readyz", self.model, f"{self.model}/revisions/main/archive"]
        tag = partial(self.send, "PUT", f"{self.model}/tags/v{next(_numbers)}", json={"revision": "main"})
        actions: list[Callable[[], object]] = [*(partial(self.send, "GET", path) for path in reads), tag, self.upload]
        random.choices(actions, weights=[5, 5, 2, 5, 1, 1.8, 0.2])[0]()


def between(job: dict[str, Any], start: str, end: str) -> float:
    return (datetime.fromisoformat(job[end]) - datetime.fromisoformat(job[start])).total_seconds()


def flood_and_probe(clients: list[Client], seconds: float) -> list[dict[str, Any]]:
    """Let every client work for this long, and return the jobs of the second."""
    (flooder, prober, *others), stop = clients, threading.Event()
    jobs: list[dict[str, Any]] = []

    def repeat(action: Callable[[], object]) -> None:
        while not stop.is_set():
            action()

    actions = [
        *[flooder.convert] * FLOOD_CONNECTIONS,
        *(each.browse for each in others),
        lambda: jobs.append(prober.run_job()),
    ]
    with ThreadPoolExecutor(len(actions)) as pool:
        work = [pool.submit(repeat, each) for each in actions]
        time.sleep(seconds)
        stop.set()
    for each in work:
        each.result()
    return jobs


def run(folder: Path, number: int, backlog: int, seconds: float) -> bool:
    with open_database(Settings(data_dir=folder), create=True) as database:
        owners = ["flooder", "prober", *(f"team-{each}" for each in range(number - 2))]
        tokens = {owner: Tokens(database).create(owner, "write", [owner])[1] for owner in owners}
    with ExitStack() as stack:
        server = stack.enter_context(serving(folder))
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
        http = stack.enter_context(httpx.Client(base_url=server.url, timeout=120, limits=limits, trust_env=False))
        flooder, prober, *_ = clients = [Client(http, owner, token) for owner, token in tokens.items()]
        for client in clients:
            client.upload()
        alone = [between(prober.run_job(), "started_at", "finished_at") for _ in range(3)][-1]
        with ThreadPoolExecutor(FLOOD_CONNECTIONS) as pool:
            list(pool.map(lambda _: flooder.convert(), range(backlog)))
        jobs = flood_and_probe(clients, seconds)
        last_in_line = flooder.send("GET", "/v1/jobs", params={"status": "queued", "limit": 1}).json()["items"]
        assert last_in_line, "The flooder's backlog ran out. Raise --backlog."

    statuses = Counter(status for client in clients for status in client.statuses)
    errors = sum(amount for status, amount in statuses.items() if status >= 500)
    length = statistics.median(between(job, "started_at", "finished_at") for job in jobs)
    waits = [between(job, "created_at", "started_at") / length for job in jobs]
    print(f"{describe_machine()}\n{number} clients got these statuses: {dict(sorted(statuses.items()))}")
    print(f"The flooder queued {flooder.statuses.count(202):,} jobs")
    print(f"Server errors: {errors} (target 0)")
    print(f"A tiny job ran for {length:.2f} s under this load, and for {alone:.2f} s alone")
    print(
        f"Another owner's {len(jobs)} jobs started after a median of {statistics.median(waits):.2f} job lengths, "
        f"and at most {max(waits):.2f} (target 2)"
    )
    return not errors and max(waits) <= 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=100)
    parser.add_argument("--backlog", type=int, default=1700, help="jobs that the flooder queues before the rest start")
    parser.add_argument("--seconds", type=float, default=30)
    arguments = parser.parse_args()
    with scratch() as folder:
        sys.exit(not run(folder, arguments.clients, arguments.backlog, arguments.seconds))


if __name__ == "__main__":
    main()
