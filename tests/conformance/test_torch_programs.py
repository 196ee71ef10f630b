"""Every op in the things that torch programs do, on the CPU and on the GPU."""

import copy
import pickle
import weakref
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from tests.reference import assert_close, assert_same_bits

from .table import every_labelled_sample, every_op, every_sample


def run_and_check(backend, subject, function, args=None):
    args = args or subject.args()
    upstream = subject.upstream(args)
    tensors, leaves = subject.leaves(backend, args)
    result = function(*tensors)
    if leaves:
        result.backward(backend.array(upstream))
    subject.check(args, result, [leaf.grad for leaf in leaves], upstream)


@every_sample
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd(torch_backend, subject, mode):
    args = subject.args()
    tensors, _ = subject.leaves(torch_backend, args)
    with mode():
        results = subject(*tensors), subject(*(t.clone() for t in tensors))
    for result in results:
        assert not result.requires_grad
        assert_close(result, subject.expected(args)[0])
    run_and_check(torch_backend, subject, subject, args)


def raises_from_backward(backend, subject, function):
    run_and_check(backend, subject, function)
    tensors, leaves = subject.leaves(backend, subject.spoil(subject.args()))
    with backend.busy() as stream:
        result = function(*tensors)
        assert not stream.is_drained
        with pytest.raises(IndexError, match="is 1000000"):
            result.sum().backward()
    assert result.flatten()[0].isnan()
    assert leaves[0].grad.flatten()[0] == 0
    assert leaves[0].grad.isfinite().all()
    run_and_check(backend, subject, function)


@every_labelled_sample
def test_a_busy_stream_leaves_a_bad_label_to_backward(torch_backend, subject):
    raises_from_backward(torch_backend, subject, subject)


@every_sample
def test_the_result_can_be_changed_in_place(torch_backend, subject):
    args = subject.args()
    tensors, leaves = subject.leaves(torch_backend, args)
    result = subject(*tensors)
    result /= 4
    result.sum().backward()
    subject.check(args, 4 * result, [4 * leaf.grad for leaf in leaves])


@every_sample
def test_retain_graph_accumulates(torch_backend, subject):
    args = subject.args()
    tensors, leaves = subject.leaves(torch_backend, args)
    result = subject(*tensors)
    result.sum().backward(retain_graph=True)
    result.sum().backward()
    subject.check(args, result, [leaf.grad / 2 for leaf in leaves])
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        result.sum().backward()


@every_sample
def test_changing_a_saved_input_raises(torch_backend, subject):
    for changed in range(len(subject.args())):
        tensors = [t.clone() for t in subject.leaves(torch_backend, subject.args())[0]]
        result = subject(*tensors)
        tensors[changed].mul_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


@every_sample
def test_backward_frees_the_inputs(torch_backend, subject):
    first, *rest = subject.leaves(torch_backend, subject.args())[0]
    first = first * 1
    result, memory = subject(first, *rest), weakref.ref(first.untyped_storage())
    del first
    result.sum().backward()
    assert memory() is None


@every_sample
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(torch_backend, subject, reentrant):
    def function(*tensors):
        return checkpoint(lambda x, *rest: subject(x * 1, *rest), *tensors, use_reentrant=reentrant)

    run_and_check(torch_backend, subject, function)


@every_sample
def test_saved_tensors_that_come_back_in_another_layout(torch_backend, subject):
    def function(*tensors):
        def repack(t):
            return t.detach().mT.contiguous().mT if t.ndim > 1 else t.detach()

        with torch.autograd.graph.saved_tensors_hooks(repack, lambda t: t):
            return subject(*tensors)

    run_and_check(torch_backend, subject, function)


@every_sample
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_reads_half_inputs_as_they_are(torch_backend, subject, dtype):
    args, saved = subject.args(dtype=dtype), []

    def function(*tensors):
        with torch.autocast(torch_backend.device, dtype):
            result = subject(*tensors)
        saved.extend(t for t in result.grad_fn.saved_tensors if t is not None)
        assert any(t.data_ptr() == tensors[0].data_ptr() for t in saved)
        return result.to(subject.result_dtype(args))

    run_and_check(torch_backend, subject, function, args)


@every_op
def test_grad_scaler(torch_backend, subject):
    args = subject.args(dtype=torch.float16)
    first, *rest = torch_backend.arrays(*args)
    parameter = torch.nn.Parameter(first.float())
    optimizer = torch.optim.SGD([parameter], lr=0)
    scaler = torch.amp.GradScaler(torch_backend.device, init_scale=2.0**26)
    for _ in range(14):  # the first scales overflow float16, and the scaler backs off
        optimizer.zero_grad()
        scaler.scale(subject(parameter.half(), *rest)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert 2**12 <= scaler.get_scale() < 2**26
    assert_close(parameter.grad, subject.expected(args)[1][0], max(1e-3, subject.tolerance(args)))


def summed(subject, *tensors):
    result = subject(*tensors)
    return result.sum(), result


@every_sample
def test_torch_func_grad(torch_backend, subject):
    args = subject.args()
    gradients, result = torch.func.grad(partial(summed, subject), subject.sample.wrt, has_aux=True)(
        *torch_backend.arrays(*args)
    )
    subject.check(args, result, gradients)


@every_op
def test_per_sample_gradients_with_vmap(torch_backend, subject):
    each = [subject.args() for _ in range(3)]
    stacked = torch_backend.arrays(*map(torch.stack, zip(*each, strict=True)))
    gradient_of = torch.func.grad(partial(summed, subject), subject.sample.wrt, has_aux=True)
    gradients, results = torch.vmap(gradient_of)(*stacked)
    for i, args in enumerate(each):
        subject.check(args, results[i], [gradient[i] for gradient in gradients])


@every_op
def test_derivatives_that_are_not_implemented_are_refused(torch_backend, subject):
    first, *rest = torch_backend.arrays(*subject.args())
    gradient_of = torch.func.grad(partial(summed, subject), has_aux=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.func.grad(lambda x: gradient_of(x, *rest)[0].square().sum())(first)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        subject(forward_ad.make_dual(first, first), *rest)


@every_sample
def test_tracers_see_the_op(torch_backend, subject):
    traced = make_fx(lambda tensors: subject(*tensors))(torch_backend.arrays(*subject.args()))
    args = subject.args()
    assert_close(traced(torch_backend.arrays(*args)), subject.expected(args)[0])


@every_op
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_torchscript_traces_the_op(torch_backend, subject):
    example, args = tuple(torch_backend.arrays(*subject.args())), subject.args()
    traced = torch.jit.trace(lambda *tensors: subject(*tensors), example)
    assert_close(traced(*torch_backend.arrays(*args)), subject.expected(args)[0])


@every_op
def test_modules_pickle_copy_and_move(torch_backend, subject):
    module, args = subject.entry.module(), subject.module_args(dtype=torch.float64)
    expected = copy.deepcopy(module).double()(*args)
    tensors = torch_backend.arrays(*args)
    moved = module.to(torch_backend.device, torch.float64)
    assert_close(moved(*tensors), expected)
    for twin in (pickle.loads(pickle.dumps(moved)), copy.deepcopy(moved)):
        assert_same_bits(twin(*tensors), moved(*tensors))
