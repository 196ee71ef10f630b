"""Every op with what only a GPU has: streams, graphs, and memory that runs out."""

import gc

import pytest
import torch

import cupy_losses as cl

from ..backends import CUPY, HAS_GPU, TORCH_CUDA, needs_gpu
from ..reference import assert_close, assert_same_bits
from .table import every_labelled_sample, every_op, every_sample

if HAS_GPU:
    import cupy

pytestmark = needs_gpu
on_gpu = pytest.mark.parametrize("gpu_backend", [CUPY, TORCH_CUDA], ids=lambda b: b.name)

BUSY_CYCLES = 50_000_000


def differentiate(backend, subject, arrays, upstream, **options):
    options |= subject.sample.options
    result, pullback = backend.vjp(subject.entry.op, arrays, subject.sample.wrt, **options)
    return result, pullback(upstream)


@on_gpu
@every_sample
def test_inputs_made_on_a_busy_side_stream(gpu_backend, subject):
    args = subject.args()
    upstream = subject.upstream(args)
    subject.differentiate(gpu_backend, args)  # compiles, which would outlast the busy spell
    sources = gpu_backend.arrays(*args, upstream)
    *arrays, up = targets = [source * 0 for source in sources]
    for source, target in zip(sources, targets, strict=True):
        target += source * 0
    torch.cuda.synchronize()
    side = torch.cuda.Stream()
    # Only the caller's own library is on the side stream.
    with cupy.cuda.Stream.from_external(side) if gpu_backend is CUPY else torch.cuda.stream(side):
        with torch.cuda.stream(side):
            torch.cuda._sleep(BUSY_CYCLES)
        for source, target in zip(sources, targets, strict=True):
            target += source
        result, gradients = differentiate(gpu_backend, subject, arrays, up)
    side.synchronize()
    subject.check(args, gpu_backend.tensor(result), map(gpu_backend.tensor, gradients), upstream)


@on_gpu
@every_sample
def test_only_the_label_check_waits(gpu_backend, subject):
    args = subject.args()
    *arrays, up = gpu_backend.arrays(*args, subject.upstream(args))
    options = {} if subject.sample.labels is None else {"check": "deferred"}
    for _ in range(2):
        differentiate(gpu_backend, subject, arrays, up, **options)
    torch.cuda._sleep(10 * BUSY_CYCLES)
    asleep = torch.cuda.Event()
    asleep.record()
    differentiate(gpu_backend, subject, arrays, up, **options)
    assert not asleep.query()
    torch.cuda.synchronize()


@on_gpu
@every_op
def test_inputs_on_a_device_that_is_not_current(gpu_backend, subject, monkeypatch):
    """With one GPU, this makes the op believe that another is current."""
    args, device = subject.args(), gpu_backend.kernel_device
    subject.differentiate(gpu_backend, args)
    depth, entered = [], []

    class Switch:
        def __enter__(self):
            depth.append(1)
            entered.append(1)

        def __exit__(self, *_):
            depth.pop()

    monkeypatch.setattr(device, "current_index", lambda: 0 if depth else 1)
    monkeypatch.setattr(device, "made_current", Switch)
    subject.check(args, *subject.differentiate(gpu_backend, args))
    assert len(entered) >= 2  # in forward and in backward
    assert not depth


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_op
def test_inputs_on_a_second_gpu(subject):
    args = subject.args()
    tensors = [arg.to("cuda:1") for arg in args]
    leaves = [tensors[i].requires_grad_() for i in subject.sample.wrt]
    result = subject(*tensors)
    subject.check(args, result, torch.autograd.grad(result.sum(), leaves))
    assert torch.cuda.current_device() == 0


@every_sample
def test_a_whole_training_step_in_a_torch_graph(subject):
    """The graph's parameter shifts the first input, and follows an eager twin's bit for bit."""

    def trainer(**options):
        shift = torch.zeros((), device="cuda", requires_grad=True)
        optimizer = torch.optim.SGD([shift], lr=1e-4)

        def step(first, *rest):
            optimizer.zero_grad()
            result = subject(first + shift * first.cos(), *rest, **options)
            (result.sum() / 4).backward()
            optimizer.step()
            return result.detach()

        return shift, step

    (shift, step), (eager_shift, eager_step) = trainer(), trainer(**subject.entry.as_captured)
    static = TORCH_CUDA.arrays(*subject.args(batch=64))
    trainer()[1](*static)  # warms up
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step(*static)

    def replay(args):
        for tensor, arg in zip(static, args, strict=True):
            tensor.copy_(arg)
        graph.replay()

    for _ in range(3):  # each with another count of ignored labels
        replay(subject.args(batch=64))
        assert_same_bits(result, eager_step(*static))
        assert_same_bits(shift, eager_shift)
    assert shift != 0

    if subject.sample.labels is not None:
        replay(subject.spoil(subject.args(batch=64)))
        assert result.isnan().any()
        assert shift.isfinite()
        with pytest.raises(IndexError, match="is 1000000"):
            eager_step(*static)
        replay(subject.args(batch=64))
        assert result.isfinite().all()


@every_op
def test_a_backward_graph_replayed_with_other_upstream_values(subject):
    args = subject.args()
    tensors, _ = subject.leaves(TORCH_CUDA, args)
    gc.collect()  # or an earlier test's graphs may be destroyed during the capture, which ends it
    graphed = torch.cuda.make_graphed_callables(lambda *t: subject(*t), tuple(tensors))
    tensors, leaves = subject.leaves(TORCH_CUDA, args)
    result = graphed(*tensors)
    for value in (1.0, 3.0, 1.0):
        upstream = torch.full(result.shape, value)
        gradients = torch.autograd.grad(result, leaves, upstream.cuda(), retain_graph=True)
        subject.check(args, result, gradients, upstream)


@every_op
def test_value_and_grad_in_a_cupy_graph(subject):
    function = cl.value_and_grad(subject.entry.op, subject.sample.wrt)
    static = CUPY.arrays(*subject.args(batch=64))
    function(*static, **subject.sample.options)  # warms up
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        result, gradients = function(*static, **subject.sample.options)
        graph = stream.end_capture()
        gc.collect()
        # These would take any memory that the captured call had given back to the pool.
        bystanders = [cupy.full(size, 7, "uint8") for size in (1, 600, 2000, 5000) * 8]

        def replay(args):
            for array, fresh in zip(static, CUPY.arrays(*args), strict=True):
                array[...] = fresh
            graph.launch()
            stream.synchronize()

        for _ in range(3):
            replay(args := subject.args(batch=64))
            subject.check(args, CUPY.tensor(result), map(CUPY.tensor, gradients))
        assert all((array == 7).all() for array in bystanders)

        if subject.sample.labels is not None:
            replay(subject.spoil(subject.args(batch=64)))
            assert cupy.isnan(result)
            assert not gradients[0].any()
            with pytest.raises(IndexError, match="is 1000000"):
                cl.raise_pending_errors()


@every_labelled_sample
def test_a_deferred_error_is_not_raised_before_its_kernel_has_run(subject):
    good, bad = (
        TORCH_CUDA.arrays(*args) for args in (subject.args(), subject.spoil(subject.args()))
    )
    subject(*good, check="deferred")
    torch.cuda._sleep(10 * BUSY_CYCLES)
    subject(*bad, check="deferred")
    result = subject(*good, check="deferred")
    with pytest.raises(IndexError, match="is 1000000"):
        cl.raise_pending_errors()
    assert result.isfinite().all()


@every_op
def test_torchs_allocator_is_the_only_one(subject):
    """So no second pool runs dry while torch's cache holds nearly all memory."""
    tensors, leaves = subject.leaves(TORCH_CUDA, subject.args(batch=1000))

    def refuse(size):
        raise MemoryError

    previous = cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(refuse)
    try:
        gradients = torch.autograd.grad(subject(*tensors).sum(), leaves)
    finally:
        cupy.cuda.set_allocator(previous)
    assert_close(gradients[0], subject.expected([t.detach().cpu() for t in tensors])[1][0])


@on_gpu
@every_op
def test_the_call_after_running_out_of_memory(gpu_backend, subject):
    small = subject.args(batch=1)
    batched = subject.sample.batched
    huge = [arg.expand(2**36, *arg.shape[1:]) for arg in small[:batched]] + small[batched:]
    with pytest.raises((torch.OutOfMemoryError, cupy.cuda.memory.OutOfMemoryError)):
        cl.vjp(subject.entry.op, *gpu_backend.arrays(*huge), **subject.sample.options)[1](1)
    args = subject.args()
    subject.check(args, *subject.differentiate(gpu_backend, args))
