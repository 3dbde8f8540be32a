"""Triton reads its interpreter switch when it is imported, so each of these needs a process of its own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# What a block gets without asking, on every GPU since sm_80.
SHARED_MEMORY = 48 * 1024


def python(*arguments, **variables):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    result = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("package", ["triton", "mamba_ssm"])
def test_parity_in_the_interpreter(package, need):
    need(package)
    selection = "triton" if package == "triton" else "not triton"
    arguments = [HERE / "test_gpu_backends.py", "-q", "-k", selection, "-p", "no:cacheprovider"]
    summary = python("-m", "pytest", *arguments, TRITON_INTERPRET="1", PYTEST_ADDOPTS="").splitlines()[-1]
    assert re.match(r"\d+ passed", summary)
    assert "skipped" not in summary


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_triton_kernels_compile(capability, need, tmp_path):
    need("triton")
    output = python(HERE / "compile_ahead.py", capability, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    compiled = [json.loads(line) for line in output.splitlines()]
    assert {each["kernel"] for each in compiled} == {"_convolve", "_scan", "_step", "_carry_states", "_chunk_outputs"}
    for each in compiled:
        assert each["target"] == f"sm_{capability}"
        assert each["cubin"] > 0
        assert each["shared"] <= SHARED_MEMORY
        # Tensor cores cannot multiply float32 without rounding it.
        assert not each["tensor_cores"]
