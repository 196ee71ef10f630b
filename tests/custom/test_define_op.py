"""`cl.define_op`, `cl.check_gradients` and `cl.benchmark`."""

import pytest
import torch
import torch._functorch.config

import cupy_losses as cl
from cupy_losses.custom import diagnostics
from examples import custom_linear
from tests.backends import needs_gpu
from tests.defined_ops import (
    SCALED_TANH,
    define_scaled_tanh,
    log_cosh,
    scaled_tanh,
    scaled_tanh_reference,
)
from tests.reference import assert_close, check_op

# Differences of neighbours, scaled by the first element of their row.
DIFFERENCES = """
__global__ void forward(const float* x, const int* sign, float* out, float* first,
                        int rows, int n) {
  const int row = blockIdx.x, i = threadIdx.x;
  if (i == 0) first[row] = x[row * n];
  out[row * (n - 1) + i] = sign[row] * x[row * n] * (x[row * n + i + 1] - x[row * n + i]);
}
__global__ void backward(const float* x, const int* sign, const float* first, const float* grad_out,
                         float* grad_x, int n) {
  const int row = blockIdx.x, i = row * n + threadIdx.x;
  const float g = sign[row] * grad_out[i - row];
  atomicAdd(grad_x + i + 1, g * first[row]);
  atomicAdd(grad_x + i, -g * first[row]);
  atomicAdd(grad_x + row * n, g * (x[i + 1] - x[i]));
}
"""


def block_per_row(rows, n):
    return rows, n - 1


def define_differences(source=DIFFERENCES, **changes):
    arguments = {
        "inputs": {"x": "rows n", "sign": "rows"},
        "output": lambda rows, n: (rows, n - 1),
        "saved": {"first": "rows"},
        "forward_launch": block_per_row,
        "backward_launch": block_per_row,
    }
    kernels = cl.Kernel(source, "forward"), cl.Kernel(source, "backward")
    return cl.define_op(*kernels, **arguments | changes)


differences = define_differences()


def differences_reference(x, sign):
    return sign[:, None] * x[:, :1] * x.diff()


def sample(rows=4, n=9):
    return torch.randn(rows, n), torch.randint(-1, 2, (rows,), dtype=torch.int32)


@pytest.mark.parametrize("rows", [0, 4])
def test_shape_rules_saved_arrays_and_launch_rules(backend, rows):
    check_op(backend, differences, differences_reference, sample(rows))
    assert cl.vjp(differences, *backend.arrays(*sample(rows)))[1](1)[1] is None


@torch._functorch.config.patch(donated_buffer=False)  # the check retains the graph
def test_those_under_torch_compile(torch_backend):
    torch.compiler.reset()
    function = torch.compile(
        lambda *args: differences(*args), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for shape in ((4, 9), (7, 12)):
        check_op(torch_backend, function, differences_reference, sample(*shape))


def test_a_launch_rule_is_validated(backend):
    with pytest.raises(cl.LaunchConfigError, match="2000 threads"):
        backend.call(differences, *sample(n=2001))


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        (
            (torch.ones(4), sample()[1]),
            ValueError,
            r'x must have the shape "rows n", but has \(4,\)',
        ),
        (
            (torch.ones(3, 9), sample()[1]),
            ValueError,
            r'sign must have the shape "rows", where rows = 3',
        ),
        (
            (torch.ones(4, 9).double(), sample()[1]),
            TypeError,
            "argument x of forward must hold float32",
        ),
        ((torch.ones(4, 0), sample()[1]), ValueError, r"the rule for out returned \(4, -1\)"),
    ],
)
def test_bad_calls(backend, args, error, message):
    with pytest.raises(error, match=message):
        backend.call(differences, *args)


@pytest.mark.parametrize(
    ("old", "new", "changes", "message"),
    [
        (
            "int rows",
            "int batch",
            {},
            r"parameter batch of forward is none of the numbers.*'n', 'rows'",
        ),
        ("float* out,", "float* y,", {}, "parameter y of forward is none of the arrays"),
        ("void forward(const float* x", "void forward(float* x", {}, "x of forward must be const"),
        ("float* grad_x", "const float* grad_x", {}, "grad_x of backward must not be const"),
        ("float* grad_x, ", "", {}, "backward must take at least one of"),
        (
            "",
            "",
            {"saved": {"first": "m"}},
            "the shape of first has 'm', which no input's shape has",
        ),
        ("", "", {"inputs": {"x": "*a *b"}}, "the shape of x must be like"),
        ("", "", {"inputs": {"x": "rows n;"}}, "has the name 'n;'"),
        (
            "",
            "",
            {"params": {"n": 1}},
            "params has the name 'n', which is reserved or already in use",
        ),
    ],
)
def test_bad_definitions(old, new, changes, message):
    with pytest.raises(ValueError, match=message):
        define_differences(DIFFERENCES.replace(old, new), **changes)


def test_a_refused_param_does_not_spoil_the_next_call(backend):
    """2.0 and 2 are equal as keys of the cache of plans."""
    op = define_scaled_tanh(SCALED_TANH.replace("double slope", "int slope"))
    args = torch.randn(4, 5), torch.randn(5)
    with pytest.raises(TypeError, match="argument slope of forward must be an integer"):
        backend.call(op, *args, slope=2.0)
    check_op(backend, op, scaled_tanh_reference, args, slope=2)


def test_two_layers_of_different_sizes_train_side_by_side(torch_backend):
    layers = [custom_linear.Linear(*sizes).to(torch_backend.device) for sizes in ((6, 1), (3, 4))]
    truths = [torch.randn_like(layer.weight) for layer in layers]
    optimizer = torch.optim.SGD([p for layer in layers for p in layer.parameters()], lr=0.3)
    for step in range(200):
        batches = [torch.randn(20 + step % 7, truth.shape[1]).to(truth) for truth in truths]
        outputs = [
            layer(x) for layer, x in zip(layers, batches, strict=True)
        ]  # both before any backward
        optimizer.zero_grad()
        sum(
            cl.mse_loss(y, x @ t.T) for y, x, t in zip(outputs, batches, truths, strict=True)
        ).backward()
        optimizer.step()
    for layer, truth in zip(layers, truths, strict=True):
        assert_close(layer.weight, truth, 1e-3)


# check_gradients


@pytest.mark.parametrize(
    ("op", "args", "options"),
    [
        (scaled_tanh, [(4, 5), (5,)], {"slope": 0.5}),
        (log_cosh, [(40, 30), (30,)], {}),
        (cl.linear, [(4, 5), (3, 5), (3,)], {}),
        (cl.mse_loss, [(), ()], {}),
    ],
    ids=["kernels", "large", "linear", "scalars"],
)
def test_right_gradients_pass_and_inputs_are_untouched(backend, op, args, options):
    originals = [torch.randn(shape) for shape in args]
    arrays = backend.arrays(*originals)
    cl.check_gradients(op, *arrays, **options)
    assert all(map(torch.equal, map(backend.tensor, arrays), originals))


def test_offsets_and_masks_raise_no_false_alarm(backend):
    logits = (torch.randn(3, 700) + 1e4).bfloat16()
    logits[:, 5] = -torch.inf
    assert (
        cl.check_gradients(cl.cross_entropy, *backend.arrays(logits, torch.tensor([0, -100, 9])))
        is None
    )


@pytest.mark.parametrize(
    ("old", "new", "rows", "element"),
    [
        (
            "W(grad_out[i]) * W(gain",
            "W(grad_out[0]) * W(gain",
            4,
            r"x\[\d, \d\]",
        ),  # right for all ones
        ("(1 - t * t)", "(1 - t * t) * 1.001", 4, r"x\[\d, \d\]"),
        ("(1 - t * t)", "(i == 13 ? 0 : 1 - t * t)", 4, r"x\[2, 3\] is -?0,"),
        ("(1 - t * t)", "(i == 2113 ? 1.01 : 1) * (1 - t * t)", 500, r"x\[422, 3\]"),
        ("(1 - t * t)", "(i == 7 ? sqrt(-1 - t * t) : 1 - t * t)", 4, r"x\[1, 2\] is nan"),
        ("j < n * c; j += c", "j < (n - 1) * c; j += c", 4, r"gain\[\d\]"),
    ],
    ids=["upstream", "scale", "unwritten", "one of many", "nan", "last row"],
)
def test_a_planted_wrong_backward_is_caught(backend, old, new, rows, element):
    assert old in SCALED_TANH
    op = define_scaled_tanh(SCALED_TANH.replace(old, new))
    with pytest.raises(cl.GradientError, match=f"the gradient of {element}"):
        cl.check_gradients(op, *backend.arrays(torch.randn(rows, 5), torch.rand(5) + 1))


def test_any_torch_function_can_be_checked(torch_backend):
    x, y = torch_backend.arrays(torch.randn(3, 2), torch.randn(2))
    cl.check_gradients(lambda x, y: log_cosh(x.sin(), y), x, y)
    with pytest.raises(cl.GradientError, match=r"argument 1\[\d\]"):
        cl.check_gradients(lambda x, y: x * y.detach(), x, y)


def test_nothing_to_check(plain_backend):
    x = plain_backend.array(torch.ones(3))
    with pytest.raises(TypeError, match="op must be a cupy_losses op"):
        cl.check_gradients(lambda x: x, x)
    with pytest.raises(ValueError, match="nothing to check"):
        cl.check_gradients(cl.mse_loss, input=x, target=x)


# benchmark


def test_benchmark_counts_queued_work_and_leaves_out_the_first_call(monkeypatch):
    clock = {"now": 0.0, "queued": 5.0}  # the first call compiles

    def launch():
        clock["queued"] += 2**-10

    def synchronize():
        clock["now"] += clock["queued"] if clock["queued"] != 5 else 0
        clock["queued"] *= clock["queued"] == 5

    monkeypatch.setattr(diagnostics, "_synchronize", synchronize)
    monkeypatch.setattr(diagnostics.time, "perf_counter", lambda: clock["now"])
    timing = cl.benchmark(launch, seconds=5 / 8)
    assert timing == (2**-10, 2**-10, 2**-10, 128)
    assert str(timing).startswith("976.6 µs per call")


@needs_gpu
def test_benchmark_waits_for_a_side_stream():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        cl.benchmark(lambda: torch.cuda._sleep(10**7), seconds=0)
    assert side.query()


def test_benchmark_needs_a_function():
    with pytest.raises(TypeError, match="fn must be a function"):
        cl.benchmark(torch.ones(3))


def test_any_byte_but_0_is_true(backend):
    source = """
    __global__ void forward(const float* x, const bool* mask, float* out) { *out = *x * *mask; }
    __global__ void backward(const bool* mask, const float* grad_out, float* grad_x) {
      *grad_x = *grad_out * *mask;
    }"""
    kernels = (cl.Kernel(source, name) for name in ("forward", "backward"))
    op = cl.define_op(*kernels, inputs={"x": "1", "mask": "1"}, output="1")
    loud = torch.tensor([255], dtype=torch.uint8).view(torch.bool)
    assert backend.differentiate(op, (torch.tensor([3.0]), loud), upstream=torch.tensor([2.0])) == (
        3,
        [2],
    )
