"""A loss on the rows of a matrix product, a chunk of rows at a time, so that the whole product
never exists. Only the kept rows are multiplied: kept_rows.cu gives each row a slot, those first.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from ..interop.arrays.blas import as_matrix, matrix, multiply_along, transposed
from ..interop.op import Check, Outputs
from ..interop.plan import Direction, Frame, Plan
from ..interop.spec import ITEMSIZE, Spec, Specs, count, dense, is_laid_out_like
from ..kernels_cu.runtime.arguments import Slot, Value
from ..kernels_cu.runtime.sources import Program, program_of
from .labels import LabelCheck, header
from .positions import axes_of, encode
from .schedules.layout import block_for, ceil_div, grid_for, power_of_two
from .sums import sum_blocks

_TILE = 256  # rows; cuBLAS wastes the rest of a tile
_LEAST_STEP = 64  # the last chunk is a multiple, so that few sizes need a plan
_FEW_CLASSES = 512  # moving the rows costs more than cuBLAS loses on misaligned ones
_FEW_CHUNKS = 4  # each adds a rounding to a half-precision sum


class Projection(NamedTuple):
    """input @ weights.T + bias. Gradients come in the same order."""

    input: Spec
    weights: Spec
    bias: Spec | None


class Chunk(NamedTuple):
    """What the loss of a chunk's rows works on."""

    logits: Spec
    gradient: Spec  # the same memory; without an address if it is not wanted
    labels: Spec  # checked
    header: Spec
    direction: Direction  # of an unreduced loss


def default_rows(weights: Spec, is_direct: bool = False) -> int:
    """Products of under 2048 rows are slow, and so are many small ones for the host."""
    (classes, features), size = weights.shape, ITEMSIZE[weights.dtype]
    usual = 4096 if classes * size <= 2**18 else 2048
    moved = 0 if is_direct else 3 * features
    return max(usual, 2**27 // ((classes + moved + 8) * size) // _TILE * _TILE)


def chunk_sizes(kept: int, rows: int, most: int) -> list[int]:
    """About equal, and covering the first `kept` of `rows`."""
    size = ceil_div(kept, ceil_div(kept, most))
    size = min(size + -size % _TILE, most)
    whole, rest = divmod(kept - 1, size)
    return [size] * whole + [min(rest + 1 + (-rest - 1) % _LEAST_STEP, size, rows - whole * size)]


def _pitch(length: int) -> int:
    return length + -length % 64


class Chunked(NamedTuple):
    products: Projection
    kept_rows: LabelCheck
    row_loss: Callable[[Plan, Chunk], None]
    chunk_rows: int | None
    steepest: float = 0.0  # bounds what a logit's gradient can have beyond its class's weight

    @property
    def rows(self) -> int:
        return count(self.products.input.shape[:-1])

    @property
    def is_reduced(self) -> bool:
        return self.kept_rows.reduction.name != "none"

    def sums(self) -> list[Spec | None]:
        """Where the gradients add up. No scale suits all of them in float16, so those stay wide."""
        (input, weights, bias), acc = self.products, self.kept_rows.accumulator
        is_narrow = input.dtype == "float16"
        is_many = input.dtype == "bfloat16" and (
            self.rows > _FEW_CHUNKS * (self.chunk_rows or default_rows(weights))
        )
        return [
            dense(input.shape, acc if is_narrow else input.dtype),
            dense(weights.shape, acc if is_narrow or is_many else input.dtype),
            bias and dense(bias.shape, acc),
        ]

    def describe(self, check: str) -> Outputs:
        acc, labels = self.kept_rows.accumulator, self.kept_rows.labels
        return Outputs(
            (dense(() if self.is_reduced else labels.array.shape, acc),),
            [spec and dense(spec.shape, spec.dtype) for spec in self.products],
            {
                "header": header(acc),
                "factor": dense((), acc),  # from the early gradients to those for an upstream 1
                "rows": dense((self.rows,), "int32"),
                "slot_labels": dense((self.rows,), labels.checked.dtype),
            },
            self.sums() if self.is_reduced else (),
            # Waiting lets it skip the ignored rows, and the products soon fill the stream again.
            Check("deferred" if check == "deferred" else "now"),
        )

    @property
    def program(self) -> Program:
        real = self.products.input.dtype
        return program_of("ops/kept_rows.cu", Real=real, **self.kept_rows.settings)

    def forward(self, plan: Plan, early: Specs) -> None:
        check, saved, limits, rows = self.kept_rows, plan.saved, plan.limits, self.rows
        check.launch(plan, saved["header"])
        threads = block_for(limits, max(rows // 4, check.labels.bound if check.weight else 0))
        most = min(limits.multiprocessors, limits.max_grid[0])
        blocks = 1 if rows <= 8 * threads else min(ceil_div(rows, 4 * threads), most)
        of_blocks = plan.temporary(dense((blocks,), "float64"))

        fields = check.fields(plan, saved["header"], None)
        shared = "positions", "rule", "reduced", "labels", "weight", "weight_stride"
        fields = {name: fields.get(name) for name in shared} | {"mailbox": Slot(-1)}
        fields |= {
            "each": ceil_div(rows, blocks),
            "steepest": self.steepest,
            "counts": of_blocks.at,
        }
        listing = [
            plan.bind(self.program, name, blocks, threads, **fields, **saved)
            for name in ["count_rows"] * (blocks > 1) + ["list_rows"]
        ]

        def list_rows(frame: Frame) -> None:
            """Its note is how many are kept. Without that, no row is skipped."""
            ticket = frame.ticket if frame.ticket and frame.ticket.waits else None
            for launch in listing:
                launch((*frame.values, (ticket and ticket.address) or 0))
            frame.note = ticket and ticket.count(frame.values[0])

        plan.do(list_rows)
        losses, (result,) = plan.temporary(dense((rows,), check.accumulator)), plan.results
        _Chunks(plan, self, early, losses, None)
        plan.launch(
            *(self.program, "collect_losses", blocks, threads),
            **{name: saved[name] for name in ("rows", "slot_labels", "header")},
            slots=rows,
            reduced=self.is_reduced,
            losses=losses,
            result=result,
            sums=of_blocks,
        )
        if self.is_reduced and blocks > 1:
            fields = {"inverse": float("inf"), "denominator": saved["header"].at}
            sum_blocks(plan, of_blocks, result, check.accumulator, **fields)

    def backward(self, plan: Plan, gradients: Specs, early: Specs) -> None:
        """Rescales the early gradients, and without those computes them first."""
        input, upstream = self.products.input, plan.direction.upstream
        wanted = {i: spec for i, spec in enumerate(gradients) if spec and spec.at}
        sums: list[Any] = list(early or self.sums())
        if not any(spec and spec.at for spec in sums):
            for i, gradient in wanted.items():
                is_final = sums[i].dtype == gradient.dtype
                sums[i] = gradient if is_final else plan.temporary(sums[i])
            losses = plan.temporary(dense((self.rows,), self.kept_rows.accumulator))
            _Chunks(plan, self, sums, losses, None if self.is_reduced else upstream)
        for i, gradient in wanted.items():
            plan.launch(
                self.program,
                "rescale_narrow" if sums[i].dtype == input.dtype else "rescale_wide",
                *grid_for(plan.limits, gradient.nbytes // 16 + 1, per_multiprocessor=32),
                count=count(gradient.shape),
                source=sums[i] if self.rows * self.products.weights.shape[0] else None,
                to=gradient,
                factor=plan.saved["factor"],
                upstream=upstream if self.is_reduced else None,
            )


class _Chunks:
    """The step that writes the slots' losses, or takes an upstream value for each row, and adds up
    the wanted `sums`. How many chunks there are is known only in the call."""

    def __init__(
        self, plan: Plan, chunked: Chunked, sums: Specs, losses: Spec, upstream: Spec | None
    ) -> None:
        (input, weights, _), fill = chunked.products, plan.context.backend.fill
        classes, features = weights.shape
        if not chunked.rows * classes:
            return
        self._plan, self._chunked, self._losses, self._upstream = plan, chunked, losses, upstream
        self._sums = [spec if spec and spec.at else None for spec in sums or [None] * 3]
        self._most = [chunked.chunk_rows or default_rows(weights, each) for each in (False, True)]
        self._is_plain = is_laid_out_like(input, dense(input.shape, input.dtype)) and (
            features > 0 and (classes <= _FEW_CLASSES or not (input.misalignment or features % 8))
        )
        # Gathering also clears a row whose loss is dropped, which may hold NaN.
        self._is_plain &= not (upstream and self._sums[1])

        if (in_place := as_matrix(weights)) is None:
            copy = plan.array(dense(weights.shape, weights.dtype))
            plan.do(lambda frame: fill(frame.array(copy), frame.array(weights)))
            in_place = matrix(copy, classes, features)
        self._weights = in_place
        if self._sums[2]:
            self._ones = plan.array(dense((min(chunked.rows, max(self._most)),), input.dtype))
            plan.do(lambda frame: fill(frame.array(self._ones), 1.0))
        self._body = lru_cache(maxsize=128)(self._plan_chunk)
        plan.do(self._run)

    def _run(self, frame: Frame) -> None:
        rows, kept = self._chunked.rows, frame.note
        is_direct = self._is_plain and kept == rows
        # Where nothing is kept, an ignored row writes the zeros.
        sizes = chunk_sizes(rows if kept is None else max(kept, 1), rows, self._most[is_direct])
        memory, first = 0, 0
        for number, size in enumerate(sizes, 1):
            body, moving, new_memory = self._body(size, is_direct, first > 0)
            if not first:  # no later chunk is larger
                frame.made.append(new_memory())
                memory = self._plan.context.backend.address(frame.made[-1])
            # The last chunk also clears the gradient of the rows that were skipped.
            scattered = size if number < len(sizes) else rows - first
            addresses = [frame[spec] + first * step for spec, step in moving]
            body.run_within(frame, scattered, *addresses, memory)
            first += size

    def _plan_chunk(
        self, size: int, is_direct: bool, adds: bool
    ) -> tuple[Plan, list[tuple[Spec, int]], Callable[[], Any]]:
        """With `is_direct` the slots are the rows themselves, which need not be moved. Also returns
        the arrays of which each chunk takes its own rows, with the bytes of a row."""
        chunked, saved, body = self._chunked, self._plan.saved, self._plan.nested()
        (input, _, bias), (to_input, to_weights, to_bias) = chunked.products, self._sums
        (_, classes, features), acc = self._weights.shape, chunked.kept_rows.accumulator
        scattered, moving = body.given(dense((), "int64")), []

        def own_rows(spec: Spec, elements: int = 1) -> Spec:
            moving.append((spec, elements * ITEMSIZE[spec.dtype]))
            return body.given(dense((size,), spec.dtype)._replace(strides=(elements,)))

        def new_rows(length: int, dtype: str) -> Spec:
            memory = body.temporary(dense((size, _pitch(length)), dtype))
            return matrix(memory, size, length, _pitch(length))

        def move(kernel: str, length: int, stride: int, **fields: Value | Spec) -> None:
            lanes = min(power_of_two(length * ITEMSIZE[input.dtype] // 32), 1024)
            slots = min(chunked.rows, self._most[0]) if kernel == "scatter_rows" else size
            body.launch(
                *(chunked.program, kernel, *grid_for(body.limits, slots * lanes)),
                positions=encode(axes_of(input.shape, range(len(input.shape) - 1), [input])),
                length=length,
                stride=stride,
                pitch=_pitch(length),
                lane_bits=lanes.bit_length() - 1,
                **{"slots": size, "rows": rows, "slot_labels": labels, **fields},
            )

        rows, labels, losses = map(own_rows, (saved["rows"], saved["slot_labels"], self._losses))
        upstream, stride = self._upstream, int(any(self._upstream.strides)) if self._upstream else 0
        if is_direct:
            x = matrix(own_rows(input, features), size, features)
            to_x = to_input and matrix(own_rows(to_input, features), size, features)
            upstream = upstream and own_rows(upstream, stride)
        else:
            x, to_x = new_rows(features, input.dtype), to_input and new_rows(features, acc)
            gathered = upstream and body.temporary(dense((size,), acc))
            fields = {"upstream": upstream, "upstream_stride": stride, "slot_upstream": gathered}
            move("gather_rows", features, input.strides[-1], source=input, to=x, **fields)
            upstream = gathered

        logits = new_rows(classes, input.dtype)
        is_filled = bool(bias or not features)  # cuBLAS is not asked for an empty sum
        if is_filled:
            move("spread_bias", classes, bias.strides[0] if bias else 0, source=bias, to=logits)
        multiply_along(body, "columns", logits, x, transposed(self._weights), is_filled)

        view = logits._replace(shape=logits.shape[1:], strides=logits.strides[1:])
        direction = Direction(upstream=upstream) if upstream else Direction(losses, assumed=1.0)
        gradient = view if any(self._sums) else view._replace(at=None)
        chunked.row_loss(body, Chunk(view, gradient, labels, saved["header"], direction))

        if to_x:
            multiply_along(body, "inner", to_x, logits, self._weights)
        if to_x and not is_direct:
            move("scatter_rows", features, 1, slots=scattered, source=to_x, to=to_input)
        if to_weights:
            out = matrix(to_weights, classes, features)
            multiply_along(body, "rows", out, transposed(logits), x, adds)
        if to_bias:
            ones = matrix(self._ones, 1, size)
            multiply_along(body, "columns", matrix(to_bias, 1, classes), ones, logits, adds)
        return body, moving, body.allocators()[0]
