"""Chooses how threads are laid over positions and classes. The tables were tuned on an H100.

A schedule's compile-time settings depend on types, options and the class count, and not on the
number of positions, except where thousands of classes lie in planes.
"""

from __future__ import annotations

from ...kernels_cu.runtime.limits import DeviceLimits
from .by_pixels import choose_deep_pixels, choose_pixels, choose_tiles
from .by_rows import choose_row_tiles, choose_rows, choose_rows_across, choose_rows_at_once
from .layout import (
    PIECE,
    Layout,
    Operand,
    Schedule,
    ceil_div,
    has_no_gaps,
    is_aligned,
    power_of_two,
    resident_blocks,
    shared_room,
)

__all__ = [
    "Layout",
    "Operand",
    "Schedule",
    "ceil_div",
    "choose",
    "choose_row_tiles",
    "choose_rows",
    "choose_rows_across",
    "choose_rows_at_once",
    "elements",
    "is_aligned",
    "power_of_two",
    "resident_blocks",
    "shared_room",
]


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
        is_narrow = layout.positions * gradient.itemsize < 256  # the pixels of under 8 blocks
        if has_rows and layout.classes >= 16384 and is_narrow:
            return choose_rows_across(layout, limits)
        if has_rows and layout.classes >= 2048:
            return choose_deep_pixels(layout, limits)
        return choose_pixels(layout, limits)
    # Rows of a multiple of 32 bytes need no tile, and would meet in its banks of shared memory.
    # Nor do whole pieces that are enough for several lanes.
    is_short = layout.classes * layout.element_bytes <= min(1536, limits.shared_per_block // 16)
    unit = PIECE if layout.classes >= 100 else 2 * PIECE
    suits_rows = has_rows and not layout.classes * layout.reads[0].itemsize % unit
    if is_short and not suits_rows and layout.is_in_order and has_no_gaps(layout):
        return choose_tiles(layout, limits)
    if suits_rows or (has_rows and layout.classes > 8):
        return choose_rows(layout, limits)
    return choose_pixels(layout, limits)


def elements(limits: DeviceLimits, itemsizes: list[int], accumulator_bytes: int) -> Schedule:
    """For arrays of these item sizes, with nothing between one position and the next."""
    width = PIECE // max(itemsizes[0], accumulator_bytes // 2)
    unroll = min(max(64 // (width * sum(itemsizes)), 1), 4)
    threads, steps = min(256, limits.max_threads_per_block), 2
    return Schedule(
        "elements",
        {"kWidth": width, "kUnroll": unroll, "kSteps": steps},
        threads,
        resident_blocks(limits, threads, 64 if accumulator_bytes == 4 else 128),
        positions_per_step=threads * width * unroll * steps,
    )
