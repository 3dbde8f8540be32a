"""The same tests run on a GPU, and on the CPU in a process that `test_interpreter_and_compiler.py` starts."""

import contextlib
import importlib
import os
import sys
from importlib.util import find_spec
from types import ModuleType

import pytest
import torch

from blockport.model.kernels import get_backend, loaders
from support.checkpoints import lacking

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
PACKAGES = {"torch": [], "triton": ["triton"], "mamba_ssm": ["triton", "mamba_ssm", "causal_conv1d"]}
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("backends")
        names = marker.args if marker else ["triton", "mamba_ssm"] + ([] if INTERPRETED else ["torch"])
        metafunc.parametrize("name", [pytest.param(name, marks=[] if INTERPRETED else NO_GPU) for name in names])


@pytest.fixture(scope="session")
def need():
    def need(name):
        for package in PACKAGES[name]:
            if package not in sys.modules and find_spec(package) is None:
                lacking(f"needs {package}: run `make test-kernels`")

    return need


@pytest.fixture
def device():
    return "cpu" if INTERPRETED else "cuda"


@pytest.fixture
def backend(name, device, need, request, monkeypatch):
    need(name)
    if name == "mamba_ssm":
        monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
        if INTERPRETED:
            request.getfixturevalue("_mamba_ssm_on_the_cpu")
        else:
            pytest.importorskip("selective_scan_cuda", reason="mamba-ssm was installed without its CUDA extension")
    backend = get_backend(name, device)
    backend.declined.clear()
    return backend


@pytest.fixture(scope="session")
def _mamba_ssm_on_the_cpu():
    """Their Python and their Triton kernels run as they are. Their reference functions replace the CUDA extensions."""
    from triton.runtime.autotuner import Autotuner

    def first_configuration(self, *arguments, **options):
        self.configs = self.configs[:1]
        return run(self, *arguments, **options)

    run = Autotuner.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Autotuner, "run", first_configuration)
        patch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
        patch.setattr(loaders, "_require_cuda", lambda _: None)
        extensions = {
            "selective_scan_cuda": {"fwd": scan_extension},
            "causal_conv1d_cuda": {"causal_conv1d_fwd": conv_extension, "causal_conv1d_update": update_extension},
        }
        for module, functions in extensions.items():
            patch.setitem(sys.modules, module, ModuleType(module))
            vars(sys.modules[module]).update(functions)
        yield


# The assertions below are what the extensions' C++ requires of its arguments.


def scan_extension(u, delta, A, B, C, D, z, delta_bias, softplus):
    assert A.dtype is torch.float32
    assert A.size(1) <= 256
    assert all(each.dtype is u.dtype and each.stride(-1) == 1 for each in (u, delta, B, C))
    assert B.shape == C.shape == (u.size(0), B.size(1), A.size(1), u.size(2))
    plain = importlib.import_module("mamba_ssm.ops.selective_scan_interface").selective_scan_ref
    y, last = plain(u, delta, A, B, C, D, z, delta_bias, softplus, return_last_state=True)
    # For each chunk, pairs of a decay and a state.
    return y, torch.stack([torch.full_like(last, torch.nan), last], -1).flatten(2)[:, :, None]


def conv_extension(x, weight, bias, seq_idx, initial, out, final, silu):
    assert (seq_idx, final) == (None, None)
    assert x.stride(1) == initial.stride(1) == 1
    assert x.size(1) % 8 == x.stride(0) % 8 == x.stride(2) % 8 == 0
    assert x.data_ptr() % 16 == initial.data_ptr() % 16 == 0
    plain, weight, bias = checked_convolution(x, initial, weight, bias)
    out.copy_(plain.causal_conv1d_ref(x, weight, bias, initial.float(), activation="silu" if silu else None))


def update_extension(x, state, weight, bias, out, silu, lengths, indices):
    assert (lengths, indices) == (None, None)
    plain, weight, bias = checked_convolution(x, state, weight, bias)
    out.copy_(plain.causal_conv1d_update_ref(x, state, weight, bias, "silu" if silu else None))


def checked_convolution(x, state, weight, bias):
    assert 2 <= weight.size(1) <= 4
    assert (state.dtype, state.shape) == (x.dtype, (*x.shape[:2], weight.size(1) - 1))
    assert bias is None or (bias.dtype, bias.stride()) == (weight.dtype, (1,))
    # The extension works in float32, and the reference functions in the weight's type.
    plain = importlib.import_module("causal_conv1d.causal_conv1d_interface")
    return plain, weight.float(), None if bias is None else bias.float()
