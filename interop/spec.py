"""An array's shape, strides and type, apart from any array library.

Under torch.compile the sizes are symbolic, so these functions only compare them and do arithmetic.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

FLOATS = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
INTEGERS = {f"{sign}int{8 * size}": size for sign in ("", "u") for size in (1, 2, 4, 8)}
NUMERIC = FLOATS | INTEGERS
ITEMSIZE = NUMERIC | {"bool": 1}


class Spec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: str
    misalignment: int = 0  # bytes past a 16-byte boundary


NUMBER = Spec((), (), "number")
"""Stands for a Python number given in place of a device scalar."""


def count(shape: Sequence[int]) -> int:
    total = 1
    for size in shape:
        total *= size
    return total


def offsets_of(*sizes: int) -> list[int]:
    """Where buffers of these many bytes start in one allocation, and then its size."""
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + (size + 255) // 256 * 256)
    return offsets


def memory_order(spec: Spec) -> list[int]:
    """The dimensions from the outermost in memory to the innermost; broadcast ones come first."""
    broadcast = [dim for dim, stride in enumerate(spec.strides) if stride == 0]
    others = [dim for dim in range(len(spec.shape)) if dim not in broadcast]
    return broadcast + sorted(others, key=lambda dim: -abs(spec.strides[dim]))


def dense(shape: Sequence[int], dtype: str, order: Sequence[int] | None = None) -> Spec:
    """An array without gaps, with its dimensions in `order` (by default, C order)."""
    strides, stride = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = stride
        if shape[dim] != 0:
            stride *= shape[dim]
    return Spec(tuple(shape), tuple(strides), dtype)


def is_laid_out_like(spec: Spec, other: Spec) -> bool:
    """For equal shapes: whether each element has the same offset in both."""
    pairs = zip(spec.shape, spec.strides, other.strides, strict=True)
    return 0 in spec.shape or all(size == 1 or mine == its for size, mine, its in pairs)


def broadcast_to(spec: Spec, shape: Sequence[int]) -> Spec:
    strides = [0 if size == 1 else s for size, s in zip(spec.shape, spec.strides, strict=True)]
    return spec._replace(shape=tuple(shape), strides=(*[0] * (len(shape) - len(strides)), *strides))


def may_overlap_itself(spec: Spec) -> bool:
    """False only if no two elements share an address."""
    reach = 0
    for dim in reversed(memory_order(spec)):
        if spec.shape[dim] > 1:
            if abs(spec.strides[dim]) <= reach:
                return True
            reach += abs(spec.strides[dim]) * (spec.shape[dim] - 1)
    return False


def byte_range(spec: Spec, address: int) -> tuple[int, int]:
    """The first byte that an array touches, and the one after its last."""
    size = ITEMSIZE[spec.dtype]
    spans = [stride * (n - 1) * size for n, stride in zip(spec.shape, spec.strides, strict=True)]
    return address + sum(min(s, 0) for s in spans), address + sum(max(s, 0) for s in spans) + size
