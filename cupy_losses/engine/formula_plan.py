"""The launches of a formula: one kernel for the loss and its gradients, and the sums around it."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import replace
from functools import cache, partial
from math import inf, isnan

from ..interop.context import Context
from ..interop.op import Array, Backward, Forward, Op, Options, Outputs, Specs
from ..interop.spec import ITEMSIZE, NUMBER, Spec, broadcast_to, count, dense, is_laid_out_like
from ..kernels_cu.runtime.arguments import Value
from ..kernels_cu.runtime.limits import DeviceLimits
from ..kernels_cu.runtime.sources import C_TYPES, Program
from . import schedules
from .formula import Formula, Shapes, check_options
from .grid import Grid, total_launcher
from .positions import Axis, axes_of, encode
from .schedules import Layout, Operand, Schedule
from .sums import Sum

_PER_CALL = (
    *("variables", "gradients", "assumed", "denominator", "losses", "total"),
    *("upstream", "upstream_stride", "hint"),
)


def formula_op(name: str, formula: Formula) -> Op:
    return Op(
        name,
        inputs=formula.variables,
        required=len(formula.inputs),
        numbers=formula.params,
        check=check_options,
        describe=formula.describe,
        plan=partial(FormulaPlan, formula),
    )


def _kind(
    formula: Formula,
    index: int,
    spec: Spec | None,
    full: Spec,
    axes: list[Axis],
    schedule: Schedule,
) -> str:
    """`Kind` in formula.cuh."""
    if spec is None or spec is NUMBER:
        return "kAbsent" if spec is None else "kNumber"
    if formula.has_rows:
        return (
            "kStrided" if formula.variables[index] in formula.inputs + formula.labels else "kSingle"
        )
    if (
        spec.shape
        and not spec.misalignment
        and is_laid_out_like(broadcast_to(spec, full.shape), full)
    ):
        return "kFlat"
    if count(spec.shape) == 1:
        return "kSingle"
    width = schedule.settings["kWidth"]
    *outer, inner = axes
    if inner.strides[index] != 1 or (outer and inner.size % width):
        return "kStrided"
    operand = Operand(index, 1, ITEMSIZE[spec.dtype], spec.misalignment)
    is_aligned = schedules.is_aligned(operand, width, [axis.strides[index] for axis in outer])
    return "kPacks" if is_aligned else "kRuns"


def _pointwise(specs: Specs, shapes: Shapes, limits: DeviceLimits) -> tuple[list[Axis], Schedule]:
    shape, order, accumulator, _ = shapes
    spread = [broadcast_to(spec or NUMBER, shape) for spec in specs]
    axes = axes_of(shape, order, spread)
    axes = [Axis(size, (*strides, 0)) for size, strides in axes]
    axes[-1] = Axis(axes[-1].size, (*axes[-1].strides[:-1], 1))
    sizes = [ITEMSIZE[spec.dtype] for spec in specs if spec and spec.shape] or [4]
    return axes, schedules.elements(limits, sizes, ITEMSIZE[accumulator])


def _rows(
    formula: Formula,
    specs: Specs,
    written: list[str],
    fulls: list[Spec],
    shapes: Shapes,
    limits: DeviceLimits,
) -> tuple[list[Axis], Schedule, dict[str, Value]]:
    """Also returns the fields of `Args` that are about rows."""
    shape, order, accumulator, _ = shapes
    reads, positions = len(formula.inputs), formula.positions(shape)
    result = dense((*positions, *[1] * (len(shape) - len(positions))), accumulator)
    gradients = [fulls[0], fulls[reads - 1]] if formula.hardest else [fulls[0]]
    operands = [broadcast_to(spec or NUMBER, shape) for spec in (*specs, result, *gradients)]
    axes = axes_of(shape, [dim for dim in order if dim < len(positions)], operands)
    candidates = axes_of(shape, [-2] if formula.hardest else [], operands)

    def operand(slot: int, dtype: str) -> Operand:
        return Operand(
            slot, operands[slot].strides[-1], ITEMSIZE[dtype], operands[slot].misalignment
        )

    own = formula.kernel
    slots = [len(specs) + 1] * (reads - 1) + [len(operands) - 1]
    layout = Layout(
        shape[-1],
        axes + candidates,
        [operand(slot, operands[slot].dtype) for slot in range(reads)],
        list(map(operand, slots, written)),
        ITEMSIZE[accumulator],
        own.stats_values if own else len(formula.sums) * (3 if formula.norms else 1),
        is_costly=own is not None,
    )
    if formula.hardest:
        schedule = schedules.choose_rows_at_once(layout, limits)
    elif order[-1] == len(shape) - 1:
        keeps_types = all(operands[k].dtype == written[k] for k in range(reads))
        tiles = schedules.choose_row_tiles(layout, limits) if keeps_types else None
        schedule = tiles or schedules.choose_rows(layout, limits)
    else:
        schedule = schedules.choose_rows_across(layout, limits)
    if own and own.sums_twice:  # the row stays on the chip, even where no gradient is written
        schedule = schedule._replace(shared=schedule.shared + schedule.stash, stash=0)
    fields: dict[str, Value] = {
        "column_stride": [spec.strides[-1] for spec in operands],
        "candidates": encode(candidates)[3:],
        "row_length": shape[-1],
    }
    return axes, schedule, fields


class FormulaPlan:
    only_launches = True

    def __init__(
        self, formula: Formula, context: Context, specs: Specs, options: Options, outputs: Outputs
    ) -> None:
        device, reduction = context.device, options[0]
        shape, order, accumulator, result = shapes = formula.shapes(specs)
        full = dense(shape, accumulator, order)
        self._context, self._reduced = context, reduction != "none"

        # A broadcast variable's gradient is written in full, and then summed.
        fulls = [full] * len(specs)
        if formula.hardest:  # all but the candidates have one row for each position
            one_row = dense((*shape[:-2], 1, shape[-1]), accumulator, order)
            fulls[: len(formula.inputs) - 1] = [one_row] * (len(formula.inputs) - 1)
        self._summers = {
            index: (context.allocator(full), cache(partial(Sum, context, full, gradient)))
            for index, (full, gradient) in enumerate(zip(fulls, outputs.gradients, strict=True))
            if gradient and count(gradient.shape) != count(full.shape)
        }
        direct = {i: g for i, g in enumerate(outputs.gradients) if g and i not in self._summers}
        self.one_pass: Collection[int] = list(direct) if self._reduced else []
        self.guess_key: Hashable = (options, tuple(spec and spec.dtype for spec in specs))

        written = [direct[i].dtype if i in direct else accumulator for i in range(len(specs))]
        positions = count(formula.positions(shape))
        if formula.has_rows:
            axes, schedule, fields = _rows(formula, specs, written, fulls, shapes, device.limits)
            more = {
                "kReads": len(formula.inputs),
                "kSums": len(formula.sums),
                "kRun": 0,
                "kTail": 0,
            }
            more |= {"kNorms": formula.norms, "kHardest": formula.hardest}
            file = formula.kernel.file if formula.kernel else "math/rowwise.cu"
            more |= formula.kernel.settings if formula.kernel else ()
        else:
            file = "traversal/pointwise.cu"
            axes, schedule = _pointwise(specs, shapes, device.limits)
            fields, more = {"column_stride": [], "candidates": [], "row_length": 0}, {}
        self.schedule = schedule

        code = [f'#include "{formula.header}"']
        for index, spec in enumerate(specs):
            kind = _kind(formula, index, spec, full, axes, schedule)
            dtype = spec.dtype if spec and spec is not NUMBER else accumulator
            traits = f"{kind}, {C_TYPES[dtype]}, {C_TYPES[written[index]]}"
            has_gradient = int(outputs.gradients[index] is not None)
            code.append(
                f"template <> struct Variable<{index}> : Declared<{traits}, {has_gradient}> {{}};"
            )
        settings: dict[str, str | int] = {
            "Acc": accumulator,
            "Result": result,
            "kVariables": len(specs),
            "kOperands": len(axes[0].strides),
            "kThreads": schedule.threads,
            "kResidentBlocks": schedule.resident,
            **more,
            **schedule.settings,
        }
        self.program = program = Program(
            file,
            tuple(settings.items()),
            schedule.cluster,
            "\n".join([*code, formula.code()]),
            formula.quotes,
        )

        kernel = device.kernel(program, "loss")
        self._weights = formula.divisor_index(specs, options)
        divisor: float = positions if reduction == "mean" else 1
        if self._weights is not None:  # then it serves only where the weights add up to 0
            divisor = inf if formula.zero_if_weightless and positions else 0
        packer = kernel.arguments.bind(
            {
                "positions": encode(axes),
                **fields,
                "inverse": 1 / divisor if divisor else inf,
                "reduced": self._reduced,
                "on_chip": schedule.on_chip,
            },
            _PER_CALL,
            variables="".join("d" if spec is NUMBER else "Q" for spec in specs),
        )
        self._grid = grid = Grid(kernel, packer, schedule, positions)
        self._total = None
        if self._reduced and not grid.is_one_wave:
            self._total = total_launcher(device, accumulator, grid.blocks, divisor)
        self.scratch_bytes = grid.sums_bytes if self._reduced else 0

        if self._weights is not None and (weights := specs[self._weights]):
            each = (*formula.positions(shape), 1) if formula.has_rows else shape
            self._sum_weights = Sum(context, broadcast_to(weights, each), dense((), accumulator))

    def forward(self, call: Forward) -> list[Array] | None:
        stream, inputs, result, scratch = call.stream, call.inputs, call.result, call.scratch
        made, denominator = None, 0
        if self._weights is not None:
            denominator = call.saved
            made = self._sum_weights(stream, inputs[self._weights], denominator)
        launch = self._grid.one_pass if any(call.gradients) else self._grid.loss_only
        losses, total = (scratch, 0 if self._total else result) if self._reduced else (result, 0)
        launch(stream, *inputs, *call.gradients, call.assumed, denominator, losses, total, 0, 0, 0)
        if self._total:
            self._total(stream, scratch, denominator, result)
        return made

    def backward(self, call: Backward) -> list[Array]:
        gradients = call.gradients
        made, to = [], list(gradients)
        summed = [index for index in self._summers if gradients[index]]
        for index in summed:
            made.append(self._summers[index][0]())
            to[index] = self._context.backend.address(made[-1])
        if any(to) and call.upstream:  # an empty array has no address
            launch = self._grid.backward if isnan(call.assumed) else self._grid.verify
            denominator = 0 if self._weights is None else call.saved
            values = *call.inputs, *to, call.assumed, denominator
            launch(call.stream, *values, 0, 0, *call.upstream_fields)
        for index in summed:
            made += self._summers[index][1]()(call.stream, to[index], gradients[index])
        return made


def first_gradient_plan(
    context: Context, formula: Formula, specs: Specs, dtype: str
) -> FormulaPlan:
    """For use inside another op: unreduced, and with only the first input's gradient, which is of
    `dtype` and in C order."""
    formula = replace(formula, in_c_order=True)
    outputs = formula.describe(specs, ("none",))
    assert outputs.gradients[0] is not None
    gradients = (outputs.gradients[0]._replace(dtype=dtype), *[None] * (len(specs) - 1))
    return FormulaPlan(formula, context, specs, ("none",), outputs._replace(gradients=gradients))
