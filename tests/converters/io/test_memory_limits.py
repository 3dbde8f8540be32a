"""The memory that a process may use is the least that the machine and any cgroup above the process allow."""

import psutil
import pytest

from blockport.converters.io import memory

UNLIMITED = str(2**63 - 4096)
SYSTEMS = {
    "a container": ("0::/", {"memory.max": "5000", "memory.stat": "anon 1000\nfile 3000"}),
    "Slurm": (
        "0::/slurm/job_7/step_0",
        {
            "slurm/job_7/step_0/memory.max": "max",
            "slurm/job_7/step_0/memory.stat": "anon 10",
            "slurm/job_7/memory.max": "5000",
            "slurm/job_7/memory.stat": "anon 1000",
        },
    ),
    "Slurm with version 1": (
        "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n0::/",
        {
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": UNLIMITED,
            "memory/slurm/job_7/step_0/memory.stat": "rss 10\ntotal_rss 10",
            "memory/slurm/job_7/memory.limit_in_bytes": "5000",
            "memory/slurm/job_7/memory.stat": "rss 0\ntotal_rss 1000",
        },
    ),
    "a container with version 1": (
        "4:memory:/docker/0123",
        {"memory/memory.limit_in_bytes": "5000", "memory/memory.stat": "total_rss 1000"},
    ),
}


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_limit_is_found(tmp_path, monkeypatch, system):
    membership, groups = SYSTEMS[system]
    files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in groups.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    assert (memory.total_memory(), memory.available_memory()) == (5000, 4000)


def test_without_cgroups_the_machine_is_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    assert memory.total_memory() == psutil.virtual_memory().total
