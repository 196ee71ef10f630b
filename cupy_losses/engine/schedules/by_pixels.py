"""The shapes of the two schedules whose threads hold a position's classes one by one."""

from __future__ import annotations

from ...kernels_cu.runtime.limits import DeviceLimits
from .layout import (
    Layout,
    Schedule,
    block_policy,
    ceil_div,
    is_aligned,
    power_of_two,
    vector_width,
)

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


def _choose_half_pixels(layout: Layout, limits: DeviceLimits) -> Schedule | None:
    """For one array of a half type, whose loads must be wide to keep enough bytes in flight."""
    split = power_of_two(ceil_div(layout.columns, 24 if layout.columns <= 24 else 20))
    threads = max(min(128, limits.max_threads_per_block), 32 * split)
    if threads > min(256, limits.max_threads_per_block):
        return None
    held = _bucket(layout.columns, split)
    registers = 64 if held <= 4 else 80 if held <= 8 else 128 if 14 < held <= 20 else 96
    return pixels(layout, limits, threads, split, held, 4 if held <= 20 else 2, registers)


def choose_pixels(layout: Layout, limits: DeviceLimits) -> Schedule:
    is_half = layout.element_bytes == 2 and not layout.heavy
    if is_half and (schedule := _choose_half_pixels(layout, limits)):
        return schedule
    kept = layout.per_column * layout.accumulator_bytes  # for each class held
    most_held = 12 if layout.element_bytes + kept > (16 if kept else 8) else 20 if kept else 24
    most_split = min(16, limits.max_threads_per_block // 32)
    split = power_of_two(ceil_div(layout.columns, most_held))
    if split > most_split:
        split, held = min(8, most_split), 16 if most_held > 12 else 8
    else:
        held = _bucket(layout.columns, split)
    packed = min(4 if split == 1 else 2, vector_width(layout))
    most_bytes = min(160 if layout.element_bytes == 2 else 192, 320 - held * kept)
    while packed > 1 and packed * held * layout.element_bytes > most_bytes:
        packed //= 2
    registers = 128
    if layout.accumulator_bytes == 4 and held <= (4 if layout.heavy else 6):
        registers = 80
    held_bytes = packed * (held * layout.element_bytes + 32)
    if not layout.heavy and held_bytes <= (176 if packed < 4 else 160):
        registers = 96 if held > 20 and split == 1 else 64
    if layout.is_costly and layout.accumulator_bytes == 8 and layout.columns <= 12:
        packed, registers = 1, 64
    threads = min(max(128, 32 * split), limits.max_threads_per_block)
    return pixels(layout, limits, threads, split, held, packed, registers)


def choose_deep_pixels(layout: Layout, limits: DeviceLimits) -> Schedule:
    """The largest block shares the classes of a few positions: of as few as fill a sector, if
    multiprocessors would otherwise stay idle."""
    packed, most_threads = 2 if vector_width(layout) == 8 else 1, 512 if layout.heavy else 1024
    threads = min(most_threads, limits.max_threads_per_block)
    lanes = power_of_two(layout.positions // (packed * limits.multiprocessors))
    if lanes > 32 and not layout.heavy:
        packed = 2
    lanes = min(max(lanes, 2 * vector_width(layout) // packed), 32)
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
    is_packed = (packed > 1 and layout.is_in_order and inner.size % packed == 0) and all(
        inner.strides[operand.slot] == 1
        and is_aligned(
            operand,
            packed,
            [operand.column_stride, *(axis.strides[operand.slot] for axis in outer)],
        )
        for operand in layout.reads + layout.writes
    )
    whole = single = block_policy(limits, threads, registers)
    # Single pixels take larger blocks, so that fewer sectors of the gradient are written in parts.
    larger = block_policy(limits, 2 * threads, registers if layout.heavy else 64)
    fits = 2 * threads <= limits.max_threads_per_block and larger["kResidentBlocks"] > 1
    if fits and packed > 1 and split * held > 12:
        single = larger
    shares = _shares(layout.columns, split, held)
    # Both are compiled together, so that a new image size never waits for the compiler.
    policies = {"loss": single | shares | {"kPixels": 1}}
    policies |= {"loss_packed": whole | shares | {"kPixels": packed}} if packed > 1 else {}
    kernel = "loss_packed" if is_packed else "loss"
    each, threads = policies[kernel]["kPixels"], policies[kernel]["kThreads"]
    return Schedule(
        "pixels",
        policies,
        positions_per_step=threads // split * each,
        shared=(threads + threads // split) * each * layout.stats_bytes if split > 1 else 0,
        kernel=kernel,
        # Unpacked blocks share sectors of the gradient, and must write them at about the same time.
        waves=8 if is_packed and split == 1 else 0,
    )


def choose_tiles(layout: Layout, limits: DeviceLimits) -> Schedule:
    split = min(power_of_two(ceil_div(layout.columns, 20 if layout.per_column else 24)), 32)
    threads = min(128, limits.max_threads_per_block)
    tile_bytes = min(32768, limits.shared_per_block // 2)
    is_lean = len(layout.reads) == 1 and layout.accumulator_bytes == 4 and not layout.per_column
    registers = (96 if is_lean and layout.columns <= 20 else 128) if layout.heavy else 80
    return tiles(layout, limits, threads, split, tile_bytes, registers)


def tiles(
    layout: Layout, limits: DeviceLimits, threads: int, split: int, tile_bytes: int, registers: int
) -> Schedule:
    row_bytes, at_once = layout.columns * layout.element_bytes, threads // split
    # A multiple of 8 rows starts on a 16-byte boundary.
    rows = max(at_once * min(max(tile_bytes // (at_once * row_bytes), 1), 8), 8)
    rows += -rows % 8
    policy = block_policy(limits, threads, registers) | {"kTail": 0, "kInOrder": True}
    return Schedule(
        "tiles",
        {"loss": policy | _shares(layout.columns, split, _bucket(layout.columns, split))},
        positions_per_step=rows,
        shared=rows * row_bytes,
        on_chip=rows,
        waves=8 if split == 1 else 0,
    )
