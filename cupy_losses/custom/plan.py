"""The launches of a user's own forward and backward kernels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..interop.plan import Frame, Plan
from ..interop.spec import Spec, count, is_laid_out_like
from .definition import Definition, LaunchRule, pointers_of
from .kernel import Geometry, geometry_of, thread_count


def _geometry(rule: LaunchRule | None, sizes: Mapping[str, int], default: int) -> Geometry:
    chosen = rule(**sizes) if rule else default
    return geometry_of(*chosen) if isinstance(chosen, tuple | list) else thread_count(chosen)


def plan_kernels(definition: Definition, plan: Plan, inputs: Any, options: Any) -> None:
    (arrays, sizes), context = definition.arrays(inputs), plan.context
    numbers, fill = sizes | options._asdict(), context.backend.fill
    dtypes = {name: spec.dtype for name, spec in arrays.items()}
    largest = max(count(spec.shape) for name, spec in arrays.items() if name.startswith("grad_"))
    geometries = (
        _geometry(definition.forward_launch, sizes, count(arrays["out"].shape)),
        _geometry(definition.backward_launch, sizes, largest),
    )
    kernels = definition.forward, definition.backward
    for each in kernels:  # so that forward already refuses what backward would
        each.convert(
            each.deduce(dtypes), [numbers.get(p.name, 0) for p in each.signature.parameters]
        )
    kernel, geometry = kernels[plan.is_backward], geometries[plan.is_backward]
    types = kernel.deduce(dtypes)

    def usable(name: str, spec: Spec) -> Spec:
        """C++ takes a bool's byte for 0 or 1, which a copy makes sure of."""
        if spec.dtype != "bool" and not spec.misalignment and is_laid_out_like(spec, arrays[name]):
            return spec
        copy = plan.array(arrays[name])
        plan.do(lambda frame: fill(frame.array(copy), frame.array(spec)))
        return copy

    read = inputs._asdict() | {"grad_out": plan.direction.upstream}
    given = {name: usable(name, read[name]) for name in pointers_of(kernel) if name in read}
    written = {"out": plan.results[0]} if plan.results else {}
    for name, gradient in plan.gradients._asdict().items():
        if gradient and plan.is_backward:  # the kernel writes it, wanted or not
            written[f"grad_{name}"] = gradient if gradient.at else plan.array(gradient)
    zeroed = [*written.values(), *([] if plan.is_backward else plan.saved.values())][
        : len(written) + 1
    ]
    given |= written
    # A grid that is empty because the arrays are has nothing to do.
    is_idle = not isinstance(geometry, int) and 0 in geometry[0]
    is_idle &= any(0 in spec.shape for spec in given.values())
    given |= plan.saved

    def launch(frame: Frame) -> None:
        for spec in zeroed:  # of which a saved one stands for them all
            fill(frame.array(spec), 0)
        values = numbers | {name: frame[spec] for name, spec in given.items()}
        arguments = [values[parameter.name] for parameter in kernel.signature.parameters]
        if not is_idle:
            kernel.launch_at(context, frame.values[0], geometry, types, arguments)

    plan.do(launch)
