"""Sizes that only a GPU reaches. These take up to 40 GB, so they run one after another."""

import math

import pytest
import torch

import cupy_losses as cl
from tests import language_reference as language
from tests import reference
from tests import segmentation_reference as segmentation
from tests.backends import needs_gpu
from tests.reference import assert_close, assert_same_bits

pytestmark = [needs_gpu, pytest.mark.xdist_group("large"), pytest.mark.usefixtures("room")]


@pytest.mark.parametrize(
    "shape",
    [(65537, 32768), (131075, 32768), (85461, 50257), (1721, 19, 512, 257), (2**32 // 19 + 9, 19)],
    ids=str,
)
def test_past_32_bit_offsets(shape):
    logits = torch.empty(shape, dtype=torch.float16, device="cuda").normal_().requires_grad_()
    labels = torch.randint(
        shape[1],
        shape[:1] + shape[2:],
        dtype=torch.int16 if shape[1] < 99 else torch.int32,
        device="cuda",
    )
    losses = cl.cross_entropy(logits, labels, reduction="none")
    total = cl.cross_entropy(logits, labels, reduction="sum")
    assert_close(total, losses.sum(dtype=torch.float64))
    [gradient] = torch.autograd.grad(total, logits)
    for rows in (slice(2), slice(-2, None)):
        expected, [expected_gradient] = reference.differentiate(
            reference.cross_entropy, (logits[rows], labels[rows]), reduction="none"
        )
        assert_close(losses[rows], expected)
        assert_close(gradient[rows], expected_gradient)


def test_more_positions_than_32_bits_count():
    count = 2**32 + 5
    logits = torch.zeros(1, 2, device="cuda").expand(count, 2)
    labels = torch.zeros(count, dtype=torch.uint8, device="cuda")
    assert_close(cl.cross_entropy(logits, labels), math.log(2))
    labels[-1] = 2
    with pytest.raises(IndexError, match=rf"target\[{count - 1}\] is 2"):
        cl.cross_entropy(logits, labels)


@pytest.mark.parametrize(
    "shape", [(16, 2, 256, 256), (16, 19, 256, 256), (512, 50257), (64, 262144)], ids=str
)
def test_bits_repeat_when_many_blocks_race(shape):
    logits = torch.randn(shape, device="cuda", requires_grad=True)
    labels = torch.randint(shape[1], shape[:1] + shape[2:], device="cuda")
    weight = torch.rand(shape[1], device="cuda")

    def step():
        loss = cl.cross_entropy(logits, labels, weight)
        return loss, *torch.autograd.grad(loss, logits)

    loss, gradient = step()
    expected, [expected_gradient] = reference.differentiate(
        reference.cross_entropy, (logits, labels, weight)
    )
    assert_close(loss, expected)
    assert_close(gradient, expected_gradient)
    for _ in range(20):
        again, gradient_again = step()
        assert_same_bits(loss, again)
        assert torch.equal(gradient, gradient_again)


def test_while_torchs_cache_holds_all_memory():
    logits = torch.randn(4096, 32000, device="cuda", requires_grad=True)
    labels = torch.randint(32000, (4096,), device="cuda")
    expected = cl.cross_entropy(logits.detach(), labels)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.1)  # other processes may be using the card
    try:
        allowed = torch.cuda.mem_get_info()[1] // 10 - torch.cuda.memory_reserved()
        torch.empty(allowed - 2**24, dtype=torch.uint8, device="cuda")  # freed into the cache
        free = torch.cuda.memory_reserved()
        loss = cl.cross_entropy(logits, labels)
        loss.backward()
        assert torch.cuda.memory_reserved() == free
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert loss == expected


@pytest.mark.parametrize("in_place", [False, True])
def test_memory_is_the_gradient_and_a_little_per_row(in_place):
    logits = torch.randn(2, 513, 32000, dtype=torch.bfloat16, device="cuda")[
        :, :-1
    ].requires_grad_()
    labels = torch.randint(32000, (2, 512), device="cuda")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with torch.autocast("cuda", torch.bfloat16):
        loss = cl.cross_entropy(logits, labels, class_dim=-1, inplace_backward=in_place)
    torch.autograd.grad(loss, logits)
    gradient = 0 if in_place else logits.nbytes + 2**21  # torch rounds large blocks up
    assert torch.cuda.max_memory_allocated() - before <= gradient + 64 * labels.numel()


@pytest.mark.parametrize(
    ("op", "options"),
    [
        (cl.global_contrast, {"normalize": True}),
        (cl.dice_loss, {"reduction": "none"}),
        (cl.upsampled_cross_entropy, {"reduction": "none"}),
    ],
    ids=["contrast", "dice", "upsampled"],
)
def test_the_last_image_past_32_bit_offsets(op, options):
    """Each image stands alone in these, so the last one by itself is the reference."""
    x = torch.empty(1721, 19, 512, 257, dtype=torch.bfloat16, device="cuda").normal_()
    labels = torch.randint(19, (1721, 512, 257), dtype=torch.uint8, device="cuda")
    args, found = (x,) if op is cl.global_contrast else (x, labels), []
    for images in (slice(None), slice(-1, None)):
        result, pullback = cl.vjp(op, *(arg[images] for arg in args), **options)
        found.append((result[-1].clone(), pullback(1.0)[0][-1].clone()))
    for actual, expected in zip(*found, strict=True):
        assert_close(actual, expected)


def test_the_full_size_upsampling_stores_no_large_logits():
    logits = torch.randn(16, 150, 128, 128, device="cuda", requires_grad=True)
    labels = torch.randint(150, (16, 512, 512), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    cl.upsampled_cross_entropy(logits, labels, reduction="sum").backward()
    assert torch.cuda.max_memory_allocated() - before < 250 * 2**20
    _, [expected] = reference.differentiate(
        segmentation.upsampled_cross_entropy, (logits[-1:], labels[-1:]), reduction="sum"
    )
    assert_close(logits.grad[-1:], expected)


@pytest.mark.parametrize(
    ("tokens", "features", "classes", "most_mib"),
    [(8192, 4096, 128256, 2200), (65536, 4096, 128256, 5000), (20001, 768, 50257, 750)],
)
def test_the_output_layers_memory_and_error(tokens, features, classes, most_mib):
    x = torch.randn(tokens, features, dtype=torch.bfloat16, device="cuda").requires_grad_()
    matrix = x.new_empty(classes, features).normal_(std=features**-0.5).requires_grad_()
    labels = torch.randint(classes, (tokens,), device="cuda")
    labels[5::97] = -100
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss = cl.linear_cross_entropy(x, matrix, labels)
    to_x, to_matrix = torch.autograd.grad(loss, (x, matrix), torch.full_like(loss, 0.3))
    assert torch.cuda.max_memory_allocated() - before < most_mib * 2**20

    # In float64 from the rounded logits, for the last classes' rows of the weight's gradient.
    x, matrix, some = x.detach(), matrix.detach(), slice(-1000, None)
    total, slopes, scale = 0, [], 0.3 / (labels != -100).sum().item()
    for rows, own in zip(x.split(1024), labels.split(1024), strict=True):
        logits = (rows @ matrix.T).double().requires_grad_()
        part = torch.nn.functional.cross_entropy(logits, own, reduction="sum")
        [gradient] = torch.autograd.grad(part * scale, logits)
        total += part.item()
        slopes.append(gradient[:, some].clone())
    slopes = torch.cat(slopes)
    exact, unchunked = slopes.T @ x.double(), slopes.bfloat16().T @ x
    assert_close(loss, total * scale / 0.3, 1e-5)
    assert_close(to_x[-len(rows) :], gradient @ matrix.double(), 6e-3)
    assert (to_matrix[some] - exact).norm() <= 2 * (unchunked - exact).norm()


@pytest.mark.parametrize("beta", [0, 0.5])
def test_divergences_past_32_bit_offsets(beta):
    student, teacher = torch.empty(2, 33500, 128256, dtype=torch.bfloat16, device="cuda").normal_()
    losses = cl.jsd_with_logits(student.requires_grad_(), teacher, beta=beta, reduction="none")
    [gradient] = torch.autograd.grad(losses.sum(), student)
    expected, [slopes] = reference.differentiate(
        language.jsd_with_logits, (student[-2:], teacher[-2:]), beta=beta, reduction="none"
    )
    assert_close(losses[-2:], expected)
    assert_close(gradient[-2:], slopes)
