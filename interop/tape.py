"""What links a forward call to its backward calls, for `vjp` and for autograd."""

from __future__ import annotations

from collections.abc import Sequence

from .backend import Backend
from .op import Array, Call
from .prepare import Prepared
from .run import Gradients, Run, Wanted


class Tape:
    """Holds no input: the caller keeps those, so that autograd can guard and free them."""

    __slots__ = ("_backend", "_call", "_early", "_spent", "_wanted", "gradient_specs")

    def __init__(self, backend: Backend, call: Call, wanted: Wanted) -> None:
        self._backend = backend
        self._call = (call.op, call.options, call.overwrite)
        self._wanted = wanted
        self._early: list[tuple[Prepared, Gradients, float]] = []
        self._spent = False

    def forward(self, call: Call, may_guess: bool = True) -> tuple[Array, list[Array]]:
        """The result and the saved state. With a guess, the gradients are written as well."""
        with Run(self._backend, call) as run:
            guess, self.gradient_specs = run.prepared.guess, run.prepared.outputs.gradients
            # A graph's backward may be replayed alone, when the buffer no longer holds the guess.
            assumed = guess.next() if guess and may_guess and not run.capturing else None
            if assumed is None:
                return run.forward()[:2]
            result, saved, gradients = run.forward(self._wanted, assumed)
        self._early.append((run.prepared, gradients, assumed))
        return result, saved

    def check_not_spent(self) -> None:
        if self._spent:
            raise RuntimeError(
                f"backward cannot run twice with inplace_backward=True: the first time replaced "
                f"{self._call[0].inputs[0]} with its gradient"
            )

    def backward(
        self, inputs: tuple[Array, ...], saved: Sequence[Array], upstream: Array
    ) -> Gradients:
        op, options, overwrite = self._call
        with Run(self._backend, Call(op, inputs, options, overwrite)) as run:
            # The buffers are handed over once: whoever gets them may change them.
            early, self._early = self._early, []
            if early and not run.capturing:
                prepared, gradients, assumed = early.pop()
                if prepared.specs == run.prepared.specs:
                    return run.backward(saved, upstream, self._wanted, gradients, assumed)
            gradients = run.backward(saved, upstream, self._wanted)
            self._spent = run.prepared.overwrites and 0 in self._wanted
            return gradients
