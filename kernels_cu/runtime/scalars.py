"""Python and NumPy numbers as a kernel's parameters take them."""

from __future__ import annotations

import numbers
from math import inf
from typing import Any

import numpy as np

_INTEGER_TYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_INTEGERS = {name: (np.iinfo(name).min, np.iinfo(name).max) for name in _INTEGER_TYPES}
_INTEGERS["bool"] = (0, 1)
_LARGEST = {name: float(np.finfo(name).max) for name in ("float16", "float32", "float64")}
_LARGEST["bfloat16"] = _LARGEST["float32"]


def _bfloat16_bits(value: float) -> np.uint16:
    bits = int(np.float32(value).view(np.uint32))
    return np.uint16(0x7FFF if value != value else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def scalar(label: str, dtype: str, value: Any) -> Any:
    """Converts a number, unless that would change its meaning."""
    is_float = dtype in _LARGEST
    if is_float and isinstance(value, float | int | numbers.Real):
        if not _LARGEST[dtype] < abs(float(value)) < inf:
            return (
                _bfloat16_bits(float(value)) if dtype == "bfloat16" else np.sctypeDict[dtype](value)
            )
    elif not is_float and isinstance(value, int | np.bool_ | numbers.Integral):
        low, high = _INTEGERS[dtype]
        if low <= int(value) <= high:
            return np.sctypeDict[dtype](int(value))
    else:
        wanted = "a number" if is_float else "an integer"
        raise TypeError(f"{label} must be {wanted}, for {dtype}, but is {type(value).__name__}")
    raise ValueError(f"{label} is {value}, out of range for {dtype}")
