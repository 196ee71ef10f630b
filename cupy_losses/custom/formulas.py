"""Losses from formulas in CUDA C++, with gradients by dual numbers."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..engine import checks
from ..engine.formula import Formula, require_broadcasts
from ..engine.formula_op import Reducing, View, formula_op
from ..engine.labels import Labels, Reduction
from ..engine.softmax import (
    OF_THE_LABEL,
    STATISTICS,
    Head,
    SoftmaxLoss,
    class_axis,
    require_labels_shape,
    softmax_op,
)
from ..interop.op import OPS, Call, Number
from ..interop.spec import ITEMSIZE, Spec
from ..kernels_cu.runtime.sources import read
from .defined import DefinedOp, check_names, digest, named_tuple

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


def _defaults(params: Mapping[str, float] | None, taken: set[str]) -> dict[str, float]:
    if not isinstance(params := {} if params is None else params, Mapping):
        raise TypeError(f"params must map names to default values, but is {params!r}")
    names = check_names("params", params, taken)
    return {name: checks.number(f"params[{name!r}]", params[name]) for name in names}


def _variables(inputs: Sequence[str], params: Mapping[str, float]) -> dict[str, Any]:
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
    taken = _reserved()
    arrays, defaults = check_names("inputs", inputs, taken), _defaults(params, taken)
    terms = [(key, _text(f"sums[{key!r}]", sums[key])) for key in check_names("sums", sums, taken)]
    if not arrays:
        raise ValueError("inputs needs a name")
    numbers, types = tuple(defaults), named_tuple(_variables(arrays, defaults))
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
    return _define("rowwise_loss", _text("value", value), inputs, params, sums, definition)


class _SoftmaxOptions(NamedTuple):
    reduction: checks.ReductionName = "mean"
    ignore_index: checks.Integer = -100
    class_dim: checks.Integer = 1
    temperature: checks.Temperature = 1.0
    softcap: checks.Cap = None
    check: checks.CheckMode = "auto"


def _on_the_softmax(head: Head, inputs: Any, options: _SoftmaxOptions) -> SoftmaxLoss:
    """`head` has its variables' names, in the order of the op's inputs."""
    logits, labels, *_, normalizer = inputs
    axis = class_axis(logits, options.class_dim, "logits")
    if labels:
        checks.require_integers("labels", labels)
        require_labels_shape(labels, logits, options.class_dim, "labels", "logits")
    elif named := sorted(head.statistics.intersection(OF_THE_LABEL)):
        raise TypeError(f"labels is None, but the formula names {named[0]}, which is the label's")
    loss = SoftmaxLoss(
        logits,
        axis,
        head._replace(variables={name: getattr(inputs, name) for name in head.variables}),
        labels and Labels(labels, logits.shape[axis], options.ignore_index, "labels"),
        Reduction(options.reduction, normalizer, zero_if_all_ignored=True),
        options.check,
        softcap=options.softcap,
        temperature=options.temperature,
    )
    for name, spec in loss.head.variables.items():
        if not spec.is_number:
            checks.require_dtype(name, spec, ITEMSIZE, "floats, integers or booleans")
            require_broadcasts(name, spec, loss.positions)
    return loss


def softmax_loss(
    formula: str, *, inputs: Sequence[str] = (), params: Mapping[str, float] | None = None
) -> DefinedOp:
    """Makes a loss over classes from the formula of one position, as fast as `cross_entropy`.

    Args:
        formula: As in `pointwise_loss`. Besides the inputs and params it can name `log_prob`,
            `prob` and `logit` (the label's), `logsumexp`, `others` (the logsumexp of the other
            classes), `entropy`, `mean_logit` and `classes`. Only what it names is computed.
        inputs: The names of arrays with a value for each position, which broadcast to the labels.
        params: Names with default values. A call can give other numbers without recompiling, or
            arrays, such as a learnable 0-d one.

    Returns:
        A function of the logits, the labels and the inputs. The labels may be None if the formula
        names nothing of them. Its keywords are the params, `temperature`, which divides the logits
        after `softcap`, and these of `cross_entropy`: `reduction`, `ignore_index`, `normalizer`,
        `class_dim`, `softcap` and `check`. The mean is over the kept positions.

    >>> import numpy as np, cupy_losses as cl
    >>> poly1 = cl.softmax_loss("-log_prob + eps * (1 - prob)", params={"eps": 1.0})
    >>> round(float(poly1(np.zeros((1, 2)), np.array([0]), eps=2)), 4)
    1.6931
    """
    keywords = _SoftmaxOptions()._asdict() | {"normalizer": None}
    taken = _reserved() | {*STATISTICS, *keywords, "logits", "labels"}
    arrays, defaults = check_names("inputs", inputs, taken), _defaults(params, taken)
    numbers, variables = tuple(defaults), _variables(arrays, defaults)
    types = {"logits": Spec, "labels": Spec | None, **variables, "normalizer": Number | None}
    head = Head(_text("formula", formula), variables, is_users=True)
    identity, loss_of = digest(formula, arrays, numbers), partial(_on_the_softmax, head)
    softmax_op("softmax_loss", named_tuple(types), _SoftmaxOptions, loss_of, identity)
    op, positional = OPS[f"softmax_loss{identity}"], ("logits", "labels", *arrays)

    def to_call(values: dict[str, Any]) -> Call:
        given = [values[key] for key in positional]
        given += [checks.number_or_array(key, values[key]) for key in numbers]
        given.append(checks.normalizer(values["normalizer"], values["reduction"]))
        return op, tuple(given), tuple([values[key] for key in _SoftmaxOptions._fields]), False

    definition = partial(softmax_loss, formula, inputs=inputs, params=params)
    return DefinedOp(op, positional, keywords | defaults, to_call, definition, numbers)
