"""How soon a tiny conversion is finished, and how quickly a job's status answers while conversions run.

With BLOCKPORT_DATABASE_URL and BLOCKPORT_BUCKET naming a new fleet, it measures a server and a worker there.
"""

import argparse
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

import httpx
from harness import EXAMPLE, describe_machine, running, scratch, serving

_numbers = count()


def convert(http: httpx.Client) -> dict[str, Any]:
    """Each differs in an option, so none is answered with an earlier output."""
    number = next(_numbers)
    body = {"source": "bench/old", "destination": f"bench/{number}", "to": "fast-llm", "verify": False}
    job = http.post("/v1/conversions", json=body | {"max_shard_size": 10**9 + number}).raise_for_status().json()
    while job["finished_at"] is None:
        time.sleep(0.02)
        job = http.get(f"/v1/jobs/{job['id']}").json()
    assert job["status"] == "succeeded", job["error"]
    return job


def timed(http: httpx.Client, path: str | None) -> float:
    started = time.perf_counter()
    convert(http) if path is None else http.get(path).raise_for_status()
    return time.perf_counter() - started


def run(folder: Path, jobs: int, requests: int) -> None:
    fleet = "BLOCKPORT_DATABASE_URL" in os.environ
    with ExitStack() as stack:
        server = stack.enter_context(serving(folder / "server", *["--no-worker"] * fleet))
        if fleet:
            stack.enter_context(running("worker", "--data-dir", folder / "worker"))
        http = stack.enter_context(httpx.Client(base_url=server.url, timeout=120, trust_env=False))
        files = [("files", (path.name, path.read_bytes())) for path in EXAMPLE.iterdir()]
        http.post("/v1/models/bench/old/revisions", files=files).raise_for_status()
        print(f"{'A fleet' if fleet else 'Embedded'}; {describe_machine()}")

        times = [timed(http, None) for _ in range(jobs)]
        print(f"Request to finished: median {statistics.median(times):.2f} s (target 1), slowest {max(times):.2f} s")

        path, times, converted = f"/v1/jobs/{convert(http)['id']}", [], []

        def keep_busy() -> None:
            while len(times) < requests:
                converted.append(convert(http))

        with ThreadPoolExecutor(2) as pool:
            busy = [pool.submit(keep_busy) for _ in range(2)]
            while len(times) < requests:
                times.append(1000 * timed(http, path))
                time.sleep(0.02)
        for each in busy:
            each.result()
        median, worst = statistics.median(times), statistics.quantiles(times, n=100)[-1]
        print(f"Status during {len(converted)} conversions: median {median:.0f} ms, p99 {worst:.0f} ms (target 100)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=30)
    parser.add_argument("--requests", type=int, default=600)
    arguments = parser.parse_args()
    with scratch() as folder:
        run(folder, arguments.jobs, arguments.requests)


if __name__ == "__main__":
    main()
