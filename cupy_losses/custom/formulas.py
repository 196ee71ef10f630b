"""Losses from formulas in CUDA C++, with gradients by dual numbers."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ..engine import checks
from ..engine.formula import Formula
from ..engine.formula_op import Reducing, View, formula_op
from ..interop.op import OPS, Call, Number
from ..interop.spec import Spec
from ..kernels_cu.runtime.sources import read
from .defined import DefinedOp, check_names, digest, named_tuple

MAX_VARIABLES = 16
MAX_SUMS = 8
_MAY_BE_HIDDEN = {"alias", "lgamma", "lgammaf"}  # by a variable, as in stored formulas


def reserved_names() -> set[str]:
    """The names that a formula can use without declaring them, and those of the call."""
    library = read("math/dual.cuh").partition("namespace formula")[2]
    functions = re.findall(r"DEVICE real (\w+)\(|ALSO_AS\((\w+),", library)
    return {*map("".join, functions), "real", "reduction", "DEVICE"} - _MAY_BE_HIDDEN


def checked_text(what: str, text: object) -> str:
    if not isinstance(text, str) or not text.strip():
        raise TypeError(f"{what} must be a string of CUDA C++, but is {text!r}")
    return text


def checked_defaults(params: Mapping[str, float] | None, taken: set[str]) -> dict[str, float]:
    if not isinstance(params := {} if params is None else params, Mapping):
        raise TypeError(f"params must map names to default values, but is {params!r}")
    names = check_names("params", params, taken)
    return {name: checks.number(f"params[{name!r}]", params[name]) for name in names}


def variable_types(inputs: Sequence[str], params: Mapping[str, float]) -> dict[str, Any]:
    """Their types, as an op's inputs."""
    if len(inputs) + len(params) > MAX_VARIABLES:
        raise ValueError(
            f"inputs and params may have at most {MAX_VARIABLES} names, but have {len(inputs)} and "
            f"{len(params)}"
        )
    return dict.fromkeys(inputs, Spec) | dict.fromkeys(params, Number)


def _define(
    name: str,
    value: str,
    inputs: Sequence[str],
    params: Mapping[str, float] | None,
    sums: Mapping[str, str],
    definition: Callable[[], DefinedOp],
) -> DefinedOp:
    taken = reserved_names()
    arrays, defaults = check_names("inputs", inputs, taken), checked_defaults(params, taken)
    terms = [
        (key, checked_text(f"sums[{key!r}]", sums[key])) for key in check_names("sums", sums, taken)
    ]
    if not arrays:
        raise ValueError("inputs needs a name")
    numbers, types = tuple(defaults), named_tuple(variable_types(arrays, defaults))
    formula = Formula(value, arrays, numbers, tuple(terms), is_users=True)
    identity = digest(value, arrays, numbers, formula.sums)
    formula_op(name, types, Reducing, lambda _, options: View(formula, options.reduction), identity)
    op = OPS[name + identity]  # equal definitions share one, and so its plans

    def to_call(values: dict[str, Any]) -> Call:
        given = [values[key] for key in arrays]
        given += [checks.number_or_array(key, values[key]) for key in numbers]
        return op, tuple(given), Reducing(values["reduction"]), False

    return DefinedOp(op, arrays, {"reduction": "mean", **defaults}, to_call, definition, numbers)


def pointwise_loss(
    formula: str, *, inputs: Sequence[str], params: Mapping[str, float] | None = None
) -> DefinedOp:
    """Makes a loss from the formula of one element, with a fused forward and backward.

    Args:
        formula: A CUDA C++ expression of the inputs and params, or statements with a `return`.
        inputs: The names of the arrays, which broadcast against each other.
        params: Names with default values. A call can give other numbers without recompiling, or
            arrays that broadcast to the inputs, such as a learnable 0-d one.

    Returns:
        A function of the inputs, with `reduction` ("mean", "sum" or "none") and the params as
        keywords. It works with `vjp`, `value_and_grad`, autograd and torch.compile. The params may
        also follow the inputs by position, which is how the first two give their gradients.

    >>> import numpy as np, cupy_losses as cl
    >>> loss = cl.pointwise_loss("0.5 * w * square(x - y)", inputs=("x", "y"), params={"w": 1.0})
    >>> cl.value_and_grad(loss)(np.array([1.0, 4.0]), np.zeros(2), w=2, reduction="sum")
    (array(17.), array([2., 8.]))
    """
    definition = partial(pointwise_loss, formula, inputs=inputs, params=params)
    return _define(
        "pointwise_loss", checked_text("formula", formula), inputs, params, {}, definition
    )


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
        params: Names with default values. A call can give other numbers without recompiling, or
            0-d arrays, which may be learnt.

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
    return _define("rowwise_loss", checked_text("value", value), inputs, params, sums, definition)
