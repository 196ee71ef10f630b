"""What is particular to cross-entropy under torch.compile."""

import math
import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import cupy_losses as cl
from tests import reference
from tests.backends import uses_inductor
from tests.reference import assert_close


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@uses_inductor
def test_an_ignored_row(torch_backend):
    logits, labels = torch_backend.arrays(torch.zeros(2, 3), torch.tensor([0, -100]))
    loss = torch.compile(cl.cross_entropy, fullgraph=True)(logits.requires_grad_(), labels)
    loss.backward()
    assert_close(loss, math.log(3))
    assert_close(logits.grad[0], [-2 / 3, 1 / 3, 1 / 3])
    assert not logits.grad[1].any()


@pytest.mark.parametrize("kind", [int, float, torch.tensor])
@uses_inductor
def test_a_changing_normalizer_does_not_keep_recompiling(torch_backend, kind):
    counter = CompileCounterWithBackend("inductor")
    function = torch.compile(cl.cross_entropy, fullgraph=True, backend=counter)
    args = torch.randn(4, 3), torch.randint(3, (4,))
    for count in range(3, 15):
        *tensors, normalizer = torch_backend.arrays(*args, kind(count))
        loss = function(*tensors, normalizer=normalizer)
        assert_close(loss, reference.cross_entropy(args[0].double(), args[1], normalizer=count))
    assert counter.frame_count <= 2


def test_changing_options_are_followed(torch_backend):
    function = torch.compile(cl.cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager")
    args = torch.randn(6, 4), torch.arange(6) % 4
    for options in (
        {"label_smoothing": s, "ignore_index": i} for s, i in [(0.1, 2), (0.2, 2), (0.3, 3)]
    ):
        expected = reference.cross_entropy(args[0].double(), args[1], **options)
        assert_close(function(*torch_backend.arrays(*args), **options), expected)


def test_in_place_is_ignored(torch_backend):
    original = torch.randn(4, 3)
    logits, labels = torch_backend.arrays(original, torch.randint(3, (4,)))
    function = torch.compile(cl.cross_entropy, fullgraph=True, backend="aot_eager")
    function(logits.requires_grad_(), labels, inplace_backward=True).backward()
    assert torch.equal(torch_backend.tensor(logits), original)


def test_bad_arguments_keep_their_messages(torch_backend):
    logits, labels = torch_backend.arrays(torch.randn(4, 3), torch.randint(3, (4,)))
    function = torch.compile(cl.cross_entropy, backend="aot_eager")
    with pytest.raises(ValueError, match="reduction must be one of"):
        function(logits, labels, reduction="avg")
    with pytest.raises((ValueError, RuntimeError), match="target must have shape"):
        function(logits, labels[:3])


def test_the_very_first_call_can_be_a_compiled_one(torch_backend):
    script = f"""
import cupy_losses as cl, torch
x = torch.zeros(2, 3, device="{torch_backend.device}", requires_grad=True)
loss = torch.compile(cl.cross_entropy, fullgraph=True, backend="aot_eager")(x, x[:, 0].long())
loss.backward()
print(loss.item())
"""
    output = subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE)
    assert float(output.stdout) == pytest.approx(math.log(3))
