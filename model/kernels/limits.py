"""A GPU kernel uses these checks to pass a call on to the next back end."""

import torch
from torch import Tensor

from blockport.model.kernels.backend import Declined
from blockport.model.kernels.functions import needs_grad

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def require_inference(*tensors: Tensor | None) -> None:
    """These kernels have no backward pass, and nothing wider than float32 to accumulate in."""
    require(not needs_grad(*tensors), "gradients are needed")
    for each in tensors:
        if each is not None and each.dtype not in DTYPES:
            raise Declined(f"{str(each.dtype).removeprefix('torch.')} is not supported")
