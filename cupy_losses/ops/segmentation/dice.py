"""The Dice loss, alone and with cross-entropy."""

from __future__ import annotations

from typing import Any

from ...engine import checks
from ...engine.groups import group_of
from ...engine.positions import MAX_AXES
from ...interop.dispatch import operation
from ...interop.op import Array, Call, Check, Op, Outputs, Policy
from ...interop.spec import dense, memory_order
from .dice_plan import ACTIVATIONS, Inputs, Options, plan_dice, saved_buffers, target_of

MAX_CLASSES = 2**20
MAX_IMAGES = 2**30


@operation
def dice_loss(
    input: Array,
    target: Array,
    *,
    activation: str | None = "softmax",
    include_background: bool = True,
    batch: bool = False,
    squared_pred: bool = False,
    jaccard: bool = False,
    smooth_nr: float = 1e-5,
    smooth_dr: float = 1e-5,
    alpha: float = 0.5,
    beta: float = 0.5,
    skip_empty: bool = False,
    weight: Array | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    process_group: Any = None,
    check: str = "auto",
) -> Call:
    """1 - (2 TP + smooth_nr) / (2 (TP + alpha FP + beta FN) + smooth_dr), for each image and class.

    With probabilities p and one-hot targets t, TP is the sum of p t over the pixels, FP that of p
    less TP, and FN that of t less TP. The one-hot targets are never built.

    Args:
        input: Logits of shape (N, C, ...).
        target: Labels of shape (N, ...) or (N, 1, ...), in any type. Or the shape of `input`, with
            a value from 0 to 1 for each class or, except under the softmax, `ignore_index`.
        activation: "softmax"; "sigmoid" for classes that may overlap, and for a single one; or None
            if `input` holds probabilities.
        include_background: False leaves out class 0, unless it is the only one.
        batch: Sums over the whole batch, instead of each image.
        squared_pred: FP and FN use the sums of p^2 and t^2.
        jaccard: Doubles `alpha` and `beta`, which at their defaults gives 1 - IoU.
        alpha: Tversky's weight of the false positives.
        beta: Tversky's weight of the false negatives.
        skip_empty: A class that the target lacks has a loss of 0. It still counts in the mean.
        weight: Multiplies each class's loss, unless only one is scored. Without the background, it
            may lack that entry.
        ignore_index: Pixels with this label are in no sum.
        reduction: "mean", "sum", or "none" for shape (N, C, 1, ...), or with `batch` (C, 1, ...).
        process_group: With `batch`, sums over these torch processes too. The gradient is then
            multiplied by their number, so that DDP's average is the gradient of the loss.
        check: As in `cross_entropy`.

    >>> import numpy as np, cupy_losses as cl
    >>> round(float(cl.dice_loss(np.zeros((1, 2, 4)), np.array([[0, 0, 0, 1]]))), 4)
    0.5333
    """
    flags = include_background, batch, squared_pred, jaccard, skip_empty
    numbers = smooth_nr, smooth_dr, alpha, beta, 1.0, 0.0, 0.0
    group = group_of(process_group)
    options = Options(activation, reduction, check, ignore_index, *flags, *numbers, *group)
    return _DICE, (input, target, weight), options, False


@operation
def dice_cross_entropy(
    input: Array,
    target: Array,
    *,
    activation: str = "softmax",
    include_background: bool = True,
    batch: bool = False,
    squared_pred: bool = False,
    jaccard: bool = False,
    smooth_nr: float = 1e-5,
    smooth_dr: float = 1e-5,
    alpha: float = 0.5,
    beta: float = 0.5,
    skip_empty: bool = False,
    weight: Array | None = None,
    lambda_dice: float = 1.0,
    lambda_ce: float = 1.0,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    process_group: Any = None,
    check: str = "auto",
) -> Call:
    """lambda_dice * `dice_loss` + lambda_ce * `cross_entropy`, reading the logits for both at once.

    With the sigmoid the second term is the binary cross-entropy. It always has every class, and
    takes `weight` as its class weights or, if binary, as `pos_weight`. `reduction` is "mean" or
    "sum", for both terms, and `process_group` covers both. `label_smoothing` is for the softmax's
    cross-entropy, whose mean is 0 if every pixel is ignored.

    >>> import numpy as np, cupy_losses as cl
    >>> round(float(cl.dice_cross_entropy(np.zeros((1, 2, 4)), np.array([[0, 0, 0, 1]]))), 4)
    1.2265
    """
    checks.one_of("reduction", reduction, checks.REDUCTIONS[:2])
    checks.one_of("activation", activation, ACTIVATIONS)  # cross-entropy needs logits
    flags = include_background, batch, squared_pred, jaccard, skip_empty
    numbers = smooth_nr, smooth_dr, alpha, beta, lambda_dice, lambda_ce, label_smoothing
    group = group_of(process_group)
    options = Options(activation, reduction, check, ignore_index, *flags, *numbers, *group)
    return _DICE, (input, target, weight), options, False


def _describe(inputs: Inputs, options: Options) -> Outputs:
    input, target, weight = inputs
    if options.group is not None and not options.batch:
        raise ValueError("process_group needs batch=True: without it each image stands alone")
    if options.label_smoothing and options.activation != "softmax":
        raise ValueError(
            f"label_smoothing needs the softmax, but activation is {options.activation!r}"
        )
    checks.require_float("input", input)
    shape = input.shape
    if not 3 <= len(shape) <= MAX_AXES or not 1 <= shape[1] <= MAX_CLASSES or shape[0] > MAX_IMAGES:
        raise ValueError(
            f"input must have shape (N, C, ...), with 3 to {MAX_AXES} dimensions, 1 to "
            f"{MAX_CLASSES} classes and at most {MAX_IMAGES} images, but has {shape}"
        )
    images, classes, *pixels = shape
    if classes == 1 and options.activation == "softmax":
        raise ValueError("input has one class, whose softmax is always 1: use activation='sigmoid'")
    viewed, is_dense = target_of(input, target)
    if viewed.shape != (shape if is_dense else (images, *pixels)):
        raise ValueError(
            f"target must hold labels of shape {(images, *pixels)} or {(images, 1, *pixels)}, or "
            f"have input's shape {shape}, but has {target.shape}"
        )
    if is_dense and options.activation == "softmax" and options.ignore_index >= 0:
        raise ValueError(
            "ignore_index needs a map of labels, but target has a value for each class"
        )
    scored = classes - options.first_class(classes)
    if weight is not None:
        checks.require_float("weight", weight)
        if weight.shape != (classes,) and (options.lambda_ce or weight.shape != (scored,)):
            raise ValueError(f"weight must have shape {(classes,)}, but has {weight.shape}")

    dtype, order = checks.accumulator(input), [dim for dim in memory_order(input) if dim]
    unreduced = (*([] if options.batch else [images]), scored, *[1] * len(pixels))
    gradients = dense(shape, input.dtype, [0, *order]), None, None
    return Outputs(
        (dense(unreduced if options.reduction == "none" else (), dtype),),
        gradients,
        saved_buffers(inputs, options),
        () if options.reduction == "none" else gradients,
        Check(options.check, is_collective=options.replicas > 1),
        guess_key=classes,
    )


_DICE = Op("dice_loss", Inputs, Options, _describe, plan_dice, Policy.GUESS)
