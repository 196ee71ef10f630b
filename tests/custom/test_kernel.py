"""`cl.Kernel`: a user's own kernel, checked."""

import pickle

import numpy as np
import pytest
import torch
from torch import tensor

import cupy_losses as cl
from cupy_losses.kernels_cu.runtime.signature import read_signature
from tests.backends import BACKENDS, uses_inductor
from tests.interop.test_transforms import Foreign
from tests.reference import FLOATS, assert_close

SOURCE = """
// void scale(int decoy) {
extern "C" __global__ void scale(const float* __restrict__ x, float* y, float factor, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = factor * x[i];
}

template <typename T>
__global__ void axpy(T a, const T* x, T* y, size_t n) {
  const size_t i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i];
}

template <class T, int kThreads>
__global__ void __launch_bounds__(64) total(const T* x, double* sum, int n) {
  extern __shared__ float of_warp[];
  __shared__ int count;
  float mine = 0;
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < n; i += gridDim.x * kThreads) mine += x[i];
  for (int d = warpSize / 2; d > 0; d /= 2) mine += __shfl_down_sync(0xffffffff, mine, d);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = mine;
  if (threadIdx.x == 0) count = max(kThreads / 32, 1);
  __syncthreads();
  if (threadIdx.x < count) atomicAdd(sum, double(of_warp[threadIdx.x]));
}

__global__ void scalars(double* out, bool a, signed char b, unsigned short c, unsigned d,
                        long long e) {
  out[0] = a, out[1] = b, out[2] = c, out[3] = d, out[4] = e;
}
"""
scale, axpy, scalars = (cl.Kernel(SOURCE, name) for name in ("scale", "axpy", "scalars"))
total = cl.Kernel(SOURCE, "total", constants={"kThreads": 64})


def pair(backend, n=5):
    return backend.arrays(torch.arange(float(n)), torch.zeros(n))


@pytest.mark.parametrize("factor", [2.0, 2, np.float64(2), np.int8(2)], ids=repr)
def test_scalars_are_converted(backend, factor):
    x, y = pair(backend)
    scale((1,), (32,), (x, y, factor, np.int64(5)))
    assert backend.tensor(y).tolist() == [0, 2, 4, 6, 8]


def test_scalars_of_every_width(backend):
    out, values = (
        backend.array(torch.zeros(5, dtype=torch.float64)),
        [True, -128, 65535, 2**32 - 1, -(2**40)],
    )
    scalars(1, 1, (out, *values))
    assert backend.tensor(out).tolist() == values


@pytest.mark.parametrize("n", [0, 1, 256, 257, 5000])
def test_a_launch_is_picked_for_n_elements(backend, n):
    x, y = pair(backend, n)
    scale.for_each(n, (x, y, -1, n))
    assert torch.equal(backend.tensor(y), -torch.arange(float(n)))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32, torch.uint8], ids=str)
def test_a_template_takes_its_type_from_the_arrays(backend, dtype):
    x, y = backend.arrays(tensor([1, 2, 3], dtype=dtype), tensor([10, 20, 30], dtype=dtype))
    a = 1.5 if dtype.is_floating_point else 2
    axpy.for_each(3, (a, x, y, 3))
    assert backend.tensor(y).tolist() == [10 + a, 20 + 2 * a, 30 + 3 * a]


def test_shared_memory_shuffles_and_atomics(backend):
    x, result = backend.arrays(torch.arange(1000).half(), torch.zeros((), dtype=torch.float64))
    total(3, 64, (x, result, 1000), shared_mem=8)
    assert backend.tensor(result) == 499500


def test_names_from_the_standard_headers(backend):
    kernel = cl.Kernel(
        """#include <stdint.h>
        #include <math.h>
        __global__ void shape(float* x, int64_t n) { x[0] = fminf(n * M_PI, INFINITY); }""",
        "shape",
    )
    kernel(1, 1, (x := backend.array(torch.zeros(1)), 2))
    assert_close(backend.tensor(x), [2 * np.pi])


def test_cudas_own_half_type(backend):
    kernel = cl.Kernel(
        """#include <cuda_fp16.h>
        __global__ void halve(__half* x) { x[0] = __float2half(__half2float(x[0]) / 2); }""",
        "halve",
    )
    kernel(1, 1, (x := backend.array(tensor([3.0]).half()),))
    assert backend.tensor(x) == 1.5


@pytest.mark.parametrize(
    ("position", "value", "error", "message"),
    [
        (0, torch.zeros(5).double(), TypeError, "argument x of scale must hold float32.*float64"),
        (0, torch.zeros(5, 2).T, ValueError, "argument x of scale must be C-contiguous"),
        (1, torch.zeros(10)[::2], ValueError, "argument y of scale must be C-contiguous"),
        (1, torch.zeros(1).expand(5), ValueError, "argument y of scale must be C-contiguous"),
        (0, 4096, TypeError, "argument x of scale must be a CuPy, torch or NumPy array"),
        (1, None, TypeError, "argument y of scale must be a .* but is NoneType"),
        (2, torch.ones(()), TypeError, "argument factor of scale must be a number"),
        (2, "2", TypeError, "argument factor of scale must be a number"),
        (2, 1e39, ValueError, r"argument factor of scale is 1e\+39, out of range for float32"),
        (3, 5.0, TypeError, "argument n of scale must be an integer, for int32, but is float"),
        (3, 2**31, ValueError, "argument n of scale is 2147483648, out of range for int32"),
    ],
    ids=lambda value: value[:45] if isinstance(value, str) else "",
)
def test_a_wrong_argument_is_refused_before_anything_runs(backend, position, value, error, message):
    _, y, _, _ = args = [*pair(backend), 2.0, 5]
    [args[position]] = backend.arrays(value)
    with pytest.raises(error, match=message):
        scale(1, 32, args)
    assert not backend.tensor(y).any()


def test_the_count_of_arguments(backend):
    with pytest.raises(TypeError, match=r"scale takes 4 arguments \(x, y, factor, n\), but got 3"):
        scale(1, 32, (*pair(backend), 2.0))


def test_a_templates_arrays_must_agree(backend):
    with pytest.raises(TypeError, match=r"argument y of axpy must hold float32.*float64"):
        axpy(1, 32, (1, *backend.arrays(torch.ones(3), torch.ones(3).double()), 3))


@pytest.mark.parametrize("other", BACKENDS, ids=lambda backend: backend.name)
def test_arrays_of_one_library_and_device(backend, other):
    args = (pair(backend)[0], pair(other)[1], 2.0, 5)
    if other is backend:
        scale(1, 32, args)
        assert backend.tensor(args[1]).any()
    else:
        with pytest.raises((TypeError, ValueError), match=r"argument y of scale .* first array"):
            scale(1, 32, args)


def test_an_array_that_cannot_be_written():
    x, swapped = np.ones(5, "f4"), np.ones(5, ">f4")
    x.flags.writeable = False
    for y in (x, swapped):
        with pytest.raises(ValueError, match="argument y of scale cannot be written"):
            scale(1, 32, (x, y, 2.0, 5))


def test_another_librarys_array_is_only_read(plain_backend):
    x, y = pair(plain_backend)
    scale(1, 32, (Foreign(x), y, 2.0, 5))
    assert plain_backend.tensor(y)[1] == 2
    with pytest.raises(ValueError, match="argument y of scale cannot be written"):
        scale(1, 32, (Foreign(x), Foreign(y), 2.0, 5))


def test_vector_pointers_need_alignment(backend):
    kernel = cl.Kernel("__global__ void k(float4* x) { x[0] = make_float4(1, 2, 3, 4); }", "k")
    x = backend.array(torch.zeros(5))
    with pytest.raises(ValueError, match="aligned to 16 bytes"):
        kernel(1, 1, (x[1:],))
    kernel(1, 1, (x,))
    assert backend.tensor(x).tolist() == [1, 2, 3, 4, 0]


@pytest.mark.parametrize(
    ("grid", "block", "shared", "message"),
    [
        (
            (2, 2),
            (64, 64),
            0,
            r"4096 threads, over the limit of 1024.*block=\(32, 32\) with grid=\(4, 4\)",
        ),
        (0, 32, 0, "positive extents"),
        ((1, 65536), 32, 0, "largest grid extents"),
        (1, 32, 2**20, "shared memory"),
    ],
)
def test_launches_are_validated(backend, grid, block, shared, message):
    with pytest.raises(cl.LaunchConfigError, match=message):
        scale(grid, block, (*pair(backend), 2.0, 5), shared_mem=shared)


def test_launch_bounds_are_a_limit(backend):
    args = (*backend.arrays(torch.ones(5), torch.zeros(1).double()), 5)
    with pytest.raises(cl.LaunchConfigError, match="compiled kernel's limit of 64"):
        total(1, 128, args, shared_mem=16)


def test_device_limits(backend):
    assert cl.device_limits(pair(backend)[0]) == backend.kernel_device.limits
    assert cl.device_limits() == BACKENDS[-1].kernel_device.limits


def test_a_compile_error_quotes_the_users_line(backend):
    kernel = cl.Kernel(
        "template <class T>\n__global__ void k(T* x) {\n  x[0] = 1;\n  x[1] = typo;\n}", "k"
    )
    with pytest.raises(cl.CompileError, match=r"^k, line 4: .*typo.*\n    x\[1\] = typo;"):
        kernel(1, 1, (backend.array(torch.zeros(2).half()),))


def test_signatures_as_people_write_them():
    source = """
    #define INDEX unsigned long long
    #define LONG_MACRO(x) { \\
       __global__ void k(int x) { }
    typedef double real;\r
    using count = std::int16_t;
    __global__ void k(int declared_only);
    __device__ void helper(int k) { }
    /* __global__ void k(char* commented) { } */
    extern "C" { __global__ __launch_bounds__(128, 2) void
    k(real const * __restrict__ a, /* the result, */ real b[], const INDEX c,\r
      count d, long int e, float* const f, void* g) { } }
    """
    signature = read_signature(source, "k")
    assert [parameter[:4] for parameter in signature.parameters] == [
        ("a", "float64", True, False),
        ("b", "float64", True, True),
        ("c", "uint64", False, False),
        ("d", "int16", False, False),
        ("e", "int64", False, False),
        ("f", "float32", True, True),
        ("g", "void", True, True),
    ]
    assert signature.max_threads == 128


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("__global__ void k(float* x) {}", "other", "one __global__ function other, but has 0"),
        ("__global__ void k(float* x) {} __global__ void k(int* x) {}", "k", "but has 2"),
        ("__global__ void k(float* x) {}", "k(", "name must be an identifier"),
        ("__global__ void k(Pair p) {}", "k", "cannot check the parameter `Pair p`"),
        ("__global__ void k(float** x) {}", "k", "cannot check the parameter"),
        ("__global__ void k(float& x) {}", "k", "cannot check the parameter"),
        ("__global__ void k(unsigned int) {}", "k", "cannot check the parameter"),
        (
            "#if A\n#define R float\n#else\n#define R double\n#endif\n__global__ void k(R* x) {}",
            "k",
            "cannot check",
        ),
        ("template <class T> __global__ void k(float* x, T y) {}", "k", "cannot be deduced"),
        ("template <int N> __global__ void k(float* x) {}", "k", r"constants must give \['N'\]"),
    ],
)
def test_kernels_that_cannot_be_checked_are_refused(source, name, message):
    with pytest.raises(ValueError, match=message):
        cl.Kernel(source, name)


def test_a_kernel_pickles():
    x, result = np.ones(7, "f4"), np.zeros(1)
    pickle.loads(pickle.dumps(total))(1, 64, (x, result, 7), shared_mem=8)
    assert result == 7


def test_autograd_learns_of_a_write(torch_backend):
    x, y = pair(torch_backend)
    with pytest.raises(ValueError, match="would write to a tensor that requires grad"):
        scale(1, 32, (y, x.requires_grad_(), 2.0, 5))
    product = (x * y).sum()
    scale(1, 32, (x, y, 2.0, 5))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.parametrize("dynamic", [False, True])
@uses_inductor
def test_under_torch_compile(torch_backend, dynamic):
    torch.compiler.reset()

    @torch.compile(fullgraph=True, dynamic=dynamic)
    def function(x):
        y, n = torch.empty_like(x), x.numel()
        scale.for_each(n, (x + 1, y, 2.0, n))
        axpy(((n + 31) // 32,), (32,), (-1, x, y, n))
        return y * 3

    for n in (5, 70):
        x = torch.randn(n)
        assert_close(function(torch_backend.array(x)), 3 * (x.double() + 2))


def test_pointers_to_other_vectors_and_to_bools(backend):
    source = """__global__ void pick(const float3* points, const bool* mask, bool* flip, int2* to) {
      int i = threadIdx.x;
      to[i] = make_int2(mask[i] * points[i].z, flip[i]), flip[i] = !flip[i];
    }"""
    loud = torch.tensor([255, 0], dtype=torch.uint8).view(torch.bool)
    points, mask, flip, out = backend.arrays(
        torch.arange(7.0)[1:], loud, loud, torch.zeros(2, 2).int()
    )
    cl.Kernel(source, "pick")(1, 2, (points, mask, flip, out))
    assert backend.tensor(out).tolist() == [[3, 1], [0, 0]]
    assert backend.tensor(flip).view(torch.uint8).tolist() == [0, 1]
    assert backend.tensor(mask.view(torch.uint8 if torch.is_tensor(mask) else "u1"))[0] == 255
