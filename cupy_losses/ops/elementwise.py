"""Torch's elementwise losses, each a formula."""

from __future__ import annotations

import warnings
from math import inf
from typing import Any, NamedTuple

from ..engine import checks
from ..engine.formula import Formula
from ..engine.formula_op import Reducing, View, formula_op
from ..interop.dispatch import operation
from ..interop.op import AnyOp, Array, Call, Number
from ..interop.spec import Spec


class _Weighted(NamedTuple):
    input: Spec
    target: Spec
    weight: Spec | None


class _SmoothL1(NamedTuple):
    input: Spec
    target: Spec
    beta: Number


class _Huber(NamedTuple):
    input: Spec
    target: Spec
    delta: Number
    weight: Spec | None


class _Binary(NamedTuple):
    input: Spec
    target: Spec
    weight: Spec | None
    pos_weight: Spec | None


def _op(name: str, inputs: Any, text: str, mean_over: str | None = None) -> AnyOp:
    formula = Formula(text, inputs._fields[:2], inputs._fields[2:], mean_over=mean_over)

    def view(given: Any, options: Reducing) -> View:
        input, target = given.input.shape, given.target.shape
        if target != input and inputs is _Binary:
            raise ValueError(f"target must have input's shape {input}, but has {target}")
        # As torch does, since (N, 1) against (N) is a common mistake. Only a plan has addresses.
        if target != input and given.input.at is None and formula.shapes(given):
            warnings.warn(
                f"{name}: target has shape {target} and input {input}, so they are broadcast. If "
                f"that is meant, expand them first.",
                stacklevel=1,
            )
        return View(formula, options.reduction)

    return formula_op(name, inputs, Reducing, view)


_MSE = _op("mse_loss", _Weighted, "weight * square(input - target)", mean_over="weight")
_L1 = _op("l1_loss", _Weighted, "weight * abs(input - target)", mean_over="weight")
_SMOOTH_L1 = _op(
    "smooth_l1_loss",
    _SmoothL1,
    """real d = input - target;
    return abs(d) < beta ? 0.5 / beta * square(d) : abs(d) - 0.5 * beta;""",
)
_HUBER = _op(
    "huber_loss",
    _Huber,
    """real d = input - target;
    return weight * (abs(d) < delta ? 0.5 * square(d) : delta * (abs(d) - 0.5 * delta));""",
)
# Two terms that are never negative, so nothing cancels however large the logit is.
_BCE = _op(
    "binary_cross_entropy_with_logits",
    _Binary,
    "weight * (times(1 - target, softplus(input)) + times(pos_weight * target, softplus(-input)))",
)


@operation
def mse_loss(
    input: Array, target: Array, *, reduction: str = "mean", weight: Array | None = None
) -> Call:
    """weight * (input - target)^2. With weights, the mean divides by their sum.

    >>> import numpy as np, cupy_losses as cl
    >>> float(cl.mse_loss(np.array([1.0, 3.0]), np.zeros(2)))
    5.0
    """
    return _MSE, (input, target, weight), Reducing(reduction), False


@operation
def l1_loss(
    input: Array, target: Array, *, reduction: str = "mean", weight: Array | None = None
) -> Call:
    """weight * |input - target|. With weights, the mean divides by their sum.

    >>> import numpy as np, cupy_losses as cl
    >>> float(cl.l1_loss(np.array([1.0, -3.0]), np.zeros(2)))
    2.0
    """
    return _L1, (input, target, weight), Reducing(reduction), False


@operation
def smooth_l1_loss(
    input: Array, target: Array, *, reduction: str = "mean", beta: float = 1.0
) -> Call:
    """With d = |input - target|: d^2 / (2 beta) below beta, and d - beta / 2 from there on.

    >>> import numpy as np, cupy_losses as cl
    >>> cl.smooth_l1_loss(np.array([0.5, 3.0]), np.zeros(2), reduction="none")
    array([0.125, 2.5  ])
    """
    return (
        _SMOOTH_L1,
        (input, target, checks.number("beta", beta, 0, inf)),
        Reducing(reduction),
        False,
    )


@operation
def huber_loss(
    input: Array,
    target: Array,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Array | None = None,
) -> Call:
    """With d = |input - target|: weight times d^2 / 2 below delta, and delta (d - delta / 2) from
    there on. The mean divides by the number of elements.

    >>> import numpy as np, cupy_losses as cl
    >>> cl.huber_loss(np.array([0.5, 3.0]), np.zeros(2), "none", delta=2.0)
    array([0.125, 4.   ])
    """
    return (
        _HUBER,
        (input, target, checks.positive("delta", delta), weight),
        Reducing(reduction),
        False,
    )


@operation
def binary_cross_entropy_with_logits(
    input: Array,
    target: Array,
    weight: Array | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Array | None = None,
) -> Call:
    """-weight * (pos_weight * target * log sigmoid(input) + (1 - target) * log sigmoid(-input)).

    `target` has the shape of `input`, and both weights broadcast to it. The mean divides by the
    number of elements.

    >>> import numpy as np, cupy_losses as cl
    >>> cl.value_and_grad(cl.binary_cross_entropy_with_logits)(np.zeros(1), np.array([0.3]))[1]
    array([0.2])
    """
    return _BCE, (input, target, weight, pos_weight), Reducing(reduction), False
