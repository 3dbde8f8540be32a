"""Every input of a kernel comes with its strides, so views need no copy.

Indices and offsets are 64 bits wide, and values become float32 as they are loaded.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def span(block: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Return the indices in this block of an axis."""
    return tl.arange(0, SIZE).to(tl.int64) + block * SIZE


@triton.jit
def read(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


def strided(*tensors: Tensor | None) -> list[object]:
    """Follow each tensor with its strides, as the kernels' arguments do."""
    return [part for each in tensors for part in (each, None if each is None else each.stride())]


def power_of_two(size: int, least: int = 1, most: int = 2**20) -> int:
    """Round `size` up to a power of two within the bounds."""
    return min(max(1 << (size - 1).bit_length(), least), most)


def blocks(size: int, tile: int) -> int:
    return -(-size // tile)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: object, **constants: object) -> None:
    """Only the grid's first axis may pass 65,535, so whatever grows with the batch or with time belongs there."""
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device(first.get_device()):
        kernel[grid](first, *arguments, **constants)
