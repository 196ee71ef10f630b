"""Lets one test body run on every array library. Tests make and check their data as CPU tensors."""

import dataclasses
from contextlib import contextmanager
from importlib.util import find_spec
from unittest import mock

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
import pytest
import torch

import cupy_losses as cl
from cupy_losses.interop import prepare
from cupy_losses.kernels_cu import simulator
from tests.busy import busy_stream

HAS_GPU = torch.cuda.is_available() and find_spec("cupy") is not None
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
# Inductor takes long to start on the CPU, so there its tests share a worker.
uses_inductor = (lambda test: test) if HAS_GPU else pytest.mark.xdist_group("inductor")
if HAS_GPU:
    import cupy

    from cupy_losses.kernels_cu.runtime.gpu import gpu


WORKER_BYTES = 2**30  # of each library's pool, so that eight workers and their contexts fit 16 GB


def limit_gpu_memory(most):
    torch.cuda.set_per_process_memory_fraction(min(most / torch.cuda.mem_get_info()[1], 1.0))
    cupy.get_default_memory_pool().set_limit(size=most)


def _storage(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _forget_plans():
    prepare._runner.cache_clear()
    gpu(0).kernel.cache_clear()  # a kernel keeps the limit of shared memory that it was made under


class Backend:
    def __init__(self, name, device):
        self.name, self.device = name, device

    def arrays(self, *values):
        """Copies with the same strides and offset. Anything but a tensor passes through."""
        return [self.array(v) if isinstance(v, torch.Tensor) else v for v in values]

    def _arguments(self, args, kwargs):
        return self.arrays(*args), dict(zip(kwargs, self.arrays(*kwargs.values()), strict=True))

    def call(self, op, *args, **kwargs):
        args, kwargs = self._arguments(args, kwargs)
        return self.tensor(op(*args, **kwargs))

    def differentiate(self, op, args, upstream=None, wrt=(0,), **kwargs):
        """The result and the gradients, from and as CPU tensors."""
        args, kwargs = self._arguments(args, kwargs)
        result, pullback = self.vjp(op, args, wrt, **kwargs)
        value = self.tensor(result)
        upstream = torch.ones_like(value) if upstream is None else upstream
        return value, [self.tensor(g) for g in pullback(self.array(upstream))]

    @property
    def kernel_device(self):
        return simulator.current if self.device == "cpu" else gpu(0)

    def busy(self):
        return busy_stream(self.device)

    @contextmanager
    def limited(self, **changes):
        """Plans launches as for a lesser device."""
        limits = dataclasses.replace(self.kernel_device.limits, **changes)
        if self.device == "cpu":
            with simulator.pose_as(limits):
                yield
            return
        with mock.patch.object(gpu(0), "limits", limits):
            _forget_plans()
            try:
                yield
            finally:
                _forget_plans()


class Torch(Backend):
    def array(self, tensor):
        copy = _storage(tensor).to(self.device, copy=True).untyped_storage()
        empty = torch.empty(0, dtype=tensor.dtype, device=self.device)
        return empty.set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self, array):
        assert isinstance(array, torch.Tensor)
        assert array.device.type == self.device
        return array.detach().to("cpu", copy=True)

    def device_bytes(self):
        return torch.cuda.memory_allocated() if self.device == "cuda" else 0

    def vjp(self, op, args, wrt=(0,), **kwargs):
        inputs = [args[i].requires_grad_() for i in wrt]
        result = op(*args, **kwargs)
        return (
            result,
            lambda up: inputs and torch.autograd.grad(result, inputs, up, retain_graph=True),
        )


class Plain(Backend):
    """NumPy or CuPy."""

    @property
    def xp(self):
        return np if self.device == "cpu" else cupy

    def array(self, tensor):
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
        flat = self.xp.array(_storage(tensor).numpy())[tensor.storage_offset() * dtype.itemsize :]
        if not tensor.numel():
            return self.xp.empty(tensor.shape, dtype)
        strides = [stride * dtype.itemsize for stride in tensor.stride()]
        if self.xp is np:
            return np.ndarray(tensor.shape, dtype, flat, strides=strides)
        return cupy.ndarray(tensor.shape, dtype, flat.data, strides)

    def tensor(self, array):
        assert isinstance(array, self.xp.ndarray)
        host = array if self.xp is np else array.get()
        tensor = torch.empty(host.shape, dtype=getattr(torch, host.dtype.name))
        _storage(tensor).numpy()[:] = np.frombuffer(host.tobytes(), np.uint8)
        return tensor

    def device_bytes(self):
        return cupy.get_default_memory_pool().used_bytes() if self.device == "cuda" else 0

    def vjp(self, op, args, wrt=(0,), **kwargs):
        result, pullback = cl.vjp(op, *args, **kwargs)

        def chosen(upstream):
            gradients = pullback(upstream)
            return [gradients[i] for i in wrt]

        return result, chosen


NUMPY, TORCH_CPU = Plain("numpy", "cpu"), Torch("torch_cpu", "cpu")
CUPY, TORCH_CUDA = Plain("cupy", "cuda"), Torch("torch_cuda", "cuda")
BACKENDS = [NUMPY, TORCH_CPU, *([CUPY, TORCH_CUDA] if HAS_GPU else [])]
