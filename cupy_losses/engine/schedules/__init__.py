"""Chooses how threads are laid over positions and classes. The tables were tuned on an H100.

A schedule's compile-time settings depend on types, options and the class count, and not on the
number of positions, except where thousands of classes lie in planes.
"""

from __future__ import annotations

from ...kernels_cu.runtime.limits import DeviceLimits
from .by_pixels import choose_deep_pixels, choose_pixels, choose_tiles
from .by_rows import (
    choose_row_tiles,
    choose_rows,
    choose_rows_across,
    choose_rows_at_once,
    choose_warp_rows,
)
from .layout import VECTOR, Layout, Schedule, block_policy, has_no_gaps


def _columns_are_innermost(layout: Layout) -> bool:
    gradient = layout.writes[0]
    return layout.columns > 1 and all(
        abs(gradient.column_stride) < abs(axis.strides[gradient.slot])
        for axis in layout.axes
        if axis.size > 1
    )


def _fits_tiles(layout: Layout, limits: DeviceLimits) -> bool:
    is_short = layout.columns * layout.element_bytes <= min(1536, limits.shared_per_block // 16)
    return is_short and layout.is_in_order and has_no_gaps(layout)


def for_softmax(layout: Layout, limits: DeviceLimits) -> Schedule:
    gradient = layout.writes[0]
    if not _columns_are_innermost(layout):
        # In planes of two or three, a thread for each pixel would leave most of each sector unused.
        if layout.columns >= 256 and abs(gradient.column_stride) <= 3:
            return choose_rows(layout, limits)
        is_narrow = layout.positions * gradient.itemsize < 256  # the pixels of under 8 blocks
        if layout.columns >= 16384 and is_narrow:
            return choose_rows_across(layout, limits)
        return (choose_deep_pixels if layout.columns >= 2048 else choose_pixels)(layout, limits)
    # Rows of a multiple of 32 bytes need no tile, and would meet in its banks of shared memory.
    # Nor do whole vectors that are enough for several lanes.
    unit = VECTOR if layout.columns >= 100 else 2 * VECTOR
    if not layout.columns * layout.reads[0].itemsize % unit:
        return choose_rows(layout, limits)
    if _fits_tiles(layout, limits):
        return choose_tiles(layout, limits)
    return (choose_rows if layout.columns > 8 else choose_pixels)(layout, limits)


def for_column_sums(layout: Layout, limits: DeviceLimits) -> Schedule:
    """Where it can, a thread keeps the same columns from one position to the next."""
    if not _columns_are_innermost(layout):
        return choose_pixels(layout, limits)
    if _fits_tiles(layout, limits):
        return choose_tiles(layout, limits)
    return (choose_warp_rows if layout.columns >= 128 else choose_pixels)(layout, limits)


def for_formula(layout: Layout, limits: DeviceLimits) -> Schedule:
    """For mathematics with several arrays, and more work for each row than for an element."""
    if layout.columns > 1 and layout.writes[0].column_stride > 1:
        return choose_rows_across(layout, limits)
    return (layout.keeps_types and choose_row_tiles(layout, limits)) or choose_rows(layout, limits)


def for_hardest(layout: Layout, limits: DeviceLimits) -> Schedule:
    return choose_rows_at_once(layout, limits)._replace(name="hardest")


def elements(limits: DeviceLimits, itemsizes: list[int], accumulator_bytes: int) -> Schedule:
    """For arrays of these item sizes, with nothing between one position and the next."""
    width = VECTOR // max(itemsizes[0], accumulator_bytes // 2)
    unroll = min(max(64 // (width * sum(itemsizes)), 1), 4)
    threads, steps = min(256, limits.max_threads_per_block), 2
    policy = block_policy(limits, threads, 64 if accumulator_bytes == 4 else 128)
    policy |= {"kWidth": width, "kUnroll": unroll, "kSteps": steps}
    return Schedule("elements", {"loss": policy}, threads * width * unroll * steps)
