"""What links a forward call to its backward calls, for `vjp` and for autograd."""

from __future__ import annotations

from collections.abc import Sequence
from math import nan
from typing import Any

from .op import Addresses, Array, Call
from .prepare import prepare
from .runner import Gradients, Runner, Wanted


class Tape:
    """Holds no input: the caller keeps those, so that autograd can guard and free them."""

    __slots__ = ("_addresses", "_assumed", "_call", "_early", "_moves", "_runner", "_wanted", "spent")

    def forward(
        self,
        runner: Runner,
        call: Call,
        inputs: Sequence[Array],
        addresses: Addresses,
        wanted: Wanted,
        moves: bool = False,
    ) -> tuple[Array, Array]:
        """The result and the saved state. Where there is a guess, the gradients are written too.

        `moves` says that the inputs will be dropped and rebuilt to save memory, as checkpointing
        and offloading do. A gradient held until backward would undo that.
        """
        self._runner, self._addresses, self._wanted, self._moves = runner, addresses, wanted, moves
        self._call, self.spent = (call.op, call.options, call.overwrite), False
        assumed = runner.guess.next() if runner.guess and not moves else None
        if assumed is None:
            wanted, assumed = (), nan
        result, state, early = runner.forward(inputs, addresses, wanted, assumed, True)
        self._early: list[Any] = [early]
        self._assumed = assumed
        return result, state

    def spent_error(self) -> RuntimeError:
        return RuntimeError(
            f"backward cannot run twice with inplace_backward=True: the first time replaced "
            f"{self._call[0].inputs[0]} with its gradient"
        )

    def backward(self, inputs: Sequence[Array], state: Array, upstream: Array) -> Gradients:
        """Inputs that were numbers may be given as None."""
        runner, addresses, moved = self._runner, self._addresses, self._moves
        # The buffers are handed over once: whoever gets them may change them.
        early = self._early.pop() if self._early else None
        for index in runner.arrays:
            moved = moved or runner.backend.address(inputs[index]) != addresses[index]
        if moved:
            op, options, overwrite = self._call
            values = [a if type(a) is float else v for v, a in zip(inputs, addresses, strict=True)]
            call, early = Call(op, tuple(values), options, overwrite), None
            runner, inputs, addresses = prepare(runner.backend, call)
        gradients = runner.backward(
            inputs, addresses, state, upstream, self._wanted, early, self._assumed
        )
        self.spent = runner.overwrites and 0 in self._wanted
        return gradients
