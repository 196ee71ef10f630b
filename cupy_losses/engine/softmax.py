"""A loss on the softmax of each position's logits: a transform, sums and a head.

This is the host's side of softmax.cuh and softmax_head.cuh.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from math import e, inf, log2
from typing import Any, NamedTuple

from ..interop.op import Check, InputsT, Op, OptionsT, Outputs, Policy
from ..interop.plan import Direction, Plan
from ..interop.spec import (
    FLOATS,
    ITEMSIZE,
    Spec,
    Specs,
    constant,
    count,
    dense,
    memory_order,
    reshaped,
    viewed,
)
from ..kernels_cu.runtime.arguments import Value
from . import checks, schedules
from .labels import NO_LABELS, LabelCheck, Labels, Reduction, header
from .loss_kernel import Chooser, LossKernel, Math, Operands, Variable, per_position, traverse
from .positions import MAX_AXES
from .structs import structs
from .texts import function_of, names_in

MAX_CLASSES = 2**30
# From this many classes on, forward saves each position's totals, which spares backward a
# reduction. For fewer, recomputing them costs less than their traffic.
SAVES_TOTALS_FROM = 2048
LARGEST_COARSE_CAP = 64  # see soft_cap.cuh

OF_THE_LABEL = ("log_prob", "prob", "logit", "others")
STATISTICS = (*OF_THE_LABEL, "logsumexp", "entropy", "mean_logit", "classes")
_INTERNAL = ("spread", "weight")  # see softmax.cuh; the weight is that of the label's class
_FLAGS = {
    "kLogProb": {"log_prob", "prob"},
    "kLogit": {"logit"},
    "kOthers": {"others"},
    "kLogSumExp": {"logsumexp"},
    "kEntropy": {"entropy"},
    "kMeanLogit": {"mean_logit"},
    "kSpread": {"spread"},
    "kArgmax": {"argmax"},
}


class Head(NamedTuple):
    """The formula of one position's loss, in statistics of its softmax and in variables. Each of
    those is a number, a 0-d array, or an array that broadcasts to the positions."""

    text: str
    variables: Mapping[str, Spec] = {}
    constants: Mapping[str, Spec] = {}  # which have no gradient
    is_users: bool = False
    header: str = "math/dual.cuh"

    @property
    def statistics(self) -> set[str]:
        return names_in(self.text) & {*STATISTICS, *(() if self.is_users else _INTERNAL)}

    def plus(self, text: str, **constants: float) -> Head:
        numbers = {name: constant(value) for name, value in constants.items()}
        return self._replace(text=f"{self.text} + {text}", constants={**self.constants, **numbers})

    def definitions(self, arrays: int) -> str:
        known = {name: f"named.{name}" for name in sorted(self.statistics)}
        names = enumerate([*self.variables, *self.constants], arrays)
        known |= {name: f"named.variables.of[{k}]" for k, name in names}
        definition, call = function_of(self.text, "formula", known, self.is_users)
        head = f"DEVICE real softmax::head(const Named& named) {{ return {call}; }}"
        return f'#include "{self.header}"\n{definition}{head}'


def cross_entropy_head(smoothing: float = 0.0, z_loss: float = 0.0, is_soft: bool = False) -> Head:
    head = Head("spread" if is_soft else "times(weight, -log_prob)")
    if smoothing and not is_soft:
        head = Head("spread").plus("times(share * weight, -log_prob)", share=1 - smoothing)
    return head.plus("z_loss * square(logsumexp)", z_loss=z_loss) if z_loss else head


def soft_cap(cap: float | None) -> Value:
    """A `SoftCap`."""
    return cap and {"cap": cap, "inverse": 1 / cap, "bits": -2 * log2(e) / cap}


def stats_values(statistics: Collection[str]) -> int:
    """The size of `Stats`, in accumulators."""
    picks = any(name in statistics for name in OF_THE_LABEL)
    entropy, argmax = "entropy" in statistics, "argmax" in statistics
    masses = "spread" in statistics or "mean_logit" in statistics
    return 2 + picks + (entropy or argmax or not picks) + 2 * masses + entropy + argmax


def class_axis(logits: Spec, class_dim: int, name: str = "input") -> int:
    """Checks the logits too."""
    checks.require_float(name, logits)
    rank = len(logits.shape)
    if not 1 <= rank <= MAX_AXES + 1:
        raise ValueError(f"{name} must have 1 to {MAX_AXES + 1} dimensions, but has {rank}")
    if rank > 1 and not -rank <= class_dim < rank:
        raise ValueError(f"class_dim is {class_dim}, but {name} has {rank} dimensions")
    if (classes := logits.shape[class_dim % rank]) > MAX_CLASSES:
        raise ValueError(f"{name} has {classes} classes, over the limit of {MAX_CLASSES}")
    return class_dim % rank


def require_labels_shape(labels: Spec, logits: Spec, class_dim: int, *names: str) -> None:
    name, of_logits = names or ("target", "input")
    axis = class_dim % len(logits.shape)
    positions = logits.shape[:axis] + logits.shape[axis + 1 :]
    if labels.shape != positions and not (positions == () and labels.shape == (1,)):
        raise ValueError(
            f"{name} must have shape {positions}, which is {of_logits}'s {logits.shape} without "
            f"its class dimension (class_dim={class_dim}), but has {labels.shape}"
        )


def require_class_weights(weight: Spec | None, classes: int) -> None:
    if weight is not None:
        checks.require_float("weight", weight)
        if weight.shape != (classes,):
            raise ValueError(f"weight must have shape {(classes,)}, but has {weight.shape}")


class SoftmaxLoss(NamedTuple):
    """One call. Its variables are the logits, any target, and then the head's."""

    logits: Spec
    axis: int  # of the classes
    head: Head
    labels: Labels | None = None
    reduction: Reduction = Reduction("none")
    check: str = "auto"
    target: Spec | None = None  # a probability for each class
    weight: Spec | None = None  # likewise
    smoothing: float = 0.0
    softcap: float | None = None
    temperature: float = 1.0

    @property
    def classes(self) -> int:
        return self.logits.shape[self.axis]

    @property
    def positions(self) -> tuple[int, ...]:
        return self.logits.shape[: self.axis] + self.logits.shape[self.axis + 1 :]

    @property
    def accumulator(self) -> str:
        return checks.accumulator(self.logits)

    @property
    def label_check(self) -> LabelCheck:
        """Without labels it still writes the header."""
        positions = None if self.labels else count(self.positions) if self.classes else 0
        labels = self.labels or NO_LABELS
        return LabelCheck(labels, self.accumulator, self.reduction, self.weight, positions)

    def totals(self) -> Spec:
        return structs("math/softmax.cuh", "SoftmaxTotals", self.accumulator, count(self.positions))

    def describe(self) -> Outputs:
        require_class_weights(self.weight, self.classes)
        checks.require_one_value("normalizer", self.reduction.normalizer)
        logits, is_reduced = self.logits, self.reduction.name != "none"
        arrays = [logits, self.target] if self.target else [logits]
        gradients: list[Spec | None] = [
            dense(logits.shape, each.dtype, memory_order(logits)) for each in arrays
        ]
        early = gradients.copy()
        for spec in self.head.variables.values():
            gradients.append(dense(spec.shape, spec.dtype) if spec.dtype in FLOATS else None)
            is_direct = not spec.shape or count(spec.shape) == count(self.positions)
            early.append(gradients[-1] if is_direct else None)
        saved = {"header": header(self.accumulator)}
        saved |= {"totals": self.totals()} if self.classes >= SAVES_TOTALS_FROM else {}
        saved |= {"labels": self.labels.checked} if self.labels else {}
        return Outputs(
            (dense(() if is_reduced else self.positions, self.accumulator),),
            gradients,
            saved,
            early if is_reduced else (),
            Check(self.check) if self.labels else None,
            guess_key=self.classes,  # the guess outlives a change of batch size or sequence length
        )

    def operands(self, gradients: Specs) -> Operands:
        """With the classes last. `gradients` may stop short."""
        dims = [*(dim for dim in range(len(self.logits.shape)) if dim != self.axis), self.axis]
        arrays = [self.logits, self.target] if self.target else [self.logits]
        others = [*self.head.variables.values(), *self.head.constants.values()]
        gradients = [*gradients, *[None] * (len(arrays) + len(others) - len(gradients))]
        result = dense((*self.positions, 1), self.accumulator)

        def for_each_class(spec: Spec | None) -> Spec | None:
            return viewed(spec, [*range(len(spec.shape)), None]) if spec and spec.shape else spec

        variables = [
            Variable(viewed(spec, dims), gradient and viewed(gradient, dims), kind="kStrided")
            for spec, gradient in zip(arrays, gradients, strict=False)
        ] + [
            per_position(for_each_class(spec), for_each_class(gradient), result)
            for spec, gradient in zip(others, gradients[len(arrays) :], strict=True)
        ]
        shape = (*self.positions, self.classes)
        return Operands(variables, len(arrays), shape, result, self.accumulator)

    def math(self, statistics: Collection[str] | None = None) -> Math:
        """With the head, or else for these statistics without one."""
        definitions = "" if statistics else self.head.definitions(1 + bool(self.target))
        statistics = statistics or self.head.statistics
        size, cap = ITEMSIZE[self.logits.dtype], self.softcap
        settings = self.label_check.settings | {
            flag: not names.isdisjoint(statistics) for flag, names in _FLAGS.items()
        }
        settings |= {
            "kLabelled": self.labels is not None,
            "kTempered": self.temperature != 1,
            "kCapped": cap is not None,
            "kCoarseCap": size == 2 and (cap or inf) / self.temperature <= LARGEST_COARSE_CAP,
        }
        return Math(
            "SoftmaxLoss",
            "math/softmax_head.cuh",
            settings,
            definitions,
            (("formula", self.head.text),),
            stats_values=max(stats_values(statistics), 5),
            is_costly=not self.target and (size == 8 or (size == 2 and cap is not None)),
        )

    def fields(self, saved: Mapping[str, Spec]) -> dict[str, Value]:
        """Of `SoftmaxOperands`."""
        uniform = 1.0 if "mean_logit" in self.head.statistics else self.smoothing
        return {
            **{name: saved[name].at for name in ("header", "totals", "labels") if name in saved},
            "weight": self.weight and self.weight.at,
            "weight_stride": self.weight and self.weight.strides[0],
            "cap": soft_cap(self.softcap),
            "sharpness": 1 / self.temperature,
            "target_share": 1 - self.smoothing,
            "uniform_share": uniform / max(self.classes, 1),
            "denominator": saved["header"].at,
            "inverse": inf,
        }

    def kernel(
        self,
        plan: Plan,
        gradients: Specs,
        saved: Mapping[str, Spec],
        math: Math | None = None,
        choose: Chooser = schedules.for_softmax,
        outermost: int = 0,
    ) -> LossKernel:
        """The `outermost` leading dimensions stay outside the others, and apart."""
        order = [d - (d > self.axis) for d in memory_order(self.logits) if d != self.axis]
        runs = [range(outermost)] * bool(outermost) + [[d for d in order if d >= outermost]]
        kernel = traverse(plan, math or self.math(), self.operands(gradients), runs, choose)
        kernel.fields |= self.fields(saved)
        return kernel

    def plan(
        self,
        plan: Plan,
        gradients: Specs,
        saved: Mapping[str, Spec],
        direction: Direction,
        **fields: Value,
    ) -> None:
        """In forward the label check comes first."""
        kernel, check = self.kernel(plan, gradients, saved), self.label_check
        is_small = kernel.blocks <= kernel.wave and kernel.schedule.cluster == 1
        if direction.upstream is None:
            if is_small and check.fits(kernel.blocks, kernel.schedule.threads):
                fields["check"] = check.fields(plan, saved["header"], saved.get("labels"))
            else:
                check.launch(plan, saved["header"], saved.get("labels"))
        kernel.launch(direction, self.reduction.name != "none", **fields)


def softmax_op(
    name: str,
    inputs: type[InputsT],
    options: type[OptionsT],
    loss_of: Callable[[InputsT, OptionsT], SoftmaxLoss],
    identity: str = "",
) -> Op[InputsT, OptionsT]:
    """`loss_of` also checks the shapes. The first input is the logits, which it may reshape if they
    are contiguous, and the second any target. The head's variables are inputs of their names."""

    def names_of(loss: SoftmaxLoss) -> list[str]:
        return [*inputs._fields[: 1 + bool(loss.target)], *loss.head.variables]

    def describe(given: Any, chosen: OptionsT) -> Outputs:
        outputs = (loss := loss_of(given, chosen)).describe()

        def by_input(specs: Specs) -> Specs:
            named = dict(zip(names_of(loss), specs, strict=False))
            first, *rest = map(named.get, inputs._fields)
            is_reshaped = loss.logits.shape != given[0].shape
            return [first and reshaped(first, *given[0].shape) if is_reshaped else first, *rest]

        return outputs._replace(
            gradients=by_input(outputs.gradients), early=by_input(outputs.early)
        )

    def plan(plan: Plan, given: Any, chosen: OptionsT) -> None:
        loss = loss_of(given, chosen)
        gradients = [getattr(plan.gradients, name) for name in names_of(loss)]
        if loss.logits.shape != given[0].shape:
            gradients[0] = reshaped(gradients[0], *loss.logits.shape)
        loss.plan(plan, gradients, plan.saved, plan.direction)

    return Op(name, inputs, options, describe, plan, Policy.GUESS, identity=identity)
