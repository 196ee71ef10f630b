"""The elementwise losses and the linear layer, beyond what the conformance suite covers."""

import inspect
import math

import pytest
import torch
from torch import inf, tensor

import cupy_losses as cl
from cupy_losses import nn
from tests.reference import assert_close, check_op

F = torch.nn.functional
bce = cl.binary_cross_entropy_with_logits
every_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])

NAMES = {
    "cross_entropy": "CrossEntropyLoss",
    "mse_loss": "MSELoss",
    "l1_loss": "L1Loss",
    "smooth_l1_loss": "SmoothL1Loss",
    "huber_loss": "HuberLoss",
    "binary_cross_entropy_with_logits": "BCEWithLogitsLoss",
}


@pytest.mark.parametrize(("function", "module"), NAMES.items())
def test_signatures_follow_torch(function, module):
    for ours, theirs in [
        (getattr(cl, function), getattr(F, function)),
        (getattr(nn, module), getattr(torch.nn, module)),
    ]:
        parameters, shifted = inspect.signature(ours).parameters, False
        for name, parameter in inspect.signature(theirs).parameters.items():
            if name in ("size_average", "reduce"):
                shifted = True  # what follows would mean something else by position
                continue
            assert parameters[name].default == parameter.default
            assert not shifted or parameters[name].kind is parameter.KEYWORD_ONLY


@pytest.mark.parametrize(
    ("module", "options"),
    [
        ("MSELoss", {}),
        ("L1Loss", {}),
        ("SmoothL1Loss", {"beta": 0.3}),
        ("HuberLoss", {"delta": 0.3}),
        ("BCEWithLogitsLoss", {"weight": tensor([1.0, 2, 3]), "pos_weight": tensor([3.0, 1, 2])}),
    ],
)
def test_modules_match_torchs(torch_backend, module, options):
    ours, theirs = (getattr(each, module)(reduction="none", **options) for each in (nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    x, y = torch.randn(4, 3), torch.rand(4, 3)
    actual = ours.to(torch_backend.device)(*torch_backend.arrays(x, y))
    assert_close(actual, theirs.double()(x.double(), y.double()))


@every_reduction
@pytest.mark.parametrize("name", ["mse_loss", "l1_loss", "huber_loss"])
@pytest.mark.parametrize("shape", [(7, 9), (300, 300)])
def test_weights(backend, name, shape, reduction):
    args, weight = (torch.randn(shape), torch.randn(shape)), torch.rand(shape)
    check_op(
        backend,
        getattr(cl, name),
        getattr(F, name),
        args,
        (0, 1),
        weight=weight,
        reduction=reduction,
    )


def test_a_broadcast_mask_as_the_weight_of_a_mean(backend):
    x, mask = torch.randn(4, 6), tensor([[True], [False], [True], [False]])
    loss = backend.call(cl.mse_loss, x, torch.zeros(4, 6), weight=mask)
    assert_close(loss, x[::2].double().square().mean())


def test_a_weight_that_is_also_the_denominator_has_no_gradient(torch_backend):
    x, weight = torch_backend.arrays(torch.randn(3), torch.rand(3))
    with pytest.raises(ValueError, match="weight requires grad"):
        cl.mse_loss(x, x, weight=weight.requires_grad_())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("l1_loss", {}),
        ("smooth_l1_loss", {"beta": 0.0}),
        ("smooth_l1_loss", {}),
        ("huber_loss", {}),
    ],
)
def test_at_the_kinks_and_far_out(backend, name, options):
    args = tensor([-1e30, -1.0, 0, 1, 2, 1e30]), torch.zeros(6)
    check_op(
        backend, getattr(cl, name), getattr(F, name), args, (0, 1), reduction="none", **options
    )


def test_float16_squares_do_not_overflow(backend):
    x = torch.full((70000,), 1000, dtype=torch.float16)
    assert_close(backend.call(cl.mse_loss, x, -x), 4e6)


def test_broadcasting_a_target_warns(backend):
    args = torch.randn(11, 1), torch.randn(11)
    with pytest.warns(UserWarning, match=r"target has shape \(11,\) and input \(11, 1\)"):
        loss = backend.call(cl.mse_loss, *args)
    assert_close(loss, (args[0].double() - args[1]).square().mean())


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        (cl.smooth_l1_loss, {"beta": -1}, "beta must be between 0"),
        (cl.huber_loss, {"delta": 0}, "delta must be positive"),
        (bce, {"target": torch.ones(3)}, r"target must have input's shape \(2, 3\)"),
        (bce, {"pos_weight": torch.ones(2)}, "pos_weight has shape .* does not broadcast"),
    ],
)
def test_refusals(backend, op, options, message):
    with pytest.raises(ValueError, match=message):
        backend.call(op, **{"input": torch.ones(2, 3), "target": torch.ones(2, 3), **options})


def test_bce_at_a_logit_of_zero(backend):
    _, [gradient] = backend.differentiate(bce, (tensor([0.0]), tensor([0.3])))
    assert_close(gradient, [0.2])


@every_reduction
def test_bce_with_both_weights(backend, reduction):
    args = 3 * torch.randn(5, 4, 7), torch.rand(5, 4, 7), torch.rand(4, 1)
    options = {"pos_weight": 3 * torch.rand(7), "reduction": reduction}
    check_op(backend, bce, F.binary_cross_entropy_with_logits, args, (0, 1), **options)


def test_bce_keeps_its_digits_in_saturation(backend):
    x, y = tensor([30, -30, inf, -inf, 1e30]), tensor([1.0, 0, 1, 0, 0])
    losses, [gradient] = backend.differentiate(bce, (x, y), reduction="none")
    tiny = math.exp(-30)
    torch.testing.assert_close(losses, tensor([tiny, tiny, 0, 0, 1e30]), rtol=1e-5, atol=0)
    torch.testing.assert_close(gradient, tensor([-tiny, tiny, 0, 0, 1]), rtol=1e-5, atol=0)


# Linear


@pytest.mark.parametrize(
    ("input", "weight", "bias"),
    [
        ((6,), (3, 6), (3,)),
        ((5, 6), (3, 6), None),
        ((5, 6), (6,), None),
        ((5, 0), (3, 0), (3,)),
        ((5, 6), (0, 6), (0,)),
        ((3000, 6), (1, 6), (1,)),
        ((3, 1000, 6), (40, 6), (40,)),
        ((2, 6), (1001, 6), (1001,)),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_linear_shapes(backend, input, weight, bias, dtype):
    args = [torch.randn(shape).to(dtype) for shape in (input, weight, bias) if shape]
    check_op(backend, cl.linear, F.linear, args, tuple(range(len(args))))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weight": torch.ones(3, 5)}, ValueError, r"weight must have shape \(out_features, 6\)"),
        ({"bias": torch.ones(4)}, ValueError, r"bias must have shape \(3,\)"),
        ({"weight": torch.ones(3, 6).double()}, TypeError, "weight must hold float32, like input"),
        ({"input": torch.ones(())}, ValueError, "input must have 1 to 8 dimensions"),
    ],
)
def test_linear_refusals(backend, changes, error, message):
    with pytest.raises(error, match=message):
        backend.call(
            cl.linear, **{"input": torch.ones(2, 6), "weight": torch.ones(3, 6), **changes}
        )


def test_linear_module_is_torchs_under_autocast(torch_backend):
    found = []
    for kind in (nn.Linear, torch.nn.Linear):
        torch.manual_seed(1)
        layer, x = kind(16, 8).to(torch_backend.device), torch_backend.array(torch.randn(5, 16))
        with torch.autocast(torch_backend.device, torch.bfloat16):
            out = layer(x)
        out.float().square().sum().backward()
        found.append([out, *layer.state_dict().values(), layer.weight.grad, layer.bias.grad])
    for ours, theirs in zip(*found, strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs.detach(), 1e-2)
