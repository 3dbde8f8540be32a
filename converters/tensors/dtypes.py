"""This module lists the element types, with the codes that safetensors gives them."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class DType:
    code: str
    name: str
    size: int

    def __str__(self) -> str:
        return self.name


FLOAT64 = DType("F64", "float64", 8)
FLOAT32 = DType("F32", "float32", 4)
FLOAT16 = DType("F16", "float16", 2)
BFLOAT16 = DType("BF16", "bfloat16", 2)
FLOAT8_E4M3 = DType("F8_E4M3", "float8_e4m3fn", 1)
FLOAT8_E5M2 = DType("F8_E5M2", "float8_e5m2", 1)

FLOAT8_TYPES = (FLOAT8_E4M3, FLOAT8_E5M2)
WEIGHT_TYPES = {dtype.name: dtype for dtype in (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)}
BY_CODE = {
    dtype.code: dtype
    for dtype in (
        *WEIGHT_TYPES.values(),
        *(DType(f"I{bits}", f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)),
        *(DType(f"U{bits}", f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)),
        DType("BOOL", "bool", 1),
        *FLOAT8_TYPES,
    )
}


def common_type(dtypes: set[DType]) -> DType:
    """Return the narrowest type that holds all of these exactly."""
    if len(dtypes) == 1:
        return next(iter(dtypes))
    return FLOAT64 if FLOAT64 in dtypes else FLOAT32
