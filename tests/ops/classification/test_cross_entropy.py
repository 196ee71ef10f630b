"""Values of cross-entropy: options, numerics, and inputs that have broken other libraries."""

import math

import pytest
import torch
from torch import inf, nan, tensor

import cupy_losses as cl
from cupy_losses import nn
from tests import reference
from tests.layouts import channels_last, contiguous, transposed
from tests.reference import assert_close, check_cross_entropy, cross_entropy, differentiate

REDUCTIONS = ["mean", "sum", "none"]
every_schedule = pytest.mark.parametrize(
    ("classes", "layout"),
    [(3, contiguous), (3, transposed), (150, transposed), (1001, contiguous), (32000, contiguous)],
    ids=["tiles", "pixels", "split pixels", "warp", "block"],
)


def loss_and_gradient(backend, *args, upstream=None, **options):
    loss, [gradient] = backend.differentiate(cl.cross_entropy, args, upstream, **options)
    return loss, gradient


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.2, 1.0])
def test_torchs_options(backend, reduction, soft, weighted, smoothing):
    logits, weight = torch.randn(6, 5, 4), torch.rand(5) if weighted else None
    target = torch.rand(6, 5, 4) if soft else torch.randint(5, (6, 4))
    options = {} if soft else {"ignore_index": 2}
    check_cross_entropy(
        backend, logits, target, weight, reduction=reduction, label_smoothing=smoothing, **options
    )


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(
    "options", [{"softcap": 2.0}, {"softcap": 1e4}, {"z_loss": 0.1}, {"softcap": 3, "z_loss": 0.1}]
)
def test_our_options(backend, reduction, soft, options):
    logits, weight = 4 * torch.randn(6, 5, 4), torch.rand(5)
    target = torch.rand(6, 5, 4) if soft else torch.randint(-1, 5, (6, 4))
    check_cross_entropy(
        backend, logits, target, weight, ignore_index=-1, reduction=reduction, **options
    )


@pytest.mark.parametrize(
    "normalizer", [7, 2.5, tensor(7), tensor([7.5]), tensor(7, dtype=torch.bfloat16)], ids=repr
)
@pytest.mark.parametrize("soft", [False, True])
def test_normalizer(backend, normalizer, soft):
    target = torch.rand(6, 5) if soft else torch.randint(5, (6,))
    check_cross_entropy(backend, torch.randn(6, 5), target, normalizer=normalizer, z_loss=0.1)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", [(5,), (1, 5), (4, 1), (2, 5, 1, 1), (2, 5, 2, 1, 3, 2, 2, 2, 2)])
@pytest.mark.parametrize("soft", [False, True])
def test_shapes(backend, shape, soft, reduction):
    classes, positions = (shape[1], shape[:1] + shape[2:]) if len(shape) > 1 else (shape[0], ())
    target = torch.rand(shape) if soft else torch.randint(classes, positions)
    check_cross_entropy(backend, torch.randn(shape), target, reduction=reduction)


def test_one_dimensional_input_takes_one_label_and_ignores_class_dim(backend):
    loss = backend.call(cl.cross_entropy, tensor([1.0, 2, 3]), tensor([2]), class_dim=5)
    assert_close(loss, 0.40760596)


@pytest.mark.parametrize("class_dim", [0, 1, 2, -1, -3])
def test_class_dim(backend, class_dim):
    logits = torch.randn(5, 5, 5)
    for target in (torch.randint(5, (5, 5)), torch.rand(5, 5, 5)):
        check_cross_entropy(backend, logits, target, class_dim=class_dim, reduction="none")


@pytest.mark.parametrize("classes", [1000, 1001])
def test_shifted_language_model_logits(backend, classes):
    logits, tokens = torch.randn(3, 6, classes), torch.randint(classes, (3, 6))
    check_cross_entropy(backend, logits[:, :-1], tokens[:, 1:], class_dim=-1)


@pytest.mark.parametrize("weight_dtype", reference.FLOATS)
def test_weight_of_any_float_type(backend, weight_dtype):
    weight = (torch.rand(10) + 0.5).to(weight_dtype)[::2]
    check_cross_entropy(backend, torch.randn(6, 5), torch.randint(5, (6,)), weight)


def test_broadcast_inputs(backend):
    check_cross_entropy(backend, torch.randn(5).expand(6, 5), tensor(1).expand(6))
    check_cross_entropy(backend, torch.randn(6, 1).expand(6, 5), torch.rand(5).expand(6, 5))


def test_negative_strides(plain_backend):
    logits, labels = torch.randn(6, 1001), torch.randint(1001, (6,))
    x, t = plain_backend.arrays(logits, labels)
    loss, gradient = cl.value_and_grad(cl.cross_entropy)(x[::-1, ::-1], t[::-1])
    flipped = (logits.flip(0, 1), labels.flip(0))
    expected, [expected_gradient] = reference.differentiate(reference.cross_entropy, flipped)
    assert_close(plain_backend.tensor(loss), expected)
    assert_close(plain_backend.tensor(gradient), expected_gradient)


def test_gradient_keeps_the_layout_of_the_input(torch_backend):
    logits = torch_backend.array(channels_last(torch.randn(2, 5, 3, 4))).requires_grad_()
    labels = torch_backend.array(torch.randint(5, (2, 3, 4)))
    [gradient] = torch.autograd.grad(cl.cross_entropy(logits, labels), logits)
    assert gradient.stride() == logits.stride()


# Numerics


@every_schedule
@pytest.mark.parametrize("offset", [1e4, -1e6, 1e30])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_huge_offsets(backend, classes, layout, offset, smoothing):
    logits, labels = torch.randn(4, classes) + offset, torch.randint(classes, (4,))
    check_cross_entropy(backend, layout(logits), labels, label_smoothing=smoothing)


@every_schedule
@pytest.mark.parametrize("soft", [False, True])
def test_a_confident_position_keeps_its_digits(backend, classes, layout, soft):
    logits = torch.zeros(2, classes)
    logits[:, 1] = 40
    target = layout((logits > 0).float()) if soft else tensor([1, 1])
    loss, gradient = loss_and_gradient(backend, layout(logits), target, reduction="none")
    rest = (classes - 1) * math.exp(-40)
    assert_close(loss, [rest] * 2, 1e-5)
    assert_close(gradient[:, 1], [-rest] * 2, 1e-5)


def test_a_saturated_soft_cap_keeps_the_digits_of_its_gradient(backend):
    _, gradient = loss_and_gradient(backend, tensor([[24.0, -24.0]]), tensor([1]), softcap=2.0)
    slope = 1 / math.cosh(12) ** 2 / (1 + math.exp(-4))
    assert_close(gradient, [[slope, -slope]], 1e-5)


@every_schedule
@pytest.mark.parametrize("mask", [-inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_masked_classes(backend, classes, layout, mask, softcap):
    logits = torch.randn(4, classes)
    logits[:, :-2] = mask
    labels = torch.full((4,), classes - 1)
    check_cross_entropy(backend, layout(logits), labels, softcap=softcap, z_loss=0.1)


@every_schedule
def test_no_probability_on_a_masked_class_adds_nothing(backend, classes, layout):
    logits, target = torch.randn(4, classes), torch.rand(4, classes)
    logits[:, 0], target[:, 0] = -inf, 0
    loss, gradient = loss_and_gradient(backend, layout(logits), layout(target))
    unmasked = (logits[:, 1:], target[:, 1:])
    expected, [rest] = reference.differentiate(reference.cross_entropy, unmasked)
    assert_close(loss, expected)
    assert_close(gradient[:, 1:], rest)
    assert not gradient[:, 0].any()


def test_no_weight_on_a_masked_class_adds_nothing(backend):
    logits, weight = tensor([[0, -inf, 1]] * 2), tensor([1.0, 0, 1])
    options = {"label_smoothing": 0.3, "reduction": "none"}
    loss, gradient = loss_and_gradient(backend, logits, tensor([0, 1]), weight, **options)
    first, last = math.log1p(math.e), math.log1p(1 / math.e)
    assert_close(loss, [0.8 * first + 0.1 * last, 0.1 * first + 0.1 * last])
    assert gradient.isfinite().all()


@every_schedule
@pytest.mark.parametrize("value", [nan, inf])
@pytest.mark.parametrize("at", [0, 1], ids=["labelled", "other"])
def test_nan_and_infinity_spoil_their_position_alone(backend, classes, layout, value, at):
    logits = torch.randn(4, classes)
    logits[1, at], logits[2] = value, -inf
    loss, gradient = loss_and_gradient(backend, layout(logits), tensor([0] * 4), reduction="none")
    assert loss.isnan().tolist() == [False, True, True, False]
    assert gradient[1:3].isnan().all()
    assert gradient[[0, 3]].isfinite().all()


# Inputs that have broken other libraries


def test_differentiating_through_a_softmax(torch_backend):
    x, label = torch_backend.arrays(tensor([[1.0, 2, 3]]), tensor([0]))
    probabilities = x.requires_grad_().softmax(1)
    cl.cross_entropy(probabilities, label).backward()
    assert_close(x.grad, [[-0.0947, -0.0022, 0.0969]], 1e-3)
    assert torch.equal(probabilities, x.softmax(1))


def test_float16_gradient_survives_a_loss_scaler(backend):
    rows = 4096 if backend.device == "cuda" else 64  # the rest of the count comes as `normalizer`
    logits, labels = torch.zeros(rows, 32000, dtype=torch.float16), tensor([0] * rows)
    for _ in range(2):  # a wrong guess of the scale, then the right one
        _, gradient = loss_and_gradient(
            backend, logits, labels, upstream=tensor(65536.0), normalizer=4096
        )
        assert (gradient[:, 1:] == tensor(5e-4, dtype=torch.float16)).all()


def test_float16_mean_of_many_rows(backend):
    logits, labels = torch.zeros(70000, 100, dtype=torch.float16), tensor([0] * 70000)
    loss, gradient = loss_and_gradient(backend, logits, labels)
    assert_close(loss, math.log(100))
    assert_close(gradient[:, 0], [-0.99 / 70000] * 70000)


def test_without_a_gradient(backend):
    assert_close(backend.call(cl.cross_entropy, torch.zeros(4, 3), tensor([0] * 4)), math.log(3))


def test_one_finite_logit(backend):
    logits = torch.full((1, 100000), -inf)
    logits[0, 50000] = 10
    loss, gradient = loss_and_gradient(backend, logits, tensor([50000]))
    assert loss == 0
    assert not gradient.any()


@pytest.mark.parametrize(("label", "expected"), [(0, math.log1p(math.e)), (1, inf)])
def test_label_beside_or_on_a_masked_class(backend, label, expected):
    loss, gradient = loss_and_gradient(backend, tensor([[0, -inf, 1]]), tensor([label]))
    assert_close(loss, expected)
    assert gradient.isfinite().all()


@pytest.mark.parametrize("shape", [(4, 3), (0, 3), (2, 3, 0), (4, 0), (0, 32000), (0, 0)])
@pytest.mark.parametrize(("reduction", "expected"), [("mean", nan), ("sum", 0)])
def test_nothing_kept(backend, shape, reduction, expected):
    labels = torch.full(shape[:1] + shape[2:], -100)
    loss, gradient = loss_and_gradient(backend, torch.randn(shape), labels, reduction=reduction)
    assert_close(loss, expected)
    assert_close(gradient, torch.zeros(shape))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", [(0, 3), (4, 0)])
def test_empty_probabilities(backend, shape, reduction):
    check_cross_entropy(backend, torch.zeros(shape), torch.zeros(shape), reduction=reduction)


def test_every_other_column(backend):
    logits = tensor([[0.0, 9, 1, 9, 2, 9], [2, 9, 0, 9, 1, 9]])[:, ::2]
    losses = backend.call(cl.cross_entropy, logits, tensor([0, 2]), reduction="none")
    assert_close(losses, [2.4076, 1.4076], 1e-4)


def test_upstream_gradient_of_stride_zero(backend):
    args, upstream = (torch.zeros(4, 3), tensor([0] * 4)), tensor(1.0).expand(4)
    _, gradient = loss_and_gradient(backend, *args, upstream=upstream, reduction="none")
    assert_close(gradient, [[-2 / 3, 1 / 3, 1 / 3]] * 4)


def test_denominator_of_a_weighted_mean(backend):
    logits, labels, weight = tensor([[1.0, 2, 3]] * 2), tensor([0, 2]), tensor([1.0, 2, 3])
    assert_close(backend.call(cl.cross_entropy, logits, labels, weight), 0.9076, 1e-4)
    assert_close(backend.call(cl.cross_entropy, logits, torch.eye(3)[labels], weight), 1.8152, 1e-4)


def test_micro_batches_add_up(backend):
    first = backend.call(cl.cross_entropy, torch.zeros(1, 2), tensor([0]), normalizer=4)
    second = backend.call(cl.cross_entropy, tensor([[0.0, 2]] * 3), tensor([0] * 3), normalizer=4)
    assert_close(first + second, 1.7685, 1e-4)


# The module


def test_module_passes_every_option(torch_backend):
    options = {
        "ignore_index": 1,
        "label_smoothing": 0.1,
        "softcap": 3.0,
        "z_loss": 0.1,
        "class_dim": -1,
    }
    logits, labels, weight = torch.randn(2, 4, 5), torch.randint(5, (2, 4)), torch.rand(5)
    module = nn.CrossEntropyLoss(weight, **options).to(torch_backend.device)
    expected = reference.cross_entropy(
        logits.double(), labels, weight.double(), normalizer=3, **options
    )
    assert_close(module(*torch_backend.arrays(logits, labels), normalizer=3), expected)


def test_module_shares_torchs_state_dict():
    theirs, ours = torch.nn.CrossEntropyLoss(torch.rand(3)), nn.CrossEntropyLoss(torch.ones(3))
    ours.load_state_dict(theirs.state_dict())
    assert torch.equal(ours.weight, theirs.weight)
    assert not nn.CrossEntropyLoss().state_dict()


def test_float64_keeps_its_digits_over_the_whole_range_of_the_exponential(backend):
    x = torch.linspace(-708, 0, 20001, dtype=torch.float64)
    logits, labels = torch.stack([0 * x, x], 1), torch.zeros(len(x), dtype=torch.long)
    losses = backend.call(cl.cross_entropy, logits, labels, reduction="none")
    assert (losses / x.exp().log1p() - 1).abs().max() < 1e-15


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("softcap", [1.0, 30.0, 64.0])
@pytest.mark.parametrize("spread", [0.02, 0.6, 4, 30])
def test_a_cap_on_half_logits_costs_no_element_of_the_gradient_a_digit(
    backend, dtype, softcap, spread
):
    args = (spread * softcap * torch.randn(4, 4096)).to(dtype), torch.arange(4)
    options, upstream = {"softcap": softcap, "reduction": "sum"}, torch.tensor(1024.0)
    loss, [gradient] = backend.differentiate(cl.cross_entropy, args, upstream, **options)
    expected, [wanted] = differentiate(cross_entropy, args, upstream, **options)
    assert_close(loss, expected)
    info = torch.finfo(dtype)
    torch.testing.assert_close(
        gradient.double(), wanted, rtol=0.7 * info.eps, atol=max(info.tiny, 1e-9)
    )
