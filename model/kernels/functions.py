from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": partial(F.gelu, approximate="tanh"),
    "gelu_exact": F.gelu,
    "silu": F.silu,
    "relu": F.relu,
    "squared_relu": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "identity": lambda x: x,
}


def activate(x: Tensor, activation: str, gated: bool = False) -> Tensor:
    """If `gated`, the last axis holds the gate and then the values that it multiplies."""
    if not gated:
        return ACTIVATIONS[activation](x)
    gate, up = x.chunk(2, -1)
    y = ACTIVATIONS[activation](gate)
    return y * up if y is gate or y.requires_grad else y.mul_(up)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    # A decoding step makes hundreds of casts that change nothing, and `to` is slow to find that out.
    return x if x.dtype is dtype else x.to(dtype)


def upcast(x: Tensor) -> Tensor:
    """Convert to float32, unless x is float64."""
    return x if x.dtype is torch.float32 or x.dtype is torch.float64 else x.float()


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    """Turn autocast off, to keep the matrix products of a recurrence out of half precision."""
    kind = x.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
