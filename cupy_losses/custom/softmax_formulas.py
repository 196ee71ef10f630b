"""Losses over classes from the formula of one position, on logits or on an output layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..engine import checks
from ..engine.chunked import projection
from ..engine.chunked_loss import (
    OUTPUT_LAYER,
    ChunkedLoss,
    chunked_op,
    on_chunks,
    require_one_for_each_row,
)
from ..engine.formula import require_broadcasts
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
from ..interop.op import OPS, AnyOp, Call, Number
from ..interop.spec import ITEMSIZE, Spec
from .defined import DefinedOp, check_names, digest, named_tuple
from .formulas import checked_defaults, checked_text, reserved_names, variable_types


class _SoftmaxOptions(NamedTuple):
    reduction: checks.ReductionName = "mean"
    ignore_index: checks.Integer = -100
    class_dim: checks.Integer = 1
    temperature: checks.Temperature = 1.0
    softcap: checks.Cap = None
    check: checks.CheckMode = "auto"


class _LinearOptions(NamedTuple):
    reduction: checks.ReductionName = "mean"
    ignore_index: checks.Integer = -100
    temperature: checks.Temperature = 1.0
    softcap: checks.Cap = None
    chunk_rows: checks.ChunkRows = None
    check: checks.CheckMode = "auto"


def _loss(head: Head, inputs: Any, options: Any, logits: Spec, axis: int, name: str) -> SoftmaxLoss:
    """`head` has its variables' names, and `name` is the labels'."""
    if labels := getattr(inputs, name):
        checks.require_integers(name, labels)
    elif named := sorted(head.statistics.intersection(OF_THE_LABEL)):
        raise TypeError(f"{name} is None, but the formula names {named[0]}, which is the label's")
    loss = SoftmaxLoss(
        logits,
        axis,
        head._replace(variables={key: getattr(inputs, key) for key in head.variables}),
        labels and Labels(labels, logits.shape[axis], options.ignore_index, name),
        Reduction(options.reduction, inputs.normalizer, zero_if_all_ignored=True),
        options.check,
        softcap=options.softcap,
        temperature=options.temperature,
    )
    for key, spec in loss.head.variables.items():
        if not spec.is_number:
            checks.require_dtype(key, spec, ITEMSIZE, "floats, integers or booleans")
            require_broadcasts(key, spec, loss.positions)
    return loss


def _on_logits(head: Head, inputs: Any, options: _SoftmaxOptions) -> SoftmaxLoss:
    axis = class_axis(inputs.logits, options.class_dim, "logits")
    if inputs.labels:
        require_labels_shape(inputs.labels, inputs.logits, options.class_dim, "labels", "logits")
    return _loss(head, inputs, options, inputs.logits, axis, "labels")


def _on_a_layer(head: Head, inputs: Any, options: _LinearOptions) -> ChunkedLoss:
    products = projection(inputs, OUTPUT_LAYER)
    if inputs.target:
        require_one_for_each_row("target", inputs.target, products.input)
    loss = _loss(head, inputs, options, products.logits, len(products.input.shape) - 1, "target")
    return on_chunks(products, loss, options.chunk_rows, bound=None)


def _function(
    op: AnyOp,
    inputs: tuple[str, ...],
    optional: Mapping[str, float | None],
    definition: Callable[[], DefinedOp],
) -> DefinedOp:
    """`optional` may follow the inputs by position."""
    numbers = [name for name in op.numbers if name != "normalizer"]

    def to_call(values: dict[str, Any]) -> Call:
        for name in numbers:
            values[name] = checks.number_or_array(name, values[name])
        values["normalizer"] = checks.normalizer(values["normalizer"], values["reduction"])
        options = tuple([values[name] for name in op.options._fields])
        return op, tuple([values[name] for name in op.names]), options, False

    keywords = {**op.options._field_defaults, "normalizer": None, **optional}
    return DefinedOp(op, inputs, keywords, to_call, definition, tuple(optional))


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

        Its method `linear(input, linear_weight, target, *inputs, linear_bias=None, ...)` gives the
        same from an output layer, as `linear_cross_entropy` does, and takes its `chunk_rows`.

    >>> import numpy as np, cupy_losses as cl
    >>> poly1 = cl.softmax_loss("-log_prob + eps * (1 - prob)", params={"eps": 1.0})
    >>> round(float(poly1(np.zeros((1, 2)), np.array([0]), eps=2)), 4)
    1.6931
    """
    taken = reserved_names() | {*STATISTICS, *_SoftmaxOptions._fields, *_LinearOptions._fields}
    taken |= {*OUTPUT_LAYER, "target", "logits", "labels", "normalizer"}
    arrays, defaults = check_names("inputs", inputs, taken), checked_defaults(params, taken)
    variables = variable_types(arrays, defaults)
    head = Head(checked_text("formula", formula), variables, is_users=True)
    identity, rest = (
        digest(formula, arrays, tuple(defaults)),
        {**variables, "normalizer": Number | None},
    )

    # Equal definitions share their ops, and so their plans.
    types = named_tuple({"logits": Spec, "labels": Spec | None, **rest})
    softmax_op("softmax_loss", types, _SoftmaxOptions, partial(_on_logits, head), identity)
    layer = {"input": Spec, "linear_weight": Spec, "target": Spec | None}
    types = named_tuple({**layer, "linear_bias": Spec | None, **rest})
    name, loss_of = "linear_softmax_loss", partial(_on_a_layer, head)
    chunked_op(name, types, _LinearOptions, loss_of, identity=identity)

    definition = partial(softmax_loss, formula, inputs=inputs, params=params)
    loss = _function(
        OPS[f"softmax_loss{identity}"], ("logits", "labels", *arrays), defaults, definition
    )
    optional, of_loss = {"linear_bias": None, **defaults}, partial(getattr, loss, "linear")
    loss.linear = _function(OPS[name + identity], (*layer, *arrays), optional, of_loss)
    return loss
