import pytest
import torch
from hypothesis import HealthCheck, settings

import cupy_losses as cl
from cupy_losses.interop.numpy_backend import NumpyBackend
from cupy_losses.interop.torch_backend import TorchBackend

from .backends import BACKENDS, HAS_GPU, Plain, Torch

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.backends.cudnn.allow_tf32 = False  # which the recurrent layers follow
torch.set_num_threads(1)  # test processes run side by side


def _backends(kind):
    chosen = [backend for backend in BACKENDS if isinstance(backend, kind)]
    return pytest.fixture(params=chosen, ids=lambda backend: backend.name, scope="session")


@_backends(object)
def backend(request):
    return request.param


@_backends(Torch)
def torch_backend(request):
    return request.param


@_backends(Plain)
def plain_backend(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded_and_clean():
    torch.manual_seed(0)
    yield
    cl.raise_pending_errors()  # no test may leave an error behind


def _poisoning(allocator):
    def poisoned(self, spec, place):
        allocate = allocator(self, spec, place)

        def new():
            array = allocate()
            self.fill(array, 255 if spec.dtype == "uint8" else float("nan"))
            return array

        return new

    return poisoned


@pytest.fixture(autouse=True, scope="session")
def poisoned_outputs():
    """Every output starts as NaN, so that an element which is never written fails its test."""
    classes = [NumpyBackend, TorchBackend]
    if HAS_GPU:
        from cupy_losses.interop.cupy_backend import CupyBackend

        classes.append(CupyBackend)
    with pytest.MonkeyPatch.context() as patch:
        for each in classes:
            patch.setattr(each, "allocator", _poisoning(each.allocator))
        yield
