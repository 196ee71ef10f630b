"""Runs an op whose gradients cost too much to compute twice, such as one with matrix products.

Whatever the upstream value will be, forward leaves the wanted gradients in the arrays that
`Outputs.early` describes, at a scale of the plan's choice, and backward only rescales them. The
plan's backward gets twice as many `gradients`: the usual ones, and then the early ones. Those are
the same addresses where it may work in place, and 0 where it must compute them again.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import isnan, nan
from typing import Any

from .context import Context
from .op import Addresses, Array, Op, Options, Specs
from .runner import Forwarded, Gradients, Pending, Runner, Wanted, Written


class _Lent(tuple[Gradients, Addresses, float]):
    """Early gradients that belong to a graph, and which backward must leave as they are."""


def lend(runner: Runner, wanted: Wanted, early: Sequence[Array]) -> Pending:
    arrays: Gradients = list(
        map(dict(zip(wanted, early, strict=True)).get, range(len(runner.specs)))
    )
    addresses = [0 if array is None else runner.backend.address(array) for array in arrays]
    return [_Lent((arrays, addresses, 1.0))]


class RescalingRunner(Runner):
    def __init__(
        self, context: Context, op: Op, specs: Specs, options: Options, overwrites: bool
    ) -> None:
        super().__init__(context, op, specs, options, overwrites)
        self.guess = None
        self._new_early: list[Any] = [
            spec and context.allocator(spec) for spec in self.outputs.early
        ]

    def forward(
        self,
        inputs: Sequence[Array],
        addresses: Addresses,
        wanted: Wanted = (),
        assumed: float | None = None,
        is_recorded: bool = False,
    ) -> Forwarded:
        result, state, (written,), late = super().forward(
            inputs, addresses, wanted, 1.0, is_recorded
        )
        if written and (stream := self._stream()) and self._device.is_capturing(stream):
            written = _Lent(written)
        return result, state, [written], late

    def backward(self, inputs: Sequence[Array], *rest: Any) -> Gradients:
        return super().backward(inputs, *rest)[: len(inputs)]

    def _allocate_gradients(
        self, inputs: Sequence[Array], wanted: Wanted, assumed: float
    ) -> Written:
        if isnan(assumed):
            return super()._allocate_gradients(inputs, wanted, assumed)
        arrays = [self._new_early[i]() if i in wanted else None for i in range(len(inputs))]
        return arrays, [0 if array is None else self._address(array) for array in arrays], assumed

    def _take_gradients(
        self, inputs: Sequence[Array], wanted: Wanted, pending: Pending, capturing: bool
    ) -> Written:
        written = pending[0] if pending else None
        early, early_at, _ = written or self._allocate_gradients(inputs, (), nan)
        is_ours = not capturing and not isinstance(written, _Lent)
        if is_ours:
            pending.clear()
        specs = self.outputs.early, self.outputs.gradients
        reused = [i for i in wanted if written and is_ours and specs[0][i] == specs[1][i]]
        others = [i for i in wanted if i not in reused]
        gradients, fresh_at, _ = self._allocate_gradients(inputs, others, nan)
        to = list(fresh_at)
        for index in reused:
            gradients[index], to[index] = early[index], early_at[index]
        return gradients + early, [*to, *early_at], nan
