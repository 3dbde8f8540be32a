"""Measure a server under strain, and print each figure beside its target.

    python benchmarks/strain.py [migrations] [tensors] [streams] [writers] [connections] [disk]

Each part starts a server of its own under `ulimit -n 1024`, and all run by default. `disk` needs root.
"""

import argparse
import json
import math
import os
import resource
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import psutil
from harness import EXAMPLE, Server, describe_machine, scratch, serving

from blockport.service.access.tokens import Tokens
from blockport.service.infra.settings import Settings
from blockport.service.storage.opening import open_database

Figure = tuple[str, float, float | None]
"""A figure has a label, a value, and perhaps a target that it must not exceed."""

BLOCKS, EXPERTS = 128, 259


@contextmanager
def client(folder: Path) -> Iterator[tuple[Server, httpx.Client]]:
    with open_database(Settings(data_dir=folder), create=True) as database:
        _, secret = Tokens(database).create("benchmark", "admin", None)
    limits, headers = httpx.Limits(max_connections=None), {"Authorization": f"Bearer {secret}"}
    with (
        serving(folder, open_files=1024) as server,
        httpx.Client(base_url=server.url, headers=headers, timeout=300, limits=limits, trust_env=False) as http,
    ):
        yield server, http


def upload(http: httpx.Client, model: str, folder: Path = EXAMPLE, padding: int = 8) -> httpx.Response:
    files = [(path.name, path.read_bytes()) for path in folder.iterdir()] + [("padding", os.urandom(padding))]
    return http.post(f"/v1/models/{model}/revisions", files=[("files", file) for file in files])


def convert(http: httpx.Client, destination: str, **options: object) -> dict[str, Any]:
    body = {"source": "team/old", "destination": destination, "to": "hf", "verify": False} | options
    job: dict[str, Any] = http.post("/v1/conversions", json=body).raise_for_status().json()
    return job


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def fetch(http: httpx.Client, path: str) -> float:
    return seconds(lambda: http.get(path).raise_for_status())


def connect(stack: ExitStack, http: httpx.Client, request: str = "") -> socket.socket:
    connection = stack.enter_context(socket.create_connection((http.base_url.host, http.base_url.port)))
    connection.sendall(request.encode())
    return connection


def cores_used(server: Server, span: float) -> float:
    """Return the share of a core that the server and its children use over the next seconds."""
    family = [parent := psutil.Process(server.pid), *parent.children(recursive=True)]
    before = sum(sum(each.cpu_times()[:2]) for each in family)
    time.sleep(span)
    return float(sum(sum(each.cpu_times()[:2]) for each in family) - before) / span


def migrations(folder: Path) -> Iterator[Figure]:
    config = (EXAMPLE / "metadata.yaml").read_text()
    datasets = "".join(f"      - {{type: memmap, path: d{number}}}\n" for number in range(5800))
    heavy = f"model: {{}}\ndata:\n  datasets:\n   training:\n     type: concatenated\n     datasets:\n{datasets}"
    with client(folder) as (server, http):
        with open_database(Settings(data_dir=folder), create=False) as database:
            _, reader = Tokens(database).create("reader", "read", None)
        migrate = partial(http.post, "/v1/configs/migrate?to=fast-llm")
        yield (
            f"Seconds for one migration of {len(heavy) // 1000} kB",
            seconds(lambda: migrate(content=heavy).raise_for_status()),
            None,
        )
        head = f"Host: localhost\r\nAuthorization: Bearer {reader}\r\nContent-Length: {len(heavy)}"
        with ExitStack() as stack:
            for _ in range(45):
                connect(stack, http, f"POST /v1/configs/migrate?to=fast-llm HTTP/1.1\r\n{head}\r\n\r\n{heavy}")
            time.sleep(1)
            for path in ("/readyz", "/v1/models", "/v1/jobs"):
                yield f"Seconds for {path} during 45 of them, at worst", max(fetch(http, path) for _ in range(10)), 0.3
            yield (
                "Seconds for another token's migration",
                seconds(lambda: migrate(content=config).raise_for_status()),
                None,
            )
        time.sleep(2)
        yield "Per cent of a core in use, 2 s after their clients have left", 100 * cores_used(server, 2), 10


def write_mixtral(folder: Path) -> None:
    """Write a Mixtral of 100,355 tensors, which are tiny and all zero."""
    experts = [f"block_sparse_moe.experts.{number}.w{part}" for number in range(EXPERTS) for part in (1, 2, 3)]
    block: dict[str, tuple[int, ...]] = dict.fromkeys([*experts, *(f"self_attn.{x}_proj" for x in "qkvo")], (4, 4))
    block |= {"input_layernorm": (4,), "post_attention_layernorm": (4,), "block_sparse_moe.gate": (EXPERTS, 4)}
    shapes = {f"model.layers.{number}.{name}": shape for number in range(BLOCKS) for name, shape in block.items()}
    shapes |= {"model.embed_tokens": (4, 4), "model.norm": (4,), "lm_head": (4, 4)}
    header, end = {}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + 4 * math.prod(shape)]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    sizes = {"hidden_size": 4, "intermediate_size": 4, "vocab_size": 4, "num_attention_heads": 1}
    sizes |= {"num_key_value_heads": 1, "num_local_experts": EXPERTS}
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(end))
    (folder / "config.json").write_text(json.dumps({"model_type": "mixtral", "num_hidden_layers": BLOCKS, **sizes}))


def tensors(folder: Path) -> Iterator[Figure]:
    write_mixtral(folder / "model")
    with client(folder / "data") as (server, http):
        yield (
            "Seconds to upload 100,000 tensors",
            seconds(lambda: upload(http, "team/old", folder / "model").raise_for_status()),
            None,
        )
        yield "Seconds to start their conversion", seconds(lambda: convert(http, "team/new")), 1
        while not (job := http.get("/v1/jobs?summary=true").json()["items"][0])["finished_at"]:
            time.sleep(0.5)
        assert job["status"] == "succeeded", job["error"]
        repeats = [seconds(partial(convert, http, f"team/copy-{number}")) for number in range(4)]
        yield "Seconds to repeat it and parse the whole report, at worst", max(repeats), None
        pages = ["/jobs", f"/jobs/{job['id']}", "/v1/jobs?summary=true", "/models/team/new", "/models/team/new/tensors"]
        for path in (*pages, "/models/team/new/tensors?search=norm&start=20000"):
            yield f"Seconds for {path.replace(job['id'], 'ID')}", fetch(http, path), 0.3
        before = server.cpu_seconds()
        yield "Megabytes in the full list of five jobs", len(http.get("/v1/jobs").content) / 1e6, None
        yield "The server's CPU seconds for that list", server.cpu_seconds() - before, 1
        yield "The server's peak memory in MiB", server.peak_mib(), 400


def streams(folder: Path) -> Iterator[Figure]:
    os.environ["BLOCKPORT_CONCURRENT_GPU_JOBS"] = "0"  # The jobs then stay queued.
    with client(folder) as (server, http), ExitStack() as stack:
        upload(http, "team/old").raise_for_status()
        jobs = [convert(http, f"team/{number}", device="cuda")["id"] for number in range(500)]
        yield "Per cent of a core for a server with 500 queued jobs", (idle := 100 * cores_used(server, 5)), None
        head = f"Host: localhost\r\nAuthorization: {http.headers['Authorization']}"
        for job in jobs:
            assert b" 200 " in connect(stack, http, f"GET /v1/jobs/{job}/events HTTP/1.1\r\n{head}\r\n\r\n").recv(100)
        time.sleep(5)
        yield "Per cent of a core that an idle stream for each adds", 100 * cores_used(server, 16) - idle, 10


def writers(folder: Path) -> Iterator[Figure]:
    with client(folder) as (_, http), ThreadPoolExecutor(100) as threads:

        def write(number: int) -> list[int]:
            model = f"team/model-{number}"
            answers = [upload(http, model)]
            answers += (http.put(f"/v1/models/{model}/tags/v{tag}", json={"revision": "main"}) for tag in range(8))
            body = {"source": model, "destination": f"{model}-new", "to": "hf", "verify": False}
            return [each.status_code for each in (*answers, http.post("/v1/conversions", json=body))]

        statuses = Counter(status for each in threads.map(write, range(100)) for status in each)
    failed = sum(count for status, count in statuses.items() if status >= 400)
    yield f"Refusals among {statuses.total():,} writes by 100 clients", failed, 0


def connections(folder: Path) -> Iterator[Figure]:
    with client(folder) as (_, http), ExitStack() as stack:
        for _ in range(1100):
            connect(stack, http)
        yield "Seconds for /readyz beside 1,100 silent connections", fetch(http, "/readyz"), 1
        yield "Refused uploads beside them", upload(http, "team/old").is_error, 0


def disk(folder: Path) -> Iterator[Figure]:
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", folder], check=True)
    try:
        with client(folder / "data") as (_, http):
            upload(http, "team/old", padding=50 * 10**6).raise_for_status()
            with suppress(OSError), (folder / "filling").open("wb", buffering=0) as file:
                while True:
                    file.write(bytes(4096))
            answers = [http.get("/readyz"), http.delete("/v1/models/team/old"), http.get("/readyz")]
        statuses = [each.status_code for each in answers]
        yield f"Wrong answers to /readyz, DELETE, /readyz on a full disk: {statuses}", statuses != [503, 204, 200], 0
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


PARTS = {part.__name__: part for part in (migrations, tensors, streams, writers, connections, disk)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parts = parser.parse_args().parts
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}; choose among {', '.join(PARTS)}")
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    print(describe_machine())
    met = True
    for name in parts:
        with scratch() as folder:
            for label, value, target in PARTS[name](folder):
                met &= (within := target is None or value <= target)
                verdict = "" if target is None else f" (target {target:g}{'' if within else ', MISSED'})"
                print(f"{label}: {value:.3g}{verdict}", flush=True)
    sys.exit(not met)


if __name__ == "__main__":
    main()
