"""Measure how soon a tiny conversion ends, and how quickly a job's status answers while conversions run.

Then measure the time, memory and scratch space of a large one. If BLOCKPORT_DATABASE_URL and BLOCKPORT_BUCKET name a
new fleet, the server and the worker run there.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Any

import checkpoints
import httpx
import psutil
from harness import BLOCKPORT, EXAMPLE, copy_baseline, describe_machine, measure, running, scratch, serving

_numbers = count()


def run_job(http: httpx.Client, body: dict[str, Any], wait: Callable[[], None]) -> dict[str, Any]:
    """Run a conversion to its end, calling `wait` before each poll of the job."""
    job: dict[str, Any] = http.post("/v1/conversions", json=body).raise_for_status().json()
    while job["finished_at"] is None:
        wait()
        job = http.get(f"/v1/jobs/{job['id']}").json()
    assert job["status"] == "succeeded", job["error"]
    return job


def convert(http: httpx.Client, *, verify: bool = False) -> dict[str, Any]:
    """Make each request differ in an option, so that none is answered with an earlier output."""
    number = next(_numbers)
    body = {"source": "bench/old", "destination": f"bench/{number}", "to": "fast-llm", "verify": verify}
    return run_job(http, body | {"max_shard_size": 10**9 + number}, lambda: time.sleep(0.02))


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def convert_large(http: httpx.Client, folder: Path, worker: int, gigabytes: float) -> None:
    checkpoints.write_llama(folder / "llama", gigabytes)
    pushed = measure([*BLOCKPORT, "push", folder / "llama", "bench/llama", "--server", str(http.base_url)])
    body = {"source": "bench/llama", "destination": "bench/large", "to": "fast-llm", "verify": False}
    memory = used = 0

    def sample() -> None:
        nonlocal memory, used
        time.sleep(0.1)
        with suppress(psutil.Error, OSError):
            memory = max(memory, *(each.memory_info().rss for each in psutil.Process(worker).children(recursive=True)))
            files = (each.stat() for each in folder.glob("*/*scratch/**/*"))
            used = max(used, sum(each.st_blocks * 512 for each in files if each.st_nlink == 1))

    copy = copy_baseline(folder / "llama", folder / "copy").seconds
    seconds = timed(lambda: run_job(http, body, sample))
    print(f"{gigabytes} GB: pushed in {pushed.seconds:.1f} s and converted in {seconds:.1f} s")
    print(f"Against a copy: {pushed.seconds / copy:.2f} for the push and {seconds / copy:.2f} for the job (target 1.3)")
    print(f"The job's sampled peaks: {memory / 2**20:.0f} MiB of memory and {used / 2**20:.0f} MiB of scratch space")


def run(folder: Path, jobs: int, requests: int, gigabytes: float) -> None:
    fleet = "BLOCKPORT_DATABASE_URL" in os.environ
    with ExitStack() as stack:
        server = stack.enter_context(serving(folder / "server", *["--no-worker"] * fleet))
        worker = stack.enter_context(running("worker", "--data-dir", folder / "worker"))[0] if fleet else server.pid
        http = stack.enter_context(httpx.Client(base_url=server.url, timeout=120, trust_env=False))
        files = [("files", (path.name, path.read_bytes())) for path in EXAMPLE.iterdir()]
        http.post("/v1/models/bench/old/revisions", files=files).raise_for_status()
        print(f"{'A fleet' if fleet else 'Embedded'}; {describe_machine()}")

        times = [timed(lambda: convert(http)) for _ in range(jobs)]
        print(f"Request to finished: median {statistics.median(times):.2f} s (target 1), slowest {max(times):.2f} s")

        path, times, converted = f"/v1/jobs/{convert(http)['id']}", [], []

        def keep_busy() -> None:
            while len(times) < requests:
                converted.append(convert(http))

        with ThreadPoolExecutor(2) as pool:
            busy = [pool.submit(keep_busy) for _ in range(2)]
            while len(times) < requests:
                times.append(1000 * timed(lambda: http.get(path).raise_for_status()))
                time.sleep(0.02)
        for each in busy:
            each.result()
        median, worst = statistics.median(times), statistics.quantiles(times, n=100)[-1]
        print(f"Status during {len(converted)} conversions: median {median:.0f} ms, p99 {worst:.0f} ms (target 100)")
        if gigabytes:
            convert_large(http, folder, worker, gigabytes)
        # This comes last, since torch then stays loaded in one of the processes whose memory is sampled above.
        times = [timed(lambda: convert(http, verify=True)) for _ in range(jobs)]
        print(f"With verification: median {statistics.median(times):.2f} s, and {times[0]:.2f} s for the first")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=30)
    parser.add_argument("--requests", type=int, default=600)
    parser.add_argument("--gigabytes", type=float, default=2, help="0 skips the large conversion")
    arguments = parser.parse_args()
    with scratch() as folder:
        run(folder, arguments.jobs, arguments.requests, arguments.gigabytes)


if __name__ == "__main__":
    main()
