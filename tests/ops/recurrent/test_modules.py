"""LSTM, GRU and RNN as replacements for torch's modules."""

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

from cupy_losses import nn
from tests.backends import needs_gpu
from tests.recurrent_cases import CELLS, each_tensor, module_of
from tests.reference import assert_close, assert_same_bits

every_cell = pytest.mark.parametrize("cell", CELLS)
STACK = {"num_layers": 2, "bidirectional": True}


def twins(backend, cell, *sizes, **options):
    """Ours on the backend's device, and torch's in float64 with the same weights."""
    sizes = sizes or (6, 7)
    theirs = module_of(cell, *sizes, **options)
    ours = module_of(cell, *sizes, library=nn, device=backend.device, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs.double()


def compare(backend, pair, function, *args):
    """`function(module, *args)` and its gradients, which ours also leaves in its parameters."""
    found = []
    for module, convert in zip(pair, (backend.array, torch.Tensor.double), strict=True):
        given = each_tensor(lambda t, convert=convert: convert(t).requires_grad_(), args)
        torch.manual_seed(1)
        results = tree_leaves(function(module, *given))
        sum(
            (r * torch.arange(r.numel()).view(r.shape).cos().to(r)).sum() for r in results
        ).backward()
        leaves = [t for t in [*tree_leaves(given), *module.parameters()] if t.requires_grad]
        found.append([*results, *(t.grad for t in leaves)])
    for actual, expected in zip(*found, strict=True):
        assert_close(actual, expected.detach(), 1e-5)


def state(cell, *shape):
    return (torch.randn(shape), torch.randn(shape)) if cell == "lstm" else torch.randn(shape)


@every_cell
@pytest.mark.parametrize("options", [{}, {"bias": False, "dropout": 0.5, **STACK}], ids=str)
def test_checkpoints_load_both_ways_and_start_alike(cell, options):
    modules = []
    for library in (nn, torch.nn):
        torch.manual_seed(0)
        modules.append(module_of(cell, 3, 4, library=library, **options))
    ours, theirs = (module.state_dict() for module in modules)
    assert list(ours) == list(theirs)
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)
    modules[0].load_state_dict(theirs)
    modules[1].load_state_dict(ours)
    assert repr(modules[0]) == repr(modules[1])


def test_positional_arguments_are_torchs():
    args = 3, 4, 2, "relu", False, True, 0.25, True
    assert repr(nn.RNN(*args)) == repr(torch.nn.RNN(*args))
    assert nn.RNN(*args).nonlinearity == "relu"


@every_cell
@pytest.mark.parametrize("batch_first", [False, True])
def test_batch_size_and_length_change_from_call_to_call(torch_backend, cell, batch_first):
    pair = twins(torch_backend, cell, batch_first=batch_first, **STACK)
    for shape in [(5, 3), (1, 9), (8, 1), (4,)]:
        compare(torch_backend, pair, lambda module, x: module(x), torch.randn(*shape, 6))


@every_cell
@pytest.mark.parametrize("lengths", [[6, 4, 4, 1], [2, 6, 1, 3]], ids=str)
@pytest.mark.parametrize("hidden", [7, 161])
def test_packed_sequences(torch_backend, cell, lengths, hidden):
    def function(module, x, hx):
        packed = pack_padded_sequence(x, lengths, enforce_sorted=lengths[0] == 6)
        output, last = module(packed, hx)
        assert isinstance(output, PackedSequence)
        return pad_packed_sequence(output)[0], last

    pair = twins(torch_backend, cell, 6, hidden, batch_first=True, **STACK)
    with torch_backend.limited(max_cluster=1, shared_per_block=32768):  # 161 units take steps
        compare(torch_backend, pair, function, torch.randn(6, 4, 6), state(cell, 4, 4, hidden))


def test_lengths_from_a_list_or_from_any_device(torch_backend):
    module, x = twins(torch_backend, "gru")[0], torch_backend.array(torch.randn(5, 3, 6))
    lengths = torch.tensor([2, 5, 3])
    expected = module(pack_padded_sequence(x, lengths, enforce_sorted=False))[1]
    for given in (lengths.tolist(), lengths.numpy(), lengths, torch_backend.array(lengths)):
        assert_close(module(x, lengths=given)[1], expected.detach())


def test_dropout_draws_from_torchs_generator_in_training_only(torch_backend):
    pair = ours, _ = twins(torch_backend, "lstm", dropout=0.5, **STACK)
    x = torch_backend.array(torch.randn(5, 3, 6))
    outputs = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        outputs.append(ours(x)[0])
    assert_same_bits(*outputs[:2])
    assert not torch.equal(*outputs[1:])
    assert outputs[0].all()  # the last layer's are not dropped
    if torch_backend.device == "cpu":  # where torch's module draws the same masks
        compare(torch_backend, pair, lambda module, x: module(x), x)
    pair = [module.eval() for module in twins(torch_backend, "lstm", dropout=0.5, **STACK)]
    compare(torch_backend, pair, lambda module, x: module(x), x.detach().cpu())


@pytest.mark.parametrize("frozen", ["weight_ih", "weight_hh_l0", "bias", "_l"])
def test_frozen_parameters(torch_backend, frozen):
    pair = twins(torch_backend, "gru", **STACK)
    for module in pair:
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(frozen not in name)
    compare(torch_backend, pair, lambda module, x: module(x), torch.randn(5, 3, 6))


def test_a_state_carried_between_calls(torch_backend):
    def in_halves(module, x):
        first, last = module(x[:3])
        return first, module(x[3:], last)

    compare(torch_backend, twins(torch_backend, "lstm"), in_halves, torch.randn(7, 3, 6))


def test_parametrised_weights(torch_backend):
    pair = twins(torch_backend, "lstm")
    for module in pair:
        torch.nn.utils.parametrizations.weight_norm(module, "weight_hh_l0")
    compare(torch_backend, pair, lambda module, x: module(x), torch.randn(5, 3, 6))


def test_autocast(torch_backend):
    (ours, theirs), x = twins(torch_backend, "lstm", **STACK), torch.randn(5, 3, 6)
    with torch.autocast(torch_backend.device, torch.bfloat16):
        output = ours(torch_backend.array(x), lengths=[5, 5, 5])[0]
    output.sum().backward()
    theirs(x.double())[0].sum().backward()
    assert (output.dtype, ours.weight_hh_l0.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_close(ours.weight_hh_l0.grad, theirs.weight_hh_l0.grad, 2e-2)


def test_a_stack_with_dropout_and_lengths_compiles(torch_backend):
    module = twins(torch_backend, "lstm", dropout=0.5, **STACK)[0]
    x, lengths = torch_backend.arrays(torch.randn(5, 3, 6), torch.tensor([5, 2, 3]))
    found = []
    for function in (module, torch.compile(module, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        output = function(x, lengths=lengths)[0]
        found.append(torch.autograd.grad(output.sum(), module.weight_ih_l0)[0])
    assert_close(*found)


@needs_gpu
@pytest.mark.parametrize("matmul", [False, True])
def test_tf32_follows_the_setting_for_cudnn(matmul, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", matmul)
    module, x = nn.RNN(256, 64, device="cuda"), torch.randn(4, 64, 256, device="cuda")
    errors = []
    for allowed in (True, False):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        exact = module.double()(x.double())[0]
        errors.append((module.float()(x)[0] - exact).norm() / exact.norm())
    assert errors[1] < 1e-6 < 1e-5 < errors[0] < 2e-3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.LSTM(3, 4, proj_size=2), "proj_size is not supported"),
        (lambda: nn.LSTM(3, 4, 1, True, False, 0.0, False, 2), "proj_size is not supported"),
        (lambda: nn.RNN(3, 4, nonlinearity="gelu"), "nonlinearity must be one of"),
        (lambda: nn.GRU(3, 4)(packed([2, 3], 5)), "batch_sizes must be positive, never grow"),
        (lambda: nn.GRU(3, 4)(packed([3, 2], 4)), "add up to the rows"),
        (lambda: nn.GRU(3, 4)(packed([3, 2], 5), lengths=[2]), "lengths is for a padded batch"),
        (lambda: nn.GRU(3, 4)(packed([3, 2], 5), torch.zeros(1, 2, 4)), "hx must have shape"),
        (lambda: nn.GRU(3, 4)(torch.zeros(5, 3), lengths=[2]), "lengths needs a batch"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def packed(batch_sizes, rows):
    return PackedSequence(torch.zeros(rows, 3), torch.tensor(batch_sizes))


def test_a_busy_stream_leaves_a_bad_length_to_backward(torch_backend):
    layer = nn.GRU(3, 4).to(torch_backend.device)
    x, good, bad = torch_backend.arrays(torch.randn(5, 2, 3), *torch.tensor([[5, 2], [5, 6]]))
    layer(x, lengths=good)[0].sum().backward()
    with torch_backend.busy() as stream:
        output, _ = layer(x, lengths=bad)
        assert not stream.is_drained
        with pytest.raises(IndexError, match=r"lengths\[1\] is 6.*this step's forward"):
            output.sum().backward()
    assert output[:, 1].isnan().all()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())
