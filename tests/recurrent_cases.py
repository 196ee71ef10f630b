"""Recurrent layers beside torch's modules in float64."""

from dataclasses import dataclass, field

import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import cupy_losses as cl
from tests.backends import Torch
from tests.reference import TOLERANCE, assert_close
from tests.schedule_cases import BF16, F16, F32, F64, T4, TINY

CELLS = ["lstm", "gru", "tanh", "relu"]


def module_of(cell, *args, library=torch.nn, **options):
    if cell in ("tanh", "relu"):
        return library.RNN(*args, nonlinearity=cell, **options)
    return getattr(library, cell.upper())(*args, **options)


def function_of(cell):
    """With the options that select the cell."""
    return (cl.rnn, {"nonlinearity": cell}) if cell in ("tanh", "relu") else (getattr(cl, cell), {})


def in_torch(module, input, params, hx=None, lengths=None):
    if lengths is None:
        return torch.func.functional_call(module, params, (input, hx))
    first = module.batch_first
    packed = pack_padded_sequence(input, lengths.cpu(), first, enforce_sorted=False)
    output, last = torch.func.functional_call(module, params, (packed, hx))
    return pad_packed_sequence(output, first, total_length=input.shape[first])[0], last


def each_tensor(function, tree):
    return tree_map_only(torch.Tensor, function, tree)


def by_autograd(function, args, upstream):
    """The result, and a gradient for each tensor among the arguments, in order."""
    args = each_tensor(lambda t: t.detach().requires_grad_(), args)
    result = function(*args)
    pairs = [
        (r, u) for r, u in zip(*map(tree_leaves, (result, upstream)), strict=True) if u is not None
    ]
    leaves = [t for t in tree_leaves(args) if t is not None]
    outputs, given = zip(*pairs, strict=True)
    return result, torch.autograd.grad(outputs, leaves, given, materialize_grads=True)


def differentiate(backend, cell, args, upstream, **options):
    """Flat lists of CPU tensors: the results and the gradients."""
    function, more = function_of(cell)
    args, upstream, options = each_tensor(backend.array, (args, upstream, options | more))
    if isinstance(backend, Torch):
        found = by_autograd(lambda *args: function(*args, **options), args, upstream)
    else:
        result, pullback = cl.vjp(function, *args, **options)
        found = result, pullback(upstream)
    return [[backend.tensor(a) for a in tree_leaves(each) if a is not None] for each in found]


@dataclass
class RecurrentCase:
    cell: str
    steps: int = 5
    batch: int = 3
    features: int = 6
    hidden: int = 7
    dtype: torch.dtype = F32
    options: dict = field(default_factory=lambda: {"bidirectional": True})  # of torch's module
    has_state: bool = True
    has_lengths: bool = False
    device: dict = field(default_factory=dict)
    name: str = ""

    def __post_init__(self):
        self.module = module_of(self.cell, self.features, self.hidden, **self.options).double()

    def arguments(self):
        """The positional ones, and the keywords."""
        module, first = self.module, self.module.batch_first
        module.reset_parameters()
        shape = (self.batch, self.steps) if first else (self.steps, self.batch)
        state = (module.num_layers * (1 + module.bidirectional), self.batch, self.hidden)
        hx = (torch.randn(state), torch.randn(state)) if self.cell == "lstm" else torch.randn(state)
        args = torch.randn(*shape, self.features), dict(module.state_dict()), hx
        options = {"batch_first": first}
        if self.has_lengths:
            options["lengths"] = torch.randint(1, self.steps + 1, (self.batch,))
        return each_tensor(lambda t: t.to(self.dtype), args[: 2 + self.has_state]), options

    def reference(self, args, options):
        lengths = options.get("lengths")
        return lambda *args: in_torch(self.module, *args, lengths=lengths)

    def upstream(self, args, options):
        result = self.reference(args, options)(*each_tensor(torch.Tensor.double, args))
        return tree_map(lambda t: torch.randn(t.shape).to(self.dtype), result)

    def check(self, backend, args=None, options=None, upstream=None):
        if args is None:
            args, options = self.arguments()
        upstream = upstream or self.upstream(args, options)
        with backend.limited(**self.device):
            found = differentiate(backend, self.cell, args, upstream, **options)
        doubles = each_tensor(torch.Tensor.double, (args, upstream))
        expected = by_autograd(self.reference(args, options), *doubles)
        for actual, wanted in zip(tree_leaves(found), tree_leaves(expected), strict=True):
            assert actual.dtype == self.dtype
            assert_close(actual, wanted.detach(), 2 * TOLERANCE[self.dtype])


NO_CLUSTERS, FEW = {"max_cluster": 1}, {"multiprocessors": 4, "max_grid": (4, 1, 1)}

# Each name starts with what the schedule must be.
RECURRENT_CASES = [
    RecurrentCase("lstm", 4, 23, 9, 100, device=FEW, name="1 block, several tiles"),
    RecurrentCase("gru", 4, 70, 5, 9, F16, has_lengths=True, device=TINY, name="1 block, a warp"),
    RecurrentCase("lstm", 3, 3, 8, 128, device=NO_CLUSTERS, name="1 block, with shared memory"),
    RecurrentCase("gru", 4, 9, 5, 141, has_lengths=True, device=FEW, name="2 blocks"),
    RecurrentCase("lstm", 3, 2, 8, 290, BF16, name="8 blocks"),
    RecurrentCase("relu", 3, 2, 8, 201, F64, name="2 blocks in float64"),
    RecurrentCase("lstm", 3, 3, 5, 161, has_lengths=True, device=T4, name="steps"),
    RecurrentCase("gru", 3, 3, 8, 517, F16, name="steps in float16"),
]
