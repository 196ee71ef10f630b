"""The shapes of the traversals whose threads go along a row."""

from __future__ import annotations

from ...kernels_cu.runtime.limits import DeviceLimits
from .layout import (
    KEPT_FOR_L1,
    VECTOR,
    Layout,
    Schedule,
    block_policy,
    ceil_div,
    has_no_gaps,
    is_aligned,
    power_of_two,
    resident_blocks,
    shared_room,
    vector_width,
)

_TILE_BYTES = 24576


def _rows_are_aligned(layout: Layout) -> bool:
    width = vector_width(layout)
    return layout.columns % width == 0 and all(
        operand.column_stride == 1
        and is_aligned(operand, width, [axis.strides[operand.slot] for axis in layout.axes])
        for operand in layout.reads + layout.writes
    )


def choose_rows(layout: Layout, limits: DeviceLimits) -> Schedule:
    vectors = layout.columns // vector_width(layout)
    held = max(8 * layout.reads[0].itemsize // power_of_two(layout.element_bytes), 2)
    registers, most_threads = 64, limits.max_threads_per_block
    if layout.accumulator_bytes == 8:
        held, registers, most_threads = min(held, 4), 80, min(most_threads, 512)

    if layout.is_costly and (small := _choose_costly_rows(layout, limits)):
        return small
    if layout.accumulator_bytes == 8 and len(layout.reads) == 1 and vectors <= 32 * 6:
        # Each lane repeats the row's logarithm and division, which cost more than part sectors do.
        group, threads = power_of_two(ceil_div(vectors, 6)), min(128, most_threads)
        return rows(layout, limits, threads, group, max(ceil_div(vectors, group), 1), registers)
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
        if (held + kept) * threads * cluster >= vectors:
            break
    return schedule


def _choose_short_rows(
    layout: Layout, limits: DeviceLimits, most_held: int, registers: int
) -> Schedule | None:
    """For rows that fit the registers of a warp, or of a few of its lanes."""
    vectors, are_several = max(layout.columns // vector_width(layout), 1), len(layout.reads) > 1
    is_roomy = layout.is_costly and are_several and layout.accumulator_bytes == 4
    group = power_of_two(ceil_div(vectors, most_held + is_roomy))
    if group > 32:
        return None
    # Neighbouring lanes fill a 32-byte sector at least, and a whole line if there is work. Several
    # arrays of a half type need more registers to unpack, and so get more lanes.
    each = 2 if are_several and vector_width(layout) == 8 else 4
    group = max(group, min(power_of_two(ceil_div(vectors, each)), 8), 4 if vectors >= 8 else 2)
    is_plain = not are_several and _rows_are_aligned(layout)
    if layout.columns <= vector_width(layout) * (1 + is_plain):  # lanes would only repeat the work
        group = 1
    held = ceil_div(vectors, group)
    if not are_several and held > 4:  # fewer variants to compile
        held = power_of_two(held)
    if is_roomy and held > 3:
        registers = 80
    schedule = rows(layout, limits, min(128, limits.max_threads_per_block), group, held, registers)
    return schedule._replace(waves=8 if is_plain and group <= 4 else 0)


def _choose_costly_rows(layout: Layout, limits: DeviceLimits) -> Schedule | None:
    """Up to 24 vectors a thread, which pay for its share of the merging, even if some must be
    read again from L2. Small blocks overlap their arithmetic with each other's loads."""
    vectors, is_single = layout.columns // vector_width(layout), len(layout.reads) == 1
    group = max(power_of_two(ceil_div(vectors, 24)), 32)
    threads = min(128 if group == 32 else group, 256, limits.max_threads_per_block)
    if vectors <= 256 or (group > threads and limits.max_cluster < 8):
        return None
    held, registers = 2, 64 if layout.heavy else 40
    if layout.heavy and (is_single or layout.accumulator_bytes == 4) and _rows_are_aligned(layout):
        held, registers = 4, 80
    elif layout.accumulator_bytes == 8 and not is_single:
        registers = 96
    return rows(layout, limits, threads, min(group, 8 * threads), held, registers)


def choose_row_tiles(layout: Layout, limits: DeviceLimits) -> Schedule | None:
    """For short rows without gaps, unless they would meet in the banks of shared memory."""
    row_bytes = layout.columns * layout.element_bytes
    room = limits.shared_per_block // 2
    is_short = 0 < row_bytes <= min(1024, room // 96)
    if not (is_short and layout.columns * layout.reads[0].itemsize % 32 and has_no_gaps(layout)):
        return None
    threads = 128 if row_bytes <= 192 else 64 if row_bytes <= 384 else 32
    threads, run = min(threads, limits.max_threads_per_block), 32 // layout.accumulator_bytes
    count = threads * min(max(min(_TILE_BYTES, room) // (threads * row_bytes), 1), 8)
    policy = block_policy(limits, threads, 80 if layout.accumulator_bytes == 4 else 128)
    policy |= {"kSplit": 1, "kHeld": run, "kSure": 0, "kLooped": True, "kInOrder": False}
    policy["kTail"] = layout.columns % run
    return Schedule("tiles", {"loss": policy}, count, shared=count * row_bytes, on_chip=count)


def choose_warp_rows(layout: Layout, limits: DeviceLimits) -> Schedule:
    """A warp for each row, in which no two lanes hold the same column."""
    return rows(layout, limits, min(128, limits.max_threads_per_block), 32, 4, 128)


def choose_rows_at_once(layout: Layout, limits: DeviceLimits) -> Schedule:
    """For many rows in turn, each of which waits for its loads: one round, if registers allow."""
    vectors = max(layout.columns // vector_width(layout), 1)
    group = max(power_of_two(ceil_div(vectors, 4)), 2)
    if not _rows_are_aligned(layout):  # a lane for each element of the ragged ends
        group = max(group, min(2 * vector_width(layout), power_of_two(vectors)))
    if group > min(512, limits.max_threads_per_block) or layout.accumulator_bytes == 8:
        return choose_rows(layout, limits)
    threads, held = group if group > 32 else 64, ceil_div(vectors, group)
    return rows(layout, limits, threads, group, held, 96 if held > 3 else 80)


def choose_rows_across(layout: Layout, limits: DeviceLimits) -> Schedule:
    """For rows that run across planes."""
    vectors, threads = (
        layout.columns // vector_width(layout),
        min(256, limits.max_threads_per_block),
    )
    held = max(128 // (vector_width(layout) * len(layout.reads) * layout.accumulator_bytes), 1)
    registers = 80
    # Where long rows are too few to fill the device, the blocks of a cluster share 32 of them. If
    # that is not enough, it takes fewer.
    sharing = ceil_div(48 * limits.multiprocessors, max(layout.positions, 1))
    if layout.columns >= 2048 and sharing > 1:
        sharing = power_of_two(min(sharing, layout.columns // 1024))
        cluster = min(sharing, limits.max_cluster)
        at_once = max(32 * cluster // sharing, 4)
        return rows(layout, limits, threads, threads // at_once * cluster, held, registers, at_once)
    if vectors >= 32 * held and layout.stats_bytes <= 16:
        threads, registers = limits.max_threads_per_block, 64
    group = min(power_of_two(ceil_div(vectors, held)), threads // 32)
    return rows(layout, limits, threads, group, held, registers, threads // group)


def rows(
    layout: Layout,
    limits: DeviceLimits,
    threads: int,
    group: int,
    held: int,
    registers: int,
    across: int = 0,
) -> Schedule:
    """`across` is how many rows a block takes, if they run across planes."""
    at_once = across or max(threads // group, 1)
    exchange = (threads if across else 40) * layout.stats_bytes  # a multiple of 32 bytes
    resident = resident_blocks(limits, threads, registers)
    slots = ceil_div(layout.columns // vector_width(layout), group)
    # A narrower array's part of a vector is padded.
    vector_bytes = sum(max(vector_width(layout) * each.itemsize, VECTOR) for each in layout.reads)
    slot_bytes = threads * vector_bytes
    room = shared_room(limits, resident, KEPT_FOR_L1) - exchange
    on_chip = max(min(slots - held, room // slot_bytes), 0)
    aligned = _rows_are_aligned(layout)
    edges = min((1 if across else 2) * (vector_width(layout) - 1), layout.columns)
    policy = block_policy(limits, threads, registers) | {
        "kGroup": group,
        "kHeld": held,
        "kLooped": slots > held,
        "kAligned": aligned,
        "kEdges": 0 if aligned else ceil_div(edges, group),
        "kAcross": across > 0,
        "kRowsPerBlock": at_once,
        "kExchangeBytes": exchange,
        "kVectorBytes": vector_bytes,
    }
    return Schedule(
        "rows",
        {"loss": policy},
        positions_per_step=at_once,
        shared=exchange if across or group > 32 or on_chip else 0,
        stash=on_chip * slot_bytes,
        on_chip=on_chip,
        cluster=group * at_once // threads,
    )
