"""The launch of a kernel that serves as both forward and backward, and of the sums after it.

This is the host's side of operands.cuh and contract.cuh.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..interop.plan import Direction, Plan
from ..interop.spec import (
    ITEMSIZE,
    NUMBER,
    Spec,
    broadcast_to,
    count,
    dense,
    is_laid_out_like,
)
from ..kernels_cu.runtime.arguments import Value
from ..kernels_cu.runtime.limits import DeviceLimits
from ..kernels_cu.runtime.sources import C_TYPES, Program, constants, program_of
from .positions import axes_of, encode, encode_axis
from .schedules.layout import Layout, Operand, Schedule, ceil_div
from .sums import sum_blocks, sum_to

MOST_BLOCKS = 65536  # blocks loop over the rest, which bounds the sum that follows

Chooser = Callable[[Layout, DeviceLimits], Schedule]


class Math(NamedTuple):
    """Mathematics as contract.cuh has it. The struct of its arguments is `name` + "Args"."""

    name: str
    file: str
    settings: Mapping[str, str | int] = {}
    definitions: str = ""  # generated code that follows the kernel
    quotes: tuple[tuple[str, str], ...] = ()
    stats_values: int = 1  # these three are as in Layout
    per_column: int = 0
    is_costly: bool = False
    rereads: bool = False  # it goes over a row again even where no gradient is written


class Variable(NamedTuple):
    spec: Spec | None
    gradient: Spec | None = None
    full: Spec | None = None  # what the kernel writes, if it is broadcast and that is then summed
    kind: str = ""  # `Kind` in variables.cuh, for an array that is neither a row nor 0-d

    @property
    def written(self) -> Spec | None:
        return self.full or self.gradient

    @property
    def is_learnt(self) -> bool:
        return self.kind == "kSingle" and self.gradient is not None


def variable(spec: Spec | None, gradient: Spec | None, full: Spec, kind: str) -> Variable:
    """`full` is its gradient before any broadcast is undone."""
    if spec is None or spec.is_number:
        return Variable(spec, kind="kNumber" if spec else "kAbsent")
    is_summed = gradient and kind != "kSingle" and count(gradient.shape) != count(full.shape)
    return Variable(spec, gradient, full if is_summed else None, kind)


def per_position(spec: Spec | None, gradient: Spec | None, result: Spec) -> Variable:
    """`result` is that of reduction "none", with a last axis of 1 for the columns."""
    is_flat = spec and spec.shape and is_laid_out_like(broadcast_to(spec, result.shape), result)
    kind = "kFlat" if is_flat else "kStrided" if spec and spec.shape else "kSingle"
    return variable(spec, gradient, result, kind)


class Operands(NamedTuple):
    variables: Sequence[Variable]
    arrays: int  # how many of those have a row for each position
    shape: tuple[int, ...]  # that all broadcast to, with the columns last
    result: Spec  # of reduction "none", with as many dimensions
    accumulator: str

    def strided(self) -> tuple[list[Spec], list[int]]:
        """The operands, and which of them each array's gradient is. Equal layouts share one."""
        specs = [*(each.spec or NUMBER for each in self.variables), self.result]
        specs = [broadcast_to(spec, self.shape) for spec in specs]
        layouts: dict[tuple[int, ...], int] = {}
        slots = []
        for each in self.variables[: self.arrays]:
            if each.written and (spec := broadcast_to(each.written, self.shape)):
                if spec.strides not in layouts:
                    layouts[spec.strides] = len(specs)
                    specs.append(spec)
                slots.append(layouts[spec.strides])
            else:
                slots.append(len(self.variables) + 1)  # is never written
        return specs, slots

    def program(self, *parts: str, **settings: str | int) -> Program:
        """With what operands.cuh needs."""
        (specs, slots), lines = self.strided(), []
        for k, each in enumerate(self.variables):
            dtype = each.spec.dtype if each.spec and not each.spec.is_number else self.accumulator
            gradient = C_TYPES[each.written.dtype] if each.written else "void"
            traits = (
                f"{each.kind}, {C_TYPES[dtype]}, {gradient}, {slots[k] if k < self.arrays else 0}"
            )
            lines.append(f"template <> struct Variable<{k}> : Declared<{traits}> {{}};")
        settings |= {
            "Acc": self.accumulator,
            "Result": self.result.dtype,
            "kArrays": self.arrays,
            "kVariables": len(self.variables),
            "kOperands": len(specs),
            "kGradients": sum(each.gradient is not None for each in self.variables),
        }
        return program_of("core/variables.cuh", "\n".join(lines), *parts, **settings)


def direction_fields(direction: Direction) -> dict[str, Value]:
    upstream = direction.upstream
    return {
        "assumed": direction.assumed,
        "upstream": upstream and upstream.at,
        "upstream_stride": bool(upstream and any(upstream.strides)),
        "hint": direction.hint,
    }


class LossKernel:
    def __init__(
        self,
        plan: Plan,
        operands: Operands,
        program: Program,
        schedule: Schedule,
        fields: dict[str, Value],
        positions: int,
    ) -> None:
        """`fields` are those of `Operands` that say where the arrays lie, and any of the Math's."""
        self._plan, self._operands = plan, operands
        self.program, self.schedule, self.positions = program, schedule, positions
        self.fields = fields | {"variables": [v.spec and v.spec.at for v in operands.variables]}
        limits, cluster = plan.limits, schedule.cluster
        steps = max(ceil_div(positions, schedule.positions_per_step), 1)
        self.wave = max(limits.multiprocessors * schedule.resident // cluster, 1) * cluster
        most = min(schedule.waves * self.wave or MOST_BLOCKS, limits.max_grid[0])
        self.blocks = min(steps, most // cluster) * cluster

    def launch(self, direction: Direction, reduced: bool, **fields: Value | Spec) -> None:
        """Forward's losses or their sum, and the gradients that are wanted.

        A reduced loss is multiplied by the field `inverse`, or divided by `denominator`."""
        plan, schedule, acc = self._plan, self.schedule, self._operands.accumulator
        variables, blocks = self._operands.variables, self.blocks
        fields = {"inverse": 1.0, "reduced": reduced} | self.fields | fields
        fields |= direction_fields(direction)
        wanted = {k: v.gradient for k, v in enumerate(variables) if v.gradient and v.gradient.at}
        is_idle = direction.upstream is not None and not self.positions  # and has no address

        parts = 0 if is_idle else blocks * (schedule.threads // 32 if schedule.cluster > 1 else 1)
        written = dict(wanted)
        for k in wanted:
            if full := dense((parts,), "float64") if variables[k].is_learnt else variables[k].full:
                written[k] = plan.temporary(full)
        fields["gradients"] = [
            written[k].at if k in wanted else None for k in range(len(variables))
        ]
        # After a guess the blocks will most likely exit at once, and fewer do that sooner. But a
        # learnt parameter's gradient must be summed in the same order.
        if direction.is_guessed and written == wanted:
            blocks = min(blocks, self.wave)

        # A small grid's last block adds up the loss, which saves a launch but delays every block.
        result, sums = direction.result, None
        if result and reduced:
            sums = plan.temporary(dense((blocks + 1,), "float64"))
            fields |= {"losses": sums, "total": result if blocks <= self.wave else None}
        elif result:
            fields["losses"] = result
        rereads = wanted and not (direction.upstream and fields.get("totals"))
        shared = schedule.shared + (schedule.stash if rereads else 0)
        if not is_idle:
            plan.launch(self.program, schedule.kernel, blocks, schedule.threads, shared, **fields)
        if result and sums and blocks > self.wave:
            divisors = {name: fields.get(name) for name in ("inverse", "denominator")}
            sum_blocks(plan, sums._replace(shape=(blocks,)), result, acc, **divisors)

        for k, gradient in wanted.items():
            if variables[k].is_learnt:
                guessed = direction.upstream if direction.is_guessed else None
                sum_blocks(
                    plan, written[k], gradient, acc, upstream=guessed, assumed=direction.assumed
                )
            elif variables[k].full:
                sum_to(plan, written[k], gradient)


def traverse(
    plan: Plan, math: Math, operands: Operands, order: Sequence[Sequence[int]], choose: Chooser
) -> LossKernel:
    """`traverse<Policy, Math>`, with the traversal and the policy that `choose` gives.

    `order` has the positions' dimensions, outermost first, in runs that no axis spans two of."""
    (specs, slots), shape = operands.strided(), operands.shape
    arrays = operands.variables[: operands.arrays]
    axes = [axis for dims in order for axis in axes_of(shape, dims, specs)]
    dims = [dim for run in order for dim in run]
    # A dimension that is neither one of the positions nor the columns holds candidates.
    candidates = axes_of(shape, [dim for dim in range(len(shape) - 1) if dim not in dims], specs)

    def operand(slot: int, spec: Spec) -> Operand:
        return Operand(slot, specs[slot].strides[-1], ITEMSIZE[spec.dtype], spec.misalignment)

    long_dims = [dim for dim in dims if shape[dim] > 1]
    layout = Layout(
        shape[-1],
        axes + [axis for axis in candidates if axis.size > 1],
        [operand(slot, specs[slot]) for slot in range(len(arrays))],
        [operand(slot, v.written) for slot, v in zip(slots, arrays, strict=True) if v.written],
        ITEMSIZE[operands.accumulator],
        math.stats_values,
        math.per_column,
        math.is_costly,
        is_in_order=long_dims == sorted(long_dims),
        keeps_types=all(v.spec.dtype == v.written.dtype for v in arrays if v.spec and v.written),
    )
    schedule = choose(layout, plan.limits)
    if math.rereads:
        schedule = schedule._replace(shared=schedule.shared + schedule.stash, stash=0)

    kernels = [
        f"struct Policy_{name} {{\n{constants(policy, 'static ')}}};\n"
        f'extern "C" __global__ void CLUSTER_DIMS '
        f"__launch_bounds__({policy['kThreads']}, {policy['kResidentBlocks']}) "
        f"{name}(const __grid_constant__ {math.name}Args a) {{\n"
        f"  {schedule.name.title()}<Policy_{name}, {math.name}>::run(a);\n}}"
        for name, policy in schedule.policies.items()
    ]
    parts = math.file, f"traversal/{schedule.name}.cuh", *kernels, math.definitions
    program = operands.program(*parts, **math.settings)
    fields: dict[str, Value] = {
        "positions": encode(axes),
        "column_stride": [spec.strides[-1] for spec in specs],
        "columns": shape[-1],
        "on_chip": schedule.on_chip,
    }
    fields |= {"candidates": encode_axis(candidates[0])} if schedule.name == "hardest" else {}
    program = program._replace(cluster=schedule.cluster, quotes=math.quotes)
    return LossKernel(plan, operands, program, schedule, fields, count([shape[d] for d in dims]))
