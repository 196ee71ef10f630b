"""An exported program names each op and its options in a string, which must keep its meaning.

stored_calls.json has those of version 0.4.0. Add a new op's, and leave the others as they are.
"""

import json
from pathlib import Path

import torch

from cupy_losses import nn  # noqa: F401  (defines the operators)
from tests.backends import TORCH_CPU
from tests.reference import assert_same_bits

from .table import every_sample

STORED = json.loads(Path(__file__).with_name("stored_calls.json").read_text())


def call_of(subject, tensors):
    """The arguments of the operator `call`."""
    calls = []

    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls.extend([args[:2]] * (operator.namespace == "cupy_losses"))
            return operator(*args, **kwargs or {})

    with Spy():
        subject(*tensors)
    return calls[0]


@every_sample
def test_a_stored_call_gives_what_a_new_one_does(subject):
    text, tensors = call_of(subject, TORCH_CPU.arrays(*subject.args()))
    assert subject.name in STORED, f"add {json.dumps({subject.name: text})}"
    stored, new = (
        torch.ops.cupy_losses.call(each, tensors) for each in (STORED[subject.name], text)
    )
    for pair in zip(stored, new, strict=True):
        assert_same_bits(*pair)
