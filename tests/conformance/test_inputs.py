"""Every op on the odd things that ordinary programs give it."""

import inspect

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import cupy_losses as cl
from tests.reference import assert_close, assert_same_bits

from .table import every_op, every_sample
from .test_torch_programs import run_and_check

F = torch.nn.functional


@every_sample
def test_any_byte_but_0_is_true(backend, subject):
    """In each argument that may be bool."""
    args = subject.args()
    for index, arg in enumerate(args):
        mask = torch.rand(arg.shape) < 0.6
        loud = (mask * torch.randint(2, 256, arg.shape)).to(torch.uint8).view(torch.bool)
        clean, given = ([*args[:index], each, *args[index + 1 :]] for each in (mask, loud))
        try:
            expected = backend.call(subject, *clean)
        except TypeError as error:
            assert "bool" in str(error)  # noqa: PT017
        else:
            assert_same_bits(backend.call(subject, *given), expected)


class Wrapper(torch.Tensor):
    """Has no memory of its own, like a DTensor."""

    @classmethod
    def around(cls, tensor):
        layout = tensor.shape, tensor.stride(), 4
        return cls._make_wrapper_subclass(cls, *layout, dtype=tensor.dtype, device=tensor.device)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return cls.around(args[0])


def torchs_zeros(tensor):
    flat = torch._efficientzerotensor(4 + tensor.numel(), dtype=tensor.dtype, device=tensor.device)
    return flat[4:].view(tensor.shape)


def freed(tensor):
    view = tensor.new_empty(4 + tensor.numel())[4:].view(tensor.shape)
    view.untyped_storage().resize_(0)
    return view


@every_op
@pytest.mark.parametrize("hollow", [Wrapper.around, torchs_zeros, freed], ids=lambda f: f.__name__)
def test_a_slice_without_memory_is_refused(torch_backend, subject, hollow):
    tensors = torch_backend.arrays(*subject.args())
    for index in {0, len(tensors) - 1}:
        with pytest.raises(TypeError, match=r"^\w+ must be a plain dense array"):
            subject(*tensors[:index], hollow(tensors[index]), *tensors[index + 1 :])


@every_op
def test_an_upstream_without_memory_is_zero(torch_backend, subject):
    tensors, leaves = subject.leaves(torch_backend, subject.args())
    torch.stack([subject(*tensors), subject(*tensors)]).sgn().sum().backward()
    assert not any(leaf.grad.any() for leaf in leaves)


@every_op
def test_the_results_of_collectives(torch_backend, subject):
    class Collective(torch.autograd.Function):
        forward = staticmethod(lambda _, x: AsyncCollectiveTensor(torch.stack([x, x]))[1])
        backward = staticmethod(lambda _, upstream: upstream)

    run_and_check(torch_backend, subject, lambda *tensors: subject(*map(Collective.apply, tensors)))


@every_sample
def test_inference_tensors_beside_one_that_requires_grad(torch_backend, subject):
    args = subject.args()
    with torch.inference_mode():
        rest = torch_backend.arrays(*args[1:])
    first = torch_backend.array(args[0]).requires_grad_()
    result = subject(first, *rest)
    with torch.inference_mode():  # as when a teacher reuses its buffer
        for tensor in rest:
            tensor.zero_()
    expected, gradients = subject.expected(args)
    assert_close(result, expected)
    assert_close(torch.autograd.grad(3 * result.sum(), first)[0], 3 * gradients[0])


@every_op
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_types_under_autocast(torch_backend, subject, dtype):
    """Layers take its type, and all else gives float32, as in torch's lists for CUDA."""
    tensors = torch_backend.arrays(*subject.args(dtype=dtype))
    name = subject.entry.op.__name__
    with torch.autocast(torch_backend.device, torch.bfloat16):
        found = subject(*tensors).dtype
        if torch_backend.device == "cuda" and subject.entry.reference is getattr(F, name, None):
            assert found == subject.entry.reference(*tensors, **subject.sample.options).dtype
    is_layer = name in ("linear", "lstm", "gru", "rnn")
    keeps = subject.sample.name == "kernels"  # a user's own decide
    assert found == (torch.bfloat16 if is_layer else dtype if keeps else torch.float32)


def unreduced(subject):
    """The options that give a loss for each position, or None."""
    op = getattr(subject.entry.op, "covers", subject.entry.op)
    if op in (cl.token_log_probs, cl.token_stats, cl.linear_token_stats, cl.cosine_similarity):
        return subject.sample.options
    if "reduction" in inspect.signature(op).parameters and op is not cl.dice_cross_entropy:
        kept = {k: v for k, v in subject.sample.options.items() if k not in ("normalizer", "batch")}
        return kept | {"reduction": "none"}
    return None


@every_sample
def test_a_dropped_loss_has_no_gradient_even_if_it_is_nan(backend, subject):
    if (options := unreduced(subject)) is None:
        pytest.skip("it has no loss for each position")
    args, op, wrt = subject.args(), subject.entry.op, subject.sample.wrt
    upstream = torch.rand(backend.call(op, *args, **options).shape) + 0.5
    upstream[0] = 0
    _, expected = backend.differentiate(op, args, upstream, wrt, **options)
    args[0][0] = torch.nan
    losses, gradients = backend.differentiate(op, args, upstream, wrt, **options)
    assert losses[0].isnan().any()
    assert not gradients[0][0].any()
    for actual, wanted in zip(gradients, expected, strict=True):
        assert torch.equal(actual, wanted)


@every_sample
def test_batched_upstream_gradients(torch_backend, subject):
    args = subject.args(batch=2)
    upstreams = torch.stack([subject.upstream(args) for _ in range(3)])
    tensors, leaves = subject.leaves(torch_backend, args)
    result = subject(*tensors)
    batches = torch.autograd.grad(
        result, leaves, torch_backend.array(upstreams), is_grads_batched=True
    )
    for upstream, *gradients in zip(upstreams, *batches, strict=True):
        subject.check(args, result, gradients, upstream)


@every_op
def test_a_vectorized_jacobian(torch_backend, subject):
    first, *rest = torch_backend.arrays(*subject.args(batch=2))
    looped, vectorized = (
        torch.autograd.functional.jacobian(lambda x: subject(x, *rest), first, vectorize=vectorize)
        for vectorize in (False, True)
    )
    assert vectorized.any()
    assert_close(vectorized, looped)
