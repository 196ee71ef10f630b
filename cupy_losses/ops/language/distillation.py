"""Divergences between a student's and a teacher's logits."""

from __future__ import annotations

from collections.abc import Sequence

from ...engine import checks
from ...engine.formula import Formula, RowKernel, check_options
from ...engine.views import View, viewing_op
from ...interop.dispatch import operation
from ...interop.op import Array, Call, Options
from ...interop.spec import NUMBER, Spec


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
    inputs = student, teacher, mask, checks.temperature(temperature), 0.0
    return _KL, inputs, (reduction, False, False), False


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
    beta = checks.number("beta", beta, 0, 1)
    is_reversed = bool(beta > 0.5)
    inputs = student, teacher, mask, checks.temperature(temperature), min(beta, 1 - beta)
    return _JSD, inputs, (reduction, bool(0 < beta < 1), is_reversed), False


def _formula(is_mixed: bool, is_reversed: bool) -> Formula:
    settings = ("kMixed", is_mixed), ("kReversed", is_reversed)
    return Formula(
        "",
        ("student", "teacher"),
        ("mask", "temperature", "beta"),
        mean_over="mask",
        zero_if_weightless=True,
        labels=("mask",),
        kernel=RowKernel("math/divergence.cu", settings, 8, is_mixed),
    )


def _view(specs: Sequence[Spec], options: Options) -> View:
    student, teacher, mask, _, _ = specs
    checks.require_float("teacher", teacher)
    shape = student.shape
    if teacher.shape != shape:
        raise ValueError(f"teacher must have student's shape {shape}, but has {teacher.shape}")
    if not shape or shape[-1] == 0:
        raise ValueError(f"student needs a last axis of classes, but has shape {shape}")
    if mask is not NUMBER and mask.shape != shape[:-1]:
        raise ValueError(
            f"mask must have shape {shape[:-1]}, which is student's {shape} without its classes, "
            f"but has {mask.shape}"
        )
    dims = range(len(shape))
    return View(_formula(*options[1:]), options[0], [dims, dims, [*dims[:-1], None]])


def _check_options(options: Options) -> Options:
    return *check_options(options), *options[1:]


_KL, _JSD = (
    viewing_op(name, _formula(False, False), _check_options, _view)
    for name in ("kl_div_with_logits", "jsd_with_logits")
)
