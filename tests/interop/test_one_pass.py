"""The gradient that forward writes ahead for a guessed upstream value, and writing in place."""

import weakref
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import cupy_losses as cl
from cupy_losses.interop import guess, prepare
from cupy_losses.interop.runner import Runner
from cupy_losses.kernels_cu.runtime.device import Launch
from tests import reference
from tests.backends import uses_inductor
from tests.reference import assert_close, assert_same_bits


@pytest.fixture
def guesses(monkeypatch):
    """For each forward call, the upstream value that it wrote a gradient for, or None."""
    prepare._runner.cache_clear()
    guess.guess_for.cache_clear()
    seen, forward = [], Runner.forward

    def spy(*args):
        _, _, memo = outcome = forward(*args)
        seen.append(memo.assumed)
        return outcome

    monkeypatch.setattr(Runner, "forward", spy)
    return seen


def sample(rows=4):
    return torch.randn(rows, 7), torch.randint(7, (rows,))


def train(backend, upstreams):
    for step, upstream in enumerate(map(torch.tensor, upstreams)):
        args = sample(rows=2 + step)
        _, [gradient] = backend.differentiate(cl.cross_entropy, args, upstream)
        assert_close(
            gradient, reference.differentiate(reference.cross_entropy, args, upstream)[1][0]
        )


def test_a_steady_upstream_is_learnt_across_batch_sizes(backend, guesses):
    train(backend, [0.125] * 3 + [65536.0] * 3)
    assert guesses == [1, 0.125, 0.125, 0.125, 65536, 65536]


def test_guessing_stops_while_the_upstream_changes(backend, guesses):
    train(backend, [2.0, 3.0, 4.0, 5.0, 5.0, 5.0])
    assert guesses == [1, 2, None, None, None, 5]


def test_odd_upstream_values(backend, guesses):
    train(backend, [0.0, 0.0, -1.0, float("nan"), -1.0, -1.0, 1.0])
    assert guesses[-1] == -1


def test_nothing_is_written_where_no_gradient_is_wanted(torch_backend, guesses):
    logits, labels = torch_backend.arrays(*sample())
    cl.cross_entropy(logits, labels)
    with torch.no_grad():
        cl.cross_entropy(logits.requires_grad_(), labels)
    cl.cross_entropy(logits, labels, reduction="none")
    cl.cross_entropy(logits, labels, inplace_backward=True)
    checkpoint(cl.cross_entropy, logits, labels, use_reentrant=False)
    assert guesses == [None] * 5


def test_compiled_code_guesses_too_but_not_in_a_checkpoint(torch_backend, guesses):
    def halved(logits, labels):
        return cl.cross_entropy(logits, labels) / 2

    def checkpointed(function):
        return lambda *tensors: checkpoint(function, *tensors, use_reentrant=False)

    def guesses_of(function):
        torch.compiler.reset()
        guesses.clear()
        for _ in range(2):
            logits, labels = torch_backend.arrays(*(args := sample()))
            loss = function(logits.requires_grad_(), labels)
            _, [expected] = reference.differentiate(reference.cross_entropy, args)
            for _ in range(2):
                assert_close(torch.autograd.grad(loss, logits, retain_graph=True)[0], expected / 2)
        return set(guesses)

    compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")
    assert guesses_of(compiled(halved)) == {1, 0.5}
    assert guesses_of(compiled(checkpointed(halved))) == {None}
    assert guesses_of(checkpointed(compiled(halved))) == {None}


@uses_inductor
def test_a_compiled_forward_frees_its_gradient_with_its_graph(torch_backend, guesses, monkeypatch):
    written, forward = [], Runner.forward

    def spy(*args):
        _, _, memo = outcome = forward(*args)
        written.append(weakref.ref(memo.early[0]))
        return outcome

    torch.compiler.reset()
    monkeypatch.setattr(Runner, "forward", spy)
    logits, labels = torch_backend.arrays(*sample())
    loss = torch.compile(cl.cross_entropy, fullgraph=True)(logits.requires_grad_(), labels)
    assert written[0]() is not None
    del loss
    assert written[0]() is None


@pytest.mark.parametrize(
    ("op", "shape", "labels"),
    [
        (cl.cross_entropy, (128, 10), (128,)),
        (cl.cross_entropy, (256, 1000), (256,)),
        (cl.cross_entropy, (8, 3, 16, 16), (8, 16, 16)),
        (cl.cross_entropy, (256, 100), None),
        (cl.focal_loss, (1, 19, 32, 64), (1, 32, 64)),
        (cl.causal_lm_loss, (2, 8, 500), (2, 8)),
        (cl.mse_loss, (256, 100), None),
        (cl.kl_div_with_logits, (256, 100), None),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_small_call_is_one_launch_each_way(backend, guesses, monkeypatch, op, shape, labels):
    launches, ready = [], Launch.ready
    monkeypatch.setattr(Launch, "ready", lambda *args: (launches.append(args), ready(*args))[1])
    target = torch.randint(3, labels) if labels else torch.rand(shape)
    backend.differentiate(op, (torch.randn(shape), target))
    prepare._runner.cache_clear()
    assert len(launches) == 2


def test_each_call_remembers_its_own_guess(backend, guesses):
    args = sample()
    _, [unit] = reference.differentiate(reference.cross_entropy, args)
    _, earlier = backend.vjp(cl.cross_entropy, backend.arrays(*args))
    train(backend, [4.0])
    _, later = backend.vjp(cl.cross_entropy, backend.arrays(*args))
    assert guesses == [1, 1, 4]
    assert_close(backend.tensor(earlier(backend.array(torch.tensor(4.0)))[0]), 4 * unit)
    assert_close(backend.tensor(later(backend.array(torch.tensor(1.0)))[0]), unit)


def test_the_first_backward_gives_its_buffer_away(backend, guesses):
    one = backend.array(torch.tensor(1.0))
    _, pullback = backend.vjp(cl.cross_entropy, backend.arrays(*sample()))
    [first] = pullback(one)
    kept, reference_to_it = backend.tensor(first), weakref.ref(first)
    first *= 0
    assert_same_bits(backend.tensor(pullback(one)[0]), kept)
    del first
    assert reference_to_it() is None


def test_an_input_whose_memory_has_moved(torch_backend, guesses):
    args = sample()
    logits, labels = torch_backend.arrays(*args)
    loss = cl.cross_entropy(logits.requires_grad_(), labels)
    old, logits.data = logits.data, logits.data.T.clone(memory_format=torch.contiguous_format).T
    old.zero_()
    (2 * loss).backward()
    assert_close(logits.grad, 2 * reference.differentiate(reference.cross_entropy, args)[1][0])


# In place


def test_in_place_writes_only_in_backward_and_only_once(backend):
    args = sample()
    logits, labels = backend.arrays(*args)
    one = backend.array(torch.tensor(1.0))
    _, pullback = backend.vjp(cl.cross_entropy, (logits, labels), inplace_backward=True)
    assert_same_bits(backend.tensor(logits), args[0])
    [gradient] = pullback(one)
    assert_same_bits(backend.tensor(logits), backend.tensor(gradient))
    with pytest.raises(RuntimeError, match="cannot run twice with inplace_backward"):
        pullback(one)


def test_in_place_loses_nothing_to_a_bad_label(backend):
    original = torch.randn(2, 3)
    logits, labels = backend.arrays(original, torch.tensor([0, 3]))
    with pytest.raises(IndexError):
        cl.value_and_grad(cl.cross_entropy)(logits, labels, inplace_backward=True)
    assert_same_bits(backend.tensor(logits), original)


def test_in_place_tells_autograd_that_the_input_changed(torch_backend):
    x, labels = torch_backend.arrays(*sample())
    loss = cl.cross_entropy(x.requires_grad_().softmax(1), labels, inplace_backward=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_in_place_is_ignored_for_overlapping_inputs(backend):
    original = torch.rand(5, 7)
    expanded = backend.array(original[0].expand(4, 7))
    memory = backend.array(original)
    for args in [(expanded, backend.array(sample()[1])), (memory[:-1], memory[1:])]:
        before = [backend.tensor(array) for array in args]
        _, gradient = cl.value_and_grad(cl.cross_entropy)(*args, inplace_backward=True)
        assert_same_bits(backend.tensor(args[0]), before[0])
        expected = reference.differentiate(reference.cross_entropy, before)[1][0]
        assert_close(backend.tensor(gradient), expected)


def test_in_place_is_ignored_for_a_read_only_array():
    logits, labels = (tensor.numpy() for tensor in sample())
    logits.flags.writeable, before = False, logits.copy()
    cl.value_and_grad(cl.cross_entropy)(logits, labels, inplace_backward=True)
    assert (logits == before).all()


@pytest.mark.parametrize("op", [cl.dice_cross_entropy, cl.ohem_cross_entropy], ids=["dice", "ohem"])
def test_losses_that_need_all_pixels_first_give_the_same_bits_after_any_guess(backend, op):
    arrays = backend.arrays(torch.randn(3, 5, 9, 8), torch.randint(5, (3, 9, 8)))
    _, early = cl.value_and_grad(op)(*arrays)
    for upstream in (1.0, 1.0, 4.0, 4.0, 0.5, 2.0, 1.0):  # hits, misses, and then no guess
        late = cl.vjp(op, *arrays)[1](upstream)[0]
        assert_same_bits(backend.tensor(late), upstream * backend.tensor(early))
