"""`value_and_grad` and `vjp`, and arrays that come in through DLPack."""

from functools import partial

import numpy as np
import pytest
import torch

import cupy_losses as cl
from tests import reference
from tests.backends import CUPY, NUMPY, needs_gpu
from tests.reference import assert_close


def test_argnums(backend):
    args = (torch.randn(4, 3), torch.rand(4, 3), torch.rand(3))
    loss, expected = reference.differentiate(reference.cross_entropy, args, wrt=(0, 1), z_loss=0.1)

    def differentiate(*argnums):
        return cl.value_and_grad(cl.cross_entropy, *argnums)(*backend.arrays(*args), z_loss=0.1)

    assert_close(backend.tensor(differentiate()[0]), loss)
    assert_close(backend.tensor(differentiate()[1]), expected[0])
    assert_close(backend.tensor(differentiate(1)[1]), expected[1])
    assert differentiate(-1)[1] is None
    of_target, of_weight, of_input = differentiate([1, 2, 0])[1]
    assert of_weight is None
    assert_close(backend.tensor(of_input), expected[0])
    assert_close(backend.tensor(of_target), expected[1])


def test_value_and_grad_refusals(backend):
    args = backend.arrays(torch.randn(4, 3), torch.randint(3, (4,)))
    with pytest.raises(ValueError, match=r"needs a scalar.*\(4,\)"):
        cl.value_and_grad(cl.cross_entropy)(*args, reduction="none")
    with pytest.raises(ValueError, match=r"argnums is \(2,\), but 2 positional"):
        cl.value_and_grad(cl.cross_entropy, 2)(*args)
    with pytest.raises(TypeError, match="argnums must be an int"):
        cl.value_and_grad(cl.cross_entropy, "input")


def test_pullback_has_an_entry_for_each_positional_argument(backend):
    logits, labels = backend.arrays(torch.randn(4, 3), torch.randint(3, (4,)))
    assert len(cl.vjp(cl.cross_entropy, logits, target=labels)[1](1)) == 1
    assert cl.vjp(cl.cross_entropy, logits, labels, None)[1](1)[1:] == (None, None)
    assert cl.vjp(cl.cross_entropy, input=logits, target=labels)[1](1) == ()


@pytest.mark.parametrize("upstream", [2, 2.0, torch.full((4,), 2), torch.full((4,), 2.0).double()])
def test_upstream_of_any_real_type(backend, upstream):
    args = (torch.randn(4, 3), torch.randint(3, (4,)))
    _, pullback = cl.vjp(cl.cross_entropy, *backend.arrays(*args), reduction="none")
    _, [expected] = reference.differentiate(reference.cross_entropy, args, reduction="sum")
    assert_close(backend.tensor(pullback(*backend.arrays(upstream))[0]), 2 * expected)


def test_upstream_of_the_wrong_shape(backend):
    args = backend.arrays(torch.randn(4, 3), torch.randint(3, (4,)))
    _, pullback = cl.vjp(cl.cross_entropy, *args, reduction="none")
    with pytest.raises(ValueError, match=r"upstream has shape \(3,\), but the result has \(4,\)"):
        pullback(backend.array(torch.ones(3)))


class Foreign:
    """An array of which nothing is known but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_dlpack_arrays(plain_backend):
    args = (torch.randn(4, 6)[:, ::2], torch.randint(3, (4,)))
    upstream = torch.rand(4)
    logits, labels, up = plain_backend.arrays(*args, upstream)
    options = {"reduction": "none", "inplace_backward": True}
    losses, pullback = cl.vjp(cl.cross_entropy, Foreign(logits), Foreign(labels), **options)
    expected, [gradient] = reference.differentiate(
        reference.cross_entropy, args, upstream, **options
    )
    assert_close(plain_backend.tensor(losses), expected)
    assert_close(plain_backend.tensor(pullback(Foreign(up))[0]), gradient)
    assert torch.equal(plain_backend.tensor(logits), args[0])  # another library's is never written


@needs_gpu
@pytest.mark.parametrize(
    ("platform", "answers_in", "dtype"),
    [("gpu", CUPY, "float32"), ("gpu", CUPY, "bfloat16"), ("cpu", NUMPY, "float32")],
)
def test_jax_arrays(monkeypatch, platform, answers_in, dtype):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    args = (
        torch.randn(64, 1000).to(getattr(torch, dtype)),
        torch.randint(1000, (64,), dtype=torch.int32),
    )
    device = jax.devices(platform)[0]
    logits, labels = (jax.device_put(np.array(a), device) for a in NUMPY.arrays(*args))
    loss, gradient = cl.value_and_grad(cl.cross_entropy)(logits, labels)
    expected, [expected_gradient] = reference.differentiate(reference.cross_entropy, args)
    assert_close(answers_in.tensor(loss), expected)
    assert_close(answers_in.tensor(gradient), expected_gradient)


def test_a_partial_of_an_op(backend):
    args = torch.randn(3, 4), torch.rand(3, 4)
    x, y = backend.arrays(*args)
    expected = cl.value_and_grad(cl.huber_loss, (0, 1))(x, y, delta=0.5)
    smoothed = partial(partial(cl.huber_loss, delta=9.0), delta=0.5)
    found = [
        cl.value_and_grad(smoothed)(x, y)[1],
        cl.value_and_grad(partial(cl.huber_loss, x, delta=9.0))(y, delta=0.5)[1],
        cl.vjp(smoothed, x, y)[1](1)[0],
        *cl.vjp(partial(smoothed, x), y)[1](1),
    ]
    for actual, wanted in zip(found, 2 * expected[1], strict=True):
        assert torch.equal(backend.tensor(actual), backend.tensor(wanted))
    cl.check_gradients(smoothed, x, y)
