"""Checks a call's arrays and options, once for each combination of all but their data."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from ..kernels_cu import simulator
from ..kernels_cu.runtime.device import Device
from .arrays.backend import Backend, library_of, place_name
from .context import context_of
from .op import AnyOp, Array, Call
from .runner import Runner
from .spec import ITEMSIZE, NUMBER, Spec, Specs, byte_range, count, may_overlap_itself


def prepare(backend: Backend, call: Call) -> tuple[Runner, tuple[Array, ...], list[Any]]:
    """The call's runner, its inputs as the kernels read them, and their addresses."""
    op, inputs, options, overwrite = call
    try:
        inputs, addresses, key = backend.inspect(inputs)
        runner = _runner(backend, op, key, simulator.current, False, *options)
    except (TypeError, RuntimeError):
        _blame(backend, call)
        raise
    if (
        overwrite
        and backend.is_writable(call[1][0], inputs[0])
        and _is_apart(runner.specs, addresses)
    ):
        runner = _runner(backend, op, key, simulator.current, True, *options)
    return runner, inputs, addresses


def _blame(backend: Backend, call: Call) -> None:
    """Names an option that cannot be hashed, or an array that has no address."""
    op, inputs, options, _ = call
    op.check(options)
    for name, value in zip(op.names, inputs, strict=True):
        try:
            backend.inspect((value,))
        except RuntimeError as error:
            raise not_dense(name) from error


def not_dense(name: str) -> TypeError:
    return TypeError(
        f"{name} must be a plain dense array, but has no strided memory of its own: it is sparse, "
        f"nested, freed or a wrapper such as a DTensor"
    )


def _is_apart(specs: Specs, addresses: list[Any]) -> bool:
    """Whether the first input shares memory neither with itself nor with another."""
    (start, end), *others = (
        byte_range(spec, address)
        for spec, address in zip(specs, addresses, strict=True)
        if spec and not spec.is_number
    )
    assert specs[0] is not None
    return not may_overlap_itself(specs[0]) and all(b <= start or end <= a for a, b in others)


def check_not_an_array(op: AnyOp, index: int, kind: type, array_type: type) -> Spec | None:
    """The spec of an input that is not an array of the call's library, if it may be that."""
    name = op.names[index]
    if kind is type(None) and name in op.optional:
        return None
    if kind is float and name in op.numbers:
        return NUMBER
    raise TypeError(
        f"{name} must be a {library_of(array_type)}, like {op.names[0]}, but is "
        f"{library_of(kind)}: all arrays must be of one library and on one device"
    )


@lru_cache(maxsize=1024, typed=True)  # or 1.0 would pass for 1
def _runner(
    backend: Backend,
    op: AnyOp,
    key: tuple[Any, ...],
    simulated: Device,
    overwrites: bool,
    *given: Any,
) -> Runner:
    options = op.options(*op.check(given))
    specs: list[Spec | None] = []
    places = []
    for index, (name, entry) in enumerate(zip(op.names, key, strict=True)):
        if isinstance(entry, type):
            specs.append(check_not_an_array(op, index, entry, backend.array_type))
            continue
        (spec, place), misalignment = backend.describe(name, entry[1:]), entry[0] & 15
        if not entry[0] and count(spec.shape):
            raise not_dense(name)
        if misalignment % ITEMSIZE.get(spec.dtype, 1):
            raise ValueError(f"{name} starts in the middle of a {spec.dtype} element: copy it")
        specs.append(spec._replace(misalignment=misalignment))
        places.append(place)
        if place != places[0]:
            raise ValueError(
                f"{name} is on {place_name(place)} but {op.names[0]} is on "
                f"{place_name(places[0])}: all arrays must be on one device"
            )
    context = context_of(backend, place, simulated)
    with context.made_current():
        return Runner(context, op, op.inputs(*specs), options, overwrites)
