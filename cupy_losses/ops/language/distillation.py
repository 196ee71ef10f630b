"""Divergences between a student's and a teacher's logits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...engine import checks
from ...engine.formula import Formula
from ...engine.formula_op import View, formula_op
from ...engine.loss_kernel import Math
from ...engine.softmax import LARGEST_COARSE_CAP
from ...interop.dispatch import operation
from ...interop.op import Array, Call, Number
from ...interop.spec import ITEMSIZE, Spec


class _Inputs(NamedTuple):
    student: Spec
    teacher: Spec
    mask: Spec | None
    temperature: Number
    beta: Number


class _Options(NamedTuple):
    reduction: checks.ReductionName
    is_mixed: bool = False  # these are as `mixture_of` gives them
    is_reversed: bool = False
    is_lopsided: bool = False


def mixture_of(beta: float) -> tuple[float, bool, bool, bool]:
    """The smaller share, and whether it is a mixture, is the student's, and is tiny."""
    beta = checks.number("beta", beta, 0, 1)
    share = min(beta, 1 - beta)
    return share, bool(share > 0), bool(beta > 0.5), bool(0 < share < 1 / 64)


def divergence(
    student: Spec, teacher: Spec, options: Any, caps: Sequence[float | None] = (None, None)
) -> Formula:
    """Of those two, a mask, the temperature and the smaller share."""
    are_halves = ITEMSIZE[student.dtype] == ITEMSIZE[teacher.dtype] == 2
    settings = {
        "kMixed": options.is_mixed,
        "kReversed": options.is_reversed,
        "kCoarseMixture": are_halves and not options.is_lopsided,
        "kCapsFirst": caps[0] is not None,
        "kCapsSecond": caps[1] is not None,
        "kCoarseCap": are_halves and all((cap or 0) <= LARGEST_COARSE_CAP for cap in caps),
    }
    math = Math(
        "Divergence",
        "math/divergence.cuh",
        settings,
        stats_values=8,
        is_costly=True,
        rereads=options.is_mixed,
    )
    return Formula(
        "",
        _Inputs._fields[:2],
        _Inputs._fields[2:],
        mean_over="mask",
        zero_if_weightless=True,
        labels=("mask",),
        math=math,
    )


@operation
def kl_div_with_logits(
    student: Array,
    teacher: Array,
    *,
    temperature: float = 1.0,
    mask: Array | None = None,
    reduction: str = "mean",
) -> Call:
    """KL(T || S), with S and T the softmaxes over the last axis of the logits / `temperature`.

    There is no factor of `temperature` squared.

    Args:
        student: Logits of shape (*, C).
        teacher: Logits of the same shape, in any float type. They have a gradient too.
        temperature: Divides both.
        mask: Shape (*). Rows where it is 0 or False have zero loss and gradient, whatever they
            hold. Any other value multiplies the row's loss.
        reduction: "none", "sum", or "mean", which divides by the rows or by the sum of `mask`.

    >>> import numpy as np, cupy_losses as cl
    >>> round(float(cl.kl_div_with_logits(np.zeros((1, 2)), np.array([[0.0, -np.inf]]))), 4)
    0.6931
    """
    inputs = student, teacher, mask, checks.temperature("temperature", temperature), 0.0
    return _KL, inputs, _Options(reduction), False


@operation
def jsd_with_logits(
    student: Array,
    teacher: Array,
    *,
    beta: float = 0.5,
    temperature: float = 1.0,
    mask: Array | None = None,
    reduction: str = "mean",
) -> Call:
    """beta * KL(T || M) + (1 - beta) * KL(S || M), with M = (1 - beta) * S + beta * T.

    As in TRL, a `beta` of 0 means KL(T || S), and 1 means KL(S || T). The rest is as in
    `kl_div_with_logits`.

    >>> import numpy as np, cupy_losses as cl
    >>> round(float(cl.jsd_with_logits(np.array([0.0, -np.inf]), np.array([-np.inf, 0.0]))), 4)
    0.6931
    """
    share, *mixture = mixture_of(beta)
    inputs = student, teacher, mask, checks.temperature("temperature", temperature), share
    return _JSD, inputs, _Options(reduction, *mixture), False


def _view(inputs: _Inputs, options: _Options) -> View:
    student, teacher, mask, _, _ = inputs
    checks.require_float("teacher", teacher)
    shape = student.shape
    if teacher.shape != shape:
        raise ValueError(f"teacher must have student's shape {shape}, but has {teacher.shape}")
    if not shape or shape[-1] == 0:
        raise ValueError(f"student needs a last axis of classes, but has shape {shape}")
    if mask and mask.shape != shape[:-1]:
        raise ValueError(
            f"mask must have shape {shape[:-1]}, which is student's {shape} without its classes, "
            f"but has {mask.shape}"
        )
    formula = divergence(student, teacher, options)
    dims = range(len(shape))
    return View(formula, options.reduction, [dims, dims, [*dims[:-1], None]])


_KL = formula_op("kl_div_with_logits", _Inputs, _Options, _view)
_JSD = formula_op("jsd_with_logits", _Inputs, _Options, _view)
