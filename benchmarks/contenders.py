"""One forward and backward step of cross-entropy, through each of our interfaces and each peer."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

import cupy_losses as cl

from .timing import Step
from .workloads import Workload

Loss = Callable[..., torch.Tensor]
Contender = Callable[[Workload, torch.Tensor, torch.Tensor], Step | None]  # None: not applicable


def _options(workload: Workload) -> dict[str, Any]:
    return {**workload.options, "reduction": "none" if workload.upstream == "none" else "mean"}


def _upstreams(workload: Workload, target: torch.Tensor) -> list[torch.Tensor | None]:
    if workload.upstream == "none":
        return [torch.rand(target.shape, device="cuda")]
    values = {"": [], "steady": [1 / 8], "changing": [1 / n for n in range(2, 9)]}
    return [torch.tensor(v, device="cuda") for v in values[workload.upstream]] or [None]


def _autograd(loss: Loss, workload: Workload, logits: torch.Tensor, target: torch.Tensor) -> Step:
    logits = logits.detach().requires_grad_()
    upstreams, options = itertools.cycle(_upstreams(workload, target)), _options(workload)
    return lambda: torch.autograd.grad(loss(logits, target, **options), logits, next(upstreams))


def _compiled(loss: Loss, workload: Workload, logits: torch.Tensor, target: torch.Tensor) -> Step:
    return _autograd(torch.compile(loss, fullgraph=True, dynamic=False), workload, logits, target)


def _torch(
    logits: torch.Tensor,
    target: torch.Tensor,
    softcap: float | None = None,
    z_loss: float = 0.0,
    **options: Any,
) -> torch.Tensor:
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    loss = torch.nn.functional.cross_entropy(logits, target, **options)
    return loss + z_loss * logits.logsumexp(1).square().mean() if z_loss else loss


def _cupy(workload: Workload, logits: torch.Tensor, target: torch.Tensor) -> Step:
    import cupy

    arrays, options = (cupy.from_dlpack(logits), cupy.from_dlpack(target)), _options(workload)
    if not workload.upstream:
        return partial(cl.value_and_grad(cl.cross_entropy), *arrays, **options)
    upstreams = itertools.cycle([cupy.from_dlpack(u) for u in _upstreams(workload, target)])
    return lambda: cl.vjp(cl.cross_entropy, *arrays, **options)[1](next(upstreams))


def _is_plain_rows(workload: Workload) -> bool:
    return len(workload.shape) == 2 and not workload.layout and workload.target != "probabilities"


def _liger(workload: Workload, logits: torch.Tensor, target: torch.Tensor) -> Step | None:
    from liger_kernel.transformers.functional import liger_cross_entropy

    def loss(*tensors: torch.Tensor, z_loss: float = 0.0, **options: Any) -> Any:
        return liger_cross_entropy(*tensors, lse_square_scale=z_loss, **options)

    # It overwrites the logits, so it gets its own.
    return _autograd(loss, workload, logits.clone(), target) if _is_plain_rows(workload) else None


def _quack(workload: Workload, logits: torch.Tensor, target: torch.Tensor) -> Step | None:
    from quack import cross_entropy

    applies = _is_plain_rows(workload) and not workload.options
    return _autograd(cross_entropy, workload, logits, target) if applies else None


CONTENDERS: dict[str, Contender] = {
    "ours": partial(_autograd, cl.cross_entropy),
    "ours-cupy": _cupy,
    "ours-compiled": partial(_compiled, cl.cross_entropy),
    "torch": partial(_autograd, _torch),
    "torch-compiled": partial(_compiled, _torch),
}
for _name, _module, _contender in (("liger", "liger_kernel", _liger), ("quack", "quack", _quack)):
    if find_spec(_module):
        CONTENDERS[_name] = _contender
