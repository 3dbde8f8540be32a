"""Compiles every Triton kernel for the capability in argv, with no GPU, and prints a line of JSON for each.

The calls go through our own wrappers, so Triton specialises each kernel just as it would for a launch.
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from blockport.model.kernels.triton_kernels import causal_conv, selective_scan, ssd_scan


def compile_only(self, *arguments, grid, warmup, **options):
    kernel = run(self, *arguments, grid=grid, warmup=True, **options)
    ptx = kernel.asm["ptx"]
    facts = {
        "kernel": self.__name__,
        "target": re.search(r"\.target (sm_\d+)", ptx)[1],
        "cubin": len(kernel.asm["cubin"]),
        "shared": kernel.metadata.shared,
        "tensor_cores": "mma." in ptx or "wgmma" in ptx,
    }
    print(json.dumps(facts))


def call_all(time, dtype, heads, size, n, started):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    def state(*shape, dtype=torch.float32):
        return empty(1, *shape, dtype=dtype) if started else None

    channels, wide = heads * size, torch.float32
    x, B, small = empty(1, time, channels), empty(1, time, 1, n), empty(1, time, 1, min(n, 16))
    bias, activation = (empty(channels), "silu") if started else (None, "identity")
    causal_conv(x, empty(channels, 4), bias, activation, state(3, channels, dtype=dtype))
    A = empty(channels, small.size(3), dtype=wide)
    selective_scan(x, empty(1, time, channels, dtype=wide), A, small, small, state(*A.shape))
    ssd_scan(x.view(1, time, heads, size), empty(1, time, heads, dtype=wide), B, B, state(heads, size, n))


target = GPUTarget("cuda", int(sys.argv[1]), 32)
triton.runtime.driver.set_active(
    SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
)
run, triton.JITFunction.run = triton.JITFunction.run, compile_only
for time in (200, 1):
    call_all(time, torch.bfloat16, 24, 64, 128, started=True)
    # Triton turns each argument that is 1, and each that is None, into a constant.
    call_all(time, torch.float32, 1, 1, 1, started=False)
