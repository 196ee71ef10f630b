"""Every op with what only a GPU has: streams, graphs, and memory that runs out."""

import gc
import time
from contextlib import contextmanager

import pytest
import torch

import cupy_losses as cl
from cupy_losses.interop import prepare
from cupy_losses.interop.torch.backend import TorchBackend
from tests.backends import CUPY, HAS_GPU, TORCH_CUDA, needs_gpu
from tests.recurrent_cases import RecurrentCase
from tests.reference import assert_close, assert_same_bits

from .table import every_labelled_sample, every_op, every_sample

if HAS_GPU:
    import cupy

    from cupy_losses.interop.arrays.cupy_backend import CupyBackend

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
    has_check = subject.sample.labels is not None or subject.entry.op is cl.focal_loss
    has_check |= "check" in subject.entry.as_captured
    options = {"check": "deferred"} if has_check else {}
    for _ in range(2):
        differentiate(gpu_backend, subject, arrays, up, **options)
    torch.cuda._sleep(10 * BUSY_CYCLES)
    asleep = torch.cuda.Event()
    asleep.record()
    differentiate(gpu_backend, subject, arrays, up, **options)
    assert not asleep.query()
    torch.cuda.synchronize()


class TwoGpus:
    """Both libraries' idea of the current device, as if the real GPU, 0, had a neighbour.

    Leaving a GPU for one without a context, torch only notes the wish, and leaves the driver's
    current device as it is. That is the state of a script that never calls `set_device`.
    """

    def __init__(self, monkeypatch, driver):
        self.driver, self.torchs_wish, self.uses = driver, 1, []
        gpus = self

        class TorchDevice:
            def __init__(self, index):
                self.index = index

            def __enter__(self):
                self.previous = gpus.torchs()
                gpus.driver, gpus.torchs_wish = self.index, None

            def __exit__(self, *_):
                gpus.torchs_wish = self.previous if self.previous != gpus.driver else None

        @contextmanager
        def cupy_device():
            previous, self.driver = self.driver, 0
            yield
            self.driver = previous

        def watched(allocator, current):
            def method(*args):
                allocate = allocator(*args)
                return lambda: (self.uses.append((current(), self.driver)), allocate())[1]

            return method

        fake_torch = {"device": TorchDevice, "device_count": lambda: 2}
        for name, fake in fake_torch.items():
            monkeypatch.setattr(torch.cuda, name, fake)
        monkeypatch.setattr(torch._C, "_cuda_getDevice", self.torchs)
        monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: self.driver)
        monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", lambda: 2)
        monkeypatch.setattr(CUPY.kernel_device, "made_current", cupy_device)
        for kind, current in ((TorchBackend, self.torchs), (CupyBackend, lambda: self.driver)):
            monkeypatch.setattr(kind, "allocator", watched(kind.allocator, current))

    def torchs(self):
        return self.driver if self.torchs_wish is None else self.torchs_wish


@on_gpu
@every_op
@pytest.mark.parametrize("driver", [0, 1], ids=["the driver is there", "neither is"])
def test_inputs_on_a_device_that_is_not_current(gpu_backend, subject, driver, monkeypatch, request):
    args = subject.args()
    *arrays, up = gpu_backend.arrays(*args, upstream := subject.upstream(args))
    differentiate(gpu_backend, subject, arrays, up)
    prepare._runner.cache_clear()
    request.addfinalizer(prepare._runner.cache_clear)
    with monkeypatch.context() as patch:
        gpus = TwoGpus(patch, driver)
        result, gradients = differentiate(gpu_backend, subject, arrays, up)
        assert set(gpus.uses) == {(0, 0)}
        assert gpus.torchs() == 1
    subject.check(args, gpu_backend.tensor(result), map(gpu_backend.tensor, gradients), upstream)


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


def overwritten_by_a_graph(call):
    """Whether a replay touches arrays made after the capture, which has kept nothing. Also checks
    that the memory comes back with the graph's end."""
    pool = cupy.cuda.MemoryPool()
    call()  # warms up
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
        stream.begin_capture()
        call()
        graph = stream.end_capture()
        bystanders = [cupy.full(512, 7, "uint8") for _ in range(pool.free_bytes() // 512)]
        graph.launch()
        stream.synchronize()
        is_overwritten = any((array.get() != 7).any() for array in bystanders)
        del bystanders
        assert pool.used_bytes()
        del graph
        for _ in range(500):  # the driver and a thread of ours take a moment
            if not pool.used_bytes():
                return is_overwritten
            stream.synchronize()
            time.sleep(0.01)
    pytest.fail("the graph's memory outlives it")


@every_sample
def test_a_cupy_graph_owns_its_memory(subject):
    if subject.entry.op is cl.linear:
        pytest.skip("CuPy's products cannot be captured")
    arrays = CUPY.arrays(*subject.args(batch=64))
    if subject.entry.op.__name__ in ("lstm", "gru", "rnn"):  # whose wrappers here use CuPy
        case = RecurrentCase(
            {"rnn": "tanh"}.get(name := subject.entry.op.__name__, name), options={"num_layers": 2}
        )
        (input, params, _), _ = case.arguments()
        arrays = CUPY.array(input), {key: CUPY.array(value) for key, value in params.items()}
        assert not overwritten_by_a_graph(
            lambda: cl.vjp(subject.entry.op.covers, *arrays)[1]((1, None))
        )
        return
    op, options = subject.entry.op, subject.sample.options
    op = getattr(op, "stacks", op)
    assert not overwritten_by_a_graph(lambda: cl.vjp(op, *arrays, **options)[1](2))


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
