"""Everything about a call that its data does not change, checked once and cached."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, NamedTuple

from ..kernels_cu import simulator
from ..kernels_cu.device import Device
from .backend import HOST, Backend, library_of
from .guess import Guess, guess_for
from .op import Array, Call, Op, Options, Outputs, Plan, Specs
from .spec import ITEMSIZE, NUMBER, Spec, byte_range, may_overlap_itself

Allocate = Callable[[], Array]


class Prepared(NamedTuple):
    device: Device
    place: int
    specs: Specs
    outputs: Outputs
    plan: Plan
    overwrites: bool
    guess: Guess | None
    new_result: Allocate
    new_saved: tuple[Allocate, ...]
    new_gradients: tuple[Allocate | None, ...]


def prepare(backend: Backend, call: Call) -> tuple[Prepared, list[Array], list[Any]]:
    """Also returns the inputs as the kernels read them, and their addresses."""
    inputs, addresses = [], []
    key: list[Hashable] = []
    for value in call.inputs:
        if value is not None:
            value = backend.adopt(value)
        inputs.append(value)
        if isinstance(value, backend.array_type):
            address, traits = backend.inspect(value)
            addresses.append(address)
            key.append((traits, address & 15))
        else:
            addresses.append(0 if value is None else value)
            key.append(type(value))
    lookup = (backend, call.op, tuple(key), call.options, simulator.current)
    prepared = _prepare(*lookup, False)
    if call.overwrite and backend.is_writable(inputs[0]) and _is_apart(prepared.specs, addresses):
        prepared = _prepare(*lookup, True)
    return prepared, inputs, addresses


def _is_apart(specs: Specs, addresses: list[Any]) -> bool:
    """Whether the first input shares memory neither with itself nor with another."""
    (start, end), *others = (
        byte_range(spec, address)
        for spec, address in zip(specs, addresses, strict=True)
        if spec and spec is not NUMBER
    )
    assert specs[0] is not None
    return not may_overlap_itself(specs[0]) and all(b <= start or end <= a for a, b in others)


def check_not_an_array(op: Op, index: int, kind: type, array_type: type) -> Spec | None:
    """The spec of an input that is not an array of the call's library, if it may be that."""
    name = op.inputs[index]
    if kind is type(None) and index >= op.required:
        return None
    if kind is float and name in op.numbers:
        return NUMBER
    raise TypeError(
        f"{name} must be a {library_of(array_type)}, as {op.inputs[0]} is, but is "
        f"{library_of(kind)}: all arrays must be of one library and on one device"
    )


def place_name(place: int) -> str:
    return "the CPU" if place == HOST else f"cuda:{place}"


@lru_cache(maxsize=1024)
def _prepare(
    backend: Backend,
    op: Op,
    key: tuple[Any, ...],
    options: Options,
    simulated: Device,
    overwrites: bool,
) -> Prepared:
    specs: list[Spec | None] = []
    places = []
    for index, (name, entry) in enumerate(zip(op.inputs, key, strict=True)):
        if isinstance(entry, type):
            specs.append(check_not_an_array(op, index, entry, backend.array_type))
            continue
        traits, misalignment = entry
        spec, place = backend.describe(name, traits)
        if misalignment % ITEMSIZE.get(spec.dtype, 1):
            raise ValueError(f"{name} starts in the middle of a {spec.dtype} element: copy it first")
        specs.append(spec._replace(misalignment=misalignment))
        places.append(place)
        if place != places[0]:
            raise ValueError(
                f"{name} is on {place_name(place)} but {op.inputs[0]} is on "
                f"{place_name(places[0])}: all arrays must be on one device"
            )

    outputs = op.describe(tuple(specs), options)
    new_gradients = tuple(spec and backend.allocator(spec, place) for spec in outputs.gradients)
    if overwrites:
        outputs = outputs._replace(gradients=(specs[0], *outputs.gradients[1:]))
    if place == HOST:
        device = simulated
    else:
        from ..kernels_cu.gpu import gpu

        device = gpu(place)
    plan = op.plan(device, tuple(specs), options, outputs)
    guesses = plan.one_pass is not None and not overwrites
    return Prepared(
        device,
        place,
        tuple(specs),
        outputs,
        plan,
        overwrites,
        guess_for(device, (op, plan.one_pass)) if guesses else None,
        backend.allocator(outputs.result, place),
        tuple(backend.allocator(spec, place) for spec in outputs.saved),
        new_gradients,
    )
