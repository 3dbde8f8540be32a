"""These functions convert between float types. Values are held as unsigned integers, so moving them keeps every bit."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockport.converters.tensors.dtypes import BFLOAT16, FLOAT64, DType

Bits = NDArray[np.unsignedinteger[Any]]
Floats = NDArray[np.floating[Any]]


class CastOverflowError(ArithmeticError):
    """A cast would make a finite value infinite. That value is the argument."""


def bits_type(dtype: DType) -> np.dtype[Any]:
    return np.dtype(f"<u{dtype.size}")


def decode(bits: Bits, dtype: DType) -> Floats:
    """Return the floats that these bits stand for, without rounding."""
    if dtype == BFLOAT16:
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    return bits.view(f"<f{dtype.size}")


def encode(values: Floats, dtype: DType, out: Bits) -> None:
    """Round to the nearest value of the type, ties to even."""
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype == BFLOAT16:
            _round_to_bfloat16(values.astype(np.float32, copy=False), out)
        else:
            out.view(f"<f{dtype.size}")[...] = values
    if dtype != FLOAT64 and not _fits_float16(values):
        if dtype == BFLOAT16:
            out[np.isnan(values)] = 0x7FC0  # The carry of the rounding may have turned a NaN into something else.
        lost = np.isfinite(values) & ~np.isfinite(decode(out, dtype))
        if lost.any():
            raise CastOverflowError(float(values[lost][0]))


def _fits_float16(values: Floats) -> bool:
    """Return whether every value is finite even in float16. A NaN fails both comparisons."""
    return bool(values.max() <= 65504 and values.min() >= -65504)


def _round_to_bfloat16(values: Floats, out: Bits) -> None:
    # ml_dtypes gives the same bits, but importing it takes as long as converting a gigabyte.
    bits = values.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    np.right_shift(rounded, 16, out=out, casting="unsafe")
