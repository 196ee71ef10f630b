import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import cupy_losses as cl
from cupy_losses.interop.arrays.numpy_backend import NumpyBackend
from cupy_losses.interop.torch.backend import TorchBackend
from tests.backends import BACKENDS, HAS_GPU, WORKER_BYTES, Plain, Torch, limit_gpu_memory

if HAS_GPU:
    import cupy

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.backends.cudnn.allow_tf32 = False  # which the recurrent layers follow
# Most of the simulator's time here is its compiler's, which this halves.
os.environ.setdefault("CUPY_LOSSES_CXXFLAGS", "-Og")
os.environ["OMP_NUM_THREADS"] = "1"  # test processes run side by side, and so do their children
torch.set_num_threads(1)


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
    if (
        HAS_GPU
        and torch.cuda.memory_reserved() + cupy.get_default_memory_pool().total_bytes() > 2**27
    ):
        gc.collect()
        torch.cuda.empty_cache()
        cupy.get_default_memory_pool().free_all_blocks()


@pytest.fixture(autouse=True, scope="session")
def a_share_of_the_card():
    if HAS_GPU:
        limit_gpu_memory(WORKER_BYTES)


@pytest.fixture
def room():
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    limit_gpu_memory(2**40)
    yield
    limit_gpu_memory(WORKER_BYTES)


@pytest.fixture
def optimised(monkeypatch):
    """For programs that run few kernels for long."""
    monkeypatch.setenv("CUPY_LOSSES_CXXFLAGS", "-O2")


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk all of torch and all the tests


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
        from cupy_losses.interop.arrays.cupy_backend import CupyBackend

        classes.append(CupyBackend)
    with pytest.MonkeyPatch.context() as patch:
        for each in classes:
            patch.setattr(each, "allocator", _poisoning(each.allocator))
        yield
