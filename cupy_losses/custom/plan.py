"""The launches of a user's own forward and backward kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..interop.context import Context
from ..interop.op import Array, Backward, Forward, Options, Outputs, Specs, TwoPassPlan
from ..interop.spec import count, is_laid_out_like
from ..kernels_cu.runtime.device import Stream
from .definition import Definition, LaunchRule, pointers_of
from .kernel import Geometry, Kernel, geometry_of, thread_count


def _geometry(rule: LaunchRule | None, sizes: Mapping[str, int], default: int) -> Geometry:
    chosen = rule(**sizes) if rule else default
    return geometry_of(*chosen) if isinstance(chosen, tuple | list) else thread_count(chosen)


class CustomPlan(TwoPassPlan):
    def __init__(
        self,
        definition: Definition,
        context: Context,
        specs: Specs,
        options: Options,
        outputs: Outputs,
    ) -> None:
        self._definition, self._context = definition, context
        given = [spec for spec in specs if spec]
        self._arrays, sizes = arrays, _ = definition.arrays(given)
        self._numbers = {**sizes, **dict(zip(definition.params, options, strict=True))}
        self._saved = definition.saved_offsets(arrays)[0]
        self._is_usable = [
            # C++ takes a bool's byte for 0 or 1, which a copy makes sure of.
            spec.dtype != "bool" and not spec.misalignment and is_laid_out_like(spec, arrays[name])
            for name, spec in zip(definition.inputs, given, strict=True)
        ]
        dtypes = {name: spec.dtype for name, spec in arrays.items()}
        largest = max(
            count(spec.shape) for name, spec in arrays.items() if name.startswith("grad_")
        )
        self._forward = (
            definition.forward,
            _geometry(definition.forward_launch, sizes, count(outputs.result.shape)),
            definition.forward.deduce(dtypes),
        )
        self._backward = (
            definition.backward,
            _geometry(definition.backward_launch, sizes, largest),
            definition.backward.deduce(dtypes),
        )
        # A plan with a bad number must not be cached: 2.0 would also answer for 2.
        for kernel, _, types in (self._forward, self._backward):
            kernel.convert(
                types, [self._numbers.get(p.name, 0) for p in kernel.signature.parameters]
            )

    def _launch(
        self,
        step: tuple[Kernel, Geometry, dict[str, str]],
        stream: Stream,
        inputs: Sequence[Array],
        state: int,
        more: dict[str, Array],
    ) -> list[Array]:
        (kernel, geometry, types), context = step, self._context
        taken = pointers_of(kernel)
        for name, array, usable in zip(
            self._definition.inputs, inputs, self._is_usable, strict=True
        ):
            if name in taken:
                more[name] = array if usable else context.filled(self._arrays[name], array)
        values: dict[str, Any] = {name: context.backend.address(a) for name, a in more.items()}
        values |= self._numbers | {name: state + offset for name, offset in self._saved.items()}
        # A grid that is empty because the arrays are has nothing to do.
        if (
            isinstance(geometry, int)
            or 0 not in geometry[0]
            or all(0 not in a.shape for a in more.values())
        ):
            arguments = [values[parameter.name] for parameter in kernel.signature.parameters]
            kernel.launch_at(context, stream, geometry, types, arguments)
        return list(more.values())

    def forward(self, call: Forward) -> list[Array]:
        given, out, state = call.input_arrays, call.result_array, call.state
        for array in (out, state) if self._saved else (out,):
            self._context.backend.fill(array, 0)
        return self._launch(self._forward, call.stream, given, call.saved, {"out": out})

    def backward(self, call: Backward) -> list[Array]:
        given, grad_out, wanted = call.input_arrays, call.upstream_array, call.gradient_arrays
        if not call.upstream_stride or call.upstream & 15:
            grad_out = self._context.filled(self._arrays["out"], grad_out)
        more = {"grad_out": grad_out}
        for name, gradient in zip(self._definition.inputs, wanted, strict=True):
            if spec := self._arrays.get(f"grad_{name}"):  # the kernel writes it, wanted or not
                more[f"grad_{name}"] = self._context.empty(spec) if gradient is None else gradient
                self._context.backend.fill(more[f"grad_{name}"], 0)
        return self._launch(self._backward, call.stream, given, call.saved, more)
