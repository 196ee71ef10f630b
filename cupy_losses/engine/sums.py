"""Sums in a fixed order: of a broadcast's gradient, and of a value from each block of a grid."""

from __future__ import annotations

from math import gcd

from ..interop.plan import Plan
from ..interop.spec import FLOATS, ITEMSIZE, Spec, broadcast_to, count, dense, memory_order
from ..kernels_cu.runtime.arguments import Value
from ..kernels_cu.runtime.sources import program_of
from .checks import accumulator
from .positions import Axis, axes_of, encode, positions_in
from .schedules.layout import block_for, ceil_div, power_of_two

_TERMS_PER_THREAD = 16  # with fewer, sharing a result among blocks does not pay
_RESIDENT = 4  # blocks on a multiprocessor: the parts fill one wave, since a second would be ragged


def _lanes(results: list[Axis], terms: list[Axis], width: int, threads: int) -> tuple[int, bool]:
    """The threads of a block that lie across results, and whether those are neighbours."""
    outputs = positions_in(results) // width
    inner = outputs > 1 and abs(results[-1].strides[0]) <= abs(terms[-1].strides[0])
    depth = min(power_of_two(positions_in(terms) // 4), threads)
    lanes = max(threads // depth, 32 if inner else 1)
    return min(lanes, power_of_two(outputs), threads), inner


def sum_to(plan: Plan, source: Spec, result: Spec) -> None:
    """Sums an array of any strides down to a dense one, whose shape broadcasts to its own."""
    spread, limits = broadcast_to(result, source.shape), plan.limits
    sizes = (*[1] * (len(source.shape) - len(result.shape)), *result.shape)
    kept = [dim for dim in memory_order(spread) if sizes[dim] != 1]
    summed = [dim for dim in memory_order(source) if sizes[dim] == 1]
    results, terms = (axes_of(source.shape, dims, [source]) for dims in (kept, summed))

    width = 16 // ITEMSIZE[source.dtype] if source.dtype in FLOATS else 1
    *outer, inner = (*terms, *results)
    offsets = [inner.size, *(axis.strides[0] for axis in outer)]
    width = gcd(width, source.misalignment // ITEMSIZE[source.dtype], *offsets)
    width = width if inner.strides[0] == 1 else 1
    threads, acc = min(256, limits.max_threads_per_block), accumulator(source, result)
    program = program_of(
        "ops/sums.cu", In=source.dtype, Out=result.dtype, Acc=acc, kThreads=threads, kWidth=width
    )

    def launch(
        name: str, axes: tuple[list[Axis], list[Axis]], width: int, parts: int, *arrays: Spec
    ) -> None:
        lanes, inner = _lanes(*axes, width, threads)
        blocks = max(ceil_div(positions_in(axes[0]) // width, lanes), 1) * parts
        plan.launch(
            *(program, name, min(blocks, limits.max_grid[0]), threads),
            results=encode(axes[0]),
            terms=encode(axes[1]),
            lanes=lanes,
            lanes_are_inner=inner,
            parts=parts,
            source=arrays[0],
            to=arrays[1],
        )

    outputs, (lanes, _) = count(result.shape), _lanes(results, terms, width, threads)
    groups = max(ceil_div(outputs // width, lanes), 1)
    most_parts = positions_in(terms) * lanes // threads // _TERMS_PER_THREAD
    parts = min(most_parts, _RESIDENT * limits.multiprocessors // groups)
    if parts <= 1:
        return launch("sum_whole", (results, terms), width, 1, source, result)
    partial = plan.temporary(dense((parts, outputs), acc))
    launch("sum_parts", (results, terms), width, parts, source, partial)
    launch("join_parts", ([Axis(outputs, (1,))], [Axis(parts, (outputs,))]), 1, 1, partial, result)


def sum_blocks(
    plan: Plan, sums: Spec, total: Spec, accumulator: str, **fields: Value | Spec
) -> None:
    """Adds up a double from each block of a grid. `fields` are those of `TotalArgs`."""
    program, (parts,) = program_of("ops/total.cu", Acc=accumulator, Out=total.dtype), sums.shape
    fields = {"inverse": 1.0, "parts": parts, "sums": sums, "total": total, **fields}
    plan.launch(program, "total", 1, block_for(plan.limits, parts), **fields)
