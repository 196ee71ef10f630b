"""Dice, alone and with cross-entropy, and the arguments that give other libraries' versions."""

import pytest
import torch

import cupy_losses as cl

from . import segmentation_reference as reference
from .layouts import channels_last, contiguous
from .reference import assert_close, check_op, differentiate

F = torch.nn.functional
DICE, FUSED = (
    (cl.dice_loss, reference.dice_loss),
    (cl.dice_cross_entropy, reference.dice_cross_entropy),
)
both_ops = pytest.mark.parametrize("op", [DICE, FUSED], ids=["dice", "fused"])


def maps(*shape, ignored=0.2):
    """The last class is missing from the first image."""
    labels = torch.randint(shape[1], (shape[0], 1, *shape[2:]))
    labels[0] %= max(shape[1] - 1, 1)
    labels[torch.rand(labels.shape) < ignored] = -100
    return 2 * torch.randn(shape), labels


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    "options",
    [
        {"reduction": "none"},
        {"reduction": "none", "batch": True, "include_background": False, "jaccard": True},
        {"reduction": "sum", "alpha": 0.3, "beta": 0.9, "smooth_nr": 0, "smooth_dr": 2},
        {"squared_pred": True, "skip_empty": True},
    ],
    ids=str,
)
def test_options(backend, activation, options):
    check_op(backend, *DICE, maps(3, 4, 3, 5, 6), activation=activation, **options)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_weights_of_classes_and_of_terms(backend, activation, reduction):
    options = {"include_background": False, "lambda_dice": 3, "lambda_ce": 0.01}
    options |= {"activation": activation, "reduction": reduction, "weight": torch.rand(4) + 0.5}
    check_op(backend, *FUSED, maps(3, 4, 5, 6), **options)


@pytest.mark.parametrize("count", [3, 4])
def test_weights_may_lack_the_background(backend, count):
    check_op(backend, *DICE, maps(3, 4, 5, 6), include_background=False, weight=torch.rand(count))


@pytest.mark.parametrize("layout", [contiguous, channels_last], ids=lambda f: f.__name__)
@pytest.mark.parametrize(
    ("activation", "dtype"),
    [("softmax", torch.float32), ("sigmoid", torch.float32), ("sigmoid", torch.uint8)],
)
def test_a_target_for_each_class(backend, layout, activation, dtype):
    logits, target = torch.randn(2, 5, 6, 6), torch.rand(2, 5, 6, 6)
    options = {"activation": activation, "squared_pred": True, "weight": torch.rand(5) + 0.5}
    if dtype == torch.uint8:
        target = torch.where(target < 0.1, 255, target.round())
        options["ignore_index"] = 255
    check_op(backend, *FUSED, (layout(logits), layout(target.to(dtype))), **options)


@pytest.mark.parametrize("shape", [(2, 6, 6), (2, 1, 6, 6)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_one_class_and_a_mask(backend, shape, dtype):
    args = torch.randn(2, 1, 6, 6), (torch.rand(shape) < 0.3).to(dtype)
    check_op(backend, *FUSED, args, activation="sigmoid", include_background=False)


def test_a_bad_value_in_a_mask(backend):
    mask = torch.zeros(2, 3, 4, dtype=torch.uint8)
    mask[1, 2, 3] = 255
    with pytest.raises(IndexError, match=r"target\[1, 2, 3\] is 255, out of range for 2 classes"):
        backend.call(cl.dice_loss, torch.zeros(2, 3, 4), mask, activation="sigmoid")


@pytest.mark.parametrize("smooth", [1e-5, 1.0])
def test_an_empty_mask_that_is_predicted_empty(backend, smooth):
    args = torch.full((1, 1, 8, 8), -200.0), torch.zeros(1, 1, 8, 8, dtype=torch.uint8)
    options = {"activation": "sigmoid", "smooth_nr": smooth, "smooth_dr": smooth}
    loss, [gradient] = backend.differentiate(cl.dice_loss, args, **options)
    assert loss == 0
    assert gradient.isfinite().all()
    options |= {"smooth_nr": 0, "smooth_dr": 0}
    loss, [gradient] = backend.differentiate(cl.dice_loss, args, **options)
    assert loss == 1
    assert not gradient.any()


@both_ops
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_ignored_pixels_are_inert(backend, op, activation):
    logits, labels = maps(2, 4, 5, 6)
    clean, [expected] = backend.differentiate(op[0], (logits, labels), activation=activation)
    logits = logits.masked_fill(labels == -100, torch.nan)
    loss, [gradient] = backend.differentiate(op[0], (logits, labels), activation=activation)
    assert loss == clean
    assert torch.equal(gradient, expected)
    assert not gradient[logits.isnan()].any()


def test_saturation_and_offsets_keep_the_gradient(backend):
    _, labels = maps(2, 4, 5, 6, ignored=0)
    confident = 18 * torch.zeros(2, 4, 5, 6).scatter(1, labels, 1) + torch.randn(2, 4, 5, 6) + 1000
    _, [gradient] = backend.differentiate(cl.dice_loss, (confident, labels), skip_empty=True)
    _, [expected] = differentiate(reference.dice_loss, (confident, labels), skip_empty=True)
    assert_close(gradient, expected, 1e-5)


def test_a_masked_class(backend):
    logits, labels = maps(2, 4, 5, 6)
    logits[:, 2] = -torch.inf
    check_op(backend, *DICE, (logits, labels))


def agree(ours, theirs):
    logits, labels = maps(3, 4, 5, 6, ignored=0)
    found = []
    for function in (ours, theirs):
        x = logits.double().requires_grad_()
        loss = function(x, labels)
        found.append((loss.detach(), *torch.autograd.grad(loss.sum(), x)))
    for actual, expected in zip(*found, strict=True):
        assert_close(actual, expected, 1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"include_background": False, "squared_pred": True, "weight": torch.rand(4).double()},
        {"batch": True, "jaccard": True, "smooth_nr": 0, "reduction": "sum"},
    ],
    ids=["default", "weighted", "batch"],
)
def test_reproduces_monai(options):
    losses = pytest.importorskip("monai.losses")
    theirs = losses.DiceCELoss(to_onehot_y=True, softmax=True, lambda_ce=0.5, **options)
    agree(lambda x, t: cl.dice_cross_entropy(x, t, lambda_ce=0.5, **options), theirs)
    options = {**options, "reduction": "none", "weight": None}
    theirs = losses.DiceLoss(to_onehot_y=True, sigmoid=True, **options)
    agree(lambda x, t: cl.dice_loss(x, t, activation="sigmoid", **options), theirs)
    theirs = losses.TverskyLoss(
        to_onehot_y=True, softmax=True, alpha=0.3, beta=0.7, smooth_nr=1, smooth_dr=2
    )
    agree(lambda x, t: cl.dice_loss(x, t, alpha=0.3, beta=0.7, smooth_nr=2, smooth_dr=4), theirs)


def overlap(logits, labels):
    """Over the batch: the intersection, and the sizes of the prediction and the target."""
    p, t = logits.softmax(1), torch.zeros_like(logits).scatter(1, labels, 1)
    return (each.sum((0, 2, 3)) for each in (p * t, p, t))


def test_reproduces_nnunet():
    def theirs(logits, labels):
        both, predicted, actual = (each[1:] for each in overlap(logits, labels))
        scores = (2 * both + 1e-5) / (predicted + actual + 1e-5).clamp_min(1e-8)
        return F.cross_entropy(logits, labels[:, 0]) - scores.mean()

    agree(
        lambda x, t: cl.dice_cross_entropy(x, t, include_background=False, batch=True) - 1, theirs
    )


def test_reproduces_segmentation_models_pytorch():
    def theirs(logits, labels):
        both, predicted, actual = overlap(logits, labels % 3)
        return ((1 - 2 * both / (predicted + actual).clamp_min(1e-7)) * (actual > 0)).mean()

    options = {"batch": True, "smooth_nr": 0, "smooth_dr": 0, "skip_empty": True}
    agree(lambda x, t: cl.dice_loss(x, t % 3, **options), theirs)


@pytest.mark.parametrize(
    ("shapes", "dtype", "options", "error", "message"),
    [
        ([(2, 3), (2,)], torch.long, {}, ValueError, r"input must have shape \(N, C, ...\)"),
        ([(2, 1, 4), (2, 4)], torch.long, {}, ValueError, "use activation='sigmoid'"),
        ([(2, 3, 4), (2, 5)], torch.long, {}, ValueError, r"labels of shape \(2, 4\) or"),
        ([(2, 3, 4), (2, 3, 4)], torch.long, {}, ValueError, "or floats of input's shape"),
        ([(2, 3, 4), (2, 1, 4)], torch.float, {}, TypeError, "target must hold integer labels"),
        ([(2, 3, 4)] * 2, torch.float, {"ignore_index": 9}, ValueError, "needs an integer target"),
        ([(2, 3, 4), (2, 4)], torch.long, {"activation": None}, ValueError, "activation must be"),
        ([(2, 3, 4), (2, 4)], torch.long, {"reduction": "none"}, ValueError, "reduction must be"),
        ([(2, 3, 4), (2, 4)], torch.long, {"batch": "yes"}, TypeError, "batch must be True"),
        ([(2, 3, 4), (2, 4)], torch.long, {"lambda_ce": -1}, ValueError, "lambda_ce must be"),
        ([(2, 3, 4), (2, 4)], torch.long, {"weight": torch.ones(2)}, ValueError, "weight must"),
        ([(2, 3, 4), (2, 4)], torch.long, {"process_group": 1}, TypeError, "process_group must"),
    ],
)
def test_bad_input(backend, shapes, dtype, options, error, message):
    args = torch.zeros(shapes[0]), torch.zeros(shapes[1], dtype=dtype)
    with pytest.raises(error, match=message):
        backend.call(cl.dice_cross_entropy, *args, **options)


def test_a_bad_value_of_a_channels_last_target_is_named(backend):
    logits, target = torch.zeros(2, 3, 40, 5), torch.zeros(2, 3, 40, 5, dtype=torch.uint8)
    target[1, 2, 17, 3] = 9
    with pytest.raises(IndexError, match=r"target\[1, 2, 17, 3\] is 9"):
        backend.call(cl.dice_loss, logits, channels_last(target), activation="sigmoid")
