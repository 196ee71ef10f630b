"""A loss over broadcast arrays, element by element or row by row: its shapes and its launches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from ..interop.op import Outputs
from ..interop.plan import Direction, Plan
from ..interop.spec import (
    FLOATS,
    ITEMSIZE,
    NUMBER,
    Spec,
    Specs,
    broadcast_to,
    count,
    dense,
    is_laid_out_like,
    memory_order,
)
from ..kernels_cu.runtime.arguments import Value
from . import checks, schedules
from .loss_kernel import LossKernel, Math, Operands, per_position, traverse, variable
from .positions import MAX_AXES, Axis, axes_of, encode
from .schedules.layout import Operand, is_aligned
from .sums import sum_to
from .texts import function_of

MAX_ROW_LENGTH = 2**30
_LEAST_PLANE = 8  # rows that run across smaller planes get their gradients in rows instead


class Shapes(NamedTuple):
    """Of one call."""

    shape: tuple[int, ...]  # that the arrays broadcast to
    order: list[int]  # of its dimensions, outermost first, in the result and the gradients
    accumulator: str
    result: str  # its dtype


@dataclass(frozen=True)
class Formula:
    """Pointwise without sums or `math`. Its variables are its inputs, then its params."""

    value: str
    inputs: tuple[str, ...]
    params: tuple[str, ...] = ()
    sums: tuple[tuple[str, str], ...] = ()
    constants: tuple[str, ...] = ()  # variables that have no gradient, as the next two have none
    mean_over: str | None = None  # a param whose sum, if it is given, is the mean's denominator
    zero_if_weightless: bool = False  # is that mean, in place of torch's 0 / 0
    promotes: bool = False  # the first input may hold integers, if another holds floats
    is_users: bool = False  # its texts are read as mathematics
    header: str = "math/dual.cuh"  # or one that includes it, and adds functions
    in_c_order: bool = False  # the result and the gradients, whatever the inputs' layout
    # For rows only:
    labels: tuple[str, ...] = ()  # params with a value for each row, which broadcast with the rows
    norms: bool = False  # each sum is instead the p-norm of its terms, with p the last param
    hardest: bool = False  # a position's loss is the largest along the second-last axis
    keeps_type: bool = False  # the result has the inputs' type, and is not reduced
    math: Math | None = None  # what no formula can say, in place of the sums and the value

    @property
    def has_rows(self) -> bool:
        return bool(self.sums or self.math)

    @property
    def variables(self) -> tuple[str, ...]:
        return self.inputs + self.params

    def _math(self) -> Math:
        """With the functions that pointwise.cu or rowwise.cuh asks for."""
        known = {name: f"v[{k}]" for k, name in enumerate(self.variables)}
        quotes = [(f"sum {name}", text) for name, text in self.sums]
        terms = [function_of(text, label, known, self.is_users) for label, text in quotes]
        code = [f'#include "{self.header}"\n', *(definition for definition, _ in terms)]
        if not self.sums:
            definition, call = function_of(self.value, "formula", known, self.is_users)
            code += definition, f"DEVICE real loss_of(const real* v) {{ return {call}; }}"
            return Math("", "ops/pointwise.cu", {}, "".join(code), (("formula", self.value),))
        known = {name: known[name] for name in self.params}
        known |= {name: f"sums[{s}]" for s, (name, _) in enumerate(self.sums)}
        definition, call = function_of(self.value, "value", known, self.is_users)
        each = "".join(f"terms[{s}] = {term}; " for s, (_, term) in enumerate(terms))
        code += definition, f"DEVICE void terms_of(const real* v, real* terms) {{ {each}}}\n"
        code.append(f"DEVICE real value_of(const real* sums, const real* v) {{ return {call}; }}")
        return Math(
            "Rowwise",
            "math/rowwise.cuh",
            {"kSums": len(self.sums), "kNorms": self.norms},
            "".join(code),
            (*quotes, ("value", self.value)),
            stats_values=len(self.sums) * (3 if self.norms else 1),
        )

    def shapes(self, specs: Specs) -> Shapes:
        pairs = zip(self.variables, specs, strict=True)
        arrays = {name: spec for name, spec in pairs if spec and not spec.is_number}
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
            require_broadcasts(name, arrays[name], () if self.has_rows else shape)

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

    def _positions(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the losses, given that of the inputs."""
        return shape[: -1 - self.hardest] if self.has_rows else shape

    def _full_shape(self, index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Of a variable's gradient, before any broadcast is undone."""
        is_shared = self.hardest and index != len(self.inputs) - 1  # by the candidates
        return (*shape[:-2], 1, shape[-1]) if is_shared else shape

    def _is_single(self, index: int, spec: Spec) -> bool:
        """Whether the kernel sums its gradient, as that of a learnt parameter."""
        is_param = index >= len(self.inputs)
        return is_param if self.has_rows else all(size == 1 for size in spec.shape)

    def describe(self, specs: Specs, reduction: str) -> Outputs:
        shape, order, accumulator, dtype = self.shapes(specs)
        gradients: list[Spec | None] = [None] * len(specs)
        early = gradients.copy()
        for index, (name, spec) in enumerate(zip(self.variables, specs, strict=True)):
            if (
                spec
                and spec.dtype in FLOATS
                and name not in (*self.constants, *self.labels, self.mean_over)
            ):
                extra = len(shape) - len(spec.shape)
                dims = [dim - extra for dim in order if dim >= extra]
                gradients[index] = dense(spec.shape, spec.dtype, dims)
                is_whole = count(spec.shape) == count(self._full_shape(index, shape))
                if reduction != "none" and (is_whole or self._is_single(index, spec)):
                    early[index] = gradients[index]
        result = dense((), accumulator)
        if reduction == "none":
            result = dense(self._positions(shape), dtype, None if self.has_rows else order)
        saved = {"denominator": result} if self._weights(specs, reduction) else {}
        return Outputs((result,), gradients, saved, early)

    def _weights(self, specs: Specs, reduction: str) -> Spec | None:
        """The variable whose sum is this call's denominator, if any."""
        is_weighted = self.mean_over and reduction == "mean"
        return specs[self.variables.index(self.mean_over or "")] if is_weighted else None

    def plan(
        self,
        plan: Plan,
        specs: Specs,
        gradients: Specs,
        reduction: str = "none",
        direction: Direction | None = None,
        **fields: Value | Spec,
    ) -> None:
        """Within another op, a direction of its own. `fields` are any of the Math's."""
        shapes, direction = self.shapes(specs), direction or plan.direction
        kernel = (self._rows if self.has_rows else self._elements)(plan, specs, gradients, shapes)
        divisor: float = kernel.positions if reduction == "mean" else 1
        denominator = None
        if weights := self._weights(specs, reduction):
            # The divisor then serves only where the weights add up to 0.
            divisor = inf if self.zero_if_weightless and kernel.positions else 0
            each = (*self._positions(shapes.shape), *[1] * self.has_rows)
            denominator = plan.saved["denominator"]
            if not direction.upstream:
                sum_to(plan, broadcast_to(weights, each), denominator)
        inverse = 1 / divisor if divisor else inf
        divisors: dict[str, Value | Spec] = {"inverse": inverse, "denominator": denominator}
        kernel.launch(direction, reduction != "none", **divisors | fields)

    def _rows(self, plan: Plan, specs: Specs, gradients: Specs, shapes: Shapes) -> LossKernel:
        shape, order, accumulator, dtype = shapes
        positions, arrays = self._positions(shape), len(self.inputs)
        result = dense((*positions, *[1] * (len(shape) - len(positions))), dtype)
        variables = [
            variable(
                spec, gradient, dense(self._full_shape(k, shape), accumulator, order), "kStrided"
            )
            if k < arrays
            else per_position(spec, gradient, result)
            for k, (spec, gradient) in enumerate(zip(specs, gradients, strict=True))
        ]
        operands = Operands(variables, arrays, shape, result, accumulator)
        choose = schedules.for_hardest if self.hardest else schedules.for_formula
        dims = [dim for dim in order if dim < len(positions)]
        return traverse(plan, self.math or self._math(), operands, [dims], choose)

    def _elements(self, plan: Plan, specs: Specs, gradients: Specs, shapes: Shapes) -> LossKernel:
        shape, order, accumulator, _ = shapes
        full = dense(shape, accumulator, order)
        sizes = [ITEMSIZE[spec.dtype] for spec in specs if spec and spec.shape] or [4]
        schedule = schedules.elements(plan.limits, sizes, ITEMSIZE[accumulator])
        *outer, inner = axes_of(shape, order, [broadcast_to(s or NUMBER, shape) for s in specs])
        width = schedule.policy["kWidth"]

        def kind(k: int, spec: Spec) -> str:
            if self._is_single(k, spec):
                return "kSingle"
            if not spec.misalignment and is_laid_out_like(broadcast_to(spec, shape), full):
                return "kFlat"
            if inner.strides[k] != 1 or (outer and inner.size % width):
                return "kStrided"
            operand = Operand(k, 1, ITEMSIZE[spec.dtype], spec.misalignment)
            return (
                "kVectors" if is_aligned(operand, width, [a.strides[k] for a in outer]) else "kRuns"
            )

        variables = [
            variable(spec, gradient, full, kind(k, spec or NUMBER))
            for k, (spec, gradient) in enumerate(zip(specs, gradients, strict=True))
        ]
        operands, math = Operands(variables, 0, shape, full, accumulator), self._math()
        program = operands.program(math.file, math.definitions, **schedule.policy)
        axes = [*outer, Axis(inner.size, (*inner.strides, 1))]  # see pointwise.cu
        axes[:-1] = [Axis(size, (*strides, 0)) for size, strides in outer]
        program = program._replace(quotes=math.quotes)
        return LossKernel(
            plan, operands, program, schedule, {"positions": encode(axes)}, count(shape)
        )


def broadcast(inputs: dict[str, Spec]) -> tuple[int, ...]:
    shape = [1] * max(len(spec.shape) for spec in inputs.values())
    for spec in inputs.values():
        for back, size in enumerate(reversed(spec.shape), 1):
            if shape[-back] == 1:
                shape[-back] = size
            elif size != 1 and size != shape[-back]:
                raise ValueError(f"the shapes do not broadcast: {checks.listed(inputs)}")
    return tuple(shape)


def require_broadcasts(name: str, spec: Spec, shape: Sequence[int]) -> None:
    pairs = zip(reversed(spec.shape), reversed(shape), strict=False)
    if len(spec.shape) > len(shape) or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(
            f"{name} has shape {spec.shape}, which does not broadcast to {tuple(shape)}"
        )
