"""Who raises the error of a bad label, and that each is raised once and none is lost."""

import gc
import os
import subprocess
import sys
import threading
from functools import partial

import pytest
import torch
from torch import tensor
from torch.utils.checkpoint import checkpoint

import cupy_losses as cl
from cupy_losses.interop import mailbox
from tests.backends import TORCH_CUDA, needs_gpu
from tests.busy import BUSY_CYCLES
from tests.reference import assert_close

GOOD, BAD = tensor([0, 1, 2]), tensor([0, 5, 1])
THE_BAD_LABEL = r"target\[1\] is 5, out of range for 3 classes"


def call(backend, labels, **options):
    return backend.call(cl.cross_entropy, torch.zeros(len(labels), 3), labels, **options)


class Trainer:
    """Has taken one step, so that no later one waits for a compiler."""

    def __init__(self, backend, loss=cl.cross_entropy):
        self.x, self.good, self.bad = backend.arrays(torch.randn(3, 4), GOOD, BAD)
        self.model, self._loss = torch.nn.Linear(4, 3).to(backend.device), loss
        self.assert_a_good_step_works()

    def loss(self, labels):
        self.model.zero_grad()
        return self._loss(self.model(self.x), labels)

    def assert_a_good_step_works(self):
        (loss := self.loss(self.good)).backward()
        assert loss.isfinite()
        assert self.model.weight.grad.any()
        cl.raise_pending_errors()


def checkpointed(loss, reentrant=False):
    return partial(checkpoint, lambda x, y: loss(x * 1, y), use_reentrant=reentrant)


def offloaded(loss):
    def function(*tensors):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
            return loss(*tensors)

    return function


def compiled(loss):
    torch.compiler.reset()
    return torch.compile(loss, fullgraph=True, backend="aot_eager")


def twice(loss):
    return lambda x, y: loss(x, y) + loss(2 * x, y)


WRAPPERS = {
    "plain": lambda loss: loss,
    "two losses": twice,
    "checkpointed": checkpointed,
    "offloaded": offloaded,
    "compiled": compiled,
    "two losses compiled": lambda loss: compiled(twice(loss)),
    "compiled, then checkpointed": lambda loss: checkpointed(compiled(loss)),
    "checkpointed, then compiled": lambda loss: compiled(checkpointed(loss)),
    "compiled, then offloaded": lambda loss: offloaded(compiled(loss)),
}
every_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def test_an_idle_stream_raises_from_the_call(torch_backend):
    labels = torch.randint(22, (1, 32, 64))
    logits, labels = torch_backend.arrays(torch.randn(1, 19, 32, 64), labels)
    with pytest.raises(IndexError, match=r"out of range for 19 classes.*ignore_index$"):
        cl.cross_entropy(logits.requires_grad_(), labels, reduction="none")


@pytest.mark.parametrize("way", ["now", "no_grad", "no leaf", "value_and_grad", "vjp"])
def test_a_busy_stream_raises_from_the_call_without_a_backward_to_come(torch_backend, way):
    logits, labels = torch_backend.arrays(torch.zeros(3, 3), BAD)
    function = {
        "now": partial(cl.cross_entropy, check="now"),
        "no_grad": torch.no_grad()(cl.cross_entropy),
        "no leaf": cl.cross_entropy,
        "value_and_grad": cl.value_and_grad(cl.cross_entropy),
        "vjp": partial(cl.vjp, cl.cross_entropy),
    }[way]
    with torch_backend.busy(), pytest.raises(IndexError, match=THE_BAD_LABEL):
        function(logits.requires_grad_(way != "no leaf"), labels)


@every_wrapper
def test_a_busy_stream_raises_once_all_of_backward_is_queued(torch_backend, wrap):
    trainer, waited = Trainer(torch_backend, wrap(cl.cross_entropy)), []
    with torch_backend.busy() as stream:
        loss = trainer.loss(trainer.bad)
        hook = trainer.model.weight.register_hook(lambda _: waited.append(stream.is_drained))
        with pytest.raises(IndexError, match=THE_BAD_LABEL + ".*this step's forward"):
            loss.backward()
    hook.remove()
    assert waited == [False]
    assert loss.isnan()
    assert not trainer.model.weight.grad.any()
    trainer.assert_a_good_step_works()


@every_wrapper
def test_backward_raises_a_report_that_has_arrived_meanwhile(torch_backend, wrap):
    trainer = Trainer(torch_backend, wrap(cl.cross_entropy))
    with torch_backend.busy():
        loss = trainer.loss(trainer.bad)
    with pytest.raises(IndexError, match=THE_BAD_LABEL):
        loss.backward()
    assert not trainer.model.weight.grad.any()  # so all of backward has run
    trainer.assert_a_good_step_works()


def test_backward_does_not_wait_for_a_check_that_has_finished(torch_backend):
    trainer = Trainer(torch_backend)
    with torch_backend.busy():
        loss = trainer.loss(trainer.good)
    with torch_backend.busy() as stream:
        loss.backward()
        assert not stream.is_drained


def test_torch_func_waits_only_after_backward(torch_backend):
    logits, good, bad = torch_backend.arrays(torch.zeros(3, 3), GOOD, BAD)
    torch.func.grad(cl.cross_entropy)(logits, good)
    with torch_backend.busy(), pytest.raises(IndexError, match="this step's forward"):
        torch.func.grad(cl.cross_entropy)(logits, bad)


@pytest.mark.parametrize("wrap", [WRAPPERS["plain"], compiled], ids=["eager", "compiled"])
def test_without_its_backward_the_next_call_raises(torch_backend, wrap):
    trainer = Trainer(torch_backend, wrap(cl.cross_entropy))
    with torch_backend.busy():
        loss = trainer.loss(trainer.bad)
    with pytest.raises(IndexError, match=THE_BAD_LABEL + ".*earlier call"):
        cl.mse_loss(trainer.x, trainer.x)
    loss.backward()  # has nothing left to raise
    trainer.assert_a_good_step_works()


def test_a_call_that_waits_raises_for_the_calls_before_it(torch_backend):
    trainer = Trainer(torch_backend)
    with torch_backend.busy():
        trainer.loss(trainer.bad)
        with torch.no_grad(), pytest.raises(IndexError, match=THE_BAD_LABEL):
            trainer.loss(trainer.good)


def test_a_second_backward_raises_nothing(torch_backend):
    trainer = Trainer(torch_backend)
    with torch_backend.busy():
        loss = trainer.loss(trainer.bad)
    with pytest.raises(IndexError, match=THE_BAD_LABEL):
        loss.backward(retain_graph=True)
    loss.backward()


def test_errors_in_flight_together_are_raised_together(backend):
    logits, *labels = backend.arrays(torch.zeros(1, 3), *tensor([[0], [7], [0], [8], [9]]))
    cl.cross_entropy(logits, labels[0], check="deferred")
    with backend.busy() as stream:
        for each in labels:
            cl.cross_entropy(logits, each, check="deferred")
        assert not stream.is_drained
    with pytest.raises(IndexError, match="is 7") as raised:
        call(backend, GOOD)
    assert [note.split(",")[0][-4:] for note in raised.value.__notes__] == ["is 8", "is 9"]


def test_more_checks_in_flight_than_there_are_mailboxes(torch_backend):
    trainer = Trainer(torch_backend)
    logits, post = trainer.model(trainer.x), mailbox.post_of(torch_backend.kernel_device)
    spare, post.free[:] = post.free[2:], post.free[:2]
    with torch_backend.busy():
        losses = [cl.cross_entropy(logits, y) for y in [trainer.good] * 4 + [trainer.bad]]
    post.free += spare
    losses[0].backward(retain_graph=True)
    with pytest.raises(IndexError, match=THE_BAD_LABEL):
        losses[-1].backward()


def test_mailboxes_are_used_again(backend):
    arrays, post = backend.arrays(torch.zeros(3, 3), GOOD), mailbox.post_of(backend.kernel_device)
    addresses = set()
    for _ in range(len(post.free) + 1500):
        backend.tensor(cl.cross_entropy(*arrays, check="deferred"))
        addresses.add(next(reversed(mailbox.open_tickets)).address)
    assert len(addresses) <= len(post.free) + len(mailbox.open_tickets) < 1500


def test_a_captured_call_never_waits_in_a_mailbox_that_did(backend):
    call(backend, GOOD, check="now")
    post = mailbox.post_of(backend.kernel_device)
    assert post.free[-1].waits
    assert not post.for_graphs(threading.Thread()).waits


# Deferred


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_deferred_error_comes_once_from_the_next_call(backend, reduction):
    options = {"reduction": reduction, "check": "deferred"}
    loss, [gradient] = backend.differentiate(cl.cross_entropy, (torch.randn(3, 3), BAD), **options)
    assert loss.isnan()
    assert not gradient.any()
    with pytest.raises(IndexError, match=THE_BAD_LABEL + ".*earlier call"):
        call(backend, GOOD)
    assert call(backend, GOOD).isfinite()


def test_raise_pending_errors(backend):
    cl.cross_entropy(*backend.arrays(torch.zeros(3, 3), BAD), check="deferred")
    with pytest.raises(IndexError, match=THE_BAD_LABEL):
        cl.raise_pending_errors()
    cl.raise_pending_errors()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_deferred_error_under_checkpointing_is_raised_once(torch_backend, reentrant):
    loss = checkpointed(partial(cl.cross_entropy, check="deferred"), reentrant)
    trainer = Trainer(torch_backend, loss)
    for _ in range(2):
        (loss := trainer.loss(trainer.bad)).backward()
        assert loss.isnan()
        with pytest.raises(IndexError, match=THE_BAD_LABEL) as raised:
            trainer.loss(trainer.good)
        assert not hasattr(raised.value, "__notes__")
        del (
            raised
        )  # whose traceback keeps the checkpoint's hooks in force in some versions of torch
        trainer.assert_a_good_step_works()


def test_the_error_of_a_call_made_only_in_backward_is_not_lost(torch_backend):
    trainer, labels = Trainer(torch_backend), torch_backend.array(tensor([0, 0, 31]))
    logits = trainer.model(trainer.x)
    logits.register_hook(lambda g: g + 0 * cl.cross_entropy(g, labels, check="deferred"))
    logits.sum().backward()
    with pytest.raises(IndexError, match="is 31"):
        call(torch_backend, GOOD)


# Threads, interrupts and the end of a process


def in_a_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_a_deferred_error_stays_with_its_thread(backend):
    call(backend, BAD, check="deferred")
    assert in_a_thread(lambda: call(backend, GOOD, check="deferred")).isfinite()
    assert in_a_thread(cl.raise_pending_errors) is None
    with pytest.raises(IndexError, match=THE_BAD_LABEL):
        call(backend, GOOD)


@pytest.mark.parametrize("later_threads", [0, 300], ids=["at once", "after its mailbox is reused"])
def test_the_error_of_an_ended_thread_is_not_lost(backend, later_threads):
    assert in_a_thread(lambda: call(backend, BAD, check="deferred")).isnan()
    gc.collect()
    for _ in range(later_threads):
        assert in_a_thread(lambda: call(backend, GOOD, check="deferred")).isfinite()
    with pytest.raises(IndexError, match=THE_BAD_LABEL):
        cl.raise_pending_errors()


def test_backward_raises_for_a_forward_on_another_thread(torch_backend):
    trainer = Trainer(torch_backend)
    with torch_backend.busy():
        loss = in_a_thread(lambda: trainer.loss(trainer.bad))
        with pytest.raises(IndexError, match=THE_BAD_LABEL):
            loss.backward()


@pytest.mark.parametrize("check", ["now", "auto"])
def test_an_interrupted_wait_leaves_nothing_behind(torch_backend, check, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    trainer = Trainer(torch_backend, partial(cl.cross_entropy, check=check))
    with torch_backend.busy(), monkeypatch.context() as patch:
        patch.setattr(mailbox.Ticket, "wait", interrupt)
        with pytest.raises(KeyboardInterrupt):
            trainer.loss(trainer.bad).backward()
    trainer.assert_a_good_step_works()


def errors_of(script, device):
    start = f"""
import cupy_losses as cl, torch
x = torch.zeros(3, 3, device="{device}", requires_grad=True)
good, bad = torch.tensor([[0, 1, 2], [0, 5, 1]], device="{device}")
"""
    done = subprocess.run([sys.executable, "-c", start + script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_an_uncollected_error_is_printed_at_exit_and_by_no_forked_process(torch_backend):
    script = f"""
import os, sys
from torch.utils.checkpoint import checkpoint
loss = lambda y: checkpoint(lambda x: cl.cross_entropy(x, y, check="deferred"), x, use_reentrant=False)
loss(good).backward()
if x.is_cuda:
    torch.cuda._sleep({BUSY_CYCLES})
loss(bad).backward()
def in_a_worker(_):
    return cl.mse_loss(torch.ones(2), torch.zeros(2))
loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=in_a_worker, multiprocessing_context="fork")
assert list(loader) == [1]
if not x.is_cuda and not os.fork():
    sys.exit()
"""  # noqa: E501
    [line] = [
        line for line in errors_of(script, torch_backend.device).splitlines() if "rror" in line
    ]
    assert line.startswith("cupy_losses: nothing raised this IndexError: target[1] is 5")


@needs_gpu
def test_the_error_of_a_graph_is_printed_at_exit():
    script = """
cl.cross_entropy(x, good)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    cl.cross_entropy(x, good)
good.copy_(bad)
graph.replay()
"""
    assert "nothing raised this IndexError: target[1] is 5" in errors_of(script, "cuda")


@needs_gpu
def test_ctrl_c_ends_a_wait():
    trainer = Trainer(TORCH_CUDA, partial(cl.cross_entropy, check="now"))
    torch.cuda._sleep(4 * BUSY_CYCLES)
    threading.Timer(0.1, os.kill, (os.getpid(), 2)).start()
    with pytest.raises(KeyboardInterrupt):
        trainer.loss(trainer.bad)
    assert not torch.cuda.current_stream().query()
    trainer.assert_a_good_step_works()


@needs_gpu
@pytest.mark.parametrize("trains", [True, False], ids=["training", "inference"])
def test_reduce_overhead_raises_within_two_steps_however_far_the_host_is_ahead(trains):
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters["inductor"]
    counters.clear()
    model, (x, good, bad) = (
        torch.nn.Linear(4, 3).cuda(),
        TORCH_CUDA.arrays(torch.randn(3, 4), GOOD, BAD),
    )

    @torch.compile(fullgraph=True, mode="reduce-overhead")
    def loss_of(labels):
        return twice(cl.cross_entropy)(model(x), labels) / 2

    @torch.set_grad_enabled(trains)
    def step(labels):
        model.zero_grad()
        loss = loss_of(labels)
        if trains:
            loss.backward()
        return loss.detach().clone()

    for _ in range(4):
        expected = step(good)
    with TORCH_CUDA.busy() as stream:
        step(good)
        assert not stream.is_drained
    with TORCH_CUDA.busy(), pytest.raises(IndexError, match=THE_BAD_LABEL):
        list(map(step, [bad, good]))
    for _ in range(3):
        assert_close(step(good), expected)
    assert not counters["cudagraph_skips"]


@needs_gpu
def test_the_cudagraphs_backend_finds_no_stray_memory():
    torch.compiler.reset()
    trainer = Trainer(TORCH_CUDA, torch.compile(cl.cross_entropy, backend="cudagraphs"))
    for _ in range(3):
        trainer.assert_a_good_step_works()
