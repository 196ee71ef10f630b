"""The behaviour that every op keeps, on every backend. Outputs start as NaN: see ../conftest.py."""

import contextlib
import gc
import itertools
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import pairwise

import pytest
import torch

import cupy_losses as cl
from cupy_losses.custom import kernel
from cupy_losses.interop import prepare
from cupy_losses.interop.context import Context
from cupy_losses.kernels_cu.runtime import device
from tests.layouts import LAYOUTS, contiguous
from tests.reference import FLOATS, assert_close, assert_same_bits

from .table import every_labelled_sample, every_op, every_sample


@every_sample
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_dtype(backend, subject, dtype):
    args = subject.args(dtype=dtype)
    upstream = subject.upstream(args)
    subject.check(args, *subject.differentiate(backend, args, upstream), upstream)


@every_sample
@pytest.mark.parametrize("layout", LAYOUTS[1:], ids=lambda layout: layout.__name__)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("others", ["alike", "contiguous"])
def test_every_layout(backend, subject, layout, dtype, others):
    first, *rest = subject.args(dtype=dtype)
    args = [layout(first), *map(layout if others == "alike" else contiguous, rest)]
    upstream = layout(subject.upstream(args))
    subject.check(args, *subject.differentiate(backend, args, upstream), upstream)


@every_sample
def test_empty_batch(backend, subject):
    args = subject.args(batch=0)
    subject.check(args, *subject.differentiate(backend, args))


@every_sample
def test_nan_propagates(backend, subject):
    args = subject.args()
    args[0].view(-1)[0] = torch.nan
    result, gradients = subject.differentiate(backend, args)
    expected, expected_gradients = subject.expected(args)
    assert torch.equal(result.isnan(), expected.isnan())
    assert result.isnan().any()
    for actual, wanted in zip(gradients, expected_gradients, strict=True):
        assert actual[wanted.isnan()].isnan().all()


@every_sample
def test_inputs_are_untouched_and_bits_repeat(backend, subject):
    args = subject.args()
    upstream = subject.upstream(args)
    *arrays, up = backend.arrays(*args, upstream)
    runs = []
    for _ in range(3):
        result, pullback = backend.vjp(
            subject.entry.op, arrays, subject.sample.wrt, **subject.sample.options
        )
        runs += [[backend.tensor(a) for a in (result, *pullback(up))] for _ in range(2)]
    for run in runs[1:]:
        for first, again in zip(runs[0], run, strict=True):
            assert_same_bits(first, again)
    for before, after in zip((*args, upstream), (*arrays, up), strict=True):
        assert_same_bits(before, backend.tensor(after))


@pytest.fixture
def recycle(monkeypatch):
    """After each call of it, allocations get the same blocks again."""
    memory, taken, allocator = {}, Counter(), Context.allocator

    def recycling(self, spec):
        def new():
            taken[spec] += 1
            return memory.setdefault((spec, taken[spec]), allocator(self, spec)())[...]

        return new

    prepare._runner.cache_clear()
    monkeypatch.setattr(Context, "allocator", recycling)
    yield taken.clear
    prepare._runner.cache_clear()


@every_sample
def test_new_data_at_the_same_addresses(backend, subject, recycle):
    """As in a training loop, where launches are repeated without their plan."""
    args = subject.args()
    *arrays, up = targets = backend.arrays(*args, subject.upstream(args))
    for _ in range(4):
        recycle()
        args = subject.args()
        upstream = subject.upstream(args)
        for target, source in zip(targets, backend.arrays(*args, upstream), strict=True):
            target[...] = source
        result, pullback = cl.vjp(subject.entry.op, *arrays, **subject.sample.options)
        gradients = pullback(up)
        chosen = [backend.tensor(gradients[i]) for i in subject.sample.wrt]
        subject.check(args, backend.tensor(result), chosen, upstream)


def test_a_launch_that_is_kept_ready_tells_the_zeros_apart(backend, recycle):
    op = cl.pointwise_loss("x / z", inputs=["x"], params={"z": 1.0})
    x, found = backend.array(torch.ones(1)), []
    for z in (0.0, -0.0, 2.0, 0.0):
        recycle()
        found.append(backend.tensor(op(x, z=z, reduction="none")).item())
    assert found == [torch.inf, -torch.inf, 0.5, torch.inf]


@every_sample
def test_gradcheck(torch_backend, subject):
    tensors, _ = subject.leaves(torch_backend, subject.args(2, torch.float64))
    assert torch.autograd.gradcheck(subject, tensors, fast_mode=tensors[0].numel() > 200)


@every_sample
def test_a_gradient_penalty_is_right_or_refused(torch_backend, subject):
    def penalised(op, tensors, leaves):
        loss = op(*tensors).sum()
        gradients = torch.autograd.grad(loss, leaves, create_graph=True)
        return torch.autograd.grad(loss + sum(g.square().sum() for g in gradients), leaves)

    def exact(*tensors):
        doubles = (t.double() if t.is_floating_point() else t for t in tensors)
        return subject.entry.reference(*doubles, **subject.sample.options)

    args = subject.args()
    try:
        outcome = penalised(subject, *subject.leaves(torch_backend, args))
    except RuntimeError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert "no second derivative" in outcome
        return
    for actual, expected in zip(
        outcome, penalised(exact, *subject.leaves(torch_backend, args)), strict=True
    ):
        assert_close(actual, expected)


@every_labelled_sample
def test_a_bad_label(backend, subject):
    args = subject.args()
    bad = subject.spoil(args)
    with pytest.raises(IndexError, match=r"\w+\[0.*\] is 1000000, out of range for \d+ classes"):
        subject.differentiate(backend, bad)
    subject.check(args, *subject.differentiate(backend, args))

    result, gradients = subject.differentiate(backend, bad, check="deferred")
    assert result.flatten()[0].isnan()
    assert gradients[0].flatten()[0] == 0
    assert gradients[0].isfinite().all()
    with pytest.raises(IndexError, match="is 1000000"):
        subject.differentiate(backend, args)
    subject.check(args, *subject.differentiate(backend, args))


@every_op
def test_every_launch_is_validated(backend, subject, monkeypatch):
    """Each kernel of forward and backward in turn is refused, and then none is."""
    compiled, validated, args = [], [], subject.args()
    compile, validate = type(backend.kernel_device).compile, device.validate_launch

    def refusing(name, *rest):
        if name not in validated:
            validated.append(name)
            raise cl.LaunchConfigError(name)
        validate(name, *rest)

    def noting(self, source, name, *rest, **more):
        compiled.append(name.partition("<")[0])
        return compile(self, source, name, *rest, **more)

    for cache in (prepare._runner, backend.kernel_device.kernel, kernel._compile):
        cache.cache_clear()
    monkeypatch.setattr(type(backend.kernel_device), "compile", noting)
    for module in (device, kernel):
        monkeypatch.setattr(module, "validate_launch", refusing)
    for tries in itertools.count():
        assert tries == len(validated)
        with contextlib.suppress(cl.LaunchConfigError):
            subject.check(args, *subject.differentiate(backend, args))
            break
    assert validated
    assert set(validated) == set(compiled)


@every_sample
def test_launches_fit_a_lesser_device(backend, subject):
    args = subject.args(batch=40)
    lesser = {"max_threads_per_block": 64, "shared_per_block": 16384, "max_cluster": 1}
    with backend.limited(**lesser, max_grid=(8, 1, 1)):
        subject.check(args, *subject.differentiate(backend, args))


@every_sample
def test_several_threads_at_once(backend, subject):
    jobs = [subject.args(batch=2 + job % 3) for job in range(24)]
    upstreams = [subject.upstream(args) for args in jobs]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda *job: subject.differentiate(backend, *job), jobs, upstreams)
    for args, upstream, result in zip(jobs, upstreams, results, strict=True):
        subject.check(args, *result, upstream)


@every_labelled_sample
def test_each_thread_gets_its_own_errors(backend, subject):
    args = subject.args()

    def outcome(job):
        mine = subject.spoil(args, 10**6 + job if job % 2 else 0)
        try:
            subject.differentiate(backend, mine)
        except IndexError as error:
            return str(error)
        return "fine"

    with ThreadPoolExecutor(4) as pool:
        for job, text in enumerate(pool.map(outcome, range(40))):
            assert (f"is {10**6 + job}," if job % 2 else "fine") in text


@every_op
def test_changing_shapes_leak_nothing(backend, subject, monkeypatch):
    """More shapes than the cache of plans holds, so that it is full before the measurement."""
    monkeypatch.setattr(prepare, "_runner", lru_cache(8)(prepare._runner.__wrapped__))
    shapes, steps = 12, 36
    whole, batched = backend.arrays(*subject.args(batch=shapes + 1)), subject.sample.batched

    def run(steps):
        for step in range(steps):
            args = [a[: 1 + step % shapes] for a in whole[:batched]] + whole[batched:]
            wrt = subject.sample.wrt[:1]
            result, pullback = backend.vjp(subject.entry.op, args, wrt, **subject.sample.options)
            pullback(result)
        gc.collect()
        sys._clear_type_cache()  # which holds on to the names of attributes
        return backend.device_bytes(), sys.getallocatedblocks()

    gc.collect()
    gc.freeze()  # or each collection would walk all that earlier tests have loaded
    # A leak grows in every round. Whatever earlier tests left behind moves the figures only once.
    rounds = [run(shapes), *(run(steps) for _ in range(3))]
    device, blocks = (min(b - a for a, b in pairwise(each)) for each in zip(*rounds, strict=True))
    assert device <= 0
    assert blocks < steps / 2
