"""No op escapes the suite."""

import re
from pathlib import Path

import cupy_losses as cl
from cupy_losses import nn
from cupy_losses.interop.dispatch import binders
from cupy_losses.interop.transforms import composites

from .table import TABLE


def covered(wrapper):
    return getattr(wrapper, "covers", wrapper)


def test_every_public_op_has_an_entry():
    public = {getattr(cl, name) for name in cl.__all__}
    ops = {op for op in [*binders, *composites] if op in public}
    assert cl.cross_entropy in ops
    assert ops <= {covered(entry.op) for entry in TABLE}


def test_every_public_module_has_an_entry():
    modules = {getattr(nn, name) for name in nn.__all__} - {nn.FusedForward}  # no module
    assert modules <= {type(covered(entry.module())) for entry in TABLE}


def test_every_exemption_names_a_test_and_a_reason():
    text = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    tests = set(re.findall(r"^def (test_\w+)", text, re.MULTILINE))
    assert "test_every_dtype" in tests
    for entry in TABLE:
        assert set(entry.exempt) <= tests
        assert all(entry.exempt.values())
