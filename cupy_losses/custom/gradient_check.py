"""Checks an op's backward against finite differences of its forward."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..interop.dispatch import backend_of, binders
from ..interop.op import Array
from ..interop.transforms import vjp

_STEP = 1e-6
_MOST_PROBES = 512  # of one input at a time; a larger input is probed in groups of elements
_EPSILON = float(np.finfo(np.float64).eps)


class GradientError(AssertionError):
    """A backward disagrees with finite differences."""


class _Probe(NamedTuple):
    excess: float  # the error over what is allowed
    elements: Any
    analytic: float
    numeric: float


def _to_host(array: Array) -> Any:
    if hasattr(array, "detach"):
        array = array.detach().cpu()
        return (array.double() if array.is_floating_point() else array).numpy()
    return array.get() if hasattr(array, "get") else np.asarray(array)


def _like(array: Array, values: Any) -> Array:
    """A copy of `values`, in the library and on the device of `array`."""
    if hasattr(array, "detach"):
        return sys.modules["torch"].tensor(values, device=array.device)
    if isinstance(array, np.ndarray):
        return np.array(values)
    with array.device:
        return sys.modules["cupy"].array(values)


def _widened(value: Any) -> Any:
    """An array as one of a library that we can write to, in float64 if it holds floats."""
    if not hasattr(value, "__dlpack_device__"):
        return value
    [array] = backend_of("an argument", value).adopt((value,))
    host = _to_host(array)
    return _like(array, host.astype(np.float64) if "float" in host.dtype.name else host)


def _is_float(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and "float" in str(value.dtype)


def _differentiate(
    op: Callable[..., Array], args: list[Any], kwargs: dict[str, Any], random: np.random.Generator
) -> tuple[Any, Sequence[Array | None]]:
    """A random upstream gradient, and the gradients for it."""

    def draw(out: Array) -> Any:
        return np.asarray(random.uniform(0.5, 1.5, out.shape) * random.choice([-1, 1], out.shape))

    if (op.func if isinstance(op, partial) else op) in binders:
        out, pullback = vjp(op, *args, **kwargs)
        upstream = draw(out)
        return upstream, pullback(_like(out, upstream))
    torch = sys.modules.get("torch")
    if torch is None or not any(isinstance(arg, torch.Tensor) for arg in args):
        raise TypeError(f"op must be a cupy_losses op, or else take torch tensors, but is {op!r}")
    with torch.enable_grad():
        leaves = {i: arg.clone().requires_grad_() for i, arg in enumerate(args) if _is_float(arg)}
        out = op(*(leaves.get(i, arg) for i, arg in enumerate(args)), **kwargs)
        upstream = draw(out)
        found = torch.autograd.grad(
            out, list(leaves.values()), _like(out, upstream), materialize_grads=True
        )
    return upstream, list(map(dict(zip(leaves, found, strict=True)).get, range(len(args))))


def check_gradients(
    op: Callable[..., Array], *inputs: Any, rtol: float = 1e-5, seed: int = 0, **kwargs: Any
) -> None:
    """Raises GradientError, naming the worst element, unless `op`'s gradients are right.

    It compares the gradient of each positional float array with central differences in float64,
    for a random upstream gradient: all ones hides real bugs. The inputs are copied, and keywords go
    to the op. Choose inputs that are not within 1e-6 of a kink.

    Args:
        op: One of our ops or yours. With torch tensors, any differentiable function.
        inputs: The op's positional arguments.
        rtol: The relative error allowed for each element, beyond rounding.
        seed: Of the upstream gradient.

    >>> import numpy as np, cupy_losses as cl
    >>> cl.check_gradients(cl.cross_entropy, np.eye(3), np.array([2, 0, 1]), label_smoothing=0.1)
    """
    if not 0 < rtol < 1:
        raise ValueError(f"rtol must be between 0 and 1, but is {rtol}")
    random = np.random.default_rng(seed)
    args, kwargs = list(map(_widened, inputs)), {k: _widened(v) for k, v in kwargs.items()}
    upstream, gradients = _differentiate(op, list(map(_widened, args)), kwargs, random)
    if all(gradient is None for gradient in gradients):
        raise ValueError("no positional argument has a gradient, so there is nothing to check")

    worst: tuple[_Probe, int] | None = None
    for position, gradient in enumerate(gradients):
        if gradient is None or 0 in gradient.shape:
            continue

        def evaluate(values: Any, position: int = position) -> Any:
            moved = _like(args[position], values)
            return _to_host(op(*args[:position], moved, *args[position + 1 :], **kwargs)) * upstream

        found = _worst_element(evaluate, _to_host(args[position]), _to_host(gradient), rtol, random)
        if worst is None or found.excess > worst[0].excess:
            worst = found, position
    if worst and worst[0].excess > 1:
        (_, elements, analytic, numeric), position = worst
        names = getattr(op, "__signature__", None)
        name = list(names.parameters)[position] if names else f"argument {position}"
        index = ", ".join(map(str, np.unravel_index(elements[0], args[position].shape)))
        raise GradientError(
            f"the gradient of {name}[{index}] is {analytic:.8g}, but finite differences give "
            f"{numeric:.8g}. That is the worst element, for a random upstream gradient."
        )


def _worst_element(
    evaluate: Callable[[Any], Any],
    values: Any,
    gradient: Any,
    rtol: float,
    random: np.random.Generator,
) -> _Probe:
    """Probes groups of elements along random signs, and narrows down the worst group."""
    flat, gradient = values.ravel(), gradient.ravel()
    finite = np.abs(gradient[np.isfinite(gradient)])
    floor = 1e-4 * rtol * finite.max(initial=0) + np.finfo(np.float64).tiny

    def probe(elements: Any) -> _Probe:
        signs = random.choice([-1.0, 1.0], len(elements)) if len(elements) > 1 else np.ones(1)
        ends = [flat.copy(), flat.copy()]
        step = np.maximum(_STEP, 1e-12 * np.nan_to_num(np.abs(flat[elements]), posinf=0)) * signs
        ends[0][elements] += step
        ends[1][elements] -= step
        with np.errstate(invalid="ignore"):
            moved = np.nan_to_num(ends[0][elements] - ends[1][elements], nan=0.0)
            moved = np.where(moved == 0, 2 * step, moved)  # an infinite element stays put
            up, down = (evaluate(end.reshape(values.shape)) for end in ends)
            length = np.abs(moved).max()
            numeric = float(np.where(up == down, 0, up - down).sum() / length)
            analytic = float(gradient[elements] @ moved / length)
            rounding = 16 * _EPSILON * np.abs(up[np.isfinite(up)]).max(initial=0) / length
            rounding *= math.sqrt(max(int(np.count_nonzero(up != down)), 1))
        size = max(abs(numeric), float(np.linalg.norm(gradient[elements])))
        excess = float(abs(analytic - numeric) / (rtol * size + rounding + floor))
        return _Probe(math.inf if math.isnan(excess) else excess, elements, analytic, numeric)

    elements, outer = np.arange(flat.size), 0.0
    while True:
        groups = np.array_split(elements, min(len(elements), _MOST_PROBES))
        found = max(map(probe, groups), key=lambda each: each.excess)
        elements, outer = found.elements, max(outer, found.excess)
        if len(elements) == 1 or outer <= 1:
            return found._replace(excess=outer)
