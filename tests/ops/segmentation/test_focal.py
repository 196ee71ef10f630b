"""The two focal losses."""

import pytest
import torch

import cupy_losses as cl
from tests import segmentation_reference as reference
from tests.reference import assert_close, assert_same_bits, check_op

every_gamma = pytest.mark.parametrize("gamma", [0, 0.3, 1, 2, 5.5])


@every_gamma
@pytest.mark.parametrize("alpha", [-1, 0.25])
def test_sigmoid_focal(backend, gamma, alpha):
    args = 4 * torch.randn(40, 9), (torch.rand(40, 9) < 0.2).float()
    options = {"alpha": alpha, "gamma": gamma}
    check_op(backend, cl.sigmoid_focal_loss, reference.sigmoid_focal_loss, args, **options)


def test_sigmoid_focal_of_a_float16_logit_that_rounds_its_sigmoid_to_one(backend):
    loss = backend.call(cl.sigmoid_focal_loss, torch.tensor([9.3906]).half(), torch.zeros(1).half())
    assert_close(loss, [7.0419], 1e-5)


@every_gamma
def test_sigmoid_focal_in_saturation(backend, gamma):
    x = torch.tensor([-torch.inf, -1e30, -200, -88, -30, 30, 88, 200, 1e30, torch.inf])
    right = (x > 0).float()
    losses, [gradient] = backend.differentiate(cl.sigmoid_focal_loss, (x, right), gamma=gamma)
    assert losses.abs().max() < 1e-12
    assert gradient.abs().max() < 1e-12
    args = x[1:-1], 1 - right[1:-1]
    losses, [gradient] = backend.differentiate(cl.sigmoid_focal_loss, args, alpha=-1, gamma=gamma)
    assert_close(losses, args[0].abs())
    assert_close(gradient, args[0].sign())


@every_gamma
@pytest.mark.parametrize("shape", [(40, 8), (2, 5, 6, 7), (2, 3, 4, 5, 2), (3, 2100)], ids=str)
def test_focal(backend, gamma, shape):
    labels = torch.randint(shape[1], (shape[0], 1, *shape[2:]))
    labels.view(-1)[::3] = 255
    args = 2 * torch.randn(shape), labels.short(), torch.rand(shape[1])
    for reduction in ("mean", "none"):
        options = {"gamma": gamma, "ignore_index": 255, "reduction": reduction}
        check_op(backend, cl.focal_loss, reference.focal_loss, args, **options)


@pytest.mark.parametrize("shape", [(8,), (40, 7), (2, 5, 6, 7), (3, 2100)], ids=str)
def test_focal_of_soft_targets(backend, shape):
    logits, classes = 2 * torch.randn(shape), shape[:2][-1]
    args = logits, torch.rand(shape), torch.rand(classes)

    def expected(x, t, w, **options):
        losses = reference.focal_loss(*torch.atleast_2d(x, t), w, **options)
        return losses if x.ndim > 1 else losses.squeeze()

    for gamma, reduction in ((0, "mean"), (0.3, "none"), (2, "sum")):
        check_op(backend, cl.focal_loss, expected, args, (0, 1), gamma=gamma, reduction=reduction)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_one_hot_targets_act_as_their_labels_in_saturation_too(backend, dtype):
    logits = torch.tensor([[0, -20], [0, -torch.inf], [-200, 0], [0.5, 0.5]])
    one_hot, options = torch.tensor([[1, 0]] * 4).to(dtype), {"gamma": 0.5, "reduction": "none"}
    losses, [gradient] = backend.differentiate(cl.focal_loss, (logits, one_hot), **options)
    wanted, [slopes] = backend.differentiate(
        cl.focal_loss, (logits, torch.zeros(4).long()), **options
    )
    for row in range(4):
        assert_close(losses[row], wanted[row], 1e-5)
        assert_close(gradient[row], slopes[row], 1e-5)


def test_a_bad_soft_target(backend):
    args = torch.zeros(2, 3), torch.tensor([[0, 1, 0], [255.0, 0, 0]])
    with pytest.raises(IndexError, match=r"target\[1, 0\] is 255"):
        backend.call(cl.focal_loss, *args)
    loss, [gradient] = backend.differentiate(cl.focal_loss, args, check="deferred")
    assert loss.isnan()
    assert not gradient.any()
    with pytest.raises(IndexError, match="is 255"):
        cl.raise_pending_errors()


def test_focal_at_gamma_zero_is_cross_entropy(backend):
    args = torch.randn(2, 5, 6, 7), torch.randint(5, (2, 6, 7)), torch.rand(5)
    loss, [gradient] = backend.differentiate(cl.focal_loss, args, gamma=0)
    expected, [slopes] = backend.differentiate(cl.cross_entropy, args)
    assert_same_bits(loss, expected)
    assert_same_bits(gradient, slopes)


@every_gamma
def test_focal_in_saturation(backend, gamma):
    logits = torch.tensor([[0, -200], [0, -torch.inf], [-200, 0], [-torch.inf, 0], [0, -87.0]])
    options = {"gamma": gamma, "reduction": "none"}
    losses, [gradient] = backend.differentiate(
        cl.focal_loss, (logits, torch.zeros(5).long()), **options
    )
    assert_close(losses, [0, 0, 200, torch.inf, 0])
    assert_close(gradient, [[0, 0], [0, 0], [-1, 1], [-1, 1], [0, 0]])


def test_a_confident_position_keeps_its_digits(backend):
    args = torch.tensor([[0, -20.0]]), torch.zeros(1).long()
    loss, [gradient] = backend.differentiate(cl.focal_loss, args, gamma=0.5)
    assert_close(loss, torch.e**-30, 1e-5)
    assert_close(gradient, [[-1.5 * torch.e**-30, 1.5 * torch.e**-30]], 1e-5)


@pytest.mark.parametrize(
    ("op", "target", "options", "error", "message"),
    [
        (cl.sigmoid_focal_loss, torch.zeros(2), {}, ValueError, "targets must have the shape"),
        (cl.sigmoid_focal_loss, torch.zeros(2, 3), {"alpha": 2}, ValueError, "alpha must be"),
        (cl.sigmoid_focal_loss, torch.zeros(2, 3), {"gamma": -1}, ValueError, "gamma must be"),
        (cl.focal_loss, torch.zeros(2).long(), {"gamma": -1}, ValueError, "gamma must be between"),
        (cl.focal_loss, torch.zeros(2, 3), {"ignore_index": 1}, ValueError, "needs class labels"),
        (cl.focal_loss, torch.zeros(2, 2), {}, ValueError, "target must have shape"),
    ],
)
def test_bad_input(backend, op, target, options, error, message):
    with pytest.raises(error, match=message):
        backend.call(op, torch.zeros(2, 3), target, **options)
