"""Every op under torch.compile."""

import gc
import sys
from collections import Counter
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import cupy_losses as cl
from cupy_losses import nn
from cupy_losses.interop.guess import Guess
from cupy_losses.interop.runner import Runner
from cupy_losses.interop.torch import compiled
from tests.backends import TORCH_CPU, TORCH_CUDA, needs_gpu, uses_inductor
from tests.layouts import offset, sliced, transposed
from tests.reference import assert_close

from .table import KINDS, SUBJECTS, every_kind_of_op, every_labelled_sample, every_op, every_sample
from .test_torch_programs import raises_from_backward, run_and_check


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def as_function(subject, **more):
    op, options = subject.entry.op, subject.sample.options | more
    return lambda *tensors: op(*tensors, **options)


@every_sample
def test_fullgraph(torch_backend, subject):
    function = torch.compile(as_function(subject), fullgraph=True, backend="aot_eager")
    for _ in range(2):
        run_and_check(torch_backend, subject, function)


@every_sample
@uses_inductor
def test_dynamic_shapes_compile_once_and_read_as_eager_calls_do(
    torch_backend, subject, monkeypatch
):
    found, backward = [], Runner.backward

    def spy(*args):
        found.append(bool(args[-1].early))
        return backward(*args)

    monkeypatch.setattr(Runner, "backward", spy)
    monkeypatch.setattr(Guess, "next", lambda _: 1.0)
    counter = CompileCounterWithBackend("inductor" if subject in KINDS else "aot_eager")
    function = torch.compile(as_function(subject), fullgraph=True, dynamic=True, backend=counter)
    compilations = set()
    for batch in (13, 17, 70):
        run_and_check(torch_backend, subject, function, subject.args(batch))
        compilations.add(counter.frame_count)
    assert len(compilations) == 1
    run_and_check(torch_backend, subject, subject)
    assert len(set(found)) <= 1


@every_kind_of_op
def test_layouts(torch_backend, subject):
    function = torch.compile(as_function(subject), fullgraph=True, backend="aot_eager")
    for layout in (transposed, sliced, offset):
        run_and_check(torch_backend, subject, function, [layout(arg) for arg in subject.args()])


@every_kind_of_op
@uses_inductor
def test_module_among_other_work(torch_backend, subject):
    module = subject.entry.module().to(torch_backend.device)
    args = subject.module_args(dtype=torch.bfloat16)

    def step(function):
        tensors, leaves = subject.leaves(torch_backend, args)
        result = function(*tensors)
        return result, *torch.autograd.grad(result.sum(), leaves)

    def function(first, *rest):
        with torch.autocast(torch_backend.device, torch.bfloat16):
            return module(first * 2, *rest) / 4

    for actual, expected in zip(
        step(torch.compile(function, fullgraph=True)), step(function), strict=True
    ):
        assert_close(actual, expected)


@every_kind_of_op
@pytest.mark.filterwarnings("error:Dynamo")
def test_a_compiled_step_with_graph_breaks_around_the_op(torch_backend, subject):
    function = as_function(subject)

    @torch.compile(backend="aot_eager")
    def step(tensors):
        torch._dynamo.graph_break()
        result = function(*tensors)
        result.sum().backward()
        again, pullback = cl.vjp(subject.entry.op, *tensors, **subject.sample.options)
        return result, (again, [pullback(1)[i] for i in subject.sample.wrt])

    for _ in range(2):
        args = subject.args()
        tensors, leaves = subject.leaves(torch_backend, args)
        result, without_autograd = step(tensors)
        subject.check(args, result, [leaf.grad for leaf in leaves])
        subject.check(args, *without_autograd)


@every_op
def test_export_with_an_unbounded_batch(torch_backend, subject):
    module = subject.entry.module().to(torch_backend.device)
    example, tensors = (tuple(torch_backend.arrays(*subject.module_args(batch=n))) for n in (5, 9))
    batch, shapes = torch.export.Dim("batch"), torch.export.ShapesCollection()
    for tensor in example[: subject.sample.batched]:
        shapes[tensor] = {0: batch}
    exported = torch.export.export(module, example, dynamic_shapes=shapes).module()
    assert_close(exported(*tensors), module(*tensors))


@every_op
def test_a_batch_whose_size_depends_on_data(torch_backend, subject):
    function, batched = as_function(subject), subject.sample.batched

    def masked(mask, *tensors):
        return function(*(tensor[mask] for tensor in tensors[:batched]), *tensors[batched:])

    def step(function, mask):
        tensors, leaves = subject.leaves(torch_backend, args)
        result = function(torch_backend.array(torch.tensor(mask).bool()), *tensors)
        return result, *torch.autograd.grad(result.sum(), leaves)

    args = subject.args()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        whole = torch.compile(masked, fullgraph=True, backend="aot_eager")
        for mask in ([1, 1, 0, 1, 0], [1, 0, 0, 0, 0]):
            for actual, expected in zip(step(whole, mask), step(masked, mask), strict=True):
                assert_close(actual, expected)


def test_every_op_and_module_can_be_passed_straight_to_compile(torch_backend):
    """Dynamo allows eight compilations of one code object."""
    for subject in {each.entry.op: each for each in SUBJECTS}.values():
        if not hasattr(subject.entry.op, "covers"):
            function = torch.compile(subject.entry.op, fullgraph=True, backend="eager")
            run_and_check(torch_backend, subject, partial(function, **subject.sample.options))
    codes = [getattr(nn, name).forward.__code__ for name in nn.__all__ if name != "FusedForward"]
    assert max(Counter(map(id, codes)).values()) <= 3  # the recurrent layers'


@every_sample
def test_opcheck(torch_backend, subject):
    tensors, _ = subject.leaves(torch_backend, subject.args())
    calls, operators = [], compiled.operators

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "cupy_losses":
                calls.append((operator, args))
            return operator(*args, **kwargs or {})

    with Spy():
        subject(*tensors).sum().backward()
    assert [call[0] for call in calls] == [operators.forward.default, operators.backward.default]
    checks = [(operators.call.default, calls[0][1][:2])]
    checks += [
        (operator, tree_map_only(torch.Tensor, torch.detach, args)) for operator, args in calls
    ]
    for operator, args in checks:
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


@every_labelled_sample
def test_a_bad_label_raises(torch_backend, subject):
    function = torch.compile(as_function(subject), fullgraph=True, backend="aot_eager")
    args = subject.spoil(subject.args())
    with pytest.raises(IndexError, match="is 1000000"):
        function(*subject.leaves(torch_backend, args)[0])
    run_and_check(torch_backend, subject, function)


@every_labelled_sample
def test_a_busy_stream_leaves_a_bad_label_to_backward(torch_backend, subject):
    function = torch.compile(as_function(subject), fullgraph=True, backend="aot_eager")
    raises_from_backward(torch_backend, subject, function)


@every_op
def test_eager_calls_keep_the_cheap_path(torch_backend, subject, monkeypatch):
    monkeypatch.delattr(compiled, "apply")
    run_and_check(torch_backend, subject, subject)


@needs_gpu
@every_kind_of_op
def test_reduce_overhead(subject):
    counters = torch._dynamo.utils.counters["inductor"]
    counters.clear()
    function = torch.compile(as_function(subject), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # warms up, records, and replays twice
        torch.compiler.cudagraph_mark_step_begin()
        run_and_check(TORCH_CUDA, subject, function)
    assert not counters["cudagraph_skips"]

    if subject.sample.labels is not None:
        args = subject.spoil(subject.args())
        torch.compiler.cudagraph_mark_step_begin()
        tensors, _ = subject.leaves(TORCH_CUDA, args)
        with pytest.raises(IndexError, match="is 1000000"):
            [function(*tensors).sum().backward() for _ in range(2)]


@every_kind_of_op
@uses_inductor
def test_inference(torch_backend, subject):
    args = subject.args()
    with torch.inference_mode():
        result = torch.compile(as_function(subject), fullgraph=True)(*torch_backend.arrays(*args))
    assert_close(result, subject.expected(args)[0])


@every_kind_of_op
def test_compiling_while_modules_are_being_imported(subject, monkeypatch):
    """Another thread, or a finaliser, may import at any moment. Dynamo walks each dict that traced
    code reads, and fails if that changes under it, so such code must keep out of `sys.modules`."""
    function = as_function(subject)
    run_and_check(TORCH_CPU, subject, torch.compile(function, fullgraph=True, backend="eager"))
    torch.compiler.reset()

    def import_something(*_):
        monkeypatch.setitem(sys.modules, f"imported_meanwhile_{len(sys.modules)}", sys)

    gc.callbacks.append(import_something)
    try:
        run_and_check(TORCH_CPU, subject, torch.compile(function, fullgraph=True, backend="eager"))
    finally:
        gc.callbacks.remove(import_something)
