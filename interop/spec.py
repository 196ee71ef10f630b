"""An array's shape, strides and type, apart from any array library.

Under torch.compile the sizes are symbolic, so these functions only compare them and do arithmetic.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..kernels_cu.runtime.arguments import Slot

FLOATS = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
INTEGERS = {f"{sign}int{8 * size}": size for sign in ("", "u") for size in (1, 2, 4, 8)}
NUMERIC = FLOATS | INTEGERS
ITEMSIZE = NUMERIC | {"bool": 1}


class Spec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: str
    misalignment: int = 0  # bytes past a 16-byte boundary
    at: Slot | float | None = None
    """In a plan: its address or, of a number, its value. A gradient that is not wanted has none."""

    @property
    def is_number(self) -> bool:
        return self.dtype == "number"

    @property
    def nbytes(self) -> int:
        return count(self.shape) * ITEMSIZE[self.dtype]

    def moved(self, elements: int) -> Spec:
        """The same array, starting so much later."""
        offset = elements * ITEMSIZE[self.dtype]
        at = self.at + offset if isinstance(self.at, Slot) else None
        return self._replace(misalignment=(self.misalignment + offset) % 16, at=at)


Specs = Sequence[Spec | None]  # None where an array is left out

NUMBER = Spec((), (), "number")
"""Stands for a Python number given in place of a device scalar."""


def constant(value: float) -> Spec:
    return NUMBER._replace(at=float(value))


def count(shape: Sequence[int]) -> int:
    total = 1
    for size in shape:
        total *= size
    return total


def padded(nbytes: int) -> int:
    """The room that a buffer takes among others in one allocation."""
    return (nbytes + 255) // 256 * 256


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


def reshaped(spec: Spec, *shape: int) -> Spec:
    """The same memory, as a dense array of this shape."""
    return spec._replace(shape=shape, strides=dense(shape, spec.dtype).strides)


def viewed(spec: Spec, dims: Sequence[int | None]) -> Spec:
    """For each axis of the view, `dims` has the array's own, or None for a new one."""
    shape = tuple(1 if dim is None else spec.shape[dim] for dim in dims)
    strides = tuple(0 if dim is None else spec.strides[dim] for dim in dims)
    return spec._replace(shape=shape, strides=strides)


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
