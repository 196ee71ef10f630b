"""Launches sums.cu: an array summed down to a shape that was broadcast to it."""

from __future__ import annotations

from math import gcd

from ..interop.context import Context
from ..interop.op import Array
from ..interop.spec import FLOATS, ITEMSIZE, Spec, broadcast_to, count, dense, memory_order
from ..kernels_cu.runtime.arguments import Value
from ..kernels_cu.runtime.device import Launch, Stream
from ..kernels_cu.runtime.sources import Program
from .checks import accumulator
from .positions import Axis, axes_of, encode, positions_in
from .schedules import ceil_div, power_of_two

_TERMS_PER_THREAD = 16  # with fewer, sharing a result among blocks does not pay
_RESIDENT = 4  # blocks on a multiprocessor: the parts fill one wave, since a second would be ragged


class Sum:
    """From an array of any strides to a dense one."""

    def __init__(self, context: Context, source: Spec, result: Spec) -> None:
        self._context, limits = context, context.device.limits
        spread = broadcast_to(result, source.shape)
        sizes = (*[1] * (len(source.shape) - len(result.shape)), *result.shape)
        kept = [dim for dim in memory_order(spread) if sizes[dim] != 1]
        summed = [dim for dim in memory_order(source) if sizes[dim] == 1]
        results, terms = (axes_of(source.shape, dims, [source]) for dims in (kept, summed))

        width = 16 // ITEMSIZE[source.dtype] if source.dtype in FLOATS else 1
        *outer, inner = (*terms, *results)
        offsets = [inner.size, *(axis.strides[0] for axis in outer)]
        width = gcd(width, source.misalignment // ITEMSIZE[source.dtype], *offsets)
        width = width if inner.strides[0] == 1 else 1
        self._threads = min(256, limits.max_threads_per_block)
        acc = accumulator(source, result)
        types = {"In": source.dtype, "Out": result.dtype, "Acc": acc}
        sizes_of_code = {"kThreads": self._threads, "kWidth": width, "kOperands": 1}
        self._program = Program("ops/sums.cu", (*types.items(), *sizes_of_code.items()))

        outputs = count(result.shape)
        lanes, _ = self._lanes(results, terms, width)
        groups = max(ceil_div(outputs // width, lanes), 1)
        most_parts = positions_in(terms) * lanes // self._threads // _TERMS_PER_THREAD
        parts = max(min(most_parts, _RESIDENT * limits.multiprocessors // groups), 1)
        self._first = self._launcher(
            "sum_parts" if parts > 1 else "sum_whole", results, terms, width, parts
        )
        self._second = None
        if parts > 1:
            self._new_parts = context.allocator(dense((parts, outputs), acc))
            stacked = [Axis(outputs, (1,))], [Axis(parts, (outputs,))]
            self._second = self._launcher("join_parts", *stacked, 1, 1)

    def _lanes(self, results: list[Axis], terms: list[Axis], width: int) -> tuple[int, bool]:
        """The threads of a block that lie across results, and whether those are neighbours."""
        outputs = positions_in(results) // width
        inner = outputs > 1 and abs(results[-1].strides[0]) <= abs(terms[-1].strides[0])
        depth = min(power_of_two(positions_in(terms) // 4), self._threads)
        lanes = max(self._threads // depth, 32 if inner else 1)
        return min(lanes, power_of_two(outputs), self._threads), inner

    def _launcher(
        self, name: str, results: list[Axis], terms: list[Axis], width: int, parts: int
    ) -> Launch:
        device = self._context.device
        lanes, inner = self._lanes(results, terms, width)
        fixed: dict[str, Value] = {"results": encode(results), "terms": encode(terms)}
        fixed |= {"lanes": lanes, "lanes_are_inner": inner, "parts": parts}
        blocks = max(ceil_div(positions_in(results) // width, lanes), 1) * parts
        blocks = min(blocks, device.limits.max_grid[0])
        return device.launcher(self._program, name, fixed, ("from", "to"), blocks, self._threads)

    def __call__(self, stream: Stream, source: int, result: int) -> list[Array]:
        """Takes addresses, and returns the arrays that it made."""
        if self._second is None:
            self._first(stream, source, result)
            return []
        parts = self._new_parts()
        address = self._context.backend.address(parts)
        self._first(stream, source, address)
        self._second(stream, address, result)
        return [parts]
