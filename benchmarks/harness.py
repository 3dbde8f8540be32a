"""These helpers give the benchmarks a scratch folder, and measure commands from outside."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

BLOCKPORT = (sys.executable, "-m", "blockport")
EXAMPLE = Path(__file__).parent.parent / "examples" / "legacy-hybrid"

# A child's peak memory starts from its parent's, so a bare interpreter starts the command and reports on it.
_LAUNCHER = """
import os, sys, time
started = time.perf_counter()
silence = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=silence), 0)
print(time.perf_counter() - started, usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_mib: float


@contextmanager
def scratch(parent: Path | None = None) -> Iterator[Path]:
    """Yield a temporary folder, by default in the working directory, since the system's may be held in memory."""
    with tempfile.TemporaryDirectory(prefix="blockport-bench-", dir=parent or Path.cwd()) as folder:
        yield Path(folder)


def measure(command: Sequence[str | Path], *, then_sync: bool = False) -> Measurement:
    """Flush all pending writes, then run a command and return its wall time and peak resident memory."""
    os.sync()
    launch = [sys.executable, "-I", "-S", "-c", _LAUNCHER, *map(str, command)]
    seconds, peak = map(float, subprocess.run(launch, check=True, stdout=subprocess.PIPE, text=True).stdout.split())
    if then_sync:
        started = time.perf_counter()
        os.sync()
        seconds += time.perf_counter() - started
    return Measurement(seconds, peak / (2**20 if sys.platform == "darwin" else 2**10))


def copy_baseline(source: Path, destination: Path) -> Measurement:
    """Time `cp -r` plus `sync`, and remove the copy."""
    result = measure(["cp", "-r", source, destination], then_sync=True)
    shutil.rmtree(destination)
    return result


@dataclass(frozen=True)
class Server:
    url: str
    pid: int

    def cpu_seconds(self) -> float:
        times = psutil.Process(self.pid).cpu_times()
        return times.user + times.system

    def peak_mib(self) -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0]) / 1024


@contextmanager
def running(*arguments: str | Path, open_files: int | None = None) -> Iterator[tuple[int, str]]:
    """Start a command that keeps running, and yield its process id and the first line that it prints."""
    command = [*BLOCKPORT, *map(str, arguments)]
    if open_files is not None:
        command = ["sh", "-c", f'ulimit -n {open_files} && exec "$@"', "sh", *command]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            assert process.stdout
            yield process.pid, process.stdout.readline()
        finally:
            process.terminate()


@contextmanager
def serving(data_dir: Path, *options: str, open_files: int | None = None) -> Iterator[Server]:
    with running("serve", "--port", "0", "--data-dir", data_dir, *options, open_files=open_files) as (pid, line):
        yield Server(re.findall(r"http://\S+", line)[0], pid)


def folder_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def describe_machine() -> str:
    return f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, Python {platform.python_version()}"
