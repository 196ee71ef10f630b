"""The simulator runs CUDA faithfully, and shows the faults that are planted here."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from cupy_losses.kernels_cu import simulator
from cupy_losses.kernels_cu.runtime.sources import inline_includes
from cupy_losses.kernels_cu.simulator import build


def simulate(body, *arrays, grid=(1,), block=(64,), shared=0, cluster=1):
    names = ", ".join(
        f"{'float' if a.dtype == 'f4' else 'u32'}* {n}" for n, a in zip("xy", arrays, strict=False)
    )
    source = inline_includes(
        '#include "core/vector.cuh"\n#include "core/reduce.cuh"\n'
        f'extern "C" __global__ void k({names}) {{\n'
        f"const int i = blockIdx.x * blockDim.x + threadIdx.x;\n{body}\n}}"
    )
    run, _ = simulator.current.compile(source, "k", cluster)
    run(grid, block, tuple(np.uint64(array.ctypes.data) for array in arrays), shared, None)
    return arrays[-1]


def ramp(count=64):
    return np.arange(count, dtype="f4")


def test_three_dimensional_launches():
    body = """
    const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const int row = (block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y;
    const int n = row * blockDim.x + threadIdx.x;
    x[n] += n;
    """
    assert (simulate(body, np.zeros(720, "f4"), grid=(2, 3, 4), block=(5, 3, 2)) == ramp(720)).all()


@pytest.mark.parametrize("barrier", ["__syncthreads();", ""], ids=["with", "without"])
def test_a_missing_barrier_gives_a_wrong_result(barrier):
    body = f"float* s = (float*)dynamic_shared(); s[i] = x[i]; {barrier} x[i] = s[63 - i];"
    assert (simulate(body, ramp(), shared=256) == ramp()[::-1]).all() == bool(barrier)


def test_a_barrier_does_not_wait_for_threads_that_have_exited():
    body = "__shared__ float s; if (i > 40) return; if (i == 40) s = 7; __syncthreads(); x[i] = s;"
    assert (simulate(body, ramp())[:41] == 7).all()


def test_blocks_of_a_cluster_read_each_other():
    body = """
    float* s = (float*)dynamic_shared(); s[threadIdx.x] = x[i];
    cluster_arrive(); cluster_wait();
    x[i] = *cluster_peer(s + threadIdx.x, 1 - blockIdx.x % 2);
    cluster_arrive(); cluster_wait();
    """
    swapped = simulate(body, ramp(256), grid=(4,), shared=256, cluster=2)
    assert (swapped == ramp(256).reshape(2, 2, 64)[:, ::-1].ravel()).all()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x[i] = Vector<float, 4>::load(x + 1, true).word[0];", "misaligned address"),
        ("if (i % 2) x[i] = lanes_reduce<32>(x[i], Sum());", "a lane that has exited"),
        ("if (i % 2) x[i] = lanes_reduce<32>(x[i], Sum()); else __syncthreads();", "would hang"),
        (
            "x[i] = i % 2 ? lanes_reduce<32>(x[i], Sum()) : lanes_reduce<2>(x[i], Sum());",
            "different shuffles",
        ),
        (
            "if (blockIdx.x) x[0] = *cluster_peer((float*)dynamic_shared(), 0);",
            "after it has exited",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_a_planted_fault_is_reported_and_the_next_launch_works(body, message):
    with pytest.raises(RuntimeError, match=message):
        simulate(body, ramp(128), grid=(2,), shared=16, cluster=2)
    assert (simulate("x[i] = block_reduce(x[i], 0.f, Sum());", ramp())[:32] == ramp().sum()).all()


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_half_conversions_match_torch(name, dtype):
    bits = np.arange(2**16, dtype="u4")
    every_half = torch.from_numpy(bits.astype("u2")).view(dtype).float()
    wide = simulate(f"y[i] = widen({name}{{u16(x[i])}});", bits, ramp(2**16), grid=(1024,))
    np.testing.assert_array_equal(wide, every_half.numpy())

    ties = (every_half / 2 + every_half.roll(-1) / 2).numpy().view("u4")
    anything = np.random.default_rng(0).integers(2**32, size=2**16, dtype="u4")
    values = np.concatenate([ties - 1, ties, ties + 1, anything]).view("f4")
    body = f"y[i] = widen({name}{{u16(narrow_pair({name}{{}}, x[i], 0))}});"
    rounded = simulate(body, values, ramp(2**18), grid=(4096,))
    np.testing.assert_array_equal(rounded, torch.from_numpy(values).to(dtype).float().numpy())


def test_exp2_is_as_accurate_as_the_devices():
    x = np.linspace(-125, 127, 2**16, dtype="f4")
    x[:4] = -np.inf, -200, np.nan, 0
    y = simulate("y[i] = fast_exp2(x[i]);", x, ramp(2**16), grid=(1024,))
    np.testing.assert_array_equal(y[:4], [0, 0, np.nan, 1])
    np.testing.assert_allclose(y[4:], np.exp2(x[4:].astype("f8")), rtol=2**-22)


def test_without_a_compiler_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"'no-such-compiler' was not found.*apt install g\+\+"):
        build.entry_point("// never compiled before", "k", True)


def test_a_compile_error_points_at_its_line():
    with pytest.raises(RuntimeError, match=r"variant:5:\d+: error.*undeclared"):
        simulate("x[i] = undeclared;", ramp())


def test_with_a_compiler_that_fortifies_by_default():
    """As Ubuntu's does. Its longjmp would end the process."""
    script = "import numpy as np, cupy_losses as cl\n"
    script += "print(cl.cross_entropy(np.ones((3, 99)), np.arange(3)))"
    environment = os.environ | {"CUPY_LOSSES_CXXFLAGS": "-Og -D_FORTIFY_SOURCE=2"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert float(output) == pytest.approx(np.log(99))
