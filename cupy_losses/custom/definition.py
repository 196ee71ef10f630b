"""What `define_op` was given: its checks, and the shapes and types of a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..engine import checks
from ..interop.op import Options, Outputs
from ..interop.spec import FLOATS, ITEMSIZE, Spec, count, dense
from .defined import check_names
from .kernel import Kernel

ShapeRule = str | Callable[..., Sequence[int]]
LaunchRule = Callable[..., Any]
Sizes = dict[str, tuple[int, ...]]  # the dimensions that each name stands for


def _words(name: str, pattern: object) -> list[str]:
    if not isinstance(pattern, str) or pattern.count("*") > 1:
        raise ValueError(f'the shape of {name} must be like "n k" or "*n k", but is {pattern!r}')
    return pattern.split()


@dataclass
class Definition:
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
        for name, value in self.params.items():
            checks.plain_number(name, value)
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
                if name not in pointers_of(kernel):
                    raise ValueError(f"{kernel.name} must take the array {name}")
        if not set(gradients) & set(pointers_of(self.backward)):
            raise ValueError(f"{self.backward.name} must take at least one of {list(gradients)}")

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
            checks.require_dtype(name, spec, ITEMSIZE, "floats, integers or booleans")
        types = self.forward.deduce({name: spec.dtype for name, spec in arrays.items()})
        for name, rule in self.written.items():
            declared = pointers_of(self.forward)[name]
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
            if f"grad_{name}" in pointers_of(self.backward):
                checks.require_float(name, arrays[name])
                arrays[f"grad_{name}"] = arrays[name]
        return arrays, numbers

    def describe(self, specs: Sequence[Spec], _: Options) -> Outputs:
        arrays = self.arrays(specs)[0]
        gradients = [arrays.get(f"grad_{name}") for name in self.inputs]
        saved = {name: arrays[name] for name in list(self.written)[:-1]}
        return Outputs((arrays["out"],), gradients, saved)


def pointers_of(kernel: Kernel) -> dict[str, str]:
    return {p.name: p.type for p in kernel.signature.parameters if p.is_pointer}
