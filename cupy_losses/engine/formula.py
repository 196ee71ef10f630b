"""A loss given as a formula: its names, the code generated from it, and the shapes of a call."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..interop.op import Options, Outputs, Specs
from ..interop.spec import FLOATS, ITEMSIZE, NUMBER, Spec, count, dense, memory_order
from ..kernels_cu.runtime.signature import without_comments
from . import checks
from .mathematics import as_mathematics
from .positions import MAX_AXES

MAX_ROW_LENGTH = 2**30
_LEAST_PLANE = 8  # rows that run across smaller planes get their gradients in rows instead

# What goes around a text. A path without a return would be undefined, and gives NaN instead.
_EXPRESSION = "return ", "\n;"
_BODY = "if (true) { ", "\n} return real(NAN, NAN);"


class Shapes(NamedTuple):
    """Of one call."""

    shape: tuple[int, ...]  # that the arrays broadcast to
    order: list[int]  # of its dimensions, outermost first, in the result and the gradients
    accumulator: str
    result: str  # its dtype


class RowKernel(NamedTuple):
    """Mathematics along rows that no formula can say, in a file that stands in for rowwise.cu."""

    file: str
    settings: tuple[tuple[str, int], ...]
    stats_values: int
    sums_twice: bool


@dataclass(frozen=True)
class Formula:
    """Pointwise if it has no sums. Its variables are its inputs, then its params."""

    value: str
    inputs: tuple[str, ...]
    params: tuple[str, ...] = ()
    sums: tuple[tuple[str, str], ...] = ()
    mean_over: str | None = None  # a param whose sum, if it is given, is the mean's denominator
    zero_if_weightless: bool = False  # is that mean, in place of torch's 0 / 0
    promotes: bool = False  # the first input may hold integers, if another holds floats
    is_users: bool = False  # its texts are read as mathematics
    header: str = "math/formula.cuh"  # or one that includes it, and adds functions
    in_c_order: bool = False  # the result and the gradients, whatever the inputs' layout
    # For sums only:
    labels: tuple[str, ...] = ()  # params with a value for each row, which broadcast with the rows
    norms: bool = False  # each sum is instead the p-norm of its terms, with p the last param
    hardest: bool = False  # a position's loss is the largest along the second-last axis
    keeps_type: bool = False  # the result has the inputs' type, and is not reduced
    kernel: RowKernel | None = None  # in place of the sums and the value

    @property
    def has_rows(self) -> bool:
        return bool(self.sums or self.kernel)

    @property
    def variables(self) -> tuple[str, ...]:
        return self.inputs + self.params

    @property
    def quotes(self) -> tuple[tuple[str, str], ...]:
        """The texts, by the names that compile errors give them."""
        value = ("value" if self.sums else "formula", self.value)
        return (*((f"sum {name}", text) for name, text in self.sums), value)

    def code(self) -> str:
        """The functions that pointwise.cu or rowwise.cu asks for."""
        if self.kernel:
            return ""
        sums = [name for name, _ in self.sums]
        scopes = [self.variables] * len(sums) + [(*sums, *self.params) if sums else self.variables]
        lines = ["namespace formula {"]
        for number, ((label, text), names) in enumerate(zip(self.quotes, scopes, strict=True)):
            text = as_mathematics(text, label, names) if self.is_users else text
            start, end = _BODY if re.search(r"\breturn\b", without_comments(text)) else _EXPRESSION
            parameters = ", ".join(f"[[maybe_unused]] real {name}" for name in names)
            lines += [f"DEVICE real _text{number}({parameters}) {{", f'#line 1 "{label}"']
            lines += [f"{start}{text}{end}", "}"]
        lines.append("}")

        each = [f"v[{k}]" for k in range(len(self.variables))]
        if not sums:
            body = f"return formula::_text0({', '.join(each)});"
            return "\n".join([*lines, f"DEVICE real loss_of(const real* v) {{ {body} }}"])
        terms = [f"terms[{s}] = formula::_text{s}({', '.join(each)});" for s in range(len(sums))]
        known = [f"sums[{s}]" for s in range(len(sums))] + each[len(self.inputs) :]
        body = f"return formula::_text{len(sums)}({', '.join(known)});"
        lines.append(f"DEVICE void terms_of(const real* v, real* terms) {{ {' '.join(terms)} }}")
        lines.append(f"DEVICE real value_of(const real* sums, const real* v) {{ {body} }}")
        return "\n".join(lines)

    def shapes(self, specs: Specs) -> Shapes:
        arrays = {
            name: spec
            for name, spec in zip(self.variables, specs, strict=True)
            if spec and spec is not NUMBER
        }
        for name, spec in arrays.items():
            checks.require_dtype(name, spec, ITEMSIZE, "floats, integers or booleans")
            if len(spec.shape) > MAX_AXES:
                raise ValueError(
                    f"{name} has {len(spec.shape)} dimensions, over the limit of {MAX_AXES}"
                )
        inputs = {name: arrays[name] for name in self.inputs}
        if not (self.promotes and any(spec.dtype in FLOATS for spec in inputs.values())):
            checks.require_float(self.inputs[0], arrays[self.inputs[0]])
        shape = broadcast(inputs | {name: arrays[name] for name in self.labels if name in arrays})
        for name in (name for name in self.params if name in arrays and name not in self.labels):
            _check_param(name, arrays[name], () if self.has_rows else shape)

        # Follow the layout of the first input that is not broadcast.
        full = [spec for spec in inputs.values() if spec.shape == shape and not self.in_c_order]
        order = memory_order(full[0]) if full else list(range(len(shape)))
        if self.has_rows:
            if not shape or shape[-1] > MAX_ROW_LENGTH:
                raise ValueError(
                    f"{self.inputs[0]} needs a last axis to sum over, of at most {MAX_ROW_LENGTH} "
                    f"elements, but the inputs have shape {shape}"
                )
            last = [len(shape) - 2, len(shape) - 1] if self.hardest else [len(shape) - 1]
            inside = [shape[dim] for dim in order[order.index(last[-1]) + 1 :]]
            if self.hardest or count(inside) < _LEAST_PLANE or shape[-1] < 2:
                order = [dim for dim in order if dim not in last] + last
        accumulator = checks.accumulator(*inputs.values())
        floats = {spec.dtype for spec in inputs.values() if spec.dtype in FLOATS}
        is_kept = self.keeps_type and len(floats) == 1
        return Shapes(shape, order, accumulator, floats.pop() if is_kept else accumulator)

    def positions(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the losses, given that of the inputs."""
        return shape[: -1 - self.hardest] if self.has_rows else shape

    def describe(self, specs: Specs, options: Options) -> Outputs:
        shape, order, accumulator, dtype = self.shapes(specs)
        gradients: list[Spec | None] = []
        for name, spec in zip(self.variables, specs, strict=True):
            is_constant = name == self.mean_over or (self.has_rows and name in self.params)
            if spec is None or spec.dtype not in FLOATS or is_constant:
                gradients.append(None)
                continue
            extra = len(shape) - len(spec.shape)
            gradients.append(
                dense(spec.shape, spec.dtype, [d - extra for d in order if d >= extra])
            )
        if options[0] != "none":
            result = dense((), accumulator)
        else:
            result = dense(self.positions(shape), dtype, None if self.has_rows else order)
        is_weighted = self.divisor_index(specs, options) is not None
        return Outputs(result, ITEMSIZE[accumulator] if is_weighted else 0, tuple(gradients))

    def divisor_index(self, specs: Specs, options: Options) -> int | None:
        """The variable whose sum is this call's denominator, if any."""
        if self.mean_over is None or options[0] != "mean":
            return None
        index = self.variables.index(self.mean_over)
        return None if specs[index] is None else index


def check_options(options: Options) -> Options:
    return (checks.one_of("reduction", options[0], checks.REDUCTIONS),)


def broadcast(inputs: dict[str, Spec]) -> tuple[int, ...]:
    shape = [1] * max(len(spec.shape) for spec in inputs.values())
    for spec in inputs.values():
        for back, size in enumerate(reversed(spec.shape), 1):
            if shape[-back] == 1:
                shape[-back] = size
            elif size != 1 and size != shape[-back]:
                raise ValueError(f"the shapes do not broadcast: {checks.listed(inputs)}")
    return tuple(shape)


def _check_param(name: str, spec: Spec, shape: Sequence[int]) -> None:
    pairs = zip(reversed(spec.shape), reversed(shape), strict=False)
    if len(spec.shape) > len(shape) or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(
            f"{name} has shape {spec.shape}, which does not broadcast to {tuple(shape)}"
        )
