"""The GPU back ends need optional packages, so each is imported on first use and tested against the reference."""

import os
import warnings
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from blockport.model.kernels import reference
from blockport.model.kernels.backend import Backend, Declined
from blockport.model.kernels.limits import require

KERNELS = ("causal_conv", "selective_scan", "ssd_scan")
TRITON_HINT = "It comes with torch's CUDA builds for Linux, or run `pip install '.[triton]'` in a clone of blockport."
MAMBA_HINT = "Run `pip install --no-build-isolation '.[gpu]'` in a clone of blockport."


def load_triton(device: torch.device, fallback: Backend) -> Backend:
    if not (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        _require_cuda(device)
    return _self_tested("triton", _import("triton_kernels", TRITON_HINT), device, fallback)


def load_mamba_ssm(device: torch.device, fallback: Backend) -> Backend:
    _require_cuda(device)
    return _self_tested("mamba_ssm", _import("mamba_adapter", MAMBA_HINT), device, fallback)


def _require_cuda(device: torch.device) -> None:
    require(device.type == "cuda", "it needs a CUDA GPU.")
    require((device.index or 0) < torch.cuda.device_count(), "torch finds no such GPU.")


def _import(module: str, hint: str) -> ModuleType:
    try:
        return import_module(f"blockport.model.kernels.{module}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error.name} is not installed. {hint}", name=error.name) from error
    except Exception as error:
        # An extension built for another torch or CUDA can fail in any way.
        raise _unusable(f"importing its packages failed with {type(error).__name__}: {error}") from error


def _self_tested(name: str, module: ModuleType, device: torch.device, fallback: Backend) -> Backend:
    """Run each kernel once, since a missing C compiler or a build for another GPU shows only at launch."""
    # The test covers several chunks and then a decoding step. The CPU's interpreter is slow, so it gets few tokens.
    for time in (3 if device.type == "cpu" else 150, 1):
        for kernel, arguments in _self_test_inputs(time, device).items():
            try:
                found = getattr(module, kernel)(*arguments)
                torch.testing.assert_close(found, getattr(reference, kernel)(*arguments), rtol=1e-4, atol=1e-4)
            except Declined:
                continue
            except Exception as error:
                raise _unusable(f"a trial of {name}'s {kernel} failed with {type(error).__name__}: {error}") from error
    return fallback.override(name, **{kernel: getattr(module, kernel) for kernel in KERNELS})


def _self_test_inputs(time: int, device: torch.device) -> dict[str, tuple[object, ...]]:
    generator = torch.Generator().manual_seed(0)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    x, B, C = uniform(1, time, 16), uniform(1, time, 1, 8), uniform(1, time, 1, 8)
    return {
        "causal_conv": (x, uniform(16, 4), uniform(16), "silu", uniform(1, 3, 16)),
        "selective_scan": (x, uniform(1, time, 16), -uniform(16, 8), B, C, None),
        "ssd_scan": (x.view(1, time, 2, 8), -uniform(1, time, 2), B, C, uniform(1, 2, 8, 8)),
    }


def _unusable(reason: str) -> Declined:
    # The automatic choice would otherwise pass over a broken installation without a word.
    warnings.warn(f"A kernel backend is installed but will not be used: {reason}", RuntimeWarning, stacklevel=2)
    return Declined(reason)
