"""A loss for each row of chunked products, and the op that is such a loss."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..interop.op import InputsT, Op, OptionsT, Outputs, Policy
from ..interop.plan import Direction, Plan
from ..interop.spec import FLOATS, Spec, Specs, constant, dense
from . import checks
from .chunked import Chunk, Chunked, Projection, RowWork
from .kept_rows import KeptRows
from .labels import header
from .schedules.by_rows import choose_rows
from .softmax import Head, SoftmaxLoss, require_class_weights

OUTPUT_LAYER = "input", "linear_weight", "linear_bias"


class Rows(NamedTuple):
    """What the loss of a chunk gets besides the chunk."""

    variables: Mapping[str, Spec]  # numbers, or a value for each row
    gradients: Specs  # of those
    header: Spec
    direction: Direction  # of an unreduced loss


class Bound(NamedTuple):
    """No logit's gradient exceeds (the heaviest weight + `steepest`) / `temperature`."""

    weights: Spec | str | None = None  # of the classes, or the name of a variable; otherwise 1
    steepest: float = 0.0
    temperature: Spec = constant(1)


class ChunkedLoss(NamedTuple):
    """Its gradients are the first projection's, and then the variables'."""

    chunked: Chunked
    row_loss: Callable[[Plan, Chunk, Rows], None]
    bound: Bound | None
    variables: Mapping[str, Spec] = {}  # numbers, or arrays that broadcast to the positions
    constants: Sequence[str] = ()  # those that have no gradient

    @property
    def _is_reduced(self) -> bool:
        return self.chunked.kept.labels.reduction.name != "none"

    @property
    def _is_narrow(self) -> bool:
        return self.chunked.projections[0].input.dtype == "float16"

    @property
    def _rescales(self) -> bool:
        """Otherwise the logits' gradient is rounded with the upstream values applied."""
        return self._is_reduced and (self.bound is not None or not self._is_narrow)

    def _of_variables(self, dtype: str | None = None) -> list[Spec | None]:
        return [
            dense(spec.shape, dtype or spec.dtype)
            if spec.dtype in FLOATS and name not in self.constants
            else None
            for name, spec in self.variables.items()
        ]

    def describe(self) -> Outputs:
        chunked, kept = self.chunked, self.chunked.kept
        acc, saved = kept.accumulator, kept.saved
        if self._rescales and self._is_narrow:
            saved |= {"scaled": header(acc), "factor": dense((), acc)}  # as in ScaleArgs
        return Outputs(
            (dense(() if self._is_reduced else kept.positions, acc),),
            [*chunked.gradients, *self._of_variables()],
            saved,
            [*chunked.early, *self._of_variables(acc)] if self._rescales else (),
            kept.waiting,
        )

    def _work(
        self, plan: Plan, variables: Mapping[str, Spec], to_slots: Specs, values: Direction
    ) -> RowWork:
        """`to_slots` are the variables' gradients, and `values` has losses or upstream values."""
        scales = plan.saved.get("scaled", plan.saved["header"])

        def work(body: Plan, chunk: Chunk) -> None:
            def own(spec: Any) -> Any:
                return spec if spec is None or spec.is_number else chunk.own_rows(spec)

            given = {name: own(spec) for name, spec in variables.items()}
            direction = values._replace(result=own(values.result), upstream=own(values.upstream))
            self.row_loss(body, chunk, Rows(given, [*map(own, to_slots)], scales, direction))

        return work

    def _gathered(self, plan: Plan) -> dict[str, Spec]:
        gather = self.chunked.kept.gather
        return {k: v if v.is_number else gather(plan, v) for k, v in self.variables.items()}

    def _for_each_slot(self, plan: Plan) -> Spec:
        kept = self.chunked.kept
        return plan.temporary(dense((kept.rows,), kept.accumulator))

    def forward(self, plan: Plan, early: Specs) -> None:
        kept, saved, [result] = self.chunked.kept, plan.saved, plan.results
        kept.list(plan)
        variables, losses = self._gathered(plan), self._for_each_slot(plan)
        if self.bound and "scaled" in saved:
            weights, steepest, temperature = self.bound
            kept.choose_scale(
                plan,
                variables[weights] if isinstance(weights, str) else weights,
                steepest=steepest,
                temperature=temperature,
                scaled=saved["scaled"],
                factor=saved["factor"],
            )
        sums = early[3:] or [None] * len(variables)
        to_slots = [self._for_each_slot(plan) if each and each.at else None for each in sums]
        work = self._work(plan, variables, to_slots, Direction(losses, assumed=1.0))
        self.chunked.run(plan, work, early[:3])
        for of_slots, total in zip(to_slots, sums, strict=True):
            if of_slots and total:
                kept.scatter_gradient(plan, of_slots, total)
        (kept.sum_losses if self._is_reduced else kept.scatter_result)(plan, losses, result)

    def backward(self, plan: Plan, gradients: Specs, early: Specs) -> None:
        """Rescales the early gradients, and without those computes them first."""
        chunked, kept, upstream = self.chunked, self.chunked.kept, plan.direction.upstream
        assert upstream is not None
        scale = upstream if self._rescales else None
        scales = {"factor": plan.saved.get("factor"), "upstream": scale}
        if any(spec and spec.at for spec in early):
            sums = early[3:]
            chunked.finish(plan, early[:3], gradients[:3], **scales)
        else:
            pairs = zip(self._of_variables(kept.accumulator), gradients[3:], strict=True)
            sums = [plan.temporary(wide) if wide and g and g.at else None for wide, g in pairs]
            to_slots = [each and self._for_each_slot(plan) for each in sums]
            values = Direction(self._for_each_slot(plan), assumed=1.0)
            if not self._rescales:
                values = Direction(upstream=kept.gather(plan, upstream))
            work = self._work(plan, self._gathered(plan), to_slots, values)
            chunked.differentiate(plan, work, gradients[:3], [values.upstream], **scales)
            for of_slots, total in zip(to_slots, sums, strict=True):
                if of_slots and total:
                    kept.scatter_gradient(plan, of_slots, total)
        for total, gradient in zip(sums, gradients[3:], strict=True):
            if total and gradient and gradient.at:
                kept.scale(plan, total, gradient, scale)


def chunked_op(
    name: str,
    inputs: type[InputsT],
    options: type[OptionsT],
    loss_of: Callable[[InputsT, OptionsT], ChunkedLoss],
    projections: Sequence[str] = OUTPUT_LAYER,
    identity: str = "",
) -> Op[InputsT, OptionsT]:
    """`loss_of` also checks the shapes. `projections` are the names of their inputs, in order, and
    the variables are inputs of their names."""

    def describe(given: Any, chosen: OptionsT) -> Outputs:
        outputs = (loss := loss_of(given, chosen)).describe()

        def by_input(specs: Specs) -> Specs:
            named = dict(zip([*projections[:3], *loss.variables], specs, strict=False))
            return specs and [*map(named.get, inputs._fields)]

        return outputs._replace(
            gradients=by_input(outputs.gradients), early=by_input(outputs.early)
        )

    def plan(plan: Plan, given: Any, chosen: OptionsT) -> None:
        loss = loss_of(given, chosen)
        places = [inputs._fields.index(name) for name in [*projections[:3], *loss.variables]]
        early = plan.early and [plan.early[place] for place in places]
        if plan.is_backward:
            loss.backward(plan, [plan.gradients[place] for place in places], early)
        else:
            loss.forward(plan, early)

    autocasts = tuple(projections)
    return Op(
        name,
        inputs,
        options,
        describe,
        plan,
        Policy.RESCALE,
        autocasts=autocasts,
        identity=identity,
    )


def require_one_for_each_row(name: str, spec: Spec, input: Spec, of_input: str = "input") -> None:
    if spec.shape != input.shape[:-1]:
        raise ValueError(
            f"{name} must have shape {input.shape[:-1]}, which is {of_input}'s {input.shape} "
            f"without its features, but has {spec.shape}"
        )


def on_chunks(
    products: Projection, loss: SoftmaxLoss, chunk_rows: int | None, bound: Bound | None
) -> ChunkedLoss:
    """A loss that is described on the `products.logits`."""
    require_class_weights(loss.weight, loss.classes)
    checks.require_one_value("normalizer", loss.reduction.normalizer)

    def row_loss(plan: Plan, chunk: Chunk, rows: Rows) -> None:
        head: Head = loss.head._replace(variables=rows.variables)
        own = loss._replace(logits=chunk.logits[0], axis=1, head=head)
        saved = {"header": rows.header, "labels": chunk.labels}
        kernel = own.kernel(plan, [chunk.gradient, *rows.gradients], saved, choose=choose_rows)
        kernel.launch(rows.direction, reduced=False)

    kept = KeptRows(loss.label_check, loss.positions, loss.check)
    return ChunkedLoss(Chunked([products], kept, chunk_rows), row_loss, bound, loss.head.variables)
