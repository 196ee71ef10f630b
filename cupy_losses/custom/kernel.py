"""Users' own CUDA kernels, with every argument and every launch checked."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ..engine import checks
from ..engine.schedules.layout import ceil_div
from ..interop.arrays.backend import Backend, library_of, place_name
from ..interop.context import Context, context_of
from ..interop.dispatch import backend_of
from ..interop.dynamo import untraced
from ..interop.op import KERNELS, Array
from ..interop.prepare import not_dense
from ..interop.spec import ITEMSIZE, Spec, count, dense, is_laid_out_like
from ..kernels_cu import simulator
from ..kernels_cu.runtime.device import Device, Function, Stream
from ..kernels_cu.runtime.limits import Extent, KernelLimits, validate_launch
from ..kernels_cu.runtime.scalars import scalar
from ..kernels_cu.runtime.signature import Parameter, read_signature
from ..kernels_cu.runtime.sources import CompileError, inline_includes
from .defined import digest

_TEMPLATE_ARGUMENTS = {
    "bool": "bool",
    "float16": "cupy_losses::float16",
    "bfloat16": "cupy_losses::bfloat16",
    "float32": "float",
    "float64": "double",
    **{
        f"{sign[:1]}int{bits}": f"{sign or 'signed'} {name}"
        for sign in ("", "unsigned")
        for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long long"))
    },
}
_STANDARD_HEADERS = re.compile(r"#include\s*<(?:stdint\.h|cstdint|math\.h|cmath|stdio\.h|cstdio)>")
_THREADS = 256

Geometry = int | tuple[Extent, Extent, int]  # a thread count, or a grid, a block and shared bytes


class Kernel:
    """A CUDA kernel that checks its arguments against its signature, and its launch against the
    device. It takes CuPy arrays or CUDA tensors, and runs NumPy arrays or CPU tensors in the
    simulator. It is compiled on first use.

    Args:
        source: CUDA C++ that defines the kernel. `extern "C"` is not needed.
        name: The `__global__` function. The types of a template are deduced from the arrays.
        constants: The values of a template's integer parameters.

    >>> import numpy as np, cupy_losses as cl
    >>> scale = cl.Kernel('''
    ... template <class T> __global__ void scale(T* x, T factor, int n) {
    ...   int i = blockIdx.x * blockDim.x + threadIdx.x;
    ...   if (i < n) x[i] *= factor;
    ... }''', "scale")
    >>> x = np.ones(3, np.float32)
    >>> scale.for_each(x.size, (x, 2.0, x.size))
    >>> x
    array([2., 2., 2.], dtype=float32)
    """

    def __init__(
        self, source: str, name: str, *, constants: Mapping[str, int] | None = None
    ) -> None:
        if not isinstance(source, str):
            raise TypeError(
                f"source must be a string of CUDA C++, but is {library_of(type(source))}"
            )
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ValueError(f"name must be an identifier, but is {name!r}")
        self.source, self.name = source, name
        self.signature = signature = read_signature(source, name)
        self.constants = {
            key: checks.integer(f"constants[{key!r}]", value)
            for key, value in (constants or {}).items()
        }
        needed = [key for key in signature.template if key not in signature.types]
        if set(needed) != set(self.constants):
            raise ValueError(
                f"constants must give {needed} for {name}, but gives {list(self.constants)}"
            )
        for key in signature.types:
            if not any(p.is_pointer and p.type == key for p in signature.parameters):
                raise ValueError(f"no array of {name} has the type {key}, so it cannot be deduced")
        self.key = digest(source, name, self.constants)
        self._written = tuple(parameter.is_written for parameter in signature.parameters)
        KERNELS.setdefault(self.key, self._launch)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Kernel, constants=self.constants), (self.source, self.name)

    def __repr__(self) -> str:
        return f"<Kernel {self.name}({', '.join(p.name for p in self.signature.parameters)})>"

    def __call__(
        self, grid: int | Extent, block: int | Extent, args: Sequence[Any], *, shared_mem: int = 0
    ) -> None:
        """Launches a grid of blocks, as `cupy.RawKernel` does, on the arrays' current stream."""
        self._dispatch(geometry_of(grid, block, shared_mem), args)

    def for_each(self, n: int, args: Sequence[Any]) -> None:
        """Launches at least `n` threads along x. The kernel must skip those from `n` on."""
        self._dispatch(thread_count(n), args)

    def _dispatch(self, geometry: Geometry, args: Sequence[Any]) -> None:
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple, but is {library_of(type(args))}")
        if len(args) != len(self._written):
            names = ", ".join(parameter.name for parameter in self.signature.parameters)
            raise TypeError(
                f"{self.name} takes {len(self._written)} arguments ({names}), but got {len(args)}"
            )
        if any(hasattr(arg, "__torch_function__") for arg in args):
            from ..interop.torch.launch import launch

            launch(self.key, self.name, geometry, args, self._written)
        else:
            self._launch(geometry, args)

    @untraced
    def _launch(self, geometry: Geometry, args: Sequence[Any]) -> None:
        parameters = self.signature.parameters
        pointers = [i for i, parameter in enumerate(parameters) if parameter.is_pointer]
        if not pointers:
            raise TypeError(f"{self.name} takes no array, so there is no device to run it on")
        backend = backend_of(self._label(parameters[pointers[0]]), args[pointers[0]])
        backend.refuse_tracers(f"the Kernel {self.name}")
        arrays, values, dtypes, places = backend.adopt(tuple(args)), list(args), {}, []
        for i in pointers:
            values[i], dtypes[i], place = self._check_array(
                backend, parameters[i], args[i], arrays[i]
            )
            places.append(place)
            if place != places[0]:
                raise ValueError(
                    f"{self._label(parameters[i])} is on {place_name(place)} but the first array "
                    f"is on {place_name(places[0])}: all must be on one device"
                )
        context = context_of(backend, places[0], simulator.current)
        types = self.deduce({parameters[i].name: dtype for i, dtype in dtypes.items()})
        with context.made_current():
            stream = backend.stream_getter(context.place)()
            for i in (i for i in pointers if dtypes[i] == "bool"):  # C++ takes its bytes for 0 or 1
                clean = (
                    arrays[i] if self._written[i] else context.empty(dense(arrays[i].shape, "bool"))
                )
                backend.fill(clean, arrays[i])
                values[i], arrays = backend.address(clean), (*arrays, clean)
            self.launch_at(context, stream, geometry, types, values)
            if backend.retain:
                backend.retain(
                    stream, bool(stream and context.device.is_capturing(stream)), arrays, ()
                )

    def _label(self, parameter: Parameter) -> str:
        return f"argument {parameter.name} of {self.name}"

    def _check_array(
        self, backend: Backend, parameter: Parameter, given: Array, array: Array
    ) -> tuple[int, str, int]:
        """The address, the dtype and the place."""
        label = self._label(parameter)
        if not isinstance(array, backend.array_type):
            raise TypeError(
                f"{label} must be a {library_of(backend.array_type)}, like the first array, but is "
                f"{library_of(type(given))}"
            )
        spec, place = _contiguous(backend, label, backend.traits(array))
        address = backend.address(array)
        alignment = max(parameter.alignment, ITEMSIZE.get(spec.dtype, 1))
        if count(spec.shape) and not backend.has_memory(array):
            raise not_dense(label)
        if address % alignment:
            raise ValueError(f"{label} must be aligned to {alignment} bytes")
        if parameter.is_written and not backend.is_writable(given, array):
            raise ValueError(f"{label} cannot be written: declare it const if it is only read")
        return address, spec.dtype, place

    def deduce(self, dtypes: Mapping[str, str]) -> dict[str, str]:
        """Checks the dtypes of the named arrays, and returns those of the template's types."""
        types: dict[str, str] = {}
        for parameter in self.signature.parameters:
            if (dtype := dtypes.get(parameter.name)) is None:
                continue
            needed = parameter.type
            if needed in self.signature.types and dtype in ITEMSIZE:
                needed = types.setdefault(needed, dtype)
            if needed not in (dtype, "void"):
                raise TypeError(
                    f"{self._label(parameter)} must hold {needed}, but has dtype {dtype}"
                )
        return types

    def convert(self, types: Mapping[str, str], values: Sequence[Any]) -> tuple[Any, ...]:
        """Addresses and numbers as the kernel takes them, or an error for a number."""
        return tuple(
            np.uint64(value)
            if p.is_pointer
            else scalar(self._label(p), types.get(p.type, p.type), value)
            for p, value in zip(self.signature.parameters, values, strict=True)
        )

    def launch_at(
        self,
        context: Context,
        stream: Stream,
        geometry: Geometry,
        types: Mapping[str, str],
        values: Sequence[Any],
    ) -> None:
        """With addresses in place of arrays, whose dtypes `deduce` has checked."""
        converted = self.convert(types, values)
        name, device = self.name, context.device
        if self.signature.template:
            known = {**self.constants, **{k: _TEMPLATE_ARGUMENTS[v] for k, v in types.items()}}
            name += f"<{', '.join(str(known[key]) for key in self.signature.template)}>"
        function, limits = _compile(
            device, self.source, self.name, name, self.signature.max_threads
        )
        if isinstance(geometry, int):
            if not geometry:
                return
            threads = min(_THREADS, limits.max_threads, device.limits.max_threads_per_block)
            geometry = (ceil_div(geometry, threads),), (threads,), 0
        grid, block, shared = geometry
        validate_launch(self.name, grid, block, shared, device.limits, limits)
        function(grid, block, converted, shared, device.wrap_stream(stream))


def thread_count(n: Any) -> int:
    threads = checks.integer("n", n)
    if threads < 0:
        raise ValueError(f"n must not be negative, but is {threads}")
    return threads


def geometry_of(grid: Any, block: Any, shared_mem: Any = 0) -> Geometry:
    def extent(name: str, given: Any) -> Extent:
        sizes = given if isinstance(given, tuple | list) else (given,)
        return tuple([checks.integer(f"each extent of {name}", size) for size in sizes])

    return extent("grid", grid), extent("block", block), checks.integer("shared_mem", shared_mem)


@lru_cache(maxsize=256)
def _compile(
    device: Device, source: str, label: str, expression: str, max_threads: int | None
) -> tuple[Function, KernelLimits]:
    # The simulator has the half types already.
    needs_halves = "cupy_losses::" in expression and not isinstance(device, simulator.Simulator)
    prelude = inline_includes(
        '#include "core/standard_names.cuh"\n' + '#include "core/halves.cuh"' * needs_halves
    )
    text = _STANDARD_HEADERS.sub("", source)
    try:
        function, limits = device.compile(
            f'{prelude}#line 1 "{label}"\n{text}\n', expression, is_users=True
        )
    except CompileError as error:
        raise error.quoting({label: source}) from None
    return function, limits._replace(max_threads=min(limits.max_threads, max_threads or 1024))


@lru_cache(maxsize=1024)
def _contiguous(backend: Backend, label: str, traits: Hashable) -> tuple[Spec, int]:
    spec, place = backend.describe(label, traits)
    if not is_laid_out_like(spec, dense(spec.shape, spec.dtype)):
        raise ValueError(
            f"{label} must be C-contiguous, since a kernel sees no strides, but has shape "
            f"{spec.shape} and strides {spec.strides}: make a contiguous copy"
        )
    return spec, place
