"""These functions convert between float types. Values are held as unsigned integers, so moving them keeps every bit."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockport.converters.tensors.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT16, FLOAT32, FLOAT64, DType

Bits = NDArray[np.unsignedinteger[Any]]
Floats = NDArray[np.floating[Any]]

_FIRST_NORMAL, _NORMAL_EXPONENTS = 113, 30
"""The normal numbers of float16 have this many exponents, which in float32 start at this stored value."""


class CastOverflowError(ArithmeticError):
    """A cast would make a finite value infinite. That value is the argument."""


def bits_type(dtype: DType) -> np.dtype[Any]:
    return np.dtype(f"<u{dtype.size}")


def decode(bits: Bits, dtype: DType) -> Floats:
    """Return the floats that these bits stand for, without rounding."""
    if dtype == BFLOAT16:
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    if dtype in (FLOAT8_E4M3, FLOAT8_E5M2):
        return _float8_values(dtype).take(bits)
    return bits.view(f"<f{dtype.size}")


@cache
def _float8_values(dtype: DType) -> Floats:
    """Return the value of each of the 256 bytes, by moving its bits to their places in a float16."""
    codes = np.arange(256, dtype=np.uint16)
    if dtype == FLOAT8_E5M2:
        return (codes << 8).view(np.float16).astype(np.float32)
    # E4M3 has an exponent bias that is lower by 8, no infinity, and one NaN for each sign.
    values = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16).astype(np.float32) * 2**8
    values[[0x7F, 0xFF]] = np.nan
    return values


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


def recode(bits: Bits, source: DType, target: DType, out: Bits) -> None:
    """Cast bits of one type to another, as `encode` would."""
    if target == FLOAT16 and source in (FLOAT32, BFLOAT16):
        _cast_to_float16(bits, source, out)
    else:
        encode(decode(bits, source), target, out)


def _cast_to_float16(bits: Bits, source: DType, out: Bits) -> None:
    """NumPy casts to float16 one value at a time. These integer steps are vectorised, and give the same bits.

    They hold where the result is a normal number. It then has the source's first two bits, which are the sign and the
    top of the exponent, and the 14 bits that follow the next three. NumPy casts the other values.
    """
    if source == BFLOAT16:
        high, low = bits, bits * np.uint16(8)
    else:
        rounded = _add_rounding(bits, 13)
        rounded >>= 13
        low = rounded.astype(np.uint16)
        rounded >>= 3
        high = rounded.astype(np.uint16)
    low &= 0x3FFF
    np.bitwise_and(high, 0xC000, out=out)
    out |= low
    exponents = np.add(high, high, out=low)  # Doubling drops the sign.
    exponents -= _FIRST_NORMAL << 8
    others = np.flatnonzero(exponents >= _NORMAL_EXPONENTS << 8)
    if others.size > bits.size // 4:
        encode(decode(bits, source), FLOAT16, out)
    elif others.size:
        cast = np.empty(others.size, np.uint16)
        encode(decode(bits.take(others), source), FLOAT16, cast)
        out.flat[others] = cast


def _fits_float16(values: Floats) -> bool:
    """Return whether every value is finite even in float16. A NaN fails both comparisons."""
    return bool(values.max() <= 65504 and values.min() >= -65504)


def _round_to_bfloat16(values: Floats, out: Bits) -> None:
    # ml_dtypes gives the same bits, but importing it takes as long as converting a gigabyte.
    np.right_shift(_add_rounding(values.view(np.uint32), 16), 16, out=out, casting="unsafe")


def _add_rounding(bits: Bits, dropped: int) -> Bits:
    """Return bits whose last `dropped` can be cut off to round to the nearest, ties to even."""
    rounded: Bits = np.right_shift(bits, dropped)
    rounded &= 1
    rounded += (1 << dropped - 1) - 1
    rounded += bits
    return rounded
