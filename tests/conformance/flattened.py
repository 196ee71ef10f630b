"""Ops in the form that the suite takes: flat arguments, the batched ones first, and one result."""

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import cupy_losses as cl
from cupy_losses.interop.arrays.compose import concatenate
from cupy_losses.interop.dispatch import binders, operation
from cupy_losses.interop.transforms import composites
from tests import language_reference
from tests.defined_ops import policy
from tests.recurrent_cases import function_of, module_of

NAMES = list(torch.nn.LSTM(1, 1, bidirectional=True).state_dict())
FEATURES, HIDDEN, STEPS = 3, 2, 4


def joined(result):
    """The output, which has the batch first, and then each last state."""
    output, last = result
    states = last if isinstance(last, tuple) else [last]
    return concatenate([part.reshape(-1) for part in (output, *states)])


def flattened(cell):
    """Takes the input, the first states with their batch first, and the parameters."""
    (function, options), states = function_of(cell), 1 + (cell == "lstm")

    def nested(input, *rest):
        hx = tuple(state.swapaxes(0, 1) for state in rest[:states])
        return input, dict(zip(NAMES, rest[states:], strict=True)), hx if states == 2 else hx[0]

    def op(*args):
        return joined(function(*nested(*args), batch_first=True, **options))

    def vjp(*args):
        result, pullback = cl.vjp(function, *nested(*args), batch_first=True, **options)
        leaves = tree_leaves(result)
        ends = np.cumsum([0, *(np.prod(leaf.shape) for leaf in leaves)])

        def flat_pullback(upstream):
            output, *last = (
                upstream[start:end].reshape(leaf.shape) if hasattr(upstream, "shape") else upstream
                for leaf, start, end in zip(leaves, ends, ends[1:], strict=False)
            )
            to_input, to_params, to_hx = pullback((output, last if states == 2 else last[0]))
            return to_input, *(g.swapaxes(0, 1) for g in tree_leaves(to_hx)), *to_params.values()

        return joined(result), flat_pullback

    module = module_of(cell, FEATURES, HIDDEN, bidirectional=True, batch_first=True).double()

    def reference(*args):
        input, params, hx = nested(*args)
        with torch.backends.cudnn.flags(enabled=False):
            return joined(torch.func.functional_call(module, params, (input, hx)))

    def make(batch, dtype):
        shapes = [(batch, STEPS, FEATURES), *[(batch, 2, HIDDEN)] * states]
        shapes += [parameter.shape for parameter in module.parameters()]
        return [(torch.randn(shape) / 2).to(dtype) for shape in shapes]

    op.__name__, op.covers, composites[op] = function.__name__, function, vjp
    return op, reference, make


def side_by_side(function):
    """A function with several results of one shape, of which the first three are stacked."""

    def op(*args, **options):
        return stacked(function(*args, **options))

    def vjp(*args, **options):
        results, pullback = cl.vjp(function, *args, **options)

        def flat_pullback(upstream):
            parts = [upstream[..., k] if hasattr(upstream, "shape") else upstream for k in range(3)]
            return pullback((*parts, *[None] * (len(results) - 3)))

        return stacked(results), flat_pullback

    op.__name__, op.stacks, composites[op] = function.__name__, function, vjp
    op.covers = getattr(function, "covers", function)
    return op


def stacked(results):
    rows = concatenate([result.reshape(1, -1) for result in results[:3]])
    return rows.swapaxes(0, 1).reshape(*results[0].shape, 3)


class Stacked(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.covers = module

    def forward(self, first, second):
        return stacked(self.covers(first, second))


class Reordered(torch.nn.Module):
    """Calls a module as `call(module, *args)` does."""

    def __init__(self, module, call):
        super().__init__()
        self.covers, self.call = module, call

    def forward(self, *args):
        return self.call(self.covers, *args)


class Joined(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.covers = layer(FEATURES, HIDDEN, bidirectional=True, batch_first=True)

    def forward(self, input):
        return joined(self.covers(input))


_bind, _bind_stats, _bind_policy = (
    binders[op] for op in (cl.linear_cross_entropy, cl.linear_token_stats, policy.linear)
)


@operation
def output_layer(input, target, linear_weight, linear_bias, **options):
    return _bind(input, linear_weight, target, linear_bias, **options)


output_layer.covers = cl.linear_cross_entropy


def output_layer_reference(input, target, matrix, bias, **options):
    return language_reference.linear_cross_entropy(input, matrix, target, bias, **options)


@operation
def layer_stats(input, tokens, linear_weight, linear_bias, **options):
    return _bind_stats(input, linear_weight, tokens, linear_bias, **options)


def call_stats(function, input, tokens, matrix, bias, **options):
    return stacked(function(input, matrix, tokens, bias, **options))


@operation
def layer_policy(input, target, old, advantage, linear_weight, linear_bias, **options):
    arrays = input, linear_weight, target, old, advantage, linear_bias
    return _bind_policy(*arrays, **options)


def call_policy(function, input, target, old, advantage, matrix, bias, **options):
    return function(input, matrix, target, old, advantage, bias, **options)


def call_divergence(function, input, teacher_input, mask, matrix, teacher_matrix, bias, **options):
    return function(input, matrix, teacher_input, teacher_matrix, bias, mask=mask, **options)


def layer_divergence(function):
    bind = binders[function]

    def reordered(
        student_input, teacher_input, mask, student_weight, teacher_weight, student_bias, **options
    ):
        arrays = student_input, teacher_input, mask, student_weight, teacher_weight, student_bias
        return call_divergence(bind, *arrays, **options)

    reordered.__name__ = function.__name__
    op = operation(reordered)
    op.covers = function
    return op


layer_stats.covers, layer_policy.covers = cl.linear_token_stats, policy.linear


class _Alone:
    """A process group of one, which needs no collective and so works on every backend."""

    group_name = "alone"

    def size(self):
        return 1

    def rank(self):
        return 0


ALONE = _Alone()
