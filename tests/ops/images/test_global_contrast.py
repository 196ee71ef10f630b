"""Global contrast against its quadratic definition."""

import pytest
import torch

import cupy_losses as cl
from tests import reference
from tests.reference import assert_close, check_op


def check(backend, x, tolerance=0.0, **options):
    check_op(
        backend, cl.global_contrast, reference.global_contrast, (x,), (0,), tolerance, **options
    )


@pytest.mark.parametrize("shape", [(2, 3, 5, 9), (1, 1, 7), (3, 5, 2, 3, 4), (2, 2, 1, 1)], ids=str)
@pytest.mark.parametrize("normalize", [False, True])
def test_matches_the_definition(backend, shape, normalize):
    check(backend, torch.randn(shape), normalize=normalize)


@pytest.mark.parametrize(
    ("dtype", "offset"), [(torch.float32, 1000), (torch.float32, 1e6), (torch.float64, 1e12)]
)
def test_an_offset_costs_no_digits(backend, dtype, offset):
    check(backend, torch.randn(2, 3, 21, 40, dtype=dtype) + offset)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_one_bright_pixel_costs_the_others_no_digits(backend, dtype):
    x = torch.randn(1, 1, 40, 60, dtype=dtype)
    x[0, 0, 0, 0] = 1e5
    check(backend, x)


def test_a_flat_image_has_no_contrast(backend):
    result, [gradient] = backend.differentiate(
        cl.global_contrast, [torch.full((2, 3, 90, 70), 0.1)]
    )
    assert not result.any()
    assert not gradient.any()


def test_a_ramp_at_full_size(backend):
    """Against the sums of (p - q)^2 and of 2 (g[p] + g[q]) (p - q) over q, in integers."""
    pixels = 336 * 336
    p = torch.arange(pixels)
    g = torch.randint(-9, 10, (pixels,))
    x = p.double().view(1, 1, 336, 336).repeat(2, 16, 1, 1)
    result, [gradient] = backend.differentiate(
        cl.global_contrast, [x], g.double().view(1, 1, 336, 336).repeat(2, 1, 1, 1)
    )
    distances = pixels * p * p - 2 * p * p.sum() + (p * p).sum()
    slopes = 2 * (g * (pixels * p - p.sum()) + p * g.sum() - (g * p).sum())
    assert_close(result, (16 * distances).view(336, 336).expand(result.shape), 1e-15)
    assert_close(gradient, slopes.view(336, 336).expand(x.shape), 1e-15)


def test_images_do_not_affect_each_other(backend):
    x = torch.randn(3, 2, 4, 4)
    x[1, 1, 2, 3] = torch.nan
    result, [gradient] = backend.differentiate(cl.global_contrast, [x])
    assert result.isnan().flatten(1).all(1).tolist() == [False, True, False]
    assert gradient[[0, 2]].isfinite().all()
    assert gradient[1, 0].isfinite().all()


@pytest.mark.parametrize("shape", [(2, 0, 3, 3), (2, 3, 0, 3)], ids=str)
@pytest.mark.parametrize("normalize", [False, True])
def test_no_channels_or_no_pixels(backend, shape, normalize):
    check(backend, torch.randn(shape), normalize=normalize)


def test_a_constant_upstream_gradient(plain_backend):
    x = torch.randn(2, 3, 8, 8)
    _, pullback = cl.vjp(cl.global_contrast, plain_backend.array(x))
    expected = 2.5 * 4 * 64 * (x.double() - x.double().mean((2, 3), keepdim=True))
    assert_close(plain_backend.tensor(pullback(2.5)[0]), expected)


def test_the_gradient_is_laid_out_like_the_input(torch_backend):
    for layout in (torch.contiguous_format, torch.channels_last):
        x = torch_backend.array(torch.randn(2, 8, 5, 6).contiguous(memory_format=layout))
        assert cl.vjp(cl.global_contrast, x)[1](1)[0].stride() == x.stride()


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (torch.zeros(4, 5), {}, ValueError, r"x must have shape \(B, C, \*spatial\)"),
        (torch.zeros(1, 3, 4, dtype=torch.uint8), {}, TypeError, "x must hold float16"),
        (torch.zeros(1, 3, 4), {"normalize": "no"}, TypeError, "normalize must be True or False"),
        (torch.zeros(1, 1, 1).expand(1, 2**31, 1), {}, ValueError, "channels, over the limit"),
    ],
)
def test_bad_input(backend, x, options, error, message):
    with pytest.raises(error, match=message):
        backend.call(cl.global_contrast, x, **options)


@pytest.mark.parametrize(("channels", "dtype"), [(1, torch.float16), (2, torch.float64)])
def test_few_channels_fit_shared_memory(backend, channels, dtype):
    x = torch.randn(2, channels, 40, 48).to(dtype)
    check_op(backend, cl.global_contrast, reference.closed_contrast, [x], normalize=True)
