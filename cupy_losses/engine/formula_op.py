"""An op that is a formula of its inputs, perhaps with other axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..interop.op import InputsT, Op, OptionsT, Outputs, Policy
from ..interop.plan import Plan
from ..interop.spec import Specs, viewed
from . import checks
from .formula import Formula

Dims = Sequence[int | None]  # as `viewed` takes them


class Reducing(NamedTuple):
    """The options of most formulas."""

    reduction: checks.ReductionName


class View(NamedTuple):
    """How one call reaches a formula, whose variables are the op's inputs."""

    formula: Formula
    reduction: str
    dims: Sequence[Dims] = ()  # of the leading inputs; the others stay as they are

    def of(self, specs: Specs) -> Specs:
        pairs = zip(specs, self.dims, strict=False)
        return (*(spec and viewed(spec, each) for spec, each in pairs), *specs[len(self.dims) :])

    def describe(self, inputs: Specs) -> Outputs:
        outputs = self.formula.describe(self.of(inputs), self.reduction)
        undone = [[each.index(d) for d in range(len(each)) if d in each] for each in self.dims]
        back = self._replace(dims=undone)
        return outputs._replace(gradients=back.of(outputs.gradients), early=back.of(outputs.early))

    def plan(self, plan: Plan, inputs: Specs, gradients: Specs) -> None:
        self.formula.plan(plan, self.of(inputs), self.of(gradients), self.reduction)


def formula_op(
    name: str,
    inputs: type[InputsT],
    options: type[OptionsT],
    view: Callable[[InputsT, OptionsT], View],
    identity: str = "",
) -> Op[InputsT, OptionsT]:
    """`view` also checks the shapes."""

    def describe(given: Any, chosen: OptionsT) -> Outputs:
        return view(given, chosen).describe(given)

    def plan(plan: Plan, given: Any, chosen: OptionsT) -> None:
        view(given, chosen).plan(plan, given, plan.gradients)

    return Op(name, inputs, options, describe, plan, Policy.GUESS, identity=identity)
