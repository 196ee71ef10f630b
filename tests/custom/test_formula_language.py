"""A formula means what a reader of mathematics expects, or is refused."""

import math

import pytest
import torch

import cupy_losses as cl
from tests.reference import assert_close, check_op

AT_A_HALF = {
    "1/2 * square(x)": 0.125,
    "pow(x, 1/3)": 0.5 ** (1 / 3),
    "x * ((x > 0) / 4 + (x > 0) / ((x > 0) + (x < 1)))": 0.375,
    "x * 010 + 100000 * 100000 * 1e-10 * x + floor(7 / 2)": 8.5,
    "0.1f * x": 0.05,
    "(0 < x && x < 1 ? x : 0) + ((x > 0) == (x < 1)) + ((x > 0) ^ (x > 1)) + !(x > 1)": 3.5,
    "static_cast<real>(x) < 1 ? x /* a/b */ : 0 // 1/2 or more: x^2, ~": 0.5,
    "auto h = 1; h /= 2; auto s = 0; s = 0.25; return h * x + s;": 0.5,
    "real s = 0, t = x; for (int i = 1, j = 0; i < 3; ++i) s += t / i + i / 8; return s;": 1.125,
    "real s = 0; int ks[] = {1, 2}; for (int k : ks) s += k / 4; return s * x;": 0.375,
    "real w[3] = {1, 2, 4}; int n = 5, h = n / 2; return x * w[n / 2] * h + n % 2 / 2;": 4.5,
    "if (real d = x - 1; d < 0) { return -d; } else { return d; }": 0.5,
}


def test_numbers_are_real(backend):
    """One formula holds them all, to compile once."""
    bodies = [text if "return" in text else f"return {text}\n;" for text in AT_A_HALF]
    branches = [f"if (which == {i}) {{ {body} }}" for i, body in enumerate(bodies)]
    op = cl.pointwise_loss("\n".join(branches), inputs=("x", "which"))
    args = torch.tensor(0.5).double(), torch.arange(len(bodies))
    found = backend.call(op, *args, reduction="none")
    assert dict(zip(AT_A_HALF, found.tolist(), strict=True)) == pytest.approx(AT_A_HALF, rel=1e-14)


def test_in_an_expression_and_in_sums(backend):
    x = torch.tensor([0.5])
    half = cl.pointwise_loss("1/2 * square(x)", inputs=["x"])
    assert backend.differentiate(half, [x]) == (0.125, [0.5])
    rows = cl.rowwise_loss(sums={"s": "1/4 * x"}, value="pow(s, 1/3)", inputs=["x"])
    assert_close(backend.call(rows, x), 0.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 < x < 1 ? x : 0", "comparisons do not chain"),
        ("real d = x;\nreturn d * (1 >= abs(d) + 1 > 0);", "line 2: comparisons do not chain"),
        ("x == 1 == x", "comparisons do not chain"),
        ("not x > 1 ? x : 0", "a negation applies before"),
        ("x * 2^3", "no power"),
        ("x * (~(x > 0) != 0)", "flips the bits"),
        ("x * 1,000", "a comma here"),
        ("x * (0,5)", "a comma here"),
        ("real h; h = 0,5; return h * x;", "a comma here"),
        ("x = 0 ? 1 : x", "`=` assigns"),
        ("if (x = 0) return 1; return x;", "`=` assigns"),
        ("(x + 1) // 2", "starts a comment"),
    ],
)
def test_what_cpp_would_read_otherwise_is_refused(backend, text, message):
    with pytest.raises(cl.CompileError, match=message):
        backend.call(cl.pointwise_loss(text, inputs=["x"]), torch.ones(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_lgamma(backend, dtype):
    op = cl.pointwise_loss("lgamma(x)", inputs=["x"])
    for points in (
        [1e-6, 1e-3],
        [0.1, 0.5, 1, 1.5, 2, 9.9, 10.1],
        [1e3, 1e20],
        [-0.3, -2.5, -70.2],
    ):
        args = [torch.tensor(points, dtype=dtype)]
        check_op(backend, op, lambda x, **_: x.lgamma(), args, reduction="none")


def test_a_variable_may_still_be_called_lgamma(backend):
    op = cl.pointwise_loss("lgamma * x", inputs=["x"], params={"lgamma": math.pi})
    assert_close(backend.call(op, torch.ones(1)), math.pi)
