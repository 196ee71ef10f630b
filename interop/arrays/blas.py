"""Matrix products on addresses, by the cuBLAS handle of the caller's own library.

Unlike the libraries' own functions, this needs no array objects, can give a float32 product of
half types, and chooses TF32 for one call rather than for the process. It goes through ctypes, since
NVIDIA's bindings load a cuBLAS of their own choice, which need not be the one that made the handle.
On the host NumPy does it.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...kernels_cu.runtime.device import Stream
from ..context import Context
from ..plan import Frame, Plan
from ..spec import ITEMSIZE, Spec, byte_range, viewed
from .backend import HOST, Backend

_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_ANY_WAY, _DEFAULT_MATH = -1, 0
_WORTH_A_SPLIT = 1024


def matrix(
    array: Spec, rows: int, columns: int, pitch: int | None = None, stack: tuple[int, int] = (1, 0)
) -> Spec:
    """An array's memory, row after row, `pitch` elements apart. `stack` is how many such matrices
    there are, and how far apart."""
    strides = stack[1], max(pitch or columns, 1), 1
    return array._replace(shape=(stack[0], rows, columns), strides=strides)


def transposed(spec: Spec) -> Spec:
    return viewed(spec, (0, 2, 1))


def as_matrix(spec: Spec) -> Spec | None:
    """A 2-D array as an operand, if cuBLAS can read it where it lies."""
    (rows, columns), (down, along) = spec.shape, spec.strides
    if along == 1 and down >= columns:
        return matrix(spec, rows, columns, down)
    if down == 1 and along >= rows:
        return transposed(matrix(spec, columns, rows, along))
    return None


class Blas(NamedTuple):
    """The library's handle, ready for products on one stream until the library uses it again."""

    library: Any  # None on the host
    handle: ctypes.c_void_p
    tf32: bool


def blas_for(context: Context, stream: Stream, setting: str) -> Blas:
    if context.place == HOST:
        return Blas(None, ctypes.c_void_p(), False)
    backend = context.backend
    handle, library = ctypes.c_void_p(backend.blas_handle(stream)), _cublas(backend)
    if (tf32 := backend.allows_tf32(setting)) is False:  # torch sets its own mode before each use
        _require_success(library.cublasSetMathMode(handle, _DEFAULT_MATH), "its math mode")
    return Blas(library, handle, bool(tf32) and context.device.limits.compute_capability >= (8, 0))


def _require_success(status: int, what: str) -> None:
    if status:
        raise RuntimeError(f"cuBLAS gave status {status} for {what}")


class Product:
    """out = left @ right, or with `adds` out += left @ right, rounded once.

    Each spec is a `matrix`, and `left` and `right` may be `transposed`. `setting` is as in
    `Backend.allows_tf32`, one for a whole plan.
    """

    def __init__(
        self, context: Context, out: Spec, left: Spec, right: Spec, adds: bool, setting: str
    ) -> None:
        self._context, self._setting = context, setting
        self._specs, self._adds = (out, left, right), adds
        self._is_empty = 0 in out.shape or (adds and 0 in left.shape)
        is_double, i32, i64 = out.dtype == "float64", ctypes.c_int, ctypes.c_int64
        scalar = ctypes.c_double if is_double else ctypes.c_float

        def operand(spec: Spec) -> tuple[object, tuple[object, ...]]:
            apart, down, along = spec.strides
            is_plain = along == 1 and down >= spec.shape[2]
            layout = _DATA_TYPES[spec.dtype], i64(down if is_plain else along), i64(apart)
            return i32(not is_plain), layout

        # cuBLAS counts by columns, so it is asked for out.T = right.T @ left.T.
        (flip_a, a), (flip_b, b), (_, c) = map(operand, (right, left, out))
        stack, rows, columns = out.shape
        sizes, one, kept = (columns, rows, left.shape[2]), scalar(1), scalar(adds)
        head = flip_a, flip_b, *map(i64, sizes), ctypes.byref(one)
        self._between = head, a, (*b, ctypes.byref(kept)), (*c, i64(stack))
        exact = _COMPUTE_64F if is_double else _COMPUTE_32F
        self._compute = exact, _COMPUTE_TF32 if left.dtype == "float32" else exact

    def ready(self, frame: Frame) -> Callable[[], object]:
        """With a call's addresses. It returns cuBLAS's status."""
        if self._is_empty:
            return int
        frame.blas = frame.blas or blas_for(self._context, frame.values[0], self._setting)
        (library, handle, tf32), (head, a, b, c), at = frame.blas, self._between, ctypes.c_void_p
        out, left, right = addresses = [frame[spec] for spec in self._specs]
        if library is None:
            return partial(_on_the_host, self._adds, *map(_view, self._specs, addresses))
        arguments = *head, at(right), *a, at(left), *b, at(out), *c, self._compute[tf32], _ANY_WAY
        return partial(library.cublasGemmStridedBatchedEx_64, handle, *arguments)

    def require_success(self, status: object) -> None:
        if status:
            raise RuntimeError(f"cuBLAS gave status {status} for a product of {self._specs}")

    def __call__(self, frame: Frame) -> None:
        self.require_success(self.ready(frame)())


def multiply(
    plan: Plan, out: Spec, left: Spec, right: Spec, adds: bool = False, setting: str = "matmul"
) -> None:
    plan.do(Product(plan.context, out, left, right, adds, setting))


def multiply_along(
    plan: Plan, along: str, out: Spec, left: Spec, right: Spec, adds: bool = False
) -> None:
    """For a "rows", "columns" or "inner" dimension that may be long and not a multiple of 8.

    That alone sends cuBLAS to kernels five times slower, so the odd end gets a product of its own.
    """
    dims = {"rows": (1, 1, 0), "columns": (2, 0, 2), "inner": (0, 2, 1)}[along]  # 0: has none
    specs = list(zip((out, left, right), dims, strict=True))
    length = max(spec.shape[dim] for spec, dim in specs if dim)
    end = length % 8 if length > _WORTH_A_SPLIT else 0

    def cut(spec: Spec, dim: int, start: int, size: int) -> Spec:
        shape = (*spec.shape[:dim], size, *spec.shape[dim + 1 :])
        return spec.moved(start * spec.strides[dim])._replace(shape=shape) if dim else spec

    for start, size in [(0, length - end), (length - end, end)][: 1 + bool(end)]:
        out, left, right = (cut(spec, dim, start, size) for spec, dim in specs)
        multiply(plan, out, left, right, adds or (start > 0 and along == "inner"))


@cache
def _cublas(backend: Backend) -> ctypes.CDLL:
    """The copy that made the backend's handle, and so is loaded. Another version may be, too."""
    return ctypes.CDLL(f"libcublas.so.{backend.cuda_version()}")


def set_stream(backend: Backend, handle: int, stream: Stream) -> None:
    status = _cublas(backend).cublasSetStream_v2(ctypes.c_void_p(handle), ctypes.c_void_p(stream))
    _require_success(status, "its stream")


def _view(spec: Spec, address: int) -> NDArray[Any]:
    dtype = "uint16" if spec.dtype == "bfloat16" else spec.dtype  # NumPy has no bfloat16
    if 0 in spec.shape:
        return np.empty(spec.shape, dtype)
    memory = (ctypes.c_char * byte_range(spec, 0)[1]).from_address(address)
    strides = [stride * ITEMSIZE[dtype] for stride in spec.strides]
    return np.ndarray(spec.shape, dtype, memoryview(memory), strides=strides)


def _widened(view: NDArray[Any]) -> NDArray[Any]:
    if view.dtype == np.uint16:
        return (view.astype(np.uint32) << 16).view(np.float32)
    return view.astype(np.promote_types(view.dtype, np.float32), copy=False)


def _on_the_host(adds: bool, out: NDArray[Any], left: NDArray[Any], right: NDArray[Any]) -> None:
    with np.errstate(all="ignore"):  # NaN and overflow propagate quietly, as on the GPU
        values = _widened(left) @ _widened(right)
        if adds:
            values += _widened(out)
        if out.dtype == np.uint16:  # rounds to the nearest even
            bits = values.view(np.uint32)
            values = np.where(np.isnan(values), 0x7FFF, bits + 0x7FFF + (bits >> 16 & 1) >> 16)
        out[...] = values
