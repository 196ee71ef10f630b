"""Losses from formulas: their functions, kinks, params and names."""

import inspect
import math
import pickle

import pytest
import torch
from torch import tensor

import cupy_losses as cl
from cupy_losses.interop.guess import Guess
from cupy_losses.interop.plan import Plan
from tests.defined_ops import log_cosh, log_cosh_reference, reduce
from tests.reference import assert_close, check_op

F = torch.nn.functional

# Of x between 0.1 and 0.9, and of any y.
FUNCTIONS = {
    "x + y - 2": lambda x, y: x + y - 2,
    "-x * +y": lambda x, y: -x * y,
    "y / x": lambda x, y: y / x,
    "abs(y) + fabsf(y) + sign(y) * square(x)": lambda x, y: 2 * y.abs() + y.sign() * x * x,
    "floor(y) * x + ceil(y) * detach(x)": lambda x, y: y.floor() * x + y.ceil() * x.detach(),
    "relu(y) + clamp(y, -x, x)": lambda x, y: y.relu() + y.clamp(-x, x),
    "max(x, y) * fminf(x, 0.5f)": lambda x, y: x.maximum(y) * x.clamp(max=0.5),
    "sqrt(x) + rsqrtf(x) * sqrt(2)": lambda x, y: x.sqrt() + x.rsqrt() * 2**0.5,
    "exp(y) * expm1(x)": lambda x, y: y.exp() * x.expm1(),
    "log(x) + log2(x) + log10(x) + log1p(x)": lambda x, y: (
        x.log() + x.log2() + x.log10() + x.log1p()
    ),
    "xlogy(y, x) + times(x, y)": lambda x, y: torch.xlogy(y, x) + x * y,
    "pow(x, y) + pow(y, 3)": lambda x, y: x**y + y**3,
    "sin(y) + cos(y) * tan(x)": lambda x, y: y.sin() + y.cos() * x.tan(),
    "asin(x) * acos(x) + atan(y)": lambda x, y: x.asin() * x.acos() + y.atan(),
    "atan2(y, x)": lambda x, y: y.atan2(x),
    "sinh(y) + cosh(x) * tanh(y) + erf(y)": lambda x, y: y.sinh() + x.cosh() * y.tanh() + y.erf(),
    "sigmoid(y) + softplus(3 * y)": lambda x, y: y.sigmoid() + (3 * y).exp().log1p(),
    "min(M_PI * x, INFINITY) + (floor(y) ? y : x) // do not return early": lambda x, y: (
        math.pi * x + torch.where(y.floor() != 0, y, x)
    ),
    "log_sigmoid(y)": lambda x, y: F.logsigmoid(y),
    "(y > 0 && x >= 0.5) * y + (y < x ? x : 2.0f)": lambda x, y: (
        ((y > 0) & (x >= 0.5)) * y + torch.where(y < x, x, 2)
    ),
    "real s = 0; for (int i = 0; i < 3; ++i) { s += x; s *= y; } s /= 2; s -= x; return s;": (
        lambda x, y: ((x * y + x) * y + x) * y / 2 - x
    ),
}


@pytest.mark.parametrize("text", FUNCTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_function(backend, text, dtype):
    def reference(x, y, **_):
        return FUNCTIONS[text](x, y) + 0 * (x + y)

    args = 0.1 + 0.8 * torch.rand(200, dtype=dtype), torch.randn(200, dtype=dtype)
    op = cl.pointwise_loss(text, inputs=("x", "y"))
    check_op(backend, op, reference, args, (0, 1), reduction="none")


def at(backend, formula, *points):
    """The values and derivatives of a formula of x."""
    op = cl.pointwise_loss(formula, inputs=["x"])
    values, [slopes] = backend.differentiate(op, [tensor(points)], reduction="none")
    return values, slopes


@pytest.mark.parametrize(
    ("formula", "slope"),
    [
        ("abs(x) + relu(x) + sign(x) + floor(x)", 0),
        ("max(x, 0) + 2 * min(0, x)", 1.5),
        ("clamp(x, 0, 1) + clamp(x, -1, 0)", 2),
        ("x > 0 ? 5 * x : 3 * x", 3),
        ("sqrt(x * x) + sqrt(relu(x)) + pow(x, 0) + xlogy(0, x)", 0),
    ],
)
def test_derivatives_at_kinks(backend, formula, slope):
    values, slopes = at(backend, formula, 0.0)
    assert values.isfinite()
    assert slopes == slope


@pytest.mark.parametrize("formula", ["relu(x)", "max(x, 0)", "min(0, x)", "clamp(x, 0, 1)"])
def test_nan_is_never_dropped(backend, formula):
    assert at(backend, formula, math.nan)[0].isnan()


def test_a_path_without_a_return_gives_nan(backend):
    for found in at(backend, "if (x > 0) return x;", 1.0, -1.0):
        assert found.isnan().tolist() == [False, True]


def test_softplus_and_sigmoid_keep_their_digits(backend):
    points = [-1e30, -80.0, -30.0, -1.0, 0.0, 30.0, 80.0, 1e30]
    exact = tensor(points, dtype=torch.float64)
    sigmoid = exact.sigmoid()
    for formula, expected in [
        ("softplus(x)", (-F.logsigmoid(-exact), sigmoid)),
        ("sigmoid(x)", (sigmoid, sigmoid * (-exact).sigmoid())),
    ]:
        for actual, wanted in zip(at(backend, formula, *points), expected, strict=True):
            torch.testing.assert_close(actual.double(), wanted, rtol=1e-5, atol=0)


def test_an_infinite_slope_spoils_no_other_input(backend):
    op = cl.pointwise_loss("2 * x + sqrt(y)", inputs=("x", "y"))
    _, (of_x, of_y) = backend.differentiate(op, [torch.ones(1), torch.zeros(1)], wrt=(0, 1))
    assert (of_x, of_y) == (2, math.inf)


def test_a_zero_distance_has_a_zero_gradient(backend):
    op = cl.rowwise_loss(sums={"d": "square(a - b)"}, value="sqrt(d)", inputs=("a", "b"))
    loss, [gradient] = backend.differentiate(op, [torch.ones(3, 5), torch.ones(3, 5)])
    assert loss == 0
    assert not gradient.any()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_rowwise_params_and_masks(backend, reduction):
    op = cl.rowwise_loss(
        sums={"errors": "mask * pow(abs(a - b), p)", "kept": "mask"},
        value="pow(errors / kept, 1 / p) * w",
        inputs=("a", "b", "mask"),
        params={"p": 2, "w": 1},
    )

    def reference(a, b, mask, p, w, reduction):
        return reduce(
            ((mask * (a - b).abs() ** p).sum(-1) / mask.sum(-1)) ** (1 / p) * w, reduction
        )

    args = torch.randn(2, 3, 40), torch.randn(2, 3, 1), torch.rand(3, 40) < 0.7
    check_op(backend, op, reference, args, (0, 1), p=3, w=tensor(0.5), reduction=reduction)


def test_rows_without_elements(backend):
    op = cl.rowwise_loss(sums={"s": "a"}, value="s + 1", inputs=["a"])
    check_op(backend, op, lambda a: (a.sum(-1) + 1).mean(), [torch.zeros(4, 0)])


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64], ids=str
)
def test_integer_inputs(backend, dtype):
    args = torch.randn(5, 21), torch.randint(2, (5, 21)).to(dtype)
    check_op(backend, log_cosh, lambda x, y: log_cosh_reference(x, y.double()), args)


def test_a_new_param_value_does_not_plan_or_compile_again(backend, monkeypatch):
    args = torch.randn(6, 5), torch.randn(6, 5)
    monkeypatch.setattr(Guess, "next", lambda _: 1.0)
    check_op(backend, log_cosh, log_cosh_reference, args)
    monkeypatch.delattr(Plan, "__init__")
    for scale in (0.5, 2, 3.25):
        check_op(backend, log_cosh, log_cosh_reference, args, scale=scale)


def test_a_new_param_value_does_not_keep_torch_compiling(torch_backend):
    torch.compiler.reset()
    function = torch.compile(
        lambda x, y, s: log_cosh(x, y, scale=s), fullgraph=True, backend="aot_eager"
    )
    args = torch.randn(6, 5), torch.randn(6, 5)
    for scale in range(1, 13):  # more than torch.compile would recompile for
        expected = log_cosh_reference(*(arg.double() for arg in args), scale=scale / 4)
        assert_close(function(*torch_backend.arrays(*args), scale / 4), expected)


def test_an_array_param_is_broadcast_and_learnt(torch_backend):
    def by_position(op):
        return lambda x, y, scale: op(x, y, scale=scale)

    args = torch.randn(6, 5), torch.randn(6, 5), torch.rand(5) + 0.5
    check_op(torch_backend, by_position(log_cosh), by_position(log_cosh_reference), args, (0, 2))


def test_result_and_gradient_follow_the_layout_of_the_input(torch_backend):
    x, y = torch_backend.arrays(torch.randn(6, 5).T, torch.randn(5, 6))
    losses = log_cosh(x.requires_grad_(), y, reduction="none")
    assert losses.stride() == torch.autograd.grad(losses.sum(), x)[0].stride() == x.stride()


def test_the_function_has_a_signature_and_pickles():
    assert str(inspect.signature(log_cosh)) == "(x, y, scale=1.0, *, reduction='mean')"
    x, y = torch.randn(3), torch.randn(3)
    assert pickle.loads(pickle.dumps(log_cosh))(y=y, x=x) == log_cosh(x, y)
    for args, kwargs in [
        ((x,), {}),
        ((x, y, 2.0, "sum"), {}),
        ((x, y), {"x": x}),
        ((x, y), {"scal": 2}),
    ]:
        with pytest.raises(TypeError, match=r"pointwise_loss takes \(x, y, scale"):
            log_cosh(*args, **kwargs)


@pytest.mark.parametrize(
    "name",
    [
        "x y",
        "x) { return 0; } //",
        "2x",
        "",
        "é",
        "x\n",
        "_x",
        "a__b",
        "float",
        "lambda",
        "exp",
        "real",
        "reduction",
        "x",
        3,
    ],
    ids=repr,
)
def test_names_must_be_free_identifiers(name):
    with pytest.raises(ValueError, match="inputs has the name"):
        cl.pointwise_loss("x", inputs=("x", name))
    with pytest.raises(ValueError, match="params has the name"):
        cl.pointwise_loss("x", inputs=("x",), params={name: 1})
    with pytest.raises(ValueError, match="sums has the name"):
        cl.rowwise_loss(sums={name: "x"}, value="1", inputs=("x",))


@pytest.mark.parametrize(
    "name", ["a", "v", "k", "N", "Acc", "sums", "terms", "formula", "self", "y1"]
)
def test_names_that_the_generated_code_uses_are_free(name):
    op = cl.rowwise_loss(sums={"total": f"2 * {name}"}, value="total", inputs=[name])
    assert op(**{name: torch.ones(1, 3)}) == 6


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"formula": " "}, TypeError, "formula must be a string"),
        ({"inputs": "xy"}, TypeError, "inputs must be a collection of names"),
        ({"inputs": ()}, ValueError, "inputs needs a name"),
        ({"inputs": [f"x{n}" for n in range(17)]}, ValueError, "at most 16"),
        ({"params": ["w"]}, TypeError, "params must map names"),
        ({"params": {"w": "1"}}, TypeError, r"params\['w'\] must be a number"),
    ],
)
def test_bad_definitions(changes, error, message):
    with pytest.raises(error, match=message):
        cl.pointwise_loss(**{"formula": "x", "inputs": ["x"], **changes})


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"y": torch.ones(4)}, ValueError, r"do not broadcast: x \(2, 3\), y \(4,\)"),
        ({"x": torch.ones(2, 3).long()}, TypeError, "x must hold float16"),
        ({"y": 1.0}, TypeError, "y must be a .* but is float"),
        ({"scale": torch.ones(5, 1, 1)}, ValueError, "scale has shape .* does not broadcast"),
        ({"scale": None}, TypeError, "scale must be a number or an array"),
        ({"scale": "2"}, TypeError, "scale must be"),
        ({"reduction": "batchmean"}, ValueError, "reduction must be one of"),
        ({"x": torch.ones((1,) * 9)}, ValueError, "x has 9 dimensions, over the limit of 8"),
    ],
)
def test_bad_calls(backend, changes, error, message):
    with pytest.raises(error, match=message):
        backend.call(log_cosh, **{"x": torch.ones(2, 3), "y": torch.ones(3), **changes})


def test_a_compile_error_quotes_the_users_line(backend):
    op = cl.pointwise_loss("real d = x;\nreturn d * typo;", inputs=["x"])
    with pytest.raises(cl.CompileError, match=r"^formula, line 2: .*typo.*\n    return d \* typo;"):
        backend.call(op, torch.ones(3))
    op = cl.rowwise_loss(sums={"s": "x", "t": "x * s"}, value="s / t", inputs=["x"])
    with pytest.raises(cl.CompileError, match=r"^sum t, line 1: .*\n    x \* s"):
        backend.call(op, torch.ones(3))


def test_a_derivative_cannot_be_dropped_by_accident(backend):
    op = cl.pointwise_loss("float d = x; return d * d;", inputs=["x"])
    with pytest.raises(cl.CompileError, match=r"^formula, line 1"):
        backend.call(op, torch.ones(3))


def test_the_most_sums_in_float64(backend):
    sums = {f"s{power}": f"pow(x, {power})" for power in range(1, 9)}
    op = cl.rowwise_loss(sums=sums, value=" + ".join(sums), inputs=["x"])
    x = torch.rand(2, 3000, dtype=torch.float64)
    assert_close(backend.call(op, x), sum((x**power).sum(1) for power in range(1, 9)).mean())
