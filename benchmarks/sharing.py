"""Measure how a server treats 100 mixed clients while one of them floods it with jobs.

    python benchmarks/sharing.py [--clients 100] [--backlog 1700] [--seconds 20]

Each client has an owner and a token of its own. The flooder begins with a backlog, and keeps sending jobs on eight
connections. One client runs tiny conversions one after another. The rest list, read, download, tag and upload, with a
pause of about a second between requests. At the end the flooder cancels its jobs, and times a new one.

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

from blockport.service.access.caller import LOCAL_USER
from blockport.service.access.tokens import Tokens
from blockport.service.infra.database import Database
from blockport.service.infra.settings import Settings
from blockport.service.jobs.engine.rows import Submission
from blockport.service.jobs.engine.store import JobStore
from blockport.service.jobs.kinds.conversion.job import CONVERSION
from blockport.service.jobs.kinds.conversion.schemas import ConversionRequest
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


def add_backlog(database: Database, job: dict[str, Any], size: int) -> None:
    """Queue variants of a job straight in the database, which takes a tenth of the time that requests would."""
    store, request = JobStore(database, {}), ConversionRequest(**job["request"])
    for _ in range(size):
        variant = request.model_copy(update={"max_shard_size": 10**9 + next(_numbers)})
        store.create(LOCAL_USER, CONVERSION, Submission(variant, inputs=[request.source], writes=["flooder"]))


def cancel_backlog(database: Database, flooder: Client) -> int:
    """Cancel the queued jobs, and return how many were cancelled before they ended."""
    with ThreadPoolExecutor(FLOOD_CONNECTIONS) as pool:
        paths = [f"/v1/jobs/{job_id}/cancel" for job_id in JobStore(database, {}).tickets("queued")]
        return sum(each.is_success for each in pool.map(partial(flooder.send, "POST"), paths))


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
        database = stack.enter_context(open_database(Settings(data_dir=folder), create=False))
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
        http = stack.enter_context(httpx.Client(base_url=server.url, timeout=120, limits=limits, trust_env=False))
        flooder, *_ = clients = [Client(http, owner, token) for owner, token in tokens.items()]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(Client.upload, clients))
        add_backlog(database, flooder.run_job(), backlog)
        jobs = flood_and_probe(clients, seconds)
        cancelled = cancel_backlog(database, flooder)
        assert cancelled, "The flooder's backlog ran out. Raise --backlog."
        afterwards = between(flooder.run_job(), "created_at", "started_at")

    statuses = Counter(status for client in clients for status in client.statuses)
    errors = sum(amount for status, amount in statuses.items() if status >= 500)
    length = statistics.median(between(job, "started_at", "finished_at") for job in jobs)
    waits = [between(job, "created_at", "started_at") / length for job in jobs]
    print(f"{describe_machine()}\n{number} clients got these statuses: {dict(sorted(statuses.items()))}")
    print(f"Server errors: {errors} (target 0)")
    print(f"A tiny job ran for {length:.2f} s under this load")
    print(
        f"Another owner's {len(jobs)} jobs started after a median of {statistics.median(waits):.2f} job lengths, "
        f"and at most {max(waits):.2f} (target 2)"
    )
    print(f"After {cancelled:,} cancellations, the flooder's next job started in {afterwards:.2f} s")
    return not errors and max(waits) <= 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=100)
    parser.add_argument("--backlog", type=int, default=1700, help="jobs of the flooder that wait at the start")
    parser.add_argument("--seconds", type=float, default=20)
    arguments = parser.parse_args()
    with scratch() as folder:
        sys.exit(not run(folder, arguments.clients, arguments.backlog, arguments.seconds))


if __name__ == "__main__":
    main()
