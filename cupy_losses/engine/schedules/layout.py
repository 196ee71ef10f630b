"""What a schedule is chosen for, what it consists of, and what all of them ask of a device."""

from __future__ import annotations

from typing import NamedTuple

from ...kernels_cu.runtime.limits import DeviceLimits
from ..positions import Axis, positions_in

VECTOR = 16  # bytes in one wide access
_RESERVED_SHARED = 1024  # the driver's own, for each block
KEPT_FOR_L1 = 16 * 1024  # loads in flight need room in the cache, which shares the same memory


class Operand(NamedTuple):
    """An array with a value for each position and column."""

    slot: int  # its place in each axis's strides
    column_stride: int
    itemsize: int
    misalignment: int


class Layout(NamedTuple):
    columns: int  # such as classes
    axes: list[Axis]  # of the positions, outermost first
    reads: list[Operand]  # the logits first
    writes: list[Operand]  # their gradient first
    accumulator_bytes: int
    stats_values: int = 5  # `Stats`, in accumulators; this is cross-entropy's at its largest
    per_column: int = 0  # accumulators that a thread keeps for each column that it holds
    is_costly: bool = False  # arithmetic takes about as long as memory
    is_in_order: bool = True  # the positions lie in C order
    keeps_types: bool = True  # each gradient has the type of its array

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
    """A traversal with its policy."""

    name: str  # of its file in kernels_cu/traversal, or "elements"
    policies: dict[str, dict[str, int]]  # by the kernel's name; all are compiled together
    positions_per_step: int  # that a block, or a cluster, takes at a time
    shared: int = 0  # dynamic bytes
    stash: int = 0  # further bytes, where a row is kept for its gradient
    on_chip: int = 0
    cluster: int = 1
    kernel: str = "loss"
    waves: int = 0  # unless 0, blocks loop rather than exceed this many times those that fit

    @property
    def policy(self) -> dict[str, int]:
        return self.policies[self.kernel]

    @property
    def threads(self) -> int:
        return self.policy["kThreads"]

    @property
    def resident(self) -> int:
        """The blocks that share a multiprocessor."""
        return self.policy["kResidentBlocks"]


def block_policy(limits: DeviceLimits, threads: int, registers: int) -> dict[str, int]:
    return {"kThreads": threads, "kResidentBlocks": resident_blocks(limits, threads, registers)}


def block_for(limits: DeviceLimits, items: int, most: int = 1024) -> int:
    """Whole warps, with a thread for each item as far as a block goes."""
    return min(limits.max_threads_per_block, most, max(32, items + -items % 32))


def grid_for(limits: DeviceLimits, jobs: int, per_multiprocessor: int = 0) -> tuple[int, int]:
    """The blocks and threads of a kernel that strides over so many jobs."""
    threads = min(256, limits.max_threads_per_block)
    most = min(per_multiprocessor * limits.multiprocessors or jobs, limits.max_grid[0])
    return max(min(ceil_div(jobs, threads), most), 1), threads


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
    access = min(width * operand.itemsize, VECTOR)
    return not any(
        n % access for n in (operand.misalignment, *(s * operand.itemsize for s in strides))
    )


def has_no_gaps(layout: Layout) -> bool:
    """Whether every operand is one run of rows, in the order of the positions."""
    operands = layout.reads + layout.writes
    stride = layout.columns
    for axis in reversed(layout.axes):
        if axis.size > 1 and any(axis.strides[operand.slot] != stride for operand in operands):
            return False
        stride *= axis.size
    return all(operand.column_stride == 1 for operand in operands)


def vector_width(layout: Layout) -> int:
    return VECTOR // layout.reads[0].itemsize
