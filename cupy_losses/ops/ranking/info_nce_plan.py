"""The launches of InfoNCE. Scaling rows to unit length, and the way back, are both the gradient of
a formula. Between them come the products, and cross-entropy along the rows and the columns."""

from __future__ import annotations

from functools import cache, partial
from math import nan

from ...engine import checks
from ...engine.formula import Formula
from ...engine.formula_plan import FormulaPlan, first_gradient_plan
from ...engine.grid import block_for
from ...engine.schedules import ceil_div
from ...engine.softmax import Settings
from ...engine.sums import Sum
from ...interop.arrays.blas import Product, blas_for, matrix, transposed
from ...interop.context import Context
from ...interop.op import Array, Backward, Forward, Options, Outputs, Specs, TwoPassPlan
from ...interop.spec import ITEMSIZE, NUMBER, Spec, dense, offsets_of
from ...kernels_cu.runtime.device import Launch
from ...kernels_cu.runtime.sources import Program
from ..classification import CROSS_ENTROPY

_UNIT = Formula(
    "0.5 * scale * detach(component(1, xx, 1e-8)) * xx",
    ("x",),
    ("scale",),
    (("xx", "square(x)"),),
    header="math/ranking.cuh",
)
_BACK = Formula(
    "scale * component(xg, xx, 1e-8)",
    ("x", "g"),
    ("scale",),
    (("xg", "x * g"), ("xx", "square(x)")),
    header="math/ranking.cuh",
)
_PER_CALL = ("logits", "labels", "losses", "result", "gradient", "upstream", "factor")
_HEAD = 4  # values before the losses of the rows


def _logits(query: Spec, keys: Spec, options: Options) -> Spec:
    """Cosines fit float16, which has eight times the precision of bfloat16."""
    dtype, (_, is_autocast) = checks.accumulator(query, keys), options
    if dtype == "float32" and (is_autocast or ITEMSIZE[query.dtype] + ITEMSIZE[keys.dtype] == 4):
        dtype = "float16"
    columns = keys.shape[0]
    return Spec((query.shape[0], columns), ((columns + 7) // 8 * 8, 1), dtype)


def saved_offsets(query: Spec, keys: Spec, options: Options) -> list[int]:
    """Of the unit queries, the unit keys, the logits, and the losses."""
    logits = _logits(query, keys, options)
    (rows, columns), size = logits.shape, ITEMSIZE[logits.dtype]
    return offsets_of(
        rows * query.shape[1] * size,
        columns * query.shape[1] * size,
        rows * logits.strides[0] * size,
        (_HEAD + 2 * rows) * ITEMSIZE[checks.accumulator(query, keys)],
    )


class InfoNcePlan(TwoPassPlan):
    def __init__(self, context: Context, specs: Specs, options: Options, outputs: Outputs) -> None:
        query, keys, scale = specs
        assert query is not None
        assert keys is not None
        assert scale is not None
        device, acc, symmetric = context.device, outputs.result.dtype, options[0]
        logits, features = _logits(query, keys, options), query.shape[1]
        (rows, columns), pitch, dtype = logits.shape, logits.strides[0], logits.dtype
        one_scale = scale if scale is NUMBER else scale._replace(shape=(), strides=())
        self._context, self._saved = context, saved_offsets(query, keys, options)

        self._units = [
            first_gradient_plan(context, _UNIT, s, dtype)
            for s in ((query, one_scale), (keys, None))
        ]
        queries_at, keys_at = (matrix(n, features, dtype) for n in (rows, columns))
        logits_at = matrix(rows, columns, dtype, pitch)
        self._multiply = Product(logits_at, queries_at, transposed(keys_at))

        # For each direction: the plan, and where its losses, its saved state and its scratch go.
        self._directions = []
        labels, of_entropy = dense((rows,), "int32"), Settings(-100, "none")
        room = 0
        for number, view in enumerate([logits, Spec((rows, rows), (1, pitch), dtype)]):
            if rows and number <= symmetric:
                described = CROSS_ENTROPY.describe((view, labels, None, None), of_entropy)
                plan = CROSS_ENTROPY.plan(
                    context, (view, labels, None, None), of_entropy, described
                )
                _, scratch, end = offsets_of(described.saved_bytes, plan.scratch_bytes)
                self._directions.append((plan, (_HEAD + number * rows) * ITEMSIZE[acc], scratch))
                room = max(room, end)
        _, self._spare, self.scratch_bytes = offsets_of(4 * rows, max(room, 8 * columns))

        threads = min(256, device.limits.max_threads_per_block)
        packs = max(pitch * ITEMSIZE[dtype] // 16, 1)
        most_blocks = min(8 * device.limits.multiprocessors, device.limits.max_grid[0])
        blocks = min(max(ceil_div(packs * ceil_div(rows, 4), threads), 1), most_blocks)
        fixed = {"queries": rows, "pitch": pitch, "column_start": _HEAD + rows}
        fixed["vector_lanes"] = min(packs, blocks * threads)
        program = Program(
            "ops/info_nce.cu", (("Logit", dtype), ("Acc", acc), ("kSymmetric", symmetric))
        )

        def launcher(name: str, blocks: int, threads: int) -> Launch:
            return device.launcher(program, name, fixed, _PER_CALL, blocks, threads)

        self._count_up = launcher("count_up", min(rows // threads + 1, most_blocks), threads)
        self._take_mean = launcher("take_mean", 1, block_for(device, rows))
        self._differentiate = launcher("differentiate", blocks, threads)

        # Backward's own memory: the logits' gradient, a factor, a value for each query, and the
        # gradient of the unit vectors of one side at a time.
        size = ITEMSIZE[acc]
        self._own = offsets_of(
            rows * pitch * ITEMSIZE[dtype], size, rows * size, columns * features * size
        )
        self._new_own = context.allocator(dense((self._own[-1],), "uint8"))
        self._products = [
            Product(matrix(rows, features, acc), logits_at, keys_at),
            Product(matrix(columns, features, acc), transposed(logits_at), queries_at),
        ]

        def back(x: Spec, scale: Spec | None) -> FormulaPlan:
            return first_gradient_plan(context, _BACK, (x, dense(x.shape, acc), scale), x.dtype)

        # Planned when they are first needed.
        self._backs = [cache(partial(back, query, one_scale)), cache(partial(back, keys, None))]
        self._scale_terms = cache(partial(back, query, dense((), acc)))
        self._scale_sum = cache(partial(Sum, context, dense((rows,), acc), dense((), scale.dtype)))

    def forward(self, call: Forward) -> None:
        stream, scratch = call.stream, call.scratch
        query, keys, scale = call.inputs
        queries_at, keys_at, logits, losses, _ = (call.saved + offset for offset in self._saved)
        spare = scratch + self._spare
        self._units[0].forward(Forward(stream, (query, scale), spare, (queries_at, 0), 1.0))
        self._units[1].forward(Forward(stream, (keys, 0), spare, (keys_at, 0), 1.0))
        self._multiply(blas_for(self._context, stream), logits, queries_at, keys_at)
        values = (logits, scratch, losses, call.result, 0, 0, 0)
        self._count_up(stream, *values)
        given, none = (logits, scratch, 0, 0), (0, 0, 0, 0)
        for plan, to, its_scratch in self._directions:
            state = spare, spare + its_scratch
            plan.forward(Forward(stream, given, losses + to, none, nan, *state))
        self._take_mean(stream, *values)

    def backward(self, call: Backward) -> list[Array]:
        stream = call.stream
        (query, keys, scale), (to_query, to_keys, to_scale) = call.inputs, call.gradients
        queries_at, keys_at, logits, losses, _ = (call.saved + offset for offset in self._saved)
        made = [self._new_own()]
        own = self._context.backend.address(made[0])
        slopes, factor, terms, g, _ = (own + offset for offset in self._own)
        self._differentiate(stream, logits, 0, losses, 0, slopes, call.upstream, factor)
        blas = blas_for(self._context, stream)
        if to_query or to_scale:
            self._products[0](blas, g, slopes, keys_at)
        if to_query:
            self._backs[0]().backward(Backward(stream, (query, g, scale), (to_query, 0, 0), factor))
        if to_scale:
            self._scale_terms().forward(Forward(stream, (query, g, factor), terms, (0, 0, 0)))
            made += self._scale_sum()(stream, terms, to_scale)
        if to_keys:
            self._products[1](blas, g, slopes, queries_at)
            self._backs[1]().backward(Backward(stream, (keys, g, 0), (to_keys, 0, 0), factor))
        return made
