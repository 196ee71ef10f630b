"""What `fuse_lm_head` puts in the place of a model's `forward`."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..interop.torch.private import plain_replica, replicate_with
from ..ops.language.causal import causal_lm_loss
from ..ops.language.output_layer import check_options
from .deferred_logits import DeferredLogits, Deferring, Fusion, NotFusableError, refuse

_OPTIONS = "label_smoothing z_loss softcap temperature weight ignore_index chunk_rows check".split()  # noqa: SIM905


class FusedForward:
    """The `forward` of a model after `fuse_lm_head`.

    It runs the model's own, while the head gives a record of the logits in their place."""

    def __init__(self, model: Any, options: Mapping[str, Any]) -> None:
        self.model, self.options = model, options
        self._earlier = vars(model).get("forward")  # such as accelerate's, for a device map
        names = list(inspect.signature(self.__wrapped__).parameters)
        self._labels_at = names.index("labels") if "labels" in names else len(names)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Whose signature Trainer and `generate` read."""
        return self._earlier or partial(type(self.model).forward, self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        labels = args[self._labels_at] if len(args) > self._labels_at else kwargs.get("labels")
        if labels is None or not self.model.training:
            return self.__wrapped__(*args, **kwargs)
        return self._run(Fusion(type(self.model).__name__, self.options), args, kwargs)

    def replica(self) -> Module:
        """Of the model, for DataParallel, whose own copy would go on calling the original."""
        replica: Module = plain_replica(self.model)
        if replica.forward is self:
            del replica.forward
            replica.forward = FusedForward(replica, self.options)
        return replica

    def _run(self, fusion: Fusion, args: Any, kwargs: Any) -> Any:
        head = self.model.get_output_embeddings()  # which PEFT, or a resize, may have replaced
        if not isinstance(getattr(head, "weight", None), Tensor):
            refuse(fusion.model, "get_output_embeddings() gives no layer with a weight")
        if hasattr(head, "set_reshard_after_forward"):  # the loss needs FSDP2's gathered weight
            head.set_reshard_after_forward(False)
        # The mode costs each torch call microseconds, so in eager code it covers only the head.
        mode, forward = Deferring(fusion, head), self.__wrapped__
        if torch.compiler.is_compiling():
            return _without_logits(fusion.model, _within(mode, forward, *args, **kwargs))
        earlier, head.forward = vars(head).get("forward"), partial(_within, mode, head.forward)
        try:
            return _without_logits(fusion.model, forward(*args, **kwargs))
        finally:
            if earlier is None:
                del head.forward
            else:
                head.forward = earlier


def _within(mode: Deferring, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with mode:
        return function(*args, **kwargs)


def _without_logits(model: str, output: Any) -> Any:
    values = list(output.values() if isinstance(output, dict) else output)
    if not any(isinstance(each, DeferredLogits) for each in values):
        refuse(model, "its logits do not come from a plain linear layer in get_output_embeddings()")
    if not isinstance(values[0], Tensor):
        refuse(model, "it gives no loss for its labels")
    if isinstance(output, dict):
        return type(output)(
            **{k: v for k, v in output.items() if not isinstance(v, DeferredLogits)}
        )
    return tuple(None if isinstance(each, DeferredLogits) else each for each in values)


def _found_in(model: Any) -> FusedForward | None:
    """Trainer may have wrapped it since."""
    forward = inspect.unwrap(model.forward, stop=lambda each: isinstance(each, FusedForward))
    return forward if isinstance(forward, FusedForward) else None


def _rehearse(model: Any, options: Mapping[str, Any]) -> None:
    """Runs a copy on a few tokens, to refuse the model now and not in its first step. The copy
    shares the parameters. It takes what a call may change, such as BigBird's kind of attention.

    Every step makes the same checks. So nothing is lost if the model cannot run yet, because it is
    sharded, on the wrong device for its kernels, or needs other inputs."""
    parameters = list(model.parameters())
    if any(p.is_meta or not p.numel() or type(p) is not torch.nn.Parameter for p in parameters):
        return
    tokens = torch.arange(3, 7, device=parameters[0].device)[None]
    fusion = Fusion(type(model).__name__, options, is_rehearsal=True)
    try:
        twin = copy.deepcopy(model, {id(each): each for each in parameters}).eval()
        twin.training = True
        with torch.no_grad(), torch.random.fork_rng([tokens.device] * tokens.is_cuda):
            inputs = {"input_ids": tokens, "labels": tokens.clone()}
            (_found_in(twin) or FusedForward(twin, options))._run(fusion, (), inputs)
    except NotFusableError:
        raise
    except Exception:
        return


def fuse(wrapped: Any, options: Mapping[str, Any]) -> None:
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise TypeError(f"fuse_lm_head has no option {unknown[0]}: it takes {', '.join(_OPTIONS)}")
    check_options(options)
    modules = wrapped.modules() if isinstance(wrapped, Module) else ()
    model = next((each for each in modules if hasattr(type(each), "get_output_embeddings")), None)
    if model is None:
        refuse(type(wrapped).__name__, "it holds no transformers model")
    own = vars(model).get("_loss_function")
    if getattr(own, "func", own) is causal_lm_loss:
        refuse(type(model).__name__, "its loss_function is causal_lm_loss, which this replaces")
    _rehearse(model, options)
    if forward := _found_in(model):
        forward.options = options
    else:
        model.forward = forward = FusedForward(model, options)
        replicate_with(model, forward.replica)
