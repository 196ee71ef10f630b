"""Chooses how threads are laid over positions and classes. The tables were tuned on an H100.

A schedule's compile-time settings depend on types, options and the class count, and not on the
number of positions, except where thousands of classes lie in planes.
"""

from __future__ import annotations

from typing import NamedTuple

from ._positions import Axis, positions_in
from .kernels_cu.limits import DeviceLimits

_PIECE = 16  # bytes in one wide access
_RESERVED_SHARED = 1024  # the driver's own, for each block
_KEPT_FOR_L1 = 16 * 1024  # loads in flight need room in the cache, which shares the same memory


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


def choose(layout: Layout, limits: DeviceLimits, has_rows: bool = True) -> Schedule:
    """`has_rows` says that the loss is written for the row schedule too."""
    gradient = layout.writes[0]
    classes_innermost = layout.classes > 1 and all(
        abs(gradient.class_stride) < abs(axis.strides[gradient.slot])
        for axis in layout.axes
        if axis.size > 1
    )
    if not classes_innermost:
        # In planes of two or three, a thread for each pixel would leave most of each sector unused.
        if has_rows and layout.classes >= 256 and abs(gradient.class_stride) <= 3:
            return choose_rows(layout, limits)
        if has_rows and layout.classes >= 2048:
            return _choose_deep_pixels(layout, limits)
        return _choose_pixels(layout, limits)
    # Rows of a multiple of 32 bytes need no tile, and would meet in its banks of shared memory.
    # Nor do whole pieces that are enough for several lanes.
    is_short = layout.classes * layout.element_bytes <= min(1536, limits.shared_per_block // 16)
    unit = _PIECE if layout.classes >= 100 else 2 * _PIECE
    suits_rows = has_rows and not layout.classes * layout.reads[0].itemsize % unit
    if is_short and not suits_rows and _has_no_gaps(layout):
        return _choose_tiles(layout, limits)
    if suits_rows or (has_rows and layout.classes > 8):
        return choose_rows(layout, limits)
    return _choose_pixels(layout, limits)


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


def _is_aligned(operand: Operand, width: int, strides: list[int]) -> bool:
    """Whether runs of `width` elements, `strides` apart, start on the boundary of their access."""
    access = min(width * operand.itemsize, _PIECE)
    return not any(
        n % access for n in (operand.misalignment, *(s * operand.itemsize for s in strides))
    )


# Rows


def _width(layout: Layout) -> int:
    return _PIECE // layout.reads[0].itemsize


def _rows_are_aligned(layout: Layout) -> bool:
    width = _width(layout)
    return layout.classes % width == 0 and all(
        operand.class_stride == 1
        and _is_aligned(operand, width, [axis.strides[operand.slot] for axis in layout.axes])
        for operand in layout.reads + layout.writes
    )


def choose_rows(layout: Layout, limits: DeviceLimits) -> Schedule:
    pieces = layout.classes // _width(layout)
    held = max(8 * layout.reads[0].itemsize // power_of_two(layout.element_bytes), 2)
    registers, most_threads = 64, limits.max_threads_per_block
    if layout.accumulator_bytes == 8:
        held, registers, most_threads = min(held, 4), 80, min(most_threads, 512)

    if layout.is_costly and (small := _choose_costly_rows(layout, limits)):
        return small
    if small := _choose_short_rows(layout, limits, held, registers):
        return small

    # The smallest group that keeps the row on the chip, or else the largest. Smaller blocks
    # overlap each other's phases better, and one block is faster than a cluster.
    ladder = [(threads, 1) for threads in (64, 128, 256, 512, 1024)]
    ladder += [(threads, 8) for threads in (256, 512, 1024) if limits.max_cluster >= 8]
    for threads, cluster in ladder:
        threads = min(threads, most_threads)
        schedule = rows(layout, limits, threads, threads * cluster, held, registers)
        # A block that leans on shared memory is slower than the next larger one, as long as two of
        # those share a multiprocessor.
        can_grow = schedule.resident >= 4 and cluster == 1
        kept = min(schedule.on_chip, held // 2) if can_grow else schedule.on_chip
        if (held + kept) * threads * cluster >= pieces:
            break
    return schedule


def _choose_short_rows(
    layout: Layout, limits: DeviceLimits, most_held: int, registers: int
) -> Schedule | None:
    """For rows that fit the registers of a warp, or of a few of its lanes."""
    pieces, are_several = max(layout.classes // _width(layout), 1), len(layout.reads) > 1
    is_roomy = layout.is_costly and are_several and layout.accumulator_bytes == 4
    group = power_of_two(ceil_div(pieces, most_held + is_roomy))
    if group > 32:
        return None
    # Neighbouring lanes fill a 32-byte sector at least, and a whole line if there is work. Several
    # arrays of a half type need more registers to unpack, and so get more lanes.
    each = 2 if are_several and _width(layout) == 8 else 4
    group = max(group, min(power_of_two(ceil_div(pieces, each)), 8), 2)
    held = ceil_div(pieces, group)
    if not are_several:  # fewer variants to compile
        held = power_of_two(held)
    threads = min(128, limits.max_threads_per_block)
    return rows(layout, limits, threads, group, held, 80 if is_roomy and held > 3 else registers)


def _choose_costly_rows(layout: Layout, limits: DeviceLimits) -> Schedule | None:
    """Up to 16 pieces for each thread, which pay for its share of the merging, even if some must be
    read again from L2. Small blocks overlap their arithmetic with each other's loads."""
    group = power_of_two(ceil_div(layout.classes // _width(layout), 16))
    threads = min(group, 256, limits.max_threads_per_block)
    if group <= 32 or (group > threads and limits.max_cluster < 8):
        return None
    held, registers = (2, 64) if layout.heavy else (4, 64)
    if layout.heavy and layout.accumulator_bytes == 4 and _rows_are_aligned(layout):
        held, registers = 4, 80
    return rows(layout, limits, threads, min(group, 8 * threads), held, registers)


def choose_rows_at_once(layout: Layout, limits: DeviceLimits) -> Schedule:
    """For many rows in turn, each of which waits for its loads: one round, if registers allow."""
    pieces = max(layout.classes // _width(layout), 1)
    group = max(power_of_two(ceil_div(pieces, 4)), 2)
    if not _rows_are_aligned(layout):  # a lane for each element of the ragged ends
        group = max(group, min(2 * _width(layout), power_of_two(pieces)))
    if group > min(512, limits.max_threads_per_block) or layout.accumulator_bytes == 8:
        return choose_rows(layout, limits)
    threads, held = group if group > 32 else 64, ceil_div(pieces, group)
    return rows(layout, limits, threads, group, held, 96 if held > 3 else 80)


def choose_rows_across(layout: Layout, limits: DeviceLimits) -> Schedule:
    """For rows that run across planes."""
    pieces, threads = layout.classes // _width(layout), min(256, limits.max_threads_per_block)
    held = max(128 // (_width(layout) * len(layout.reads) * layout.accumulator_bytes), 1)
    registers = 80
    if pieces >= 32 * held and layout.stats_bytes <= 16:  # long rows, of which there may be few
        threads, registers = limits.max_threads_per_block, 64
    group = min(power_of_two(ceil_div(pieces, held)), threads // 32)
    return rows(layout, limits, threads, group, held, registers, across=True)


def rows(
    layout: Layout,
    limits: DeviceLimits,
    threads: int,
    group: int,
    held: int,
    registers: int,
    across: bool = False,
) -> Schedule:
    exchange = (threads if across else 40) * layout.stats_bytes  # a multiple of 32 bytes
    resident = resident_blocks(limits, threads, registers)
    slots = ceil_div(layout.classes // _width(layout), group)
    slot_bytes = threads * _width(layout) * layout.element_bytes
    room = shared_room(limits, resident, _KEPT_FOR_L1) - exchange
    on_chip = max(min(slots - held, room // slot_bytes), 0)
    return Schedule(
        "rows",
        {
            "kGroup": group,
            "kHeld": held,
            "kLooped": slots > held,
            "kAligned": _rows_are_aligned(layout),
            "kAcross": across,
            "kExchangeBytes": exchange,
        },
        threads,
        resident,
        positions_per_step=max(threads // group, 1),
        shared=exchange if across or group > 32 or on_chip else 0,
        stash=on_chip * slot_bytes,
        on_chip=on_chip,
        cluster=max(group // threads, 1),
    )


# Pixels

_HELD_BUCKETS = (0, 2, 3, 4, 6, 8, 10, 12, 14, 16, 20, 24)


def _shares(classes: int, split: int, held: int) -> dict[str, int]:
    """`split` threads share a position's classes, and each holds up to `held` at a time."""
    looped = split * held < classes
    sure = (
        0 if looped else max(n for n in _HELD_BUCKETS if n * split < max(classes, 1) and n < held)
    )
    return {"kSplit": split, "kHeld": held, "kSure": sure, "kLooped": looped}


def _bucket(classes: int, split: int) -> int:
    return next(n for n in _HELD_BUCKETS[1:] if n * split >= classes)


def _choose_pixels(layout: Layout, limits: DeviceLimits) -> Schedule:
    kept = layout.per_class * layout.accumulator_bytes  # for each class held
    most_held = 12 if layout.element_bytes + kept > (16 if kept else 8) else 20 if kept else 24
    most_split = min(16, limits.max_threads_per_block // 32)
    split = power_of_two(ceil_div(layout.classes, most_held))
    if split > most_split:
        split, held = min(8, most_split), 16 if most_held > 12 else 8
    else:
        held = _bucket(layout.classes, split)
    packed = min(4 if split == 1 else 2, _width(layout))
    most_bytes = min(160 if layout.element_bytes == 2 else 192, 320 - held * kept)
    while packed > 1 and packed * held * layout.element_bytes > most_bytes:
        packed //= 2
    registers = 128
    if layout.accumulator_bytes == 4 and held <= (4 if layout.heavy else 6):
        registers = 80
    if not layout.heavy and packed * (held * layout.element_bytes + 32) <= (
        176 if packed < 4 else 160
    ):
        registers = 96 if held > 20 and split == 1 else 64
    threads = min(max(128, 32 * split), limits.max_threads_per_block)
    return pixels(layout, limits, threads, split, held, packed, registers)


def _choose_deep_pixels(layout: Layout, limits: DeviceLimits) -> Schedule:
    """The largest block shares the classes of a few positions: of as few as fill a sector, if
    multiprocessors would otherwise stay idle."""
    packed, most_threads = 2 if _width(layout) == 8 else 1, 512 if layout.heavy else 1024
    threads = min(most_threads, limits.max_threads_per_block)
    lanes = power_of_two(layout.positions // (packed * limits.multiprocessors))
    if lanes > 32 and not layout.heavy:
        packed = 2
    lanes = min(max(lanes, 2 * _width(layout) // packed), 32)
    held = 8 if layout.element_bytes > 8 else 16
    return pixels(
        layout, limits, threads, threads // lanes, held, packed, 128 if layout.heavy else 64
    )


def pixels(
    layout: Layout,
    limits: DeviceLimits,
    threads: int,
    split: int,
    held: int,
    packed: int,
    registers: int,
) -> Schedule:
    *outer, inner = layout.axes
    is_packed = inner.size % packed == 0 and all(
        inner.strides[operand.slot] == 1
        and _is_aligned(
            operand, packed, [operand.class_stride, *(axis.strides[operand.slot] for axis in outer)]
        )
        for operand in layout.reads + layout.writes
    )
    each = packed if is_packed else 1
    return Schedule(
        "pixels",
        {**_shares(layout.classes, split, held), "kPacked": packed},
        threads,
        resident_blocks(limits, threads, registers),
        positions_per_step=threads // split * each,
        shared=(threads + threads // split) * each * layout.stats_bytes if split > 1 else 0,
        entry_suffix="_packed" if is_packed else "",
    )


# Tiles


def _has_no_gaps(layout: Layout) -> bool:
    """Whether every operand is one run of rows, in the order of the positions."""
    operands = layout.reads + layout.writes
    stride = layout.classes
    for axis in reversed(layout.axes):
        if axis.size > 1 and any(axis.strides[operand.slot] != stride for operand in operands):
            return False
        stride *= axis.size
    return all(operand.class_stride == 1 for operand in operands)


def _choose_tiles(layout: Layout, limits: DeviceLimits) -> Schedule:
    split = min(power_of_two(ceil_div(layout.classes, 20 if layout.per_class else 24)), 32)
    threads = min(128, limits.max_threads_per_block)
    tile_bytes = min(32768, limits.shared_per_block // 2)
    return tiles(layout, limits, threads, split, tile_bytes, 128 if layout.heavy else 80)


def tiles(
    layout: Layout, limits: DeviceLimits, threads: int, split: int, tile_bytes: int, registers: int
) -> Schedule:
    row_bytes, at_once = layout.classes * layout.element_bytes, threads // split
    # A multiple of 8 rows starts on a 16-byte boundary.
    rows = max(at_once * min(max(tile_bytes // (at_once * row_bytes), 1), 8), 8)
    rows += -rows % 8
    return Schedule(
        "tiles",
        _shares(layout.classes, split, _bucket(layout.classes, split)),
        threads,
        resident_blocks(limits, threads, registers),
        positions_per_step=rows,
        shared=rows * row_bytes,
        on_chip=rows,
    )


# Elements


def elements(limits: DeviceLimits, itemsizes: list[int], accumulator_bytes: int) -> Schedule:
    """For arrays of these item sizes, with nothing between one position and the next."""
    width = _PIECE // max(itemsizes[0], accumulator_bytes // 2)
    unroll = min(max(64 // (width * sum(itemsizes)), 1), 4)
    threads, steps = min(256, limits.max_threads_per_block), 2
    return Schedule(
        "elements",
        {"kWidth": width, "kUnroll": unroll, "kSteps": steps},
        threads,
        resident_blocks(limits, threads, 64 if accumulator_bytes == 4 else 128),
        positions_per_step=threads * width * unroll * steps,
    )
