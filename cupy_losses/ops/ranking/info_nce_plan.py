"""The launches of InfoNCE: unit vectors, their products, and cross-entropy along the rows and the
columns."""

from __future__ import annotations

from typing import NamedTuple

from ...engine import checks
from ...engine.formula import Formula
from ...engine.labels import Labels
from ...engine.loss_kernel import Math
from ...engine.schedules.layout import block_for, ceil_div, grid_for
from ...engine.softmax import SoftmaxLoss, cross_entropy_head
from ...engine.structs import structs
from ...interop.arrays.blas import matrix, multiply, transposed
from ...interop.op import Number
from ...interop.plan import Direction, Plan
from ...interop.spec import ITEMSIZE, Spec, constant, dense, reshaped
from ...kernels_cu.runtime.arguments import Value
from ...kernels_cu.runtime.sources import program_of

_FILE = "ops/info_nce.cu"
_LEAST_LENGTH = 1e-8
_UNIT = Formula(
    "", ("x",), ("length",), math=Math("UnitRows", "math/unit_rows.cuh"), in_c_order=True
)
# With g the gradient of the scaled unit vectors, this has the gradients that the loss has.
_ALONG_UNIT = Formula(
    f"scale * component(xg, xx, {_LEAST_LENGTH})",
    ("x", "g"),
    ("scale",),
    (("xg", "x * g"), ("xx", "square(x)")),
    header="math/ranking.cuh",
    in_c_order=True,
)


class Inputs(NamedTuple):
    query: Spec
    keys: Spec
    scale: Number


class Options(NamedTuple):
    symmetric: checks.Flag
    is_autocast: bool


def saved_buffers(inputs: Inputs, options: Options) -> dict[str, Spec]:
    """Cosines fit float16, which has eight times the precision of bfloat16."""
    query, keys, _ = inputs
    dtype = acc = checks.accumulator(query, keys)
    is_half = ITEMSIZE[query.dtype] + ITEMSIZE[keys.dtype] == 4
    if acc == "float32" and (options.is_autocast or is_half):
        dtype = "float16"
    return {
        "unit_query": dense(query.shape, dtype),
        "unit_keys": dense(keys.shape, dtype),
        "logits": dense((query.shape[0], (keys.shape[0] + 7) // 8 * 8), dtype),
        "losses": dense((2, query.shape[0]), acc),  # of the rows and the columns
        "scales": structs(_FILE, "Scales", acc),
    }


def plan_info_nce(plan: Plan, inputs: Inputs, options: Options) -> None:
    (query, keys, scale), saved, acc = inputs, plan.saved, checks.accumulator(*inputs[:2])
    (rows, pitch), (columns, features) = saved["logits"].shape, keys.shape
    dtype = saved["logits"].dtype
    units = (
        matrix(saved["unit_query"], rows, features),
        matrix(saved["unit_keys"], columns, features),
    )
    scales = reshaped(scale), constant(1)
    program = program_of(_FILE, Logit=dtype, Acc=acc, kSymmetric=options.symmetric)
    fields: dict[str, Value | Spec] = {"queries": rows, "pitch": pitch}
    fields |= {name: saved[name] for name in ("logits", "losses", "scales")}

    if plan.is_backward:
        vectors = max(pitch * ITEMSIZE[dtype] // 16, 1)
        blocks, threads = grid_for(plan.limits, vectors * ceil_div(rows, 4), per_multiprocessor=8)
        gradient, factor = plan.temporary(saved["logits"]), plan.temporary(dense((), acc))
        fields |= {"upstream": plan.upstreams[0], "vector_lanes": min(vectors, blocks * threads)}
        plan.launch(
            program, "differentiate", blocks, threads, gradient=gradient, factor=factor, **fields
        )
        to_logits, g = (
            matrix(gradient, rows, columns, pitch),
            plan.temporary(dense(keys.shape, acc)),
        )
        to_query, to_keys, to_scale = plan.gradients
        for x, to_x, length, to_length, left, right in (
            (query, to_query, scales[0], to_scale and reshaped(to_scale), to_logits, units[1]),
            (keys, to_keys, scales[1], None, transposed(to_logits), units[0]),
        ):
            if to_x.at or (to_length and to_length.at):
                multiply(plan, matrix(g, x.shape[0], features), left, right)
                specs, direction = (x, reshaped(g, *x.shape), length), Direction(upstream=factor)
                _ALONG_UNIT.plan(plan, specs, (to_x, None, to_length), direction=direction)
        return

    for x, name, length in zip(inputs[:2], ("unit_query", "unit_keys"), scales, strict=True):
        direction = Direction(assumed=1.0)
        _UNIT.plan(
            plan, (x, length), (saved[name], None), "none", direction, least_length=_LEAST_LENGTH
        )
    multiply(plan, matrix(saved["logits"], rows, columns, pitch), units[0], transposed(units[1]))
    answers = plan.temporary(dense((rows,), "int32"))
    plan.launch(program, "count_up", *grid_for(plan.limits, rows, 8), labels=answers, **fields)
    views = ((rows, columns), (pitch, 1)), ((rows, rows), (1, pitch))
    for number, (shape, strides) in enumerate(views[: (1 + options.symmetric) * (rows > 0)]):
        logits = saved["logits"]._replace(shape=shape, strides=strides)
        loss = SoftmaxLoss(logits, 1, cross_entropy_head(), Labels(answers, shape[1]))
        outputs, result = loss.describe(), reshaped(saved["losses"].moved(number * rows), rows)
        loss.plan(plan, outputs.gradients, plan.temporaries(outputs.saved), Direction(result))
    fields["result"] = plan.results[0]
    plan.launch(program, "take_mean", 1, block_for(plan.limits, rows), **fields)
