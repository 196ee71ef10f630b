"""An op on formulas whose arrays are first given other axes, without a copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..interop.context import Context
from ..interop.op import Op, Options, Outputs, Plan, Specs
from ..interop.spec import NUMBER, Spec
from .formula import Formula
from .formula_plan import FormulaPlan

Dims = Sequence[int | None]  # for each axis of a view, the array's own, or None for a new one


class View(NamedTuple):
    """How one call reaches a formula."""

    formula: Formula
    reduction: str
    dims: Sequence[Dims] = ()  # of the leading inputs; the others stay as they are


def viewed(spec: Spec | None, dims: Dims) -> Spec:
    assert spec is not None
    shape = tuple(1 if dim is None else spec.shape[dim] for dim in dims)
    strides = tuple(0 if dim is None else spec.strides[dim] for dim in dims)
    return spec._replace(shape=shape, strides=strides)


def undone(dims: Dims) -> Dims:
    return [dims.index(dim) for dim in range(len(dims)) if dim in dims]


def _each(specs: Specs, dims: Sequence[Dims]) -> Specs:
    pairs = zip(specs, dims, strict=False)
    return (*(spec and viewed(spec, each) for spec, each in pairs), *specs[len(dims) :])


def viewing_op(
    name: str,
    formula: Formula,
    check: Callable[[Options], Options],
    view: Callable[[Sequence[Spec], Options], View],
) -> Op:
    """`view` also checks the shapes. Its formulas all have the variables of `formula`, of which
    `mean_over` may be left out, and then looks like a number."""

    def resolve(specs: Specs, options: Options) -> tuple[View, Specs, Outputs]:
        found = view([spec or NUMBER for spec in specs], options)
        specs = _each(specs, found.dims)
        return found, specs, found.formula.describe(specs, (found.reduction,))

    def describe(specs: Specs, options: Options) -> Outputs:
        found, _, outputs = resolve(specs, options)
        return outputs._replace(gradients=_each(outputs.gradients, list(map(undone, found.dims))))

    def plan(context: Context, specs: Specs, options: Options, _: Outputs) -> Plan:
        found, specs, outputs = resolve(specs, options)
        return FormulaPlan(found.formula, context, specs, (found.reduction,), outputs)

    numbers = tuple(name for name in formula.params if name not in formula.labels)
    required = len(formula.inputs if formula.mean_over else formula.variables)
    return Op(name, formula.variables, required, numbers, check, describe, plan).registered()
