"""What a schedule is chosen for, what it consists of, and what all of them ask of a device."""

from __future__ import annotations

from typing import NamedTuple

from ...kernels_cu.runtime.limits import DeviceLimits
from ..positions import Axis, positions_in

PIECE = 16  # bytes in one wide access
_RESERVED_SHARED = 1024  # the driver's own, for each block
KEPT_FOR_L1 = 16 * 1024  # loads in flight need room in the cache, which shares the same memory


class Operand(NamedTuple):
    """An array with a value for each position and class."""

    slot: int  # its place in each axis's strides
    class_stride: int
    itemsize: int
    misalignment: int


class Layout(NamedTuple):
    classes: int
    axes: list[Axis]  # of the positions, outermost first
    reads: list[Operand]  # the logits first
    writes: list[Operand]  # their gradient first
    accumulator_bytes: int
    stats_values: int = 5  # `Stats`, in accumulators; this is cross-entropy's at its largest
    per_class: int = 0  # accumulators that a thread keeps for each class that it holds
    is_costly: bool = False  # arithmetic takes about as long as memory
    is_in_order: bool = True  # the positions lie in C order

    @property
    def stats_bytes(self) -> int:
        return self.stats_values * self.accumulator_bytes

    @property
    def heavy(self) -> bool:
        """Whether a thread needs more registers than for one array, summed in float32."""
        return len(self.reads) > 1 or self.accumulator_bytes == 8 or self.stats_values > 5

    @property
    def positions(self) -> int:
        return positions_in(self.axes)

    @property
    def element_bytes(self) -> int:
        return sum(operand.itemsize for operand in self.reads)


class Schedule(NamedTuple):
    name: str  # rows, pixels, tiles or elements
    settings: dict[str, int]
    threads: int
    resident: int  # blocks that share a multiprocessor
    positions_per_step: int  # that a block, or a cluster, takes at a time
    shared: int = 0  # dynamic bytes
    stash: int = 0  # further bytes, where the logits are kept for the gradient
    on_chip: int = 0
    cluster: int = 1
    entry_suffix: str = ""
    waves: int = 0  # unless 0, blocks loop rather than exceed this many times those that fit


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def resident_blocks(limits: DeviceLimits, threads: int, registers: int) -> int:
    """How many blocks fit a multiprocessor if each thread may use this many registers."""
    fit = min(limits.registers_per_block // registers, limits.max_threads_per_multiprocessor)
    return min(max(fit // threads, 1), 16)


def shared_room(limits: DeviceLimits, resident: int, for_cache: int) -> int:
    """The bytes of shared memory that each of so many blocks on a multiprocessor can have."""
    share = (limits.shared_per_multiprocessor - for_cache) // resident
    return min(share, limits.shared_per_block) - _RESERVED_SHARED


def is_aligned(operand: Operand, width: int, strides: list[int]) -> bool:
    """Whether runs of `width` elements, `strides` apart, start on the boundary of their access."""
    access = min(width * operand.itemsize, PIECE)
    return not any(
        n % access for n in (operand.misalignment, *(s * operand.itemsize for s in strides))
    )


def has_no_gaps(layout: Layout) -> bool:
    """Whether every operand is one run of rows, in the order of the positions."""
    operands = layout.reads + layout.writes
    stride = layout.classes
    for axis in reversed(layout.axes):
        if axis.size > 1 and any(axis.strides[operand.slot] != stride for operand in operands):
            return False
        stride *= axis.size
    return all(operand.class_stride == 1 for operand in operands)


def piece_width(layout: Layout) -> int:
    return PIECE // layout.reads[0].itemsize
