"""These settings and fixtures apply to every test."""

import gc
import os
import subprocess
from collections import Counter

import pytest
import torch

from support.checkpoints import lacking

# Tests run side by side, and so do the processes that they start.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
# By default transformers 5 may fetch kernels from the Hub, and its own code is the reference.
os.environ.setdefault("USE_HUB_KERNELS", "0")
# With torch and transformers loaded, collecting as often as Python does takes a tenth of the time.
gc.set_threshold(100_000)


def pytest_terminal_summary(terminalreporter):
    """One line for each reason to skip. pytest's own summary has one for each test that a fixture skips."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count:4} skipped: {reason.removeprefix('Skipped: ')}")


@pytest.fixture(scope="session")
def provided():
    """The value of a variable that CI sets. Elsewhere, a test that needs it is skipped."""

    def get(variable, purpose):
        if not os.environ.get(variable):
            lacking(f"set {variable} {purpose}")
        return os.environ[variable]

    return get


@pytest.fixture(scope="session")
def with_transformers(provided):
    """The environment for a process that imports this major version."""

    def environment(version):
        variables = dict(os.environ)
        if version == 4:
            variables["PYTHONPATH"] = provided("BLOCKPORT_TRANSFORMERS_4", "to a folder that holds transformers 4.57")
        return variables

    return environment


@pytest.fixture(scope="session")
def backing():
    from support.service.backing import Backing  # The GPU tests also run where the service's packages are missing.

    with Backing() as started:
        yield started


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 8 MiB."""
    (folder := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder], capture_output=True).returncode:
        lacking("This needs the right to mount a small disk.")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
