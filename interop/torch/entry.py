"""Where a call on tensors goes, unless Dynamo is tracing it."""

from __future__ import annotations

from typing import Any

from torch import Tensor, is_grad_enabled

from ..op import Array, Call
from ..prepare import prepare
from . import compiled
from .autograd import apply_eager, apply_transformed
from .backend import TORCH
from .private import (
    any_requires_grad,
    dispatch_modes,
    hide,
    is_in_forward_mode,
    is_jit_tracing,
    transforms_are_active,
)


def apply(call: Call) -> Array:
    op, inputs, options, overwrite = call
    if transforms_are_active():
        return op.packed(apply_transformed(call))
    if dispatch_modes() or is_jit_tracing():  # a tracer or fake mode must see an operator
        return compiled.apply(call)
    # Forward-mode AD must reach the Function too, which refuses it.
    if (is_grad_enabled() and any_requires_grad(*inputs)) or is_in_forward_mode():
        for value in inputs:
            if isinstance(value, Tensor) and value.is_inference():
                return apply((op, tuple(map(_savable, inputs)), options, overwrite))
        found = apply_eager(call, *inputs)
        return op.returns(*found) if type(found) is tuple else found
    runner, inputs, addresses = prepare(TORCH, call)
    return op.packed(runner.forward(inputs, addresses)[0])


def _savable(value: Any) -> Any:
    """Autograd refuses an inference tensor, since it could not tell whether that has changed."""
    return value.clone() if isinstance(value, Tensor) and value.is_inference() else value


hide(apply)
