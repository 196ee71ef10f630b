"""Dice, alone and with cross-entropy, and the arguments that give other libraries' versions."""

import pytest
import torch

import cupy_losses as cl
from tests import segmentation_reference as reference
from tests.layouts import channels_last, contiguous
from tests.reference import assert_close, check_op, differentiate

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


LOGITS = torch.tensor([[[2, -1, 0.5, 1]]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16], ids=str)
def test_a_mask_of_any_type_is_ignored_and_checked_by_value(backend, dtype):
    def loss(*mask, **options):
        target = torch.tensor([[mask]]).to(dtype)
        return backend.call(cl.dice_loss, LOGITS, target, activation="sigmoid", **options)

    for ignored in (-1, 255):
        assert_close(loss(1, 0, 1, ignored, ignore_index=ignored), 0.2030, 3e-4)
    assert_close(loss(1, 0, 1, 0, ignore_index=0), 0.1418, 3e-4)
    with pytest.raises(IndexError, match=r"target\[0, 0, 0\] is 255, out of range for 2 classes"):
        loss(255, 0, 255, 0)


def test_a_soft_target_may_be_rounded_but_not_nan(backend):
    target = torch.tensor([[[1 + 1e-6, -1e-8, 0.3, 0]]])
    check_op(backend, *DICE, (LOGITS, target), activation="sigmoid")
    target[0, 0, 2] = torch.nan
    with pytest.raises(IndexError, match=r"target\[0, 0, 2\] is nan.* from 0 to 1"):
        backend.call(cl.dice_loss, LOGITS, target, activation="sigmoid")


def test_a_lone_class_is_weighted_in_the_cross_entropy_only(backend):
    options = {"activation": "sigmoid", "weight": torch.tensor([10.0])}
    mask = torch.tensor([[[1.0, 0, 1, 0]]])
    assert_close(backend.call(cl.dice_cross_entropy, LOGITS, mask, **options), 2.2415, 3e-5)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64], ids=str)
def test_one_hot_targets_and_smoothing(backend, dtype):
    logits, labels = maps(2, 4, 5, 6, ignored=0)
    one_hot = torch.zeros(logits.shape).scatter(1, labels, 1).to(dtype)
    for target in (one_hot, maps(2, 4, 5, 6)[1]):
        check_op(backend, *FUSED, (logits, target), label_smoothing=0.2, weight=torch.rand(4))
    with pytest.raises(IndexError, match="is -100"):
        backend.call(cl.dice_loss, logits, -100 * one_hot.long())


@pytest.mark.parametrize("layout", [contiguous, channels_last], ids=lambda f: f.__name__)
def test_probabilities(backend, layout):
    logits, labels = maps(2, 5, 5, 6)
    args = layout(logits.softmax(1)), labels
    check_op(backend, *DICE, args, activation=None, squared_pred=True, reduction="none")


def test_one_class_of_an_image_may_be_dropped_with_its_nan(backend):
    logits, labels = maps(2, 4, 5, 6, ignored=0)
    logits[0, 1], upstream = torch.nan, torch.ones(2, 4, 1, 1)
    upstream[0, 1] = 0
    options = {"activation": "sigmoid", "reduction": "none"}
    _, [gradient] = backend.differentiate(cl.dice_loss, (logits, labels), upstream, **options)
    assert torch.equal(gradient == 0, logits.isnan())


@pytest.mark.parametrize(
    ("shapes", "dtype", "options", "error", "message"),
    [
        ([(2, 3), (2,)], torch.long, {}, ValueError, r"input must have shape \(N, C, ...\)"),
        ([(2, 1, 4), (2, 4)], torch.long, {}, ValueError, "use activation='sigmoid'"),
        ([(2, 3, 4), (2, 5)], torch.long, {}, ValueError, r"labels of shape \(2, 4\) or"),
        ([(2, 3, 4), (2, 2, 4)], torch.float, {}, ValueError, "or have input's shape"),
        (
            [(2, 3, 4), (2, 4)],
            torch.long,
            {"activation": "sigmoid", "label_smoothing": 0.1},
            ValueError,
            "label_smoothing needs the softmax",
        ),
        ([(2, 3, 4)] * 2, torch.float, {"ignore_index": 9}, ValueError, "needs a map of labels"),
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
