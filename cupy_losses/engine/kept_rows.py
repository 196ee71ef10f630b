"""The rows that are neither ignored nor masked, and the order that puts them first.

A row's place in that order is its slot. This is the host's side of kept_rows.cu and move_values.cu.
"""

from __future__ import annotations

from math import inf, nan
from typing import NamedTuple

from ..interop.op import Check
from ..interop.plan import Frame, Plan
from ..interop.spec import FLOATS, Spec, broadcast_to, count, dense
from ..kernels_cu.runtime.arguments import Slot, Value
from ..kernels_cu.runtime.sources import Program, program_of
from .labels import NO_LABELS, Kind, LabelCheck, header
from .positions import axes_of, encode
from .schedules.layout import block_for, ceil_div, grid_for
from .sums import sum_blocks, sum_to


class KeptRows(NamedTuple):
    labels: LabelCheck  # of a label for each position, or with a further last axis, or of none
    positions: tuple[int, ...]
    check: str

    @property
    def rows(self) -> int:
        return count(self.positions)

    @property
    def accumulator(self) -> str:
        return self.labels.accumulator

    @property
    def has_labels(self) -> bool:
        return self.labels.labels is not NO_LABELS

    @property
    def saved(self) -> dict[str, Spec]:
        return {
            "header": header(self.accumulator),
            "rows": dense((self.rows,), "int32"),
            "slot_labels": dense((self.rows,), self.labels.labels.checked.dtype),
        }

    @property
    def waiting(self) -> Check | None:
        """Waiting lets a call skip the other rows, and its products soon fill the stream again."""
        return Check("deferred" if self.check == "deferred" else "now") if self.has_labels else None

    @property
    def _program(self) -> Program:
        return program_of("ops/kept_rows.cu", **self.labels.settings)

    def _grid(self, plan: Plan) -> tuple[int, int]:
        threads, limits = block_for(plan.limits, self.rows // 4), plan.limits
        most = min(limits.multiprocessors, limits.max_grid[0], ceil_div(self.rows, 4 * threads))
        return 1 if self.rows <= 8 * threads else most, threads

    def list(self, plan: Plan) -> Spec:
        """Starts forward, and returns the checked labels.

        The frame's note is then how many rows are kept. Without that, no row is skipped."""
        check, saved, (blocks, threads) = self.labels, plan.saved, self._grid(plan)
        mask, reduction = check.labels.array, check.reduction
        has_weights = check.labels.kind is Kind.MASK and mask.dtype != "bool"
        if has_weights and reduction.name == "mean" and self.rows:
            sum_to(plan, mask, total := plan.temporary(dense((), self.accumulator)))
            check = check._replace(reduction=reduction._replace(normalizer=total))
        checked = plan.temporary(check.labels.checked)
        check.launch(plan, saved["header"], checked)

        fields: dict[str, Value | Spec] = {name: saved[name] for name in self.saved}
        fields |= {
            "count": self.rows,
            "each": ceil_div(self.rows, blocks),
            "tokens": count(checked.shape[len(self.positions) :]) if self.has_labels else 1,
            "labels": checked if self.has_labels else None,
            "counts": plan.temporary(dense((blocks,), "int32")),
            "mailbox": Slot(-1),
        }
        launches = [
            plan.bind(self._program, name, blocks, threads, **fields)
            for name in ["count_rows"] * (blocks > 1) + ["list_rows"]
        ]
        known = None if self.has_labels else self.rows

        def list_rows(frame: Frame) -> None:
            ticket = frame.ticket if frame.ticket and frame.ticket.waits else None
            for launch in launches:
                launch((*frame.values, (ticket and ticket.address) or 0))
            frame.note = ticket.count(frame.values[0]) if ticket else known

        plan.do(list_rows)
        return checked

    def choose_scale(self, plan: Plan, weights: Spec | None, **fields: Value | Spec) -> None:
        """For gradients in float16. `fields` are those of `ScaleArgs`."""
        settings = self.labels.settings | ({"Weight": weights.dtype} if weights else {})
        length = weights.shape[0] if weights else 0
        plan.launch(
            *(program_of("ops/kept_rows.cu", **settings), "choose_scale"),
            *(1, block_for(plan.limits, length)),
            weights=length,
            weight=weights,
            weight_stride=weights and weights.strides[0],
            header=plan.saved["header"],
            **fields,
        )

    def sum_losses(self, plan: Plan, losses: Spec, result: Spec) -> None:
        """Those of the slots, over the denominator."""
        (blocks, threads), saved = self._grid(plan), plan.saved
        sums = plan.temporary(dense((blocks,), "float64"))
        fields = {"slot_labels": saved["slot_labels"], "header": saved["header"], "sums": sums}
        fields |= {"losses": losses, "result": result}
        plan.launch(self._program, "sum_losses", blocks, threads, slots=self.rows, **fields)
        if blocks > 1:
            divisor = saved["header"].at
            sum_blocks(plan, sums, result, self.accumulator, inverse=inf, denominator=divisor)

    def of_slots(self, spec: Spec) -> Spec:
        """The buffer for an array that has the positions' shape, and perhaps a further axis."""
        return dense((self.rows, *spec.shape[len(self.positions) :]), spec.dtype)

    def _move(self, plan: Plan, name: str, source: Spec, to: Spec, **fields: Value | Spec) -> None:
        types: dict[str, str | int] = {
            "From": source.dtype,
            "To": to.dtype,
            "kToFloats": to.dtype in FLOATS,
        }
        plan.launch(
            *(program_of("ops/move_values.cu", **self.labels.settings, **types), name),
            *grid_for(plan.limits, values := count(to.shape), per_multiprocessor=8),
            count=values,
            each=values // max(self.rows, 1),
            **{name: plan.saved[name] for name in ("rows", "slot_labels")},
            source=source,
            to=to,
            **fields,
        )

    def gather(self, plan: Plan, array: Spec, to: Spec | None = None) -> Spec:
        """An array in the order of the slots, by default widened, and in a new buffer."""
        if len(array.shape) <= len(self.positions):
            array = broadcast_to(array, self.positions)
        to = to or plan.temporary(self.of_slots(array._replace(dtype=self.accumulator)))
        positions = encode(axes_of(array.shape, range(len(array.shape)), [array]))
        self._move(plan, "gather_values", array, to, positions=positions)
        return to

    def scatter_result(self, plan: Plan, of_slots: Spec, result: Spec) -> None:
        """An ignored row gets 0, and one with a bad label NaN."""
        self._move(plan, "scatter_values", of_slots, result, of_bad_rows=nan)

    def scatter_gradient(self, plan: Plan, of_slots: Spec, gradient: Spec) -> None:
        """That of an array that was gathered, in the accumulator's type."""
        is_whole = count(gradient.shape) == self.rows
        whole = gradient if is_whole else plan.temporary(dense(self.positions, gradient.dtype))
        self._move(plan, "scatter_values", of_slots, whole)
        if not is_whole:
            sum_to(plan, whole, gradient)

    def scale(self, plan: Plan, source: Spec, to: Spec, upstream: Spec | None) -> None:
        self._move(plan, "scale_values", source, to, upstream=upstream)
