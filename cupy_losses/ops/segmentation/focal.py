"""The focal losses, which weigh down what a model already gets right."""

from __future__ import annotations

from collections.abc import Sequence

from ...engine import checks
from ...engine.formula import Formula, check_options
from ...engine.softmax import Settings
from ...engine.views import View, viewing_op
from ...interop.context import Context
from ...interop.dispatch import operation
from ...interop.op import Array, Call, Op, Options, Outputs, Plan, Specs
from ...interop.spec import Spec
from ..classification import CROSS_ENTROPY
from . import soft_focal
from .label_maps import label_map

MAX_GAMMA = 1e3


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
    return _SIGMOID_FOCAL, (inputs, targets, *weights, gamma), (reduction,), False


def _view_sigmoid(specs: Sequence[Spec], options: Options) -> View:
    inputs, targets = specs[0].shape, specs[1].shape
    if targets != inputs:
        raise ValueError(f"targets must have the shape {inputs} of inputs, but has {targets}")
    return View(_SIGMOID, options[0])


_SIGMOID = Formula(
    "focal(inputs, targets, positive, negative, gamma)",
    ("inputs", "targets"),
    ("positive", "negative", "gamma"),
    header="math/focal.cuh",
)
_SIGMOID_FOCAL = viewing_op("sigmoid_focal_loss", _SIGMOID, check_options, _view_sigmoid)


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
    return _FOCAL, (input, target, weight, None), (ignore_index, reduction, check, gamma), False


def _check_options(options: Options) -> Options:
    ignore_index, reduction, check, gamma = options
    checked = CROSS_ENTROPY.check((ignore_index, reduction, 0.0, None, 0.0, 1, check))
    return *checked[:2], checked[-1], checks.number("gamma", gamma, 0, MAX_GAMMA)


def _as_entropy(specs: Specs, options: Options) -> tuple[Specs, Settings]:
    (input, target, *rest), (ignore_index, reduction, check, gamma) = specs, options
    assert input is not None
    assert target is not None
    labels = label_map(input, target)
    is_map = labels.shape != input.shape
    settings = Settings(ignore_index, reduction, check=check, gamma=gamma, zero_if_all_ignored=True)
    return (input, labels, *rest), settings._replace(is_label_map=is_map)


def _describe(specs: Specs, options: Options) -> Outputs:
    (input, _, *rest), settings = viewed = _as_entropy(specs, options)
    if settings.is_label_map:
        return CROSS_ENTROPY.describe(*viewed)
    CROSS_ENTROPY.describe((input, input, *rest), settings)  # checks all but the target
    return soft_focal.describe(*viewed)


def _plan(context: Context, specs: Specs, options: Options, outputs: Outputs) -> Plan:
    specs, settings = _as_entropy(specs, options)
    if settings.is_label_map:
        return CROSS_ENTROPY.plan(context, specs, settings, outputs)
    return soft_focal.SoftFocalPlan(context, specs, settings)


_FOCAL = Op(
    "focal_loss", CROSS_ENTROPY.inputs, 2, (), _check_options, _describe, _plan
).registered()
