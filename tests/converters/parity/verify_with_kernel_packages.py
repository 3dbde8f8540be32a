"""Verify the folders that are named, on a pretend GPU with packages of kernels installed, and print what happened.

The packages are stand-ins whose every function fails, so a check passes only if transformers calls none of them.
"""

import json
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch
import transformers

import blockport
from support.pretend_cuda import pretend_cuda

KERNELS = {
    "causal_conv1d": ["causal_conv1d_fn", "causal_conv1d_update"],
    "mamba_ssm": [],
    "mamba_ssm.ops": [],
    "mamba_ssm.ops.selective_scan_interface": ["mamba_inner_fn", "selective_scan_fn"],
    "mamba_ssm.ops.triton": [],
    "mamba_ssm.ops.triton.selective_state_update": ["selective_state_update"],
    "mamba_ssm.ops.triton.ssd_combined": ["mamba_chunk_scan_combined", "mamba_split_conv1d_scan_combined"],
}


def install(package, functions):
    module = sys.modules[package] = ModuleType(package)
    module.__spec__, module.__path__ = ModuleSpec(package, None), []
    parent, _, child = package.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
    for name in functions:

        def kernel(*arguments, **options):
            raise LookupError("A kernel of another package was called.")

        kernel.__module__ = package
        setattr(module, name, kernel)


def calls_a_kernel(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to("cuda")
    try:
        model(torch.zeros(1, 5, dtype=torch.long, device="cuda"), use_cache=False)
    except LookupError:
        return True
    return False


if __name__ == "__main__":
    for item in KERNELS.items():
        install(*item)
    # Version 4 asks these, which say no where there is no GPU.
    for name in ("is_mamba_ssm_available", "is_mamba_2_ssm_available", "is_causal_conv1d_available"):
        setattr(transformers.utils.import_utils, name, lambda: True)
    if transformers.__version__.startswith("4."):  # The `kernels` package beside it is that of version 5.
        transformers.utils.import_utils._kernels_available = False
    with pretend_cuda():
        for folder in sys.argv[1:]:
            check = blockport.verify(folder, device="cuda").checks["independent"]
            print(json.dumps({"status": check.status, "detail": check.detail, "otherwise": calls_a_kernel(folder)}))
