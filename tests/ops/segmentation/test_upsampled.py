"""Upsampled cross-entropy against torch's interpolation."""

import pytest
import torch

import cupy_losses as cl
from tests import segmentation_reference as reference
from tests.layouts import channels_last
from tests.reference import assert_close, check_op


def inputs(small, large, classes=3):
    labels = torch.randint(classes, (2, *large))
    labels.view(-1)[1::5] = -100
    return 2 * torch.randn(2, classes, *small), labels


def check(backend, *args, **options):
    check_op(
        backend, cl.upsampled_cross_entropy, reference.upsampled_cross_entropy, args, **options
    )


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ((5, 6), (20, 24)),
        ((7, 5), (7, 5)),
        ((9, 70), (31, 193)),
        ((1, 1), (5, 300)),
        ((3, 2), (2, 700)),
        ((40, 150), (7, 11)),
        ((4, 5), (1, 1)),
        ((6,), (25,)),
        ((3, 4, 5), (7, 9, 8)),
        ((5, 2, 3), (2, 5, 3)),
    ],
    ids=str,
)
@pytest.mark.parametrize("align_corners", [False, True])
def test_any_ratio(backend, small, large, align_corners):
    check(backend, *inputs(small, large), align_corners=align_corners, reduction="none")


@pytest.mark.parametrize("classes", [1, 19, 37])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_weights_and_smoothing(backend, classes, reduction):
    logits, labels = inputs((5, 6), (13, 17), classes)
    args = channels_last(logits), labels[:, None].to(torch.int16), torch.rand(classes) + 0.5
    if classes > 1:
        check(backend, *args, reduction=reduction, label_smoothing=0.1)
    else:
        assert backend.call(cl.upsampled_cross_entropy, *args, reduction=reduction) == 0


def test_the_longest_side(backend):
    logits, labels = inputs((32767,), (32768,))
    check(backend, logits, labels, reduction="none")


def test_a_masked_class_adds_nothing(backend):
    logits, labels = inputs((4, 4), (8, 8))
    masked = torch.cat([logits, torch.full((2, 1, 4, 4), -torch.inf)], 1)
    loss, [gradient] = backend.differentiate(cl.upsampled_cross_entropy, (masked, labels))
    expected, [slopes] = backend.differentiate(cl.upsampled_cross_entropy, (logits, labels))
    assert_close(loss, expected)
    assert_close(gradient[:, :3], slopes)
    assert not gradient[:, 3].any()


def test_nan_that_only_ignored_positions_see(backend):
    logits, labels = inputs((4, 4), (8, 8))
    logits[0], labels[0] = torch.nan, -100
    loss, [gradient] = backend.differentiate(cl.upsampled_cross_entropy, (logits, labels))
    assert loss.isfinite()
    assert not gradient[0].any()


@pytest.mark.parametrize(
    ("shapes", "options", "error", "message"),
    [
        ([(2, 3), (2,)], {}, ValueError, "1 to 3 spatial dimensions"),
        ([(2, 3, 4, 4), (3, 8, 8)], {}, ValueError, r"\(2, 3, 4, 4\) and \(3, 8, 8\)"),
        ([(2, 3, 4, 4), (2, 8)], {}, ValueError, "with as many"),
        ([(2, 3, 4, 0), (2, 8, 8)], {}, ValueError, "each side .* from 1 to 32768"),
        ([(2, 3, 4), (2, 32769)], {}, ValueError, "each side .* from 1 to 32768"),
        ([(2, 3, 4), (2, 8)], {"align_corners": None}, TypeError, "align_corners must be True"),
    ],
)
def test_bad_input(backend, shapes, options, error, message):
    args = torch.zeros(shapes[0]), torch.zeros(shapes[1], dtype=torch.long)
    with pytest.raises(error, match=message):
        backend.call(cl.upsampled_cross_entropy, *args, **options)
