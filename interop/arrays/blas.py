"""Matrix products on addresses, by the cuBLAS handle of the caller's own library.

Unlike the libraries' own functions, this needs no array objects, can give a float32 product of
half types, and chooses TF32 for one call rather than for the process. On the host NumPy does it.
"""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...kernels_cu.runtime.device import Stream
from ..context import Context
from ..spec import ITEMSIZE, Spec, byte_range
from .backend import HOST, Backend

_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_ANY_WAY, _DEFAULT_MATH = -1, 0
_WORTH_A_SPLIT = 1024


def matrix(
    rows: int, columns: int, dtype: str, pitch: int | None = None, stack: tuple[int, int] = (1, 0)
) -> Spec:
    """Row after row, `pitch` elements apart. `stack` is how many there are, and how far apart."""
    return Spec((stack[0], rows, columns), (stack[1], max(pitch or columns, 1), 1), dtype)


def transposed(spec: Spec) -> Spec:
    (stack, rows, columns), (apart, down, along) = spec.shape, spec.strides
    return Spec((stack, columns, rows), (apart, along, down), spec.dtype)


def as_matrix(spec: Spec) -> Spec | None:
    """A 2-D array as an operand, if cuBLAS can read it where it lies."""
    (rows, columns), (down, along) = spec.shape, spec.strides
    if along == 1 and down >= columns:
        return matrix(rows, columns, spec.dtype, down)
    if down == 1 and along >= rows:
        return transposed(matrix(columns, rows, spec.dtype, along))
    return None


class Blas(NamedTuple):
    """The library's handle, ready for products on one stream until the library uses it again."""

    library: Any  # None on the host
    handle: ctypes.c_void_p
    tf32: bool


def blas_for(context: Context, stream: Stream, tf32: bool | None = None) -> Blas:
    """With `tf32` None, float32 follows the library's setting for matrix products."""
    if context.place == HOST:
        return Blas(None, ctypes.c_void_p(), False)
    handle, library = ctypes.c_void_p(context.backend.blas_handle(stream)), _cublas(context.backend)
    tf32 = context.backend.matmul_tf32() if tf32 is None else tf32
    if tf32 is False:
        library.cublasSetMathMode(handle, _DEFAULT_MATH)  # torch sets its own before each use
    return Blas(library, handle, bool(tf32) and context.device.limits.compute_capability >= (8, 0))


class Product:
    """out = left @ right, or with `adds` out += left @ right, rounded once.

    Each spec is a `matrix`, and `left` and `right` may be `transposed`.
    """

    def __init__(self, out: Spec, left: Spec, right: Spec, adds: bool = False) -> None:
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

    def __call__(self, blas: Blas, out: int, left: int, right: int) -> None:
        (library, handle, tf32), (head, a, b, c), at = blas, self._between, ctypes.c_void_p
        if self._is_empty:
            return
        if library is None:
            _on_the_host(self._adds, *map(_view, self._specs, (out, left, right)))
        elif status := library.cublasGemmStridedBatchedEx_64(
            handle, *head, at(right), *a, at(left), *b, at(out), *c, self._compute[tf32], _ANY_WAY
        ):
            raise RuntimeError(f"cuBLAS gave status {status} for a product of {self._specs}")


class SplitProduct:
    """A Product whose "rows", "columns" or "inner" dimension may be long and not a multiple of 8.

    That alone sends cuBLAS to kernels five times slower, so the odd end gets a product of its own.
    """

    def __init__(self, along: str, out: Spec, left: Spec, right: Spec, adds: bool = False) -> None:
        dims = {"rows": (1, 1, 0), "columns": (2, 0, 2), "inner": (0, 2, 1)}[along]  # 0: has none
        specs = list(zip((out, left, right), dims, strict=True))
        length = max(spec.shape[dim] for spec, dim in specs if dim)
        end = length % 8 if length > _WORTH_A_SPLIT else 0
        self._parts = []
        for start, size in [(0, length - end), (length - end, end)][: 1 + bool(end)]:
            cut = [
                spec._replace(shape=(*spec.shape[:dim], size, *spec.shape[dim + 1 :]))
                if dim
                else spec
                for spec, dim in specs
            ]
            offsets = [
                dim and start * spec.strides[dim] * ITEMSIZE[spec.dtype] for spec, dim in specs
            ]
            is_added = adds or (start > 0 and along == "inner")
            self._parts.append((Product(cut[0], cut[1], cut[2], is_added), offsets))

    def __call__(self, blas: Blas, out: int, left: int, right: int) -> None:
        for product, offsets in self._parts:
            product(blas, out + offsets[0], left + offsets[1], right + offsets[2])


@cache
def _cublas(backend: Backend) -> ctypes.CDLL:
    """The copy that made the backend's handle, and so is loaded. Another version may be, too."""
    return ctypes.CDLL(f"libcublas.so.{backend.cuda_version()}")


def set_stream(backend: Backend, handle: int, stream: Stream) -> None:
    _cublas(backend).cublasSetStream_v2(ctypes.c_void_p(handle), ctypes.c_void_p(stream))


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
