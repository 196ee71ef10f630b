"""An op with gradients from a user's own forward and backward kernels."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from . import _checks
from ._defined import DefinedOp, check_names, digest
from .interop.op import (
    Array,
    Backward,
    Call,
    Forward,
    Op,
    Options,
    Outputs,
    Specs,
    TwoPassPlan,
)
from .interop.site import Site
from .interop.spec import FLOATS, ITEMSIZE, Spec, count, dense, is_laid_out_like
from .kernel import Geometry, Kernel, geometry_of, thread_count
from .kernels_cu.device import Stream

ShapeRule = str | Callable[..., Sequence[int]]
LaunchRule = Callable[..., Any]
Sizes = dict[str, tuple[int, ...]]  # the dimensions that each name stands for


def define_op(
    forward: Kernel,
    backward: Kernel,
    *,
    inputs: Mapping[str, str],
    output: ShapeRule,
    saved: Mapping[str, ShapeRule] | None = None,
    params: Mapping[str, float] | None = None,
    forward_launch: LaunchRule | None = None,
    backward_launch: LaunchRule | None = None,
) -> DefinedOp:
    """Makes a function with gradients, for `vjp`, autograd and torch.compile, from two kernels.

    The kernels get their arguments by name. Both may take the inputs, the saved arrays, the sizes
    and the params. `forward` also takes `out`. `backward` takes `grad_out`, and `grad_x` for each
    input x that has a gradient. All arrays are C-contiguous, and those to write start as zeros.

    Args:
        forward: The kernel that writes `out` and the saved arrays.
        backward: The kernel that writes the gradients.
        inputs: Each input's name with its shape, such as "n k". Equal names must have equal sizes.
            One name may be starred, as in "*n k", for any number of dimensions; a kernel gets their
            product.
        output: The result's shape in those names, or a function that takes the sizes by keyword.
        saved: Arrays that forward writes for backward, with their shapes.
        params: Numbers that a call can give by keyword, with their defaults.
        forward_launch: A function that takes the sizes by keyword and returns a number of threads,
            `(grid, block)` or `(grid, block, shared_mem)`. By default there is a thread for each
            element of `out`.
        backward_launch: Likewise. By default there is a thread for each element of the largest of
            `grad_out` and the gradients.

    >>> import numpy as np, cupy_losses as cl
    >>> source = '''
    ... #define EACH int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < n)
    ... template <class T> __global__ void cube(const T* x, T* out, int n) {
    ...   EACH out[i] = x[i] * x[i] * x[i];
    ... }
    ... template <class T> __global__ void slope(const T* x, const T* grad_out, T* grad_x, int n) {
    ...   EACH grad_x[i] = 3 * x[i] * x[i] * grad_out[i];
    ... }'''
    >>> kernels = cl.Kernel(source, "cube"), cl.Kernel(source, "slope")
    >>> cube = cl.define_op(*kernels, inputs={"x": "*n"}, output="*n")
    >>> out, pullback = cl.vjp(cube, np.array([1.0, 2.0]))
    >>> out, pullback(1.0)
    (array([1., 8.]), (array([ 3., 12.]),))
    """
    rules = {"forward_launch": forward_launch, "backward_launch": backward_launch}
    for name, value, kind, wanted in (
        *(
            (name, k, Kernel, "a Kernel")
            for name, k in (("forward", forward), ("backward", backward))
        ),
        ("inputs", inputs, Mapping, "a mapping from names to shapes"),
        ("saved", saved or {}, Mapping, "a mapping from names to shapes"),
        ("params", params or {}, Mapping, "a mapping from names to numbers"),
    ):
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be {wanted}, but is {value!r}")
    for name, rule in rules.items():
        if rule is not None and not callable(rule):
            raise TypeError(f"{name} must be a function of the sizes, but is {rule!r}")
    arrays = {**(saved or {}), "out": output}
    definition = _Definition(
        forward, backward, dict(inputs), arrays, dict(params or {}), forward_launch, backward_launch
    )
    definition.check()
    # A function's behaviour cannot be told from its text.
    has_functions = any(callable(rule) for rule in (*arrays.values(), *rules.values()))
    identity = digest(
        forward.key, backward.key, inputs, arrays, params, has_functions and uuid.uuid4()
    )
    names, keywords = tuple(inputs), tuple(definition.params)
    op = Op(
        forward.name,
        inputs=names,
        required=len(names),
        numbers=(),
        check=definition.check_params,
        describe=definition.describe,
        plan=partial(_Plan, definition),
        identity=identity,
    ).registered()

    def to_call(values: dict[str, Any]) -> Call:
        return op, tuple([values[n] for n in names]), tuple([values[n] for n in keywords]), False

    again = partial(
        define_op,
        forward,
        backward,
        inputs=inputs,
        output=output,
        saved=saved,
        params=params,
        **rules,
    )
    return DefinedOp(op, names, definition.params, to_call, again)


def _words(name: str, pattern: object) -> list[str]:
    if not isinstance(pattern, str) or pattern.count("*") > 1:
        raise ValueError(f'the shape of {name} must be like "n k" or "*n k", but is {pattern!r}')
    return pattern.split()


@dataclass
class _Definition:
    forward: Kernel
    backward: Kernel
    inputs: dict[str, str]
    written: dict[str, ShapeRule]  # by forward: the saved arrays, then `out`
    params: dict[str, float]
    forward_launch: LaunchRule | None
    backward_launch: LaunchRule | None

    def check(self) -> None:
        """That every name is sound, and every parameter of the kernels is one that they can get."""
        taken = {"out", "grad_out"}
        if not check_names("inputs", self.inputs, taken):
            raise ValueError("inputs must name at least one array")
        gradients = check_names("inputs", (f"grad_{name}" for name in self.inputs), taken)
        saved = check_names("saved", list(self.written)[:-1], taken)
        words = {
            word for item in self.inputs.items() for word in _words(*item) if not word.isdecimal()
        }
        numbers = check_names(
            "the shapes of inputs", (w.removeprefix("*") for w in sorted(words)), taken
        )
        numbers += check_names("params", self.params, taken)
        self.check_params(tuple(self.params.values()))
        for name, rule in self.written.items():
            for word in () if callable(rule) else _words(name, rule):
                if word not in words and not word.isdecimal():
                    raise ValueError(
                        f"the shape of {name} has {word!r}, which no input's shape has"
                    )

        for kernel, reads, writes in (
            (self.forward, [*self.inputs], list(self.written)),
            (self.backward, [*self.inputs, *saved, "grad_out"], list(gradients)),
        ):
            for parameter in kernel.signature.parameters:
                label = f"parameter {parameter.name} of {kernel.name}"
                known = [*reads, *writes] if parameter.is_pointer else list(numbers)
                if parameter.name not in known:
                    kind = "arrays" if parameter.is_pointer else "numbers"
                    raise ValueError(f"{label} is none of the {kind} that it can get: {known}")
                if parameter.is_written != (parameter.name in writes):
                    raise ValueError(
                        f"{label} must {'' if parameter.is_written else 'not '}be const"
                    )
        for kernel, needed in ((self.forward, self.written), (self.backward, ["grad_out"])):
            for name in needed:
                if name not in _pointers(kernel):
                    raise ValueError(f"{kernel.name} must take the array {name}")
        if not set(gradients) & set(_pointers(self.backward)):
            raise ValueError(f"{self.backward.name} must take at least one of {list(gradients)}")

    def check_params(self, options: Options) -> Options:
        pairs = zip(self.params, options, strict=True)
        return tuple([_checks.plain_number(name, value) for name, value in pairs])

    def sizes(self, specs: Sequence[Spec]) -> Sizes:
        sizes: Sizes = {}
        for (name, pattern), spec in zip(self.inputs.items(), specs, strict=True):
            words, rest = pattern.split(), spec.shape
            spare = len(rest) - len(words)
            fits = spare >= -1 if "*" in pattern else spare == 0
            known = ", ".join(
                f"{word} = {dims[0] if len(dims) == 1 else dims}" for word, dims in sizes.items()
            )
            for word in words if fits else ():
                taken = spare + 1 if word.startswith("*") else 1
                dims, rest = rest[:taken], rest[taken:]
                fits &= dims == ((int(word),) if word.isdecimal() else sizes.setdefault(word, dims))
            if not fits:
                where = f", where {known}" if known else ""
                raise ValueError(
                    f'{name} must have the shape "{pattern}"{where}, but has {spec.shape}'
                )
        return sizes

    def arrays(self, specs: Sequence[Spec]) -> tuple[dict[str, Spec], dict[str, int]]:
        """The dense spec of every array that a kernel can get, and the sizes as numbers."""
        sizes = self.sizes(specs)
        numbers = {word.removeprefix("*"): count(dims) for word, dims in sizes.items()}
        arrays = {name: dense(s.shape, s.dtype) for name, s in zip(self.inputs, specs, strict=True)}
        for name, spec in arrays.items():
            _checks.require_dtype(name, spec, ITEMSIZE, "floats, integers or booleans")
        types = self.forward.deduce({name: spec.dtype for name, spec in arrays.items()})
        for name, rule in self.written.items():
            declared = _pointers(self.forward)[name]
            if (dtype := types.get(declared, declared)) not in (
                FLOATS if name == "out" else ITEMSIZE
            ):
                raise TypeError(
                    f"{name} cannot have the type {dtype}: give it that of a float input"
                )
            if callable(rule):
                shape = tuple(rule(**numbers))
                if any(size < 0 or isinstance(size, float) for size in shape):
                    raise ValueError(f"the rule for {name} returned {shape}, which is not a shape")
            else:
                shape = sum((sizes[w] if w in sizes else (int(w),) for w in rule.split()), ())
            arrays[name] = dense(shape, dtype)
        arrays["grad_out"] = arrays["out"]
        for name in self.inputs:
            if f"grad_{name}" in _pointers(self.backward):
                _checks.require_float(name, arrays[name])
                arrays[f"grad_{name}"] = arrays[name]
        return arrays, numbers

    def saved_offsets(self, arrays: Mapping[str, Spec]) -> tuple[dict[str, int], int]:
        """Where each saved array starts in the state, and where they end."""
        offsets, end = {}, 0
        for name in list(self.written)[:-1]:
            offsets[name] = end
            end += (count(arrays[name].shape) * ITEMSIZE[arrays[name].dtype] + 15) // 16 * 16
        return offsets, end

    def describe(self, specs: Specs, options: Options) -> Outputs:
        arrays, _ = self.arrays([spec for spec in specs if spec])
        gradients = tuple(arrays.get(f"grad_{name}") for name in self.inputs)
        return Outputs(arrays["out"], self.saved_offsets(arrays)[1], gradients)


def _pointers(kernel: Kernel) -> dict[str, str]:
    return {p.name: p.type for p in kernel.signature.parameters if p.is_pointer}


def _geometry(rule: LaunchRule | None, sizes: Mapping[str, int], default: int) -> Geometry:
    chosen = rule(**sizes) if rule else default
    return geometry_of(*chosen) if isinstance(chosen, tuple | list) else thread_count(chosen)


class _Plan(TwoPassPlan):
    def __init__(
        self, definition: _Definition, site: Site, specs: Specs, options: Options, outputs: Outputs
    ) -> None:
        self._definition, self._site = definition, site
        given = [spec for spec in specs if spec]
        self._arrays, sizes = arrays, _ = definition.arrays(given)
        self._numbers = {**sizes, **dict(zip(definition.params, options, strict=True))}
        self._saved = definition.saved_offsets(arrays)[0]
        self._is_usable = [
            not spec.misalignment and is_laid_out_like(spec, arrays[name])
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
        (kernel, geometry, types), site = step, self._site
        taken = _pointers(kernel)
        for name, array, usable in zip(
            self._definition.inputs, inputs, self._is_usable, strict=True
        ):
            if name in taken:
                more[name] = array if usable else site.filled(self._arrays[name], array)
        values: dict[str, Any] = {name: site.backend.address(a) for name, a in more.items()}
        values |= self._numbers | {name: state + offset for name, offset in self._saved.items()}
        # A grid that is empty because the arrays are has nothing to do.
        if (
            isinstance(geometry, int)
            or 0 not in geometry[0]
            or all(0 not in a.shape for a in more.values())
        ):
            arguments = [values[parameter.name] for parameter in kernel.signature.parameters]
            kernel.launch_at(site, stream, geometry, types, arguments)
        return list(more.values())

    def forward(self, call: Forward) -> list[Array]:
        given, out, state = call.input_arrays, call.result_array, call.state
        for array in (out, state) if self._saved else (out,):
            self._site.backend.fill(array, 0)
        return self._launch(self._forward, call.stream, given, call.saved, {"out": out})

    def backward(self, call: Backward) -> list[Array]:
        given, grad_out, wanted = call.input_arrays, call.upstream_array, call.gradient_arrays
        if not call.upstream_stride or call.upstream & 15:
            grad_out = self._site.filled(self._arrays["out"], grad_out)
        more = {"grad_out": grad_out}
        for name, gradient in zip(self._definition.inputs, wanted, strict=True):
            if spec := self._arrays.get(f"grad_{name}"):  # the kernel writes it, wanted or not
                more[f"grad_{name}"] = self._site.empty(spec) if gradient is None else gradient
                self._site.backend.fill(more[f"grad_{name}"], 0)
        return self._launch(self._backward, call.stream, given, call.saved, more)
