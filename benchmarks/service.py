"""Measure how fast the service moves a large checkpoint on loopback, and searches a large zoo.

    python benchmarks/service.py [--gigabytes 2] [--files 4] [--revisions 10000]

It needs Linux and curl. Each transfer is of new content, and an upload ends only when its files are durable.
"""

import argparse
import os
import shutil
import statistics
import time
from pathlib import Path

import httpx
from harness import BLOCKPORT, EXAMPLE, copy_baseline, describe_machine, folder_size, measure, scratch, serving

import blockport
from blockport.service.access.tokens import Tokens
from blockport.service.storage.disk.embedded import open_data_dir
from blockport.service.storage.tensor_lists import Survey
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.names import ModelName
from blockport.service.zoo.publishing import Draft, publish

QUERIES = (
    "/v1/models",
    "/v1/models?search=model-77",
    "/v1/models?search=absent",
    "/v1/models?owner=team-7&mixer=mamba_2",
    "/v1/models?format=fast_llm&mixer=attention&min_size=1GB",
    "/v1/models?parity=passed",
    "/api/models?search=model",
)


def transfers(root: Path, gigabytes: float, files: int) -> None:
    """The server treats weights as it does any file, so the example is padded with files of noise."""
    source = Path(shutil.copytree(EXAMPLE, root / "source"))
    noise = os.urandom(10**7)
    for number in range(files):
        with (source / f"large-{number}.dat").open("wb") as file:
            file.write(os.urandom(16))
            file.writelines([noise] * round(gigabytes * 100 / files))
    size = folder_size(source) / 1e9
    print(f"\n{size:.2f} GB{'GB/s':>24}{'server CPU s/GB':>17}{'server peak MiB':>17}{'against a copy':>16}")

    with serving(root / "data") as server:
        model = f"{server.url}/v1/models/team/large"
        curl = ["curl", "--silent", "--show-error", "--fail", "--noproxy", "*"]

        def run(label: str, *command: str | Path) -> None:
            # The disk's speed wanders, so each transfer has a copy of its own just before it.
            copy, before = copy_baseline(source, root / "copy").seconds, server.cpu_seconds()
            seconds, load = measure(command).seconds, (server.cpu_seconds() - before) / size
            target = " (target 1.3)" * label.startswith("blockport")
            figures = f"{size / seconds:>7.2f}{load:>17.2f}{server.peak_mib():>17.0f}{seconds / copy:>16.2f}"
            print(f"{label:<24}{figures}{target}")

        run("upload, curl", *curl, *(f"-Ffiles=@{path}" for path in source.iterdir()), f"{model}/revisions")
        run("download, curl", *curl, f"{model}/revisions/main/archive")
        httpx.delete(model, trust_env=False, timeout=None).raise_for_status()
        run("blockport push", *BLOCKPORT, "push", source, "team/large", "--server", server.url)
        run("blockport pull", *BLOCKPORT, "pull", "team/large", root / "pulled", "--server", server.url)


def searches(data_dir: Path, revisions: int, repeats: int) -> None:
    """Each revision is a model of its own, which gives a search the most to look through."""
    architecture = Survey(**dict(blockport.inspect(EXAMPLE)), tensor_list=None)
    with open_data_dir(data_dir) as data:
        zoo = Zoo(data)
        _, secret = Tokens(data.database).create("benchmark", "read", [f"team-{number}" for number in range(100)])
        files = {path.name: data.blobs.stage(data.scratch, [path.read_bytes()]) for path in EXAMPLE.iterdir()}
        with data.database.write() as session:
            for number in range(revisions):
                publish(zoo, session, Draft(ModelName(f"team-{number % 100}", f"model-{number}"), files, architecture))

    print(f"\n{f'{revisions:,} revisions':<58}{'found':>6}{'median ms':>11}{'p95 ms':>8}")
    headers = {"Authorization": f"Bearer {secret}"}
    with serving(data_dir) as server, httpx.Client(base_url=server.url, headers=headers, trust_env=False) as http:
        for query in QUERIES:
            answer = http.get(query).raise_for_status().json()
            times = []
            for _ in range(repeats):
                started = time.perf_counter()
                http.get(query).raise_for_status()
                times.append(1000 * (time.perf_counter() - started))
            found = len(answer if isinstance(answer, list) else answer["items"])
            print(
                f"{query:<58}{found:>6}{statistics.median(times):>11.1f}{statistics.quantiles(times, n=20)[-1]:>8.1f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=2, help="0 skips the transfers")
    parser.add_argument("--files", type=int, default=4, help="that share those gigabytes")
    parser.add_argument("--revisions", type=int, default=10_000, help="0 skips the searches")
    parser.add_argument("--repeats", type=int, default=100, help="of each search")
    arguments = parser.parse_args()
    print(describe_machine())
    with scratch() as root:
        if arguments.gigabytes:
            transfers(root, arguments.gigabytes, arguments.files)
        if arguments.revisions:
            searches(root / "zoo", arguments.revisions, arguments.repeats)


if __name__ == "__main__":
    main()
