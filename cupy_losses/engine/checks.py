"""Checks of options and arrays that ops share. Each error names the argument and the cause."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection, Mapping
from math import inf
from typing import Annotated, Any

from ..interop.spec import FLOATS, INTEGERS, NUMERIC, Spec, count

REDUCTIONS = ("mean", "sum", "none")
CHECKS = ("auto", "now", "deferred")
LARGEST_OPTION = 1e30  # leaves room in float32


def one_of(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {choices}, but is {value!r}")
    return choices[choices.index(value)]


def flag(name: str, value: object) -> bool:
    if value is not True and value is not False:
        raise TypeError(f"{name} must be True or False, but is {value!r}")
    return value is True


def integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, but is {value!r}")
    return int(value)


def is_number(value: object) -> bool:
    return isinstance(value, int | float | numbers.Real) and not isinstance(value, bool)


def number(name: str, value: Any, low: float = -inf, high: float = inf) -> float:
    if type(value) is not float and not is_number(value):
        raise TypeError(f"{name} must be a number, but is {value!r}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be between {low:g} and {high:g}, but is {value}")
    return float(value)


def positive(name: str, value: Any) -> float:
    checked = number(name, value)
    if not checked > 0:
        raise ValueError(f"{name} must be positive, but is {checked}")
    return checked


def plain_number(name: str, value: Any) -> float:
    """A Python bool, int or float."""
    if isinstance(value, bool):
        return value
    return integer(name, value) if isinstance(value, numbers.Integral) else number(name, value)


def number_or_array(name: str, value: Any) -> Any:
    """A number as a float. Anything else is checked with the arrays."""
    if value is None:
        raise TypeError(f"{name} must be a number or an array, but is None")
    return float(value) if isinstance(value, int | float | numbers.Real) else value


Checker = Callable[[str, Any], Any]


def between(low: float, high: float) -> Checker:
    return lambda name, value: number(name, value, low, high)


def among(choices: tuple[str, ...]) -> Checker:
    return lambda name, value: one_of(name, value, choices)


def at_least(least: int) -> Checker:
    def check(name: str, value: Any) -> int:
        if (checked := integer(name, value)) < least:
            wanted = "positive" if least == 1 else f"at least {least}"
            raise ValueError(f"{name} must be {wanted}, but is {checked}")
        return checked

    return check


def none_or(check: Checker) -> Checker:
    return lambda name, value: None if value is None else check(name, value)


temperature = between(1e-12, 1e12)

# The types of options that several ops have.
Integer = Annotated[int, integer]
Flag = Annotated[bool, flag]
Share = Annotated[float, between(0, 1)]
Factor = Annotated[float, between(0, LARGEST_OPTION)]
Temperature = Annotated[float, temperature]
Cap = Annotated[float | None, none_or(between(1e-30, LARGEST_OPTION))]
ReductionName = Annotated[str, among(REDUCTIONS)]
ChunkRows = Annotated[int | None, none_or(at_least(1))]
CheckMode = Annotated[str, among(CHECKS)]


def normalizer(value: Any, reduction: str, name: str = "normalizer") -> Any:
    """A number as a float. An array is for `require_one_value`."""
    if value is not None and reduction != "mean":
        raise ValueError(f"{name} needs reduction='mean', but reduction is {reduction!r}")
    return number(name, value, 0, LARGEST_OPTION) if is_number(value) else value


def require_one_value(name: str, spec: Spec | None) -> None:
    if spec and not spec.is_number:
        require_dtype(name, spec, NUMERIC, "an integer or a float")
        if count(spec.shape) != 1:
            raise ValueError(f"{name} must be one value, but has shape {spec.shape}")


def listed(specs: Mapping[str, Spec]) -> str:
    """Arrays with their shapes, for a message."""
    return ", ".join(f"{name} {spec.shape}" for name, spec in specs.items())


def require_dtype(name: str, spec: Spec, dtypes: Collection[str], wanted: str) -> None:
    if spec.dtype not in dtypes:
        raise TypeError(f"{name} must hold {wanted}, but has dtype {spec.dtype}")


def require_float(name: str, spec: Spec) -> None:
    require_dtype(name, spec, FLOATS, "float16, bfloat16, float32 or float64")


def require_integers(name: str, spec: Spec) -> None:
    require_dtype(name, spec, INTEGERS, "integer labels")


def require_type_of(input: Spec, others: Mapping[str, Spec | None], of: str = "input") -> None:
    for name, spec in others.items():
        if spec is not None:
            require_dtype(name, spec, (input.dtype,), f"{input.dtype}, like {of}")


def require_lengths(lengths: Spec | None, shape: tuple[int, ...]) -> None:
    if lengths is not None:
        require_dtype("lengths", lengths, INTEGERS, "integers")
        if lengths.shape != shape:
            raise ValueError(f"lengths must have shape {shape}, but has {lengths.shape}")


def accumulator(*specs: Spec) -> str:
    """The type that sums are kept in, which is also that of a loss."""
    return "float64" if any(spec.dtype == "float64" for spec in specs) else "float32"
