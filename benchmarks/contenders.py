"""One forward and backward step, through each of our interfaces and each peer."""

from __future__ import annotations

import inspect
import itertools
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import cupy_losses as cl

from .timing import Step
from .workload import Function, Workload

_PEERS = {"liger": "liger_kernel", "quack": "quack", "trl": "trl"}
_PEERS |= {"monai": "monai", "monai-compiled": "monai"}

CONTENDERS = ["ours", "ours-cupy", "ours-compiled", "torch", "torch-compiled"]
CONTENDERS += [name for name, module in _PEERS.items() if find_spec(module)]


def step_of(contender: str, workload: Workload, inputs: tuple[Tensor, ...]) -> Step | None:
    """None where the contender has no such op."""
    if contender == "ours-cupy":
        return _on_cupy(workload, inputs) if workload.is_one_op else None
    if contender in _PEERS:
        peer = workload.peers().get(contender.removesuffix("-compiled"))
        if peer and contender.endswith("compiled"):
            peer = torch.compile(peer, dynamic=False)
        own = (inputs[0].clone(), *inputs[1:]) if peer else ()  # a peer may overwrite its input
        return peer and _with_autograd(peer, workload, own)
    function = workload.ours if contender.startswith("ours") else workload.in_torch
    if contender.endswith("compiled"):
        function = torch.compile(function, fullgraph=True, dynamic=False)
    return _with_autograd(function, workload, inputs)


def _with_autograd(function: Function, workload: Workload, inputs: tuple[Tensor, ...]) -> Step:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs[: workload.differentiated]]
    args, keywords = (*leaves, *inputs[len(leaves) :]), workload.keywords()
    if not leaves:
        return partial(function, *args, **keywords)
    upstreams = itertools.cycle(workload.upstreams(*inputs) or [None])

    def step() -> object:
        """A list of upstream gradients is for the leading results."""
        result, upstream = function(*args, **keywords), next(upstreams)
        used = result[: len(upstream)] if isinstance(upstream, list) else result
        return torch.autograd.grad(used, leaves, upstream)

    return step


def _on_cupy(workload: Workload, inputs: tuple[Tensor, ...]) -> Step:
    import cupy

    arrays = list(map(cupy.from_dlpack, inputs))
    keywords = tree_map_only(Tensor, cupy.from_dlpack, workload.keywords())
    if not workload.differentiated:
        return partial(workload.ours, *arrays, **keywords)
    if given := workload.upstreams(*inputs):
        # vjp differentiates the positional arguments, so the others go by name.
        names, count = inspect.signature(workload.ours).parameters, workload.differentiated
        keywords = keywords | dict(list(zip(names, arrays, strict=False))[count:])
        given = tree_map_only(Tensor, cupy.from_dlpack, given)
        unused = [None] * len(cl.TokenStats._fields)
        upstreams = itertools.cycle(
            [[*each, *unused[len(each) :]] if isinstance(each, list) else each for each in given]
        )
        return lambda: cl.vjp(workload.ours, *arrays[:count], **keywords)[1](next(upstreams))
    function = cl.value_and_grad(workload.ours, range(workload.differentiated))
    return partial(function, *arrays, **keywords)
