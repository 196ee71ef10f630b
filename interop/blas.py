"""Matrix products on addresses, by the cuBLAS handle of the caller's own library.

Unlike the libraries' own functions, this needs no array objects, can give a float32 product of
half types, and chooses TF32 for one call rather than for the process. On the host NumPy does it.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernels_cu.device import Stream
from .backend import HOST
from .site import Site
from .spec import ITEMSIZE, Spec, byte_range

Product = Callable[[Stream, int, int, int], None]  # takes the addresses of out, left and right

_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_DEFAULT_ALGORITHM, _DEFAULT_MATH = -1, 0


def matrix(
    rows: int, columns: int, dtype: str, pitch: int | None = None, stack: tuple[int, int] = (1, 0)
) -> Spec:
    """Row after row, `pitch` elements apart. `stack` is how many there are, and how far apart."""
    return Spec((stack[0], rows, columns), (stack[1], max(pitch or columns, 1), 1), dtype)


def transposed(spec: Spec) -> Spec:
    (stack, rows, columns), (apart, down, along) = spec.shape, spec.strides
    return Spec((stack, columns, rows), (apart, along, down), spec.dtype)


def product(
    site: Site, out: Spec, left: Spec, right: Spec, *, add: bool = False, tf32: bool | None = None
) -> Product:
    """out = left @ right, or with `add`, out += that. Each spec is a `matrix`, and `left` and
    `right` may be `transposed`. With `tf32` None, float32 follows the library's own setting."""
    if 0 in out.shape:
        return lambda *_: None
    if site.place == HOST:
        return _on_the_host(out, left, right, add)

    cublas, get_handle = _cublas(), site.backend.blas_handle
    is_double, i32, i64 = out.dtype == "float64", ctypes.c_int, ctypes.c_int64
    scalar = ctypes.c_double if is_double else ctypes.c_float
    compute = _COMPUTE_TF32 if tf32 and left.dtype == "float32" else _COMPUTE_32F

    def operand(spec: Spec) -> tuple[object, tuple[object, ...]]:
        apart, down, along = spec.strides
        is_plain = along == 1 and down >= spec.shape[2]
        layout = i32(_DATA_TYPES[spec.dtype]), i64(down if is_plain else along), i64(apart)
        return i32(not is_plain), layout

    # cuBLAS counts by columns, so it is asked for out.T = right.T @ left.T.
    (flip_a, a), (flip_b, b), (_, c) = map(operand, (right, left, out))
    stack, rows, columns = out.shape
    head = flip_a, flip_b, i64(columns), i64(rows), i64(left.shape[2]), ctypes.pointer(scalar(1))
    beta = ctypes.pointer(scalar(add))
    tail = i64(stack), i32(_COMPUTE_64F if is_double else compute), i32(_DEFAULT_ALGORITHM)
    gemm, at = cublas.cublasGemmStridedBatchedEx_64, ctypes.c_void_p

    def multiply(stream: Stream, to: int, first: int, second: int) -> None:
        handle = at(get_handle(stream))
        if tf32 is False:
            cublas.cublasSetMathMode(handle, _DEFAULT_MATH)  # torch sets its own before each use
        if status := gemm(handle, *head, at(second), *a, at(first), *b, beta, at(to), *c, *tail):
            raise RuntimeError(
                f"cuBLAS gave status {status} for {left.shape} @ {right.shape} in {left.dtype}"
            )

    return multiply


@cache
def _cublas() -> ctypes.CDLL:
    """The copy that torch or CuPy has loaded. CuPy finds its libraries the same way."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


def set_stream(handle: int, stream: Stream) -> None:
    _cublas().cublasSetStream_v2(ctypes.c_void_p(handle), ctypes.c_void_p(stream))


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


def _on_the_host(out: Spec, left: Spec, right: Spec, add: bool) -> Product:
    def multiply(_: Stream, to: int, first: int, second: int) -> None:
        view = _view(out, to)
        with np.errstate(all="ignore"):  # NaN and overflow propagate quietly, as on the GPU
            values = _widened(_view(left, first)) @ _widened(_view(right, second))
            if add:
                values += _widened(view)
            if view.dtype == np.uint16:  # rounds to the nearest even
                bits = values.view(np.uint32)
                values = np.where(np.isnan(values), 0x7FFF, bits + 0x7FFF + (bits >> 16 & 1) >> 16)
            view[...] = values

    return multiply
