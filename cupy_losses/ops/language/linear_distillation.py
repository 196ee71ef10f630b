"""Divergences between a student and a teacher, from their hidden states."""

from __future__ import annotations

from typing import NamedTuple

from ...engine import checks
from ...engine.chunked import Chunk, Chunked, projection
from ...engine.chunked_loss import Bound, ChunkedLoss, Rows, chunked_op, require_one_for_each_row
from ...engine.kept_rows import KeptRows
from ...engine.labels import NO_LABELS, LabelCheck, Reduction, mask_of
from ...engine.softmax import soft_cap
from ...interop.arrays.compose import detached
from ...interop.dispatch import operation
from ...interop.op import Array, Call, Number
from ...interop.plan import Plan
from ...interop.spec import ITEMSIZE, Spec, count, viewed
from .distillation import divergence, mixture_of

_STUDENT = "student_input", "student_weight", "student_bias"
_TEACHER = "teacher_input", "teacher_weight", "teacher_bias"


class _Inputs(NamedTuple):
    student_input: Spec
    student_weight: Spec
    student_bias: Spec | None
    teacher_input: Spec
    teacher_weight: Spec
    teacher_bias: Spec | None
    mask: Spec | None
    temperature: Number
    beta: Number


class _Options(NamedTuple):
    reduction: checks.ReductionName
    softcap: checks.Cap
    student_softcap: checks.Cap
    teacher_softcap: checks.Cap
    chunk_rows: checks.ChunkRows
    check: checks.CheckMode
    is_mixed: bool = False  # these are as `mixture_of` gives them
    is_reversed: bool = False
    is_lopsided: bool = False


@operation
def linear_kl_div(
    student_input: Array,
    student_weight: Array,
    teacher_input: Array,
    teacher_weight: Array,
    student_bias: Array | None = None,
    teacher_bias: Array | None = None,
    *,
    mask: Array | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    student_softcap: float | None = None,
    teacher_softcap: float | None = None,
    reduction: str = "mean",
    chunk_rows: int | None = None,
    check: str = "auto",
) -> Call:
    """`kl_div_with_logits` of two output layers, a chunk of rows at a time.

    Args:
        student_input: Shape (*, features), with the weight and bias of `linear_cross_entropy`.
        teacher_input: Likewise, of any width and float type. The teacher has no gradient.
        mask: Shape (*). Rows where it is 0 or False cost no matrix work.
        softcap: Caps the logits of each side that has no cap of its own, before the temperature.
        check: "deferred" does not wait to learn which rows the mask keeps, and skips none.

    `chunk_rows` is as in `linear_cross_entropy`, and the rest as in `kl_div_with_logits`.

    >>> import numpy as np, cupy_losses as cl
    >>> student, teacher = (np.ones((1, 3)), np.zeros((2, 3))), (np.ones((1, 1)), np.eye(2, 1))
    >>> round(float(cl.linear_kl_div(*student, *teacher)), 4)
    0.1109
    """
    student = student_input, student_weight, student_bias
    teacher = map(detached, (teacher_input, teacher_weight, teacher_bias))
    inputs = *student, *teacher, mask, checks.temperature("temperature", temperature), 0.0
    options = _Options(reduction, softcap, student_softcap, teacher_softcap, chunk_rows, check)
    return _KL, inputs, options, False


@operation
def linear_jsd(
    student_input: Array,
    student_weight: Array,
    teacher_input: Array,
    teacher_weight: Array,
    student_bias: Array | None = None,
    teacher_bias: Array | None = None,
    *,
    beta: float = 0.5,
    mask: Array | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    student_softcap: float | None = None,
    teacher_softcap: float | None = None,
    reduction: str = "mean",
    chunk_rows: int | None = None,
    check: str = "auto",
) -> Call:
    """`jsd_with_logits` of two output layers. The rest is as in `linear_kl_div`.

    >>> import numpy as np, cupy_losses as cl
    >>> student, teacher = (np.ones((1, 3)), np.zeros((2, 3))), (np.ones((1, 1)), np.eye(2, 1))
    >>> round(float(cl.linear_jsd(*student, *teacher)), 4)
    0.0285
    """
    student, (share, *mixture) = (student_input, student_weight, student_bias), mixture_of(beta)
    teacher = map(detached, (teacher_input, teacher_weight, teacher_bias))
    inputs = *student, *teacher, mask, checks.temperature("temperature", temperature), share
    caps = softcap, student_softcap, teacher_softcap
    return _JSD, inputs, _Options(reduction, *caps, chunk_rows, check, *mixture), False


def _loss(inputs: _Inputs, options: _Options) -> ChunkedLoss:
    student, teacher = projection(inputs, _STUDENT), projection(inputs, _TEACHER)
    (*positions, classes), mask = student.logits.shape, inputs.mask
    if teacher.input.shape[:-1] != student.input.shape[:-1]:
        raise ValueError(
            f"teacher_input must have the rows {tuple(positions)} of student_input, but has shape "
            f"{teacher.input.shape}"
        )
    if teacher.weights.shape[0] != classes or not classes:
        raise ValueError(
            f"student_weight and teacher_weight must have as many classes, and at least one, but "
            f"have {classes} and {teacher.weights.shape[0]}"
        )
    acc = checks.accumulator(student.input)
    if checks.accumulator(student.input, teacher.input) != acc:
        raise TypeError("teacher_input holds float64, which needs a student in float64")
    if mask:
        checks.require_dtype("mask", mask, ITEMSIZE, "floats, integers or booleans")
        require_one_for_each_row("mask", mask, student.input, "student_input")
    caps = [cap or options.softcap for cap in (options.student_softcap, options.teacher_softcap)]
    formula = divergence(student.input, teacher.input, options, caps)

    def row_loss(plan: Plan, chunk: Chunk, rows: Rows) -> None:
        weights = viewed(rows.variables["mask"], (0, None)) if mask else None
        formula.plan(
            plan,
            (*chunk.logits, weights, inputs.temperature, inputs.beta),
            (chunk.gradient, None, None, None, None),
            direction=rows.direction,
            denominator=rows.header,
            caps=[soft_cap(cap) for cap in caps],
        )

    reduction = Reduction(options.reduction, zero_if_all_ignored=True)
    check = LabelCheck(NO_LABELS, acc, reduction, positions=count(positions))
    check = LabelCheck(mask_of(mask), acc, reduction) if mask else check
    kept = KeptRows(check, tuple(positions), options.check)
    # KL(S || T) is as steep as the logits are far apart.
    is_bounded = options.is_mixed or not options.is_reversed
    bound = Bound(mask and "mask", temperature=inputs.temperature) if is_bounded else None
    chunked = Chunked([student, teacher], kept, options.chunk_rows)
    return ChunkedLoss(chunked, row_loss, bound, {"mask": mask} if mask else {}, ("mask",))


_KL = chunked_op("linear_kl_div", _Inputs, _Options, _loss, _STUDENT + _TEACHER)
_JSD = chunked_op("linear_jsd", _Inputs, _Options, _loss, _STUDENT + _TEACHER)
