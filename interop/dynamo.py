"""What plain Python functions must do about Dynamo, torch.compile's tracer, without torch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, ParamSpec, TypeVar, cast

P = ParamSpec("P")
R = TypeVar("R")
Function = TypeVar("Function", bound=Callable[..., Any])


def with_own_code(function: Function, name: str) -> Function:
    """A copy. Dynamo keeps what it compiles with the code object, and allows each only eight."""
    code = function.__code__.replace(co_name=name)
    copy = FunctionType(
        code, function.__globals__, name, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    return cast(Function, copy)


def call_hidden(function: Callable[..., R], args: Any, kwargs: Any) -> R:
    """Hidden as soon as there are tensors."""
    return function(*args, **kwargs)


def _torch_is_imported() -> bool:
    return sys.modules.get("torch") is not None


# What torch.compiler.assume_constant_result does, without importing torch. Traced code must not
# read sys.modules, which can change while Dynamo walks it.
_torch_is_imported._dynamo_marked_constant = True  # type: ignore[attr-defined]


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """Keeps torch.compile out of a function that works on addresses, with a graph break."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
        if _torch_is_imported():
            import torch

            if torch.compiler.is_dynamo_compiling():
                result: R = torch.compiler.disable(function)(*args, **kwargs)
                return result
        return call_hidden(function, args, kwargs)

    return guarded
