"""Turns an op's description into its public function, which answers in the caller's arrays."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import ParamSpec
from weakref import WeakKeyDictionary

import numpy as np

from .arrays.backend import Backend, library_of
from .arrays.numpy_backend import NUMPY
from .dynamo import untraced, with_own_code
from .op import Array, Call
from .prepare import prepare

P = ParamSpec("P")

binders: WeakKeyDictionary[Callable[..., Array], Callable[..., Call]] = WeakKeyDictionary()
"""For each public function, the function that turns its arguments into a Call."""


def run(call: Call) -> Array:
    # Code that Dynamo traces must not read sys.modules, which can change while Dynamo walks it.
    if not hasattr(call[1][0], "__torch_function__"):
        return _evaluate(call)
    import torch

    if call[0].autocasts and is_autocast(call[1][0]):
        call = _autocast(call)
    if torch.compiler.is_dynamo_compiling():
        from .torch.compiled import apply

        return apply(call)
    return _autograd()(call)


def is_autocast(array: Array) -> bool:
    """Whether this is a tensor, and torch's autocast is on for its device."""
    if not hasattr(array, "__torch_function__"):
        return False
    import torch

    place = array.device.type
    return place in ("cpu", "cuda") and torch.is_autocast_enabled(place)


def _autocast(call: Call) -> Call:
    import torch

    op, inputs, options, overwrite = call
    place = inputs[0].device.type
    dtype, narrow = torch.get_autocast_dtype(place), (torch.float16, torch.bfloat16, torch.float32)
    cast = [
        v.to(dtype)
        if name in op.autocasts and isinstance(v, torch.Tensor) and v.dtype in narrow
        else v
        for name, v in zip(op.names, inputs, strict=True)
    ]
    return op, tuple(cast), options, overwrite


def operation(bind: Callable[P, Call]) -> Callable[P, Array]:
    """Decorates a function that returns an op's Call."""

    def function(*args: P.args, **kwargs: P.kwargs) -> Array:
        return run(bind(*args, **kwargs))

    function = functools.update_wrapper(with_own_code(function, bind.__name__), bind)
    signature = inspect.signature(bind).replace(return_annotation="Array")
    function.__signature__ = signature  # type: ignore[attr-defined]
    binders[function] = bind
    return function


@untraced
def _evaluate(call: Call) -> Array:
    runner, inputs, addresses = prepare(backend_for(call), call)
    return runner.op.packed(runner.forward(inputs, addresses)[0])


@functools.cache
def _autograd() -> Callable[[Call], Array]:
    from .torch.entry import apply

    return apply


def backend_for(call: Call) -> Backend:
    op, inputs, _, _ = call
    return backend_of(op.names[0], inputs[0])


def backend_of(name: str, first: Array) -> Backend:
    if backend := _native_backend(first.__class__):
        return backend
    if hasattr(first, "__dlpack_device__"):
        from .arrays import dlpack

        return dlpack.backend_for(name, first)
    raise TypeError(
        f"{name} must be a CuPy, torch or NumPy array, or speak DLPack, "
        f"but is {library_of(type(first))}"
    )


@functools.lru_cache(maxsize=64)
def _native_backend(kind: type) -> Backend | None:
    # An array of a library can exist only after the caller has imported it.
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
        from .torch.backend import TORCH

        return TORCH
    if (cupy := sys.modules.get("cupy")) and issubclass(kind, cupy.ndarray):
        from .arrays.cupy_backend import CUPY

        return CUPY
    return NUMPY if issubclass(kind, np.ndarray | np.generic) else None
