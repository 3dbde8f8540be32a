"""Run every GPU test and benchmark with the packages that are already installed, and write their table for the manual.

    make gpu-check [PYTHON=python] [ARGS='--output FILE']

Nothing is installed or downloaded. The groups of tests run side by side and the benchmarks one after the other. Each
is stopped when its share of the time is over, and the table says so.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).parent.parent
TEST_SECONDS, BENCHMARK_SECONDS = 280, 80
"""With two benchmarks, these keep the whole run under eight minutes."""
KERNEL_TESTS = "tests/model/kernels/test_gpu_backends.py"
TESTS = {
    "`torch` against `reference`": [KERNEL_TESTS, "-k", "not triton and not mamba_ssm"],
    "`triton` against `reference`": [KERNEL_TESTS, "-k", "triton"],
    "`mamba_ssm` against `reference`": [KERNEL_TESTS, "-k", "mamba_ssm and not triton"],
    "The checks, `load` and `generate`": ["tests/converters/parity/test_on_cuda.py", "-m", "on_the_device"],
}


def run(arguments: list[str], seconds: int) -> tuple[bool, str]:
    """Run Python on the checkout's source. Return whether it succeeded in time, and what it printed."""
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "CI": ""}
    try:
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired as late:
        return False, f"{(late.stdout or b'').decode(errors='replace')}\nStopped after {seconds} s."
    return done.returncode == 0, done.stdout.decode(errors="replace").strip()


def run_tests(title: str) -> tuple[bool, str]:
    """Return whether a group of tests passed, and its row of the table."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.xml"
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={results}", f"--basetemp={folder}/files"]
        passed, output = run(["-m", "pytest", *options, *TESTS[title]], TEST_SECONDS)
        cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    print(f"{title}\n{output}\n", flush=True)
    if not cases:
        return False, f"| {title} | | | | {output.splitlines()[-1]} |"
    counts = Counter(next((each.tag for each in case if each.tag != "properties"), "passed") for case in cases)
    reasons = {each.get("message", "") for case in cases for each in case.iter("skipped")}
    cells = (counts["passed"], counts["failure"] + counts["error"], counts["skipped"], "; ".join(sorted(reasons)))
    return passed, f"| {title} | {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default="gpu-check.md")
    parser.add_argument("--rehearse", action="store_true", help="go through the steps on a machine without a GPU")
    options, started = parser.parse_args(), time.monotonic()
    if not (has_gpu := torch.cuda.is_available()) and not options.rehearse:
        parser.error(f"torch {torch.__version__} finds no GPU. Name a Python whose torch does, with PYTHON=.")

    with ThreadPoolExecutor(len(TESTS)) as pool:
        tests = list(pool.map(run_tests, TESTS))
    benchmarks = [
        run(["benchmarks/backends.py", "--dtype", dtype], BENCHMARK_SECONDS) for dtype in ("float32", "bfloat16")
    ]
    hardware = torch.cuda.get_device_name() if has_gpu else "no GPU, as a rehearsal"
    lines = [
        f"`make gpu-check` on {hardware}, with torch {torch.__version__}, took {time.monotonic() - started:.0f} s.",
        "",
        "| Tests | Passed | Failed | Skipped | Why |",
        "| --- | --- | --- | --- | --- |",
        *(row for _, row in tests),
        *(f"\n```text\n{output}\n```" for _, output in benchmarks),
    ]
    options.output.write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(*lines, f"\nThis is also in {options.output}.", sep="\n")
    sys.exit(0 if all(passed for passed, _ in [*tests, *benchmarks]) else 1)


if __name__ == "__main__":
    main()
