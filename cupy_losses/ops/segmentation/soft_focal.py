"""The focal loss with a target for each class: the check of that target, and soft_focal.cu."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from ...engine.formula import Formula, RowKernel
from ...engine.formula_plan import FormulaPlan
from ...engine.labels import HEADER_BYTES, LabelCheck, check_settings, share_rule
from ...engine.softmax import Settings
from ...engine.views import undone, viewed
from ...interop.context import Context
from ...interop.op import Array, Backward, Check, Forward, Outputs, Specs
from ...interop.spec import ITEMSIZE, NUMBER, dense
from ...kernels_cu.runtime.sources import Program


def _as_rows(specs: Specs, settings: Settings) -> tuple[Formula, Specs, Outputs, list[int]]:
    """The formula, its variables with the classes last, its outputs, and that order of the axes."""
    input, target, weight, _ = specs
    assert input is not None
    axis = min(1, len(input.shape) - 1)
    dims = [*(dim for dim in range(len(input.shape)) if dim != axis), axis]
    arrays = viewed(input, dims), viewed(target, dims), *([weight] if weight else [])
    names = ("input", "target", "weight")[: len(arrays)]
    formula = Formula(
        "", names, ("gamma", "spoiled"), kernel=RowKernel("math/soft_focal.cu", (), 3, True)
    )
    variables = *arrays, NUMBER, dense((), formula.shapes((*arrays, NUMBER, NUMBER)).accumulator)
    outputs = formula.describe(variables, (settings.reduction,))
    gradients = *outputs.gradients[:2], *[None] * (len(variables) - 2)
    return formula, variables, outputs._replace(gradients=gradients), dims


def describe(specs: Specs, settings: Settings) -> Outputs:
    _, _, outputs, dims = _as_rows(specs, settings)
    gradients = [spec and viewed(spec, undone(dims)) for spec in outputs.gradients[:2]]
    return Outputs(
        outputs.result, HEADER_BYTES, (*gradients, None, None), check=Check(settings.check)
    )


class SoftFocalPlan:
    only_launches = True

    def __init__(self, context: Context, specs: Specs, settings: Settings) -> None:
        formula, variables, outputs, _ = _as_rows(specs, settings)
        target, acc = specs[1], outputs.result.dtype
        assert target is not None
        self._rows = FormulaPlan(formula, context, variables, (settings.reduction,), outputs)
        self.one_pass = self._rows.one_pass
        self.guess_key: Hashable = self._rows.guess_key, settings
        self._check = LabelCheck(
            context.device,
            Program("ops/labels.cu", (*check_settings(target, acc).items(), ("kOperands", 1))),
            target,
            share_rule(target, ignore_index=None),
            0,
            reduced=True,
            divide_by_weight=False,
            in_memory_order=True,
        )
        self.scratch_bytes = max(self._rows.scratch_bytes, self._check.scratch_bytes)
        self._arrays, self._gamma = len(formula.inputs), settings.gamma
        self._spoiled = 2 * ITEMSIZE[acc]  # its place in the Header

    def _variables(self, call: Forward | Backward) -> dict[str, Any]:
        inputs = *call.inputs[: self._arrays], self._gamma, call.saved + self._spoiled
        return {"inputs": inputs, "gradients": (*call.gradients[: self._arrays], 0, 0)}

    def forward(self, call: Forward) -> Sequence[Array] | None:
        self._check.start(call, call.inputs[1], header=call.saved)
        return self._rows.forward(call._replace(**self._variables(call)))

    def backward(self, call: Backward) -> Sequence[Array] | None:
        return self._rows.backward(call._replace(**self._variables(call)))
