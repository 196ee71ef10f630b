"""The positions of several strided arrays, in the form that positions.cuh walks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from ..interop.spec import Spec
from ..kernels_cu.runtime.arguments import Value

MAX_AXES = 8
_SMALL = 2**31


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each operand


def axes_of(shape: Sequence[int], dims: Iterable[int], specs: Sequence[Spec]) -> list[Axis]:
    """These dimensions, outermost first, of arrays that all have this shape's rank.

    They are merged into the fewest axes, but at least one, that visit the same offsets in order.
    """
    merged: list[Axis] = []
    for dim in dims:
        size, strides = shape[dim], tuple([spec.strides[dim] for spec in specs])
        if size == 1:
            continue
        if merged and merged[-1].strides == tuple([stride * size for stride in strides]):
            size *= merged.pop().size
        merged.append(Axis(size, strides))
    return merged or [Axis(1, (0,) * len(specs))]


def positions_in(axes: Sequence[Axis]) -> int:
    return prod(axis.size for axis in axes)


def encode_axis(axis: Axis) -> list[Value]:
    """The fields of `Axis`: division by its size is a multiplication (Granlund and Montgomery,
    1994)."""
    shift = max(axis.size - 1, 0).bit_length()
    magic = (2**64 * (2**shift - axis.size)) // axis.size + 1 if axis.size else 0
    return [axis.size, magic, shift, axis.strides]


def encode(axes: Sequence[Axis]) -> dict[str, Value]:
    """The fields of `Positions`."""
    spans = [[size * abs(stride) for stride in strides] for size, strides in axes]
    largest = max(positions_in(axes), *map(sum, zip(*spans, strict=True)))
    return {
        "count": positions_in(axes),
        "rank": len(axes),
        "is_small": len(axes) > 1 and largest < _SMALL,
        "axis": list(map(encode_axis, axes)),
    }
