"""The launches of a formula: one kernel for the loss and its gradients, and the sums around it."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from functools import cache, partial
from math import inf

from . import _schedules
from ._formula import Formula, Shapes, check_options
from ._grid import Grid, total_launcher
from ._positions import Axis, axes_of, encode
from ._schedules import Layout, Operand, Schedule
from ._sums import Sum
from .interop.op import Addresses, Array, Op, Options, Outputs, Specs
from .interop.site import Site
from .interop.spec import ITEMSIZE, NUMBER, Spec, broadcast_to, count, dense, is_laid_out_like
from .kernels_cu.device import Stream
from .kernels_cu.limits import DeviceLimits
from .kernels_cu.sources import C_TYPES, Program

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


def _kind(spec: Spec | None, full: Spec, is_row: bool) -> str:
    """`Kind` in formula.cuh."""
    if spec is None or spec is NUMBER:
        return "kAbsent" if spec is None else "kNumber"
    if is_row:
        return "kStrided"
    spread = broadcast_to(spec, full.shape)
    if spec.shape and not spec.misalignment and is_laid_out_like(spread, full):
        return "kFlat"
    return "kSingle" if count(spec.shape) == 1 else "kStrided"


def _pointwise(specs: Specs, shapes: Shapes, limits: DeviceLimits) -> tuple[list[Axis], Schedule]:
    shape, order, accumulator = shapes
    spread = [broadcast_to(spec or NUMBER, shape) for spec in specs]
    axes = axes_of(shape, order, spread)
    axes = [Axis(size, (*strides, 0)) for size, strides in axes]
    axes[-1] = Axis(axes[-1].size, (*axes[-1].strides[:-1], 1))
    sizes = [ITEMSIZE[spec.dtype] for spec in specs if spec and spec.shape] or [4]
    return axes, _schedules.elements(limits, sizes, ITEMSIZE[accumulator])


def _rows(
    arrays: list[Spec], gradients: list[str], shapes: Shapes, limits: DeviceLimits
) -> tuple[list[Axis], Schedule, list[int]]:
    shape, order, accumulator = shapes
    spread = [broadcast_to(spec, shape) for spec in arrays]
    operands = [*spread, dense(shape, accumulator, order), dense((*shape[:-1], 1), accumulator)]
    axes = axes_of(shape, order[:-1], operands)
    reads = [
        Operand(slot, spec.strides[-1], ITEMSIZE[spec.dtype], spec.misalignment)
        for slot, spec in enumerate(spread)
    ]
    writes = [Operand(len(arrays), 1, ITEMSIZE[dtype], 0) for dtype in gradients]
    layout = Layout(shape[-1], axes, reads, writes, ITEMSIZE[accumulator])
    return axes, _schedules.choose_rows(layout, limits), [spec.strides[-1] for spec in operands]


class FormulaPlan:
    def __init__(
        self, formula: Formula, site: Site, specs: Specs, options: Options, outputs: Outputs
    ) -> None:
        device, reduction = site.device, options[0]
        shape, order, accumulator = shapes = formula.shapes(specs)
        full = dense(shape, accumulator, order)
        self._site, self._reduced = site, reduction != "none"

        # A broadcast variable's gradient is written in full, and then summed.
        self._new_full = site.backend.allocator(full, site.place)
        self._summers = {
            index: cache(partial(Sum, site, full, gradient))
            for index, gradient in enumerate(outputs.gradients)
            if gradient and count(gradient.shape) != count(shape)
        }
        direct = {i: g for i, g in enumerate(outputs.gradients) if g and i not in self._summers}
        self.one_pass: Collection[int] = list(direct) if self._reduced else []
        self.guess_key: Hashable = (options, tuple(spec and spec.dtype for spec in specs))

        code = ['#include "formula.cuh"']
        written = [direct[i].dtype if i in direct else accumulator for i in range(len(specs))]
        for index, spec in enumerate(specs):
            kind = _kind(spec, full, bool(formula.sums) and index < len(formula.inputs))
            dtype = spec.dtype if spec and spec is not NUMBER else accumulator
            traits = f"{kind}, {C_TYPES[dtype]}, {C_TYPES[written[index]]}"
            has_gradient = int(outputs.gradients[index] is not None)
            code.append(
                f"template <> struct Variable<{index}> : Declared<{traits}, {has_gradient}> {{}};"
            )

        columns: list[int] = []
        if formula.sums:
            arrays = [spec for spec in specs[: len(formula.inputs)] if spec]
            axes, schedule, columns = _rows(arrays, written[: len(arrays)], shapes, device.limits)
            positions, more = count(shape[:-1]), {"kReads": len(arrays), "kSums": len(formula.sums)}
        else:
            axes, schedule = _pointwise(specs, shapes, device.limits)
            positions, more = count(shape), {}
        self.schedule = schedule
        settings: dict[str, str | int] = {
            "Acc": accumulator,
            "kVariables": len(specs),
            "kOperands": len(axes[0].strides),
            "kThreads": schedule.threads,
            "kResidentBlocks": schedule.resident,
            **schedule.settings,
            **more,
        }
        self.program = program = Program(
            "rowwise.cu" if formula.sums else "pointwise.cu",
            tuple(settings.items()),
            schedule.cluster,
            "\n".join([*code, formula.code()]),
            formula.quotes,
        )

        kernel = device.kernel(program, "loss")
        divisor = positions if reduction == "mean" else 1
        packer = kernel.arguments.bind(
            {
                "positions": encode(axes),
                "column_stride": columns,
                "inverse": 1 / divisor if divisor else inf,
                "row_length": shape[-1] if formula.sums else 0,
                "reduced": self._reduced,
                "on_chip": schedule.on_chip,
            },
            _PER_CALL,
            variables="".join("d" if spec is NUMBER else "Q" for spec in specs),
        )
        self._grid = grid = Grid(kernel, packer, schedule, positions)
        self._total = None
        if self._reduced and grid.blocks > 1:
            self._total = total_launcher(device, program, grid.blocks, divisor)
        self.scratch_bytes = 8 * grid.blocks if self._total else 0

        self._weights = formula.divisor_index(specs, options)
        if self._weights is not None and (weights := specs[self._weights]):
            self._sum_weights = Sum(site, broadcast_to(weights, shape), dense((), accumulator))

    def forward(
        self,
        stream: Stream,
        capturing: bool,
        inputs: Addresses,
        result: int,
        saved: int,
        scratch: int,
        gradients: Addresses,
        assumed: float,
        arrays: object,
    ) -> list[Array] | None:
        made, denominator = None, 0
        if self._weights is not None:
            made, denominator = self._sum_weights(stream, inputs[self._weights], saved), saved
        launch = self._grid.one_pass if any(gradients) else self._grid.loss_only
        losses, total = (scratch, 0 if self._total else result) if self._reduced else (result, 0)
        launch(stream, *inputs, *gradients, assumed, denominator, losses, total, 0, 0, 0)
        if self._total:
            self._total(stream, scratch, denominator, result)
        return made

    def backward(
        self,
        stream: Stream,
        inputs: Addresses,
        saved: int,
        gradients: Addresses,
        assumed: float,
        upstream: int,
        upstream_stride: int,
        hint: int,
        arrays: object,
    ) -> list[Array]:
        made, to = [], list(gradients)
        summed = [index for index in self._summers if gradients[index]]
        for index in summed:
            made.append(self._new_full())
            to[index] = self._site.backend.address(made[-1])
        if any(to) and upstream:  # an empty array has no address
            launch = (
                self._grid.verify if assumed == assumed else self._grid.backward
            )  # NaN: no guess
            denominator = 0 if self._weights is None else saved
            launch(
                stream, *inputs, *to, assumed, denominator, 0, 0, upstream, upstream_stride, hint
            )
        for index in summed:
            made += self._summers[index]()(stream, to[index], gradients[index])
        return made
