"""InfoNCE against cross-entropy over the cosines, in float64."""

from functools import partial

import numpy as np
import pytest
import torch

import cupy_losses as cl
from cupy_losses import nn
from cupy_losses.interop import prepare
from cupy_losses.interop.arrays.numpy_backend import NumpyBackend
from tests import reference
from tests.backends import NUMPY
from tests.reference import assert_close, check_op

both_ways = pytest.mark.parametrize("symmetric", [False, True])


def check(backend, query, keys, tolerance=1e-5, **options):
    args = (query, keys)
    check_op(backend, cl.info_nce_loss, reference.info_nce_loss, args, (0, 1), tolerance, **options)


@both_ways
@pytest.mark.parametrize("sizes", [(1, 3, 4), (9, 9, 5), (9, 31, 16), (300, 301, 3)], ids=str)
def test_further_keys_are_negatives(backend, sizes, symmetric):
    queries, keys, features = sizes
    check(backend, torch.randn(queries, features), torch.randn(keys, features), symmetric=symmetric)


@both_ways
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_inputs_are_no_less_accurate_than_in_torch(backend, dtype, symmetric):
    args = torch.randn(70, 64).to(dtype), torch.randn(75, 64).to(dtype)
    loss, exact = reference.differentiate(reference.info_nce_loss, args, symmetric=symmetric)
    ours = backend.differentiate(cl.info_nce_loss, args, symmetric=symmetric)
    query = args[0].clone().requires_grad_()
    reference.info_nce_loss(query, args[1], symmetric=symmetric).backward()
    assert_close(ours[0], loss, 2e-4)
    assert (ours[1][0] - exact[0]).norm() < (query.grad - exact[0]).norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 2e-2)])
def test_a_confident_batch_keeps_its_digits(backend, dtype, tolerance):
    query = (torch.eye(8) + 0.05 * torch.randn(8, 8)).to(dtype)
    keys = (torch.eye(8) + 0.05 * torch.randn(8, 8)).to(dtype)
    assert reference.info_nce_loss(query.double(), keys.double(), 30.0) < 1e-9
    check(backend, query, keys, max(tolerance, 1e-4), scale=30.0, symmetric=True)


def test_zero_vectors_get_no_gradient(backend):
    query, keys = torch.randn(4, 5), torch.randn(4, 5)
    query[1] = keys[2] = 0
    loss, gradients = backend.differentiate(cl.info_nce_loss, (query, keys), wrt=(0, 1))
    assert_close(loss, reference.info_nce_loss(query.double(), keys.double()))
    assert gradients[0].any(1).tolist() == [True, False, True, True]
    assert gradients[1].any(1).tolist() == [True, True, False, True]


def test_mixed_types(backend):
    check(backend, torch.randn(5, 6).half(), torch.randn(7, 6))
    check(backend, torch.randn(5, 6), torch.randn(7, 6).double())


def test_the_bits_do_not_depend_on_where_buffers_lie(monkeypatch, request):
    """NumPy aligns to only 16 bytes, and the unit vectors here are twice as wide as the query."""
    args, offset = NUMPY.arrays(torch.randn(50, 6), torch.randn(50, 6).double()), 0

    def allocator(self, spec, place):
        def new():
            memory = np.empty(spec.nbytes + 128, np.uint8)
            return np.ndarray(spec.shape, spec.dtype, memory, -memory.ctypes.data % 64 + offset)

        return new

    prepare._runner.cache_clear()
    request.addfinalizer(prepare._runner.cache_clear)
    monkeypatch.setattr(NumpyBackend, "allocator", allocator)
    found = set()
    for offset in (0, 16, 32, 48):  # noqa: B007
        found.add(cl.value_and_grad(cl.info_nce_loss)(*args)[1].tobytes())
        found.add(cl.value_and_grad(cl.info_nce_loss, 1)(*args)[1].tobytes())
    assert len(found) == 2


def test_no_queries_or_no_features(backend):
    check(backend, torch.randn(0, 6), torch.randn(7, 6))
    check(backend, torch.randn(3, 0), torch.randn(7, 0))


@pytest.mark.parametrize("shape", [(), (1,)], ids=str)
@pytest.mark.parametrize("wrt", [(2,), (0, 1, 2), (1,)], ids=str)
def test_a_learnt_scale(torch_backend, shape, wrt):
    def scaled(op, query, keys, scale):
        return op(query, keys, scale=scale, symmetric=True)

    ops = partial(scaled, cl.info_nce_loss), partial(scaled, reference.info_nce_loss)
    args = torch.randn(9, 5), torch.randn(11, 5), torch.full(shape, 4.0)
    check_op(torch_backend, *ops, args, wrt, 1e-5)


def test_the_module_learns_a_scale_that_is_a_parameter():
    module = nn.InfoNCELoss(scale=torch.nn.Parameter(torch.tensor(5.0)))
    assert list(module.state_dict()) == ["scale"]


def test_autocast_takes_the_products_in_float16(torch_backend):
    args = torch.randn(9, 32), torch.randn(9, 32)
    with torch.autocast(torch_backend.device, torch.bfloat16):
        loss, [gradient] = torch_backend.differentiate(cl.info_nce_loss, args)
    expected, [slopes] = reference.differentiate(reference.info_nce_loss, args)
    assert loss.dtype == gradient.dtype == torch.float32
    assert_close(loss, expected, 1e-3)
    assert 1e-5 < (gradient - slopes).norm() / slopes.norm() < 3e-3


@pytest.mark.parametrize(
    ("shapes", "options", "error", "message"),
    [
        ([(4, 3), (3, 3)], {}, ValueError, "keys must have a row for each of the 4 queries"),
        ([(4, 3), (4, 2)], {}, ValueError, r"query must have shape \(N, D\) and keys \(M, D\)"),
        ([(3,), (4, 3)], {}, ValueError, "query must have shape"),
        ([(4, 3)] * 2, {"scale": -1}, ValueError, "scale must be between 0 and 10000"),
        ([(4, 3)] * 2, {"scale": None}, TypeError, "scale must be a number"),
        ([(4, 3)] * 2, {"scale": torch.ones(2)}, ValueError, "scale must be one value"),
        ([(4, 3)] * 2, {"symmetric": 1}, TypeError, "symmetric must be True or False"),
    ],
)
def test_bad_input(backend, shapes, options, error, message):
    with pytest.raises(error, match=message):
        backend.call(cl.info_nce_loss, *map(torch.randn, shapes), **options)
