"""The focal losses, which weigh down what a model already gets right."""

from __future__ import annotations

from typing import Annotated, NamedTuple

from ...engine import checks
from ...engine.formula import Formula
from ...engine.formula_op import Reducing, View, formula_op
from ...engine.labels import LabelCheck, Reduction, header, shares
from ...engine.loss_kernel import Math
from ...engine.softmax import (
    Head,
    SoftmaxLoss,
    class_axis,
    cross_entropy_head,
    require_class_weights,
)
from ...engine.structs import field_of
from ...interop.dispatch import operation
from ...interop.op import Array, Call, Check, Number, Op, Outputs, Policy
from ...interop.plan import Plan
from ...interop.spec import Spec, Specs, constant
from .label_maps import label_map, labels_of

MAX_GAMMA = 1e3


class _SigmoidInputs(NamedTuple):
    inputs: Spec
    targets: Spec
    positive: Number  # the weights of the two kinds of example
    negative: Number
    gamma: Number


class _Inputs(NamedTuple):
    input: Spec
    target: Spec
    weight: Spec | None


class _Options(NamedTuple):
    ignore_index: checks.Integer
    reduction: checks.ReductionName
    check: checks.CheckMode
    gamma: Annotated[float, checks.between(0, MAX_GAMMA)]


@operation
def sigmoid_focal_loss(
    inputs: Array, targets: Array, alpha: float = 0.25, gamma: float = 2, reduction: str = "none"
) -> Call:
    """Binary cross-entropy with logits, times (1 - p_t)^gamma and alpha_t, as in torchvision.

    p_t is the probability given to the target. alpha_t is `alpha` for a positive and 1 - `alpha`
    for a negative, or 1 if `alpha` is negative. `targets` has the shape of `inputs`.

    >>> import numpy as np, cupy_losses as cl
    >>> cl.sigmoid_focal_loss(np.zeros(2), np.array([1.0, 0.0])).round(4)
    array([0.0433, 0.13  ])
    """
    alpha, gamma = (
        checks.number("alpha", alpha, high=1),
        checks.number("gamma", gamma, 0, MAX_GAMMA),
    )
    weights = (1.0, 1.0) if alpha < 0 else (alpha, 1 - alpha)
    return _SIGMOID_FOCAL, (inputs, targets, *weights, gamma), Reducing(reduction), False


def _view_sigmoid(specs: _SigmoidInputs, options: Reducing) -> View:
    inputs, targets = specs.inputs.shape, specs.targets.shape
    if targets != inputs:
        raise ValueError(f"targets must have the shape {inputs} of inputs, but has {targets}")
    return View(_SIGMOID, options.reduction)


_SIGMOID = Formula(
    "sigmoid_focal(inputs, targets, positive, negative, gamma)",
    ("inputs", "targets"),
    ("positive", "negative", "gamma"),
    header="math/focal.cuh",
)
_SIGMOID_FOCAL = formula_op("sigmoid_focal_loss", _SigmoidInputs, Reducing, _view_sigmoid)


@operation
def focal_loss(
    input: Array,
    target: Array,
    weight: Array | None = None,
    *,
    gamma: float = 2.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    check: str = "auto",
) -> Call:
    """Cross-entropy times (1 - p)^gamma, with p the softmax's probability of the label.

    `input` is (N, C, ...), and `target` holds labels, shaped (N, ...) or (N, 1, ...). Or it has the
    shape of `input`, with each class's share from 0 to 1, by which that class's loss counts. The
    rest is as in `cross_entropy`, which this equals at a `gamma` of 0, except that the mean is 0 if
    every label is ignored.

    >>> import numpy as np, cupy_losses as cl
    >>> round(float(cl.focal_loss(np.zeros((1, 2, 4, 4)), np.zeros((1, 4, 4), np.uint8))), 4)
    0.1733
    """
    return _FOCAL, (input, target, weight), _Options(ignore_index, reduction, check, gamma), False


def _of_labels(inputs: _Inputs, options: _Options) -> SoftmaxLoss | None:
    """None if the target has a share for each class."""
    input, target, weight = inputs
    if label_map(input, target).shape == input.shape:
        return None
    head = cross_entropy_head()
    if options.gamma:
        text, gamma = f"{head.text} * focus(1 - prob, gamma)", constant(options.gamma)
        head = Head(text, constants={"gamma": gamma}, header="math/focal.cuh")
    labels = labels_of(input, target, options.ignore_index)
    reduction = Reduction(options.reduction, zero_if_all_ignored=True)
    axis = class_axis(input, 1)
    return SoftmaxLoss(input, axis, head, labels, reduction, options.check, weight=weight)


def _of_shares(inputs: _Inputs, options: _Options, header: Spec) -> tuple[View, Specs]:
    """The classes go last, and the weights are a third array."""
    (input, _, weight), acc = inputs, checks.accumulator(*filter(None, inputs))
    axis = class_axis(input, 1)
    require_class_weights(weight, input.shape[axis])
    if options.ignore_index >= 0:
        raise ValueError("ignore_index needs class labels, but target holds probabilities")
    arrays = {name: spec for name, spec in inputs._asdict().items() if spec}
    math = Math("SoftFocal", "math/soft_focal.cuh", stats_values=3, is_costly=True, rereads=True)
    params = "gamma", "spoiled"
    formula = Formula("", tuple(arrays), params, constants=("weight", *params), math=math)
    dims = [*(dim for dim in range(len(input.shape)) if dim != axis), axis]
    spoiled = field_of(header, "math/labels.cuh", "Header", acc, "spoiled")
    variables = *arrays.values(), constant(options.gamma), spoiled
    return View(formula, options.reduction, [dims, dims]), variables


def _describe(inputs: _Inputs, options: _Options) -> Outputs:
    if loss := _of_labels(inputs, options):
        outputs = loss.describe()
    else:
        saved = {"header": header(checks.accumulator(*filter(None, inputs)))}
        view, variables = _of_shares(inputs, options, saved["header"])
        outputs = view.describe(variables)._replace(saved=saved, check=Check(options.check))
    gradients, early = (
        [*each, None, None, None][:3] for each in (outputs.gradients, outputs.early)
    )
    return outputs._replace(gradients=gradients, early=early)


def _plan(plan: Plan, inputs: _Inputs, options: _Options) -> None:
    if loss := _of_labels(inputs, options):
        return loss.plan(plan, plan.gradients[:1], plan.saved, plan.direction)
    view, variables = _of_shares(inputs, options, plan.saved["header"])
    if not plan.is_backward:
        check = LabelCheck(
            shares(inputs.target), checks.accumulator(*filter(None, inputs)), Reduction("sum")
        )
        check.launch(plan, plan.saved["header"])
    view.plan(plan, variables, [*plan.gradients[:2], *[None] * (len(variables) - 2)])


_FOCAL = Op("focal_loss", _Inputs, _Options, _describe, _plan, Policy.GUESS)
