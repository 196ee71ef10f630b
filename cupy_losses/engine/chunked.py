"""Work on the rows of a matrix product, a chunk of rows at a time, so that the whole product never
exists. Only the kept rows are multiplied.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ..interop.arrays.blas import as_matrix, matrix, multiply_along, transposed
from ..interop.plan import Frame, Plan
from ..interop.spec import ITEMSIZE, Spec, Specs, count, dense, is_laid_out_like, reshaped
from ..kernels_cu.runtime.arguments import Value
from ..kernels_cu.runtime.sources import Program, program_of
from . import checks
from .kept_rows import KeptRows
from .positions import MAX_AXES, axes_of, encode
from .schedules.layout import ceil_div, grid_for, power_of_two
from .softmax import MAX_CLASSES

MAX_ROWS = MAX_FEATURES = 2**30
_TILE = 256  # rows; cuBLAS wastes the rest of a tile
_LEAST_STEP = 64  # the last chunk is a multiple, so that few sizes need a plan
_FEW_CLASSES = 512  # moving the rows costs more than cuBLAS loses on misaligned ones
_FEW_CHUNKS = 4  # each adds a rounding to a half-precision sum


class Projection(NamedTuple):
    """input @ weights.T + bias. Gradients come in the same order."""

    input: Spec
    weights: Spec
    bias: Spec | None

    @property
    def logits(self) -> Spec:
        """As they would be."""
        return dense((*self.input.shape[:-1], self.weights.shape[0]), self.input.dtype)


def projection(inputs: Any, names: Sequence[str]) -> Projection:
    """Of an op's inputs of these names, checked."""
    input, weights, bias = found = Projection(*(getattr(inputs, name) for name in names))
    checks.require_float(names[0], input)
    checks.require_type_of(input, dict(zip(names[1:], found[1:], strict=True)), names[0])
    shape = input.shape
    if not 1 <= len(shape) <= MAX_AXES or count(shape[:-1]) > MAX_ROWS or shape[-1] > MAX_FEATURES:
        raise ValueError(
            f"{names[0]} must have 1 to {MAX_AXES} dimensions, at most {MAX_ROWS} rows and at most "
            f"{MAX_FEATURES} features, but has shape {shape}"
        )
    if len(weights.shape) != 2 or weights.shape[1] != shape[-1] or weights.shape[0] > MAX_CLASSES:
        raise ValueError(
            f"{names[1]} must have shape (classes, {shape[-1]}), to match {names[0]}'s {shape}, "
            f"with at most {MAX_CLASSES} classes, but has {weights.shape}"
        )
    if bias is not None and bias.shape != weights.shape[:1]:
        raise ValueError(f"{names[2]} must have shape {weights.shape[:1]}, but has {bias.shape}")
    return found


class Chunk(NamedTuple):
    """What the work on a chunk's rows gets."""

    logits: Sequence[Spec]  # of each projection
    gradient: Spec  # in the memory of the first; without an address if it is not wanted
    labels: Spec  # checked
    own_rows: Callable[[Spec], Spec]  # of a buffer in the order of the slots


RowWork = Callable[[Plan, Chunk], None]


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
    projections: Sequence[Projection]  # with equal shapes of logits; only the first has gradients
    kept: KeptRows
    chunk_rows: int | None

    def most_rows(self, is_direct: bool = False) -> int:
        return self.chunk_rows or default_rows(self.projections[0].weights, is_direct)

    @property
    def gradients(self) -> list[Spec | None]:
        return [spec and dense(spec.shape, spec.dtype) for spec in self.projections[0]]

    @property
    def sums(self) -> list[Spec | None]:
        """Where the gradients add up. No scale suits all of them in float16, so those stay wide."""
        (input, weights, bias), acc = self.projections[0], self.kept.accumulator
        is_narrow = input.dtype == "float16"
        is_many = input.dtype == "bfloat16" and self.kept.rows > _FEW_CHUNKS * self.most_rows()
        return [
            dense(input.shape, acc if is_narrow else input.dtype),
            dense(weights.shape, acc if is_narrow or is_many else input.dtype),
            bias and dense(bias.shape, acc),
        ]

    @property
    def early(self) -> list[Spec | None]:
        """What forward can leave for each gradient: its sum, but for the weight under few rows the
        bytes of the logits' gradient, which is then the smaller."""
        early, rows, weights = self.sums, self.kept.rows, self.projections[0].weights
        classes, features = weights.shape
        if rows < features and rows <= self.most_rows():
            early[1] = dense((rows * _pitch(classes) * ITEMSIZE[weights.dtype],), "uint8")
        elif rows * 8 < features:  # in chunks that are smaller still
            early[1] = None
        return early

    def program(self, real: str) -> Program:
        checked = self.kept.saved["slot_labels"].dtype
        return program_of("ops/move_rows.cu", Real=real, Acc=self.kept.accumulator, Checked=checked)

    def run(self, plan: Plan, work: RowWork, early: Specs = (), upstreams: Specs = ()) -> None:
        """`work` turns the logits into their gradient, if any of `early` has an address.

        `upstreams` are in the order of the slots. A row where all are 0 adds to no gradient."""
        if self.kept.rows * self.projections[0].weights.shape[0]:
            _Chunks(plan, self, work, early, upstreams)

    def differentiate(
        self, plan: Plan, work: RowWork, gradients: Specs, upstreams: Specs = (), **scales: Any
    ) -> None:
        """Those `gradients` that are wanted, times the `scales` of `RescaleArgs`."""
        sums = [self._sum_for(plan, k, gradient) for k, gradient in enumerate(gradients)]
        self.run(plan, work, sums, upstreams)
        self.finish(plan, sums, gradients, **scales)

    def _sum_for(self, plan: Plan, k: int, gradient: Spec | None) -> Spec | None:
        if not (gradient and gradient.at and (spec := self.sums[k])):
            return None
        return gradient if spec.dtype == gradient.dtype else plan.temporary(spec)

    def finish(self, plan: Plan, early: Specs, gradients: Specs, **scales: Any) -> None:
        """Makes the wanted gradients from what `run` has left."""
        (input, weights, _), early = self.projections[0], list(early)
        is_empty = not self.kept.rows * weights.shape[0]
        if to_logits := _logits_gradient(early, input.dtype):
            early[1] = self._sum_for(plan, 1, gradients[1])
            if not is_empty:
                alone = self._replace(projections=self.projections[:1])
                _Chunks(plan, alone, to_logits, [None, early[1], None], ())
        for source, gradient in zip(early, gradients, strict=True):
            if not (source and gradient and gradient.at):
                continue
            if is_empty or source.at != gradient.at or any(scales.values()):
                plan.launch(
                    self.program(input.dtype),
                    "rescale_narrow" if source.dtype == input.dtype else "rescale_wide",
                    *grid_for(plan.limits, gradient.nbytes // 16 + 1, per_multiprocessor=32),
                    count=count(gradient.shape),
                    source=None if is_empty else source,
                    to=gradient,
                    **scales,
                )


def _logits_gradient(early: Specs, dtype: str) -> Spec | None:
    """If it stands in for the weight's."""
    spec = early[1]
    return spec._replace(dtype=dtype) if spec and spec.at and spec.dtype == "uint8" else None


class _Chunks:
    """The step that goes through the chunks. How many there are is known only in the call.

    In place of the `work` it may get the logits' gradient, of a single chunk."""

    def __init__(
        self, plan: Plan, chunked: Chunked, work: RowWork | Spec, early: Specs, upstreams: Specs
    ) -> None:
        self.plan, self.chunked, self.work, rows = plan, chunked, work, chunked.kept.rows
        self.sums = [spec if spec and spec.at else None for spec in early or [None] * 3]
        self.upstreams = [spec for spec in upstreams if spec]
        self._most = [chunked.most_rows(is_direct) for is_direct in (False, True)]
        self._is_plain = all(map(_can_be_read_in_place, chunked.projections))
        self._is_plain &= not (self.upstreams and self.sums[1])  # gathering clears dropped rows
        self.weights = [self._as_matrix(each.weights) for each in chunked.projections]
        if self.sums[2]:
            dtype, fill = self.weights[0].dtype, plan.context.backend.fill
            self.ones = plan.array(dense((min(rows, max(self._most)),), dtype))
            plan.do(lambda frame: fill(frame.array(self.ones), 1.0))
        self._body = lru_cache(maxsize=128)(lambda *key: _Body(self, *key))
        plan.do(self._run)

    def _as_matrix(self, weights: Spec) -> Spec:
        if (in_place := as_matrix(weights)) is not None:
            return in_place
        plan, fill = self.plan, self.plan.context.backend.fill
        copy = plan.array(dense(weights.shape, weights.dtype))
        plan.do(lambda frame: fill(frame.array(copy), frame.array(weights)))
        return matrix(copy, weights.shape[0], weights.shape[1])

    def _run(self, frame: Frame) -> None:
        rows, kept = self.chunked.kept.rows, frame.note
        is_direct = self._is_plain and kept == rows
        # Where nothing is kept, an ignored row writes the zeros.
        sizes = chunk_sizes(rows if kept is None else max(kept, 1), rows, self._most[is_direct])
        memory, first = 0, 0
        for number, size in enumerate(sizes, 1):
            body = self._body(size, is_direct, first > 0)
            if not first:  # no later chunk is larger
                frame.made.append(body.new_memory())
                memory = self.plan.context.backend.address(frame.made[-1])
            # The last chunk also clears the gradient of the rows that were skipped.
            scattered = size if number < len(sizes) else rows - first
            addresses = [frame[spec] + first * step for spec, step in body.moving]
            body.plan.run_within(frame, memory, scattered, *addresses)
            first += size


def _can_be_read_in_place(projection: Projection) -> bool:
    input, (classes, features) = projection.input, projection.weights.shape
    is_fast = classes <= _FEW_CLASSES or not (input.misalignment or features % 8)
    return features > 0 and is_fast and is_laid_out_like(input, dense(input.shape, input.dtype))


class _Body:
    """The plan of one chunk. With `is_direct` the slots are the rows themselves, which need not be
    moved. With `adds` it is not the first."""

    def __init__(self, chunks: _Chunks, size: int, is_direct: bool, adds: bool) -> None:
        self._chunks, self._size, self._is_direct = chunks, size, is_direct
        self.plan = plan = chunks.plan.nested()
        self.moving: list[tuple[Spec, int]] = []  # arrays of which it takes rows, and a row's bytes
        plan.temporary(dense((0,), "uint8"))  # so that the memory has the first slot
        self._scattered = plan.given(dense((), "int64"))
        self._slots = {
            name: self._own_rows(chunks.plan.saved[name]) for name in ("rows", "slot_labels")
        }
        projections, work = chunks.chunked.projections, chunks.work
        inputs = [self._rows_of(each.input) for each in projections]
        classes, stays = chunks.weights[0].shape[1], _logits_gradient(chunks.sums, inputs[0].dtype)
        if isinstance(work, Spec):
            to_logits = matrix(work, size, classes, _pitch(classes))
        else:
            logits = [self._project(k, x, None if k else stays) for k, x in enumerate(inputs)]
            views = [
                each._replace(shape=each.shape[1:], strides=each.strides[1:]) for each in logits
            ]
            gradient = views[0] if any(chunks.sums) else views[0]._replace(at=None)
            work(plan, Chunk(views, gradient, self._slots["slot_labels"], self._own_rows))
            to_logits = logits[0]
        self._multiply_back(to_logits, inputs[0], adds)
        self.new_memory = plan.allocators()[0]

    def _own_rows(self, spec: Spec) -> Spec:
        self.moving.append((spec, count(spec.shape[1:]) * ITEMSIZE[spec.dtype]))
        return self.plan.given(dense((self._size, *spec.shape[1:]), spec.dtype))

    def _in_place(self, spec: Spec) -> Spec:
        rows = self._own_rows(reshaped(spec, self._chunks.chunked.kept.rows, spec.shape[-1]))
        return matrix(rows, self._size, spec.shape[-1])

    def _new_rows(self, length: int, dtype: str, memory: Spec | None = None) -> Spec:
        memory = memory or self.plan.temporary(dense((self._size, _pitch(length)), dtype))
        return matrix(memory, self._size, length, _pitch(length))

    def _move(self, kernel: str, real: str, length: int, most: int = 0, **fields: Any) -> None:
        """A kernel of move_rows.cu, for the chunk's slots or for at `most` so many."""
        lanes = min(power_of_two(length * ITEMSIZE[real] // 32), 1024)
        shape = {"length": length, "pitch": _pitch(length), "lane_bits": lanes.bit_length() - 1}
        self.plan.launch(
            *(self._chunks.chunked.program(real), kernel),
            *grid_for(self.plan.limits, (most or self._size) * lanes),
            **{"slots": self._size, **shape, **self._slots, **fields},
        )

    def _rows_of(self, input: Spec) -> Spec:
        if self._is_direct:
            return self._in_place(input)
        x, features = self._new_rows(input.shape[-1], input.dtype), input.shape[-1]
        upstreams: list[Value] = [
            (self._own_rows(each).at, count(each.shape[1:])) for each in self._chunks.upstreams
        ]
        self._move(
            *("gather_rows", input.dtype, features),
            positions=encode(axes_of(input.shape, range(len(input.shape) - 1), [input])),
            stride=input.strides[-1],
            source=input,
            to=x,
            results=len(upstreams),
            upstreams=upstreams,
        )
        return x

    def _project(self, k: int, x: Spec, memory: Spec | None) -> Spec:
        weights, bias = self._chunks.weights[k], self._chunks.chunked.projections[k].bias
        (_, classes, features), dtype = weights.shape, x.dtype
        logits = self._new_rows(classes, dtype, memory)
        if is_filled := bool(bias or not features):  # cuBLAS is not asked for an empty sum
            stride = bias and bias.strides[0]
            self._move("spread_bias", dtype, classes, source=bias, stride=stride, to=logits)
        multiply_along(self.plan, "columns", logits, x, transposed(weights), is_filled)
        if memory and (skipped := self._chunks.chunked.kept.rows - self._size):
            rest = memory.moved(self._size * _pitch(classes))  # which backward may not know to skip
            self._move("spread_bias", dtype, classes, skipped, slots=skipped, to=rest)
        return logits

    def _multiply_back(self, to_logits: Spec, x: Spec, adds: bool) -> None:
        chunks, plan = self._chunks, self.plan
        (to_input, to_weights, to_bias), weights = chunks.sums, chunks.weights[0]
        (_, classes, features), kept = weights.shape, chunks.chunked.kept
        if to_input and self._is_direct:
            multiply_along(plan, "inner", self._in_place(to_input), to_logits, weights)
        elif to_input:
            to_x = self._new_rows(features, kept.accumulator)
            multiply_along(plan, "inner", to_x, to_logits, weights)
            most, slots = min(kept.rows, chunks.chunked.most_rows()), self._scattered
            self._move(
                "scatter_rows", x.dtype, features, most, slots=slots, source=to_x, to=to_input
            )
        if to_weights and not _logits_gradient(chunks.sums, x.dtype):
            out = matrix(to_weights, classes, features)
            multiply_along(plan, "rows", out, transposed(to_logits), x, adds)
        if to_bias:
            ones = matrix(chunks.ones, 1, self._size)
            multiply_along(plan, "columns", matrix(to_bias, 1, classes), ones, to_logits, adds)
