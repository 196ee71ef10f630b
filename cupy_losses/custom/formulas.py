"""Losses from formulas in CUDA C++, with gradients by dual numbers."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ..engine import checks
from ..engine.formula import Formula
from ..engine.formula_plan import formula_op
from ..interop.op import Call
from ..kernels_cu.runtime.sources import read
from .defined import DefinedOp, check_names, digest

MAX_VARIABLES = 16
MAX_SUMS = 8
_MAY_BE_HIDDEN = {"alias", "lgamma", "lgammaf"}  # by a variable, as in stored formulas


def _reserved() -> set[str]:
    """The names that a formula can use without declaring them, and those of the call."""
    library = read("math/dual.cuh").partition("namespace formula")[2]
    functions = re.findall(r"DEVICE real (\w+)\(|ALSO_AS\((\w+),", library)
    return {*map("".join, functions), "real", "reduction", "DEVICE"} - _MAY_BE_HIDDEN


def _text(what: str, text: object) -> str:
    if not isinstance(text, str) or not text.strip():
        raise TypeError(f"{what} must be a string of CUDA C++, but is {text!r}")
    return text


def _define(
    name: str,
    value: str,
    inputs: Sequence[str],
    params: Mapping[str, float] | None,
    sums: Mapping[str, str],
    definition: Callable[[], DefinedOp],
) -> DefinedOp:
    taken, params = _reserved(), {} if params is None else params
    if not isinstance(params, Mapping):
        raise TypeError(f"params must map names to default values, but is {params!r}")
    formula = Formula(
        value,
        check_names("inputs", inputs, taken),
        check_names("params", params, taken),
        tuple(
            (key, _text(f"sums[{key!r}]", sums[key])) for key in check_names("sums", sums, taken)
        ),
        is_users=True,
    )
    if not formula.inputs or len(formula.variables) > MAX_VARIABLES:
        raise ValueError(
            f"inputs needs a name, and with params at most {MAX_VARIABLES}, but there are "
            f"{len(formula.inputs)} and {len(formula.params)}"
        )
    defaults = {key: checks.number(f"params[{key!r}]", value) for key, value in params.items()}
    identity = digest(formula.value, formula.inputs, formula.params, formula.sums)
    op = dataclasses.replace(formula_op(name, formula), identity=identity).registered()
    arrays, numbers = formula.inputs, formula.params

    def to_call(values: dict[str, Any]) -> Call:
        given = [values[key] for key in arrays]
        given += [checks.number_or_array(key, values[key]) for key in numbers]
        return op, tuple(given), (values["reduction"],), False

    return DefinedOp(op, arrays, {"reduction": "mean", **defaults}, to_call, definition)


def pointwise_loss(
    formula: str, *, inputs: Sequence[str], params: Mapping[str, float] | None = None
) -> DefinedOp:
    """Makes a loss from the formula of one element, with a fused forward and backward.

    Args:
        formula: A CUDA C++ expression of the inputs and params, or statements with a `return`.
        inputs: The names of the arrays, which broadcast against each other.
        params: Names with default values. A call can give other numbers without recompiling, or
            arrays that broadcast to the inputs.

    Returns:
        A function of the inputs, with `reduction` ("mean", "sum" or "none") and the params as
        keywords. It works with `vjp`, `value_and_grad`, autograd and torch.compile.

    >>> import numpy as np, cupy_losses as cl
    >>> loss = cl.pointwise_loss("0.5 * w * square(x - y)", inputs=("x", "y"), params={"w": 1.0})
    >>> cl.value_and_grad(loss)(np.array([1.0, 4.0]), np.zeros(2), w=2, reduction="sum")
    (array(17.), array([2., 8.]))
    """
    definition = partial(pointwise_loss, formula, inputs=inputs, params=params)
    return _define("pointwise_loss", _text("formula", formula), inputs, params, {}, definition)


def rowwise_loss(
    *,
    sums: Mapping[str, str],
    value: str,
    inputs: Sequence[str],
    params: Mapping[str, float] | None = None,
) -> DefinedOp:
    """Makes a loss from sums over the last axis, with a fused forward and backward.

    Args:
        sums: Names with the formula of one term each, in the inputs and params.
        value: The formula of a row's loss, in the sums and params.
        inputs: The names of the arrays, which broadcast against each other.
        params: Names with default values. A call can give other numbers without recompiling.

    Returns:
        A function as from `pointwise_loss`, with a loss for each row.

    >>> import numpy as np, cupy_losses as cl
    >>> distance = cl.rowwise_loss(sums={"d": "square(a - b)"}, value="sqrt(d)", inputs=("a", "b"))
    >>> distance(np.array([[3.0, 4.0], [0.0, 1.0]]), np.zeros(2), reduction="none")
    array([5., 1.])
    """
    if not isinstance(sums, Mapping) or not 1 <= len(sums) <= MAX_SUMS:
        raise ValueError(f"sums must map 1 to {MAX_SUMS} names to formulas, but is {sums!r}")
    definition = partial(rowwise_loss, sums=sums, value=value, inputs=inputs, params=params)
    return _define("rowwise_loss", _text("value", value), inputs, params, sums, definition)
