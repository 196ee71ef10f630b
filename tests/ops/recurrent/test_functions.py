"""LSTM, GRU and RNN as functions, on every array library."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import cupy_losses as cl
from cupy_losses.interop.spec import ITEMSIZE
from cupy_losses.ops.recurrent.schedules import residence
from tests.backends import TORCH_CPU, Torch
from tests.recurrent_cases import (
    CELLS,
    RECURRENT_CASES,
    RecurrentCase,
    differentiate,
    each_tensor,
)
from tests.reference import assert_close, assert_same_bits

every_cell = pytest.mark.parametrize("cell", CELLS)


@pytest.mark.parametrize("case", RECURRENT_CASES, ids=lambda case: case.name)
def test_case_reaches_its_schedule(case):
    gates = len(case.module.weight_hh_l0) // case.hidden
    pack, size = 8 if case.dtype.itemsize == 2 else 4, max(case.dtype.itemsize, ITEMSIZE["float32"])
    with TORCH_CPU.limited(**case.device):
        limits = TORCH_CPU.kernel_device.limits
    found = residence(gates, case.hidden + -case.hidden % pack, size, limits)
    assert case.name.startswith(f"{found.cluster} block" if found else "steps")
    if "shared memory" in case.name:
        assert found.cuts[0].blocks > found.in_registers


@every_cell
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias": False, "bidirectional": True, "batch_first": True},
        {"num_layers": 3, "bidirectional": True},
        {"num_layers": 2, "batch_first": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("has_lengths", [False, True])
def test_matches_torchs_module(backend, cell, options, has_state, has_lengths):
    case = RecurrentCase(cell, features=8, options=options, has_state=has_state)
    case.has_lengths = has_lengths
    case.check(backend)


@every_cell
def test_unbatched(backend, cell):
    case = RecurrentCase(cell, batch=1, options={"num_layers": 2, "batch_first": True})
    (input, params, hx), options = case.arguments()
    case.check(backend, (input[0], params, each_tensor(lambda t: t[:, 0], hx)), options)


def test_a_long_sequence(backend):
    RecurrentCase("lstm", steps=600, batch=2).check(backend)


@pytest.mark.parametrize("used", range(3))
def test_results_without_an_upstream_gradient(backend, used):
    case = RecurrentCase("lstm", options={"num_layers": 2})
    args, options = case.arguments()
    each = [t if i == used else None for i, t in enumerate(tree_leaves(case.upstream(args, {})))]
    case.check(backend, args, options, (each[0], tuple(each[1:])))


def test_numbers_as_upstream_gradients(plain_backend):
    args = each_tensor(plain_backend.array, RecurrentCase("gru").arguments()[0])
    (output, last), pullback = cl.vjp(cl.gru, *args)
    arrays = plain_backend.xp.full_like(output, 2), plain_backend.xp.full_like(last, -1)
    for pair in zip(*(tree_leaves(pullback(up)) for up in [(2, -1), arrays]), strict=True):
        assert_same_bits(*map(plain_backend.tensor, pair))


@every_cell
def test_padding_may_hold_anything(backend, cell):
    case = RecurrentCase(cell, features=8, options={"num_layers": 2, "bidirectional": True})
    args, _ = case.arguments()
    upstream, lengths = case.upstream(args, {}), torch.tensor([2, 5, 1], dtype=torch.uint8)
    clean = differentiate(backend, cell, args, upstream, lengths=lengths)
    is_padding = torch.arange(5)[:, None] >= lengths
    args[0][is_padding] = upstream[0][is_padding] = torch.nan
    dirty = differentiate(backend, cell, args, upstream, lengths=lengths)
    for pair in zip(tree_leaves(clean), tree_leaves(dirty), strict=True):
        assert_same_bits(*pair)
    assert not dirty[0][0][is_padding].any()
    assert not dirty[1][0][is_padding].any()


@pytest.mark.parametrize("steps", [0, 5])
def test_an_empty_sequence_keeps_its_state(backend, steps):
    case = RecurrentCase("lstm", steps=steps)
    args, _ = case.arguments()
    upstream = torch.randn(steps, 3, 14), (torch.randn(2, 3, 7), torch.randn(2, 3, 7))
    results, gradients = differentiate(
        backend, "lstm", args, upstream, lengths=torch.zeros(3).long()
    )
    assert not any(t.any() for t in [results[0], *gradients[:-2]])
    for pair in zip([*results[1:], *gradients[-2:]], [*args[2], *upstream[1]], strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("length", [-1, 6, 2**40])
def test_a_bad_length(backend, length):
    case = RecurrentCase("gru", options={"num_layers": 2})
    args, _ = case.arguments()
    upstream, lengths = case.upstream(args, {}), torch.tensor([5, length, 2])
    message = rf"lengths\[1\] is {length}, but a length must be from 0 to the padded length, 5"
    with pytest.raises(IndexError, match=message):
        differentiate(backend, "gru", args, upstream, lengths=lengths)
    cl.raise_pending_errors()

    case = RecurrentCase("gru")  # a second layer could already raise
    args, _ = case.arguments()
    options = {"lengths": lengths, "check": "deferred"}
    results, gradients = differentiate(backend, "gru", args, case.upstream(args, {}), **options)
    assert results[0].isnan().any(2).all(0).tolist() == [False, True, False]
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert not gradients[0][:, 1].any()
    with pytest.raises(IndexError, match=message):
        cl.raise_pending_errors()


@pytest.mark.parametrize("cell", CELLS[:3])
def test_saturation(backend, cell):
    case = RecurrentCase(cell)
    args, options = case.arguments()
    args[0][2] *= 1e6
    case.check(backend, args, options)
    args[0][3, 1, 0] = torch.inf
    results, _ = differentiate(backend, cell, args, case.upstream(args, {}))
    assert all(result.isfinite().all() for result in results)


def test_nan_stays_in_its_sequence(backend):
    case = RecurrentCase("relu", options={})
    args, _ = case.arguments()
    args[0][2, 1, 0] = torch.nan
    (output, _), _ = differentiate(backend, "relu", args, case.upstream(args, {}))
    assert output.isnan().any(2).nonzero().tolist() == [[2, 1], [3, 1], [4, 1]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_dropout(backend, dtype):
    """The second layer passes on what it gets, which shows the mask."""
    params = {"weight_ih_l0": torch.ones(4, 4), "weight_ih_l1": torch.eye(4)}
    params |= {f"weight_hh_l{layer}": torch.zeros(4, 4) for layer in range(2)}
    args = each_tensor(lambda t: t.to(dtype), (torch.ones(50, 10, 4), params))

    def run(seed, dropout=0.75):
        if isinstance(backend, Torch):
            generator = torch.Generator(backend.device).manual_seed(seed)
        else:
            generator = backend.xp.random.default_rng(seed)
        upstream, options = (args[0], None), {"dropout": dropout, "generator": generator}
        results, gradients = differentiate(backend, "relu", args, upstream, **options)
        return results[0], gradients[0]

    output, gradient = run(0)
    assert output.unique().tolist() == [0, 16]
    assert 0.7 < (output == 0).double().mean() < 0.8
    assert_close(gradient, output.sum(2, keepdim=True).expand(50, 10, 4) / 4)
    assert torch.equal(run(0)[0], output)
    assert not torch.equal(run(1)[0], output)
    assert not run(0, 1.0)[0].any()


def test_batch_size_and_length_do_not_recompile(backend):
    def compiled_after(case):
        cl.lstm(*each_tensor(backend.array, case.arguments()[0]))
        return backend.kernel_device.kernel.cache_info().misses

    before = compiled_after(RecurrentCase("lstm"))
    assert compiled_after(RecurrentCase("lstm", steps=9, batch=300)) == before


def changed(**changes):
    (input, params, hx), _ = RecurrentCase("lstm", options={"num_layers": 2}).arguments()
    names = {"input": input, "params": params, "hx": hx}
    for name, value in changes.items():
        (params if "_l" in name else names)[name] = value
    return names


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": torch.zeros(5)}, ValueError, "input must have 2 or 3 dimensions"),
        ({"input": [1.0]}, TypeError, "input must be an array"),
        ({"input": torch.zeros(5, 3, 4)}, ValueError, r"weight_ih_l0 must have shape \(28, 4\)"),
        ({"input": torch.zeros(5, 3, 6).double()}, TypeError, "weight_hh_l0 must hold float64"),
        ({"input": torch.zeros(5, 3, 6).long()}, TypeError, "input must hold float16"),
        ({"input": torch.zeros(6).expand(2**30, 3, 6)}, ValueError, "over the limit"),
        ({"params": []}, TypeError, "params must map torch's names"),
        ({"params": {}}, ValueError, r"params lacks \['weight_ih_l0', 'weight_hh_l0'\]"),
        ({"bias_hh_l1": None}, ValueError, r"params lacks \['bias_hh_l1'\]"),
        ({"weight_hr_l0": torch.zeros(1)}, ValueError, r"params has \['weight_hr_l0'\]"),
        ({"bias_ih_l1": torch.zeros(7)}, ValueError, r"bias_ih_l1 must have shape \(28,\)"),
        ({"weight_hh_l1": torch.zeros(32, 8)}, ValueError, "weight_hh_l1 must have shape"),
        ({"hx": torch.zeros(2, 3, 7)}, TypeError, "hx must be a pair"),
        ({"hx": [torch.zeros(3, 3, 7)] * 2}, ValueError, r"hx must have shape \(2, 3, 7\)"),
        ({"lengths": torch.ones(3)}, TypeError, "lengths must hold integers"),
        ({"lengths": torch.ones(5).long()}, ValueError, r"lengths must have shape \(3,\)"),
        ({"dropout": 1.5}, ValueError, "dropout must be between 0 and 1"),
        ({"batch_first": "yes"}, TypeError, "batch_first must be True or False"),
        ({"check": "never"}, ValueError, "check must be one of"),
    ],
)
def test_bad_input(backend, changes, error, message):
    with pytest.raises(error, match=message):
        cl.lstm(**each_tensor(backend.array, changed(**changes)))


def test_bad_upstream_gradients():
    args = each_tensor(torch.Tensor.numpy, list(changed().values()))
    (output, _), pullback = cl.vjp(cl.lstm, *args)
    with pytest.raises(TypeError, match="upstream must be a pair"):
        pullback(output)
    with pytest.raises(ValueError, match=r"upstream has shape \(3, 3, 7\), but the state has"):
        pullback((None, (np.zeros((3, 3, 7)), None)))
    with pytest.raises(ValueError, match="value_and_grad needs a scalar, but lstm has none"):
        cl.value_and_grad(cl.lstm)
