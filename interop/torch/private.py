"""Every private name of torch's that is used. Each has no public twin, or one that costs a call
microseconds."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

_C: Any = torch._C

any_requires_grad = _C._any_requires_grad
dispatch_modes = _C._len_torch_dispatch_stack
is_jit_tracing = _C._is_tracing
transforms_are_active = _C._are_functorch_transforms_active
without_torch_function = _C.DisableTorchFunctionSubclass
float32_precision = _C._get_fp32_precision_getter
after_backward = torch.autograd.Variable._execution_engine.queue_callback

# Hooks on saved tensors (checkpointing, offloading) drop and rebuild them to save memory, which a
# gradient held until backward would undo.
saved_tensor_hooks = partial(_C._autograd._top_saved_tensors_default_hooks, True)

# Torch's older vmap, which `is_grads_batched` uses.
is_batched = _C._functorch.is_legacy_batchedtensor
add_batch_dim, remove_batch_dim = torch._add_batch_dim, torch._remove_batch_dim

# As torch's compiled code allocates: on the current device, without the dispatcher.
empty_strided_on_cpu = _C._dynamo.guards._empty_strided_cpu
empty_strided_on_gpu = _C._dynamo.guards._empty_strided_cuda


def is_in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def stream_getter(place: int) -> Callable[[], int]:
    return partial(_C._cuda_getCurrentRawStream, place)


def device_getter() -> Callable[[], int]:
    return partial(_C._cuda_getDevice)


def blas_handle() -> int:
    return int(_C._cuda_getCurrentBlasHandle())


def group_named(name: Any) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined]


def without_checks_for_transforms(function: Any) -> Callable[..., Any]:
    """A Function's `apply`, for a caller that has ruled out torch.func. Likewise the node's own
    `apply` would only look for a `vjp` in place of `backward`."""
    function._backward_cls.apply = function.backward
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


def hide(function: Callable[..., Any]) -> None:
    """Where Dynamo has given up on a caller, it goes on to try each function that this calls. It
    will enter neither this one nor any below. Unlike torch.compiler.disable, that costs no time."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def inductor_captures_partitions() -> bool:
    config = sys.modules.get("torch._inductor.config")
    return bool(config and config.triton.cudagraphs and config.graph_partition)


def graph_tree_manager(tensor: torch.Tensor) -> Any:
    """Inductor's, for this tensor's device, if there is one."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if not (trees and tensor.is_cuda and _C._is_key_in_tls("tree_manager_containers")):
        return None
    return trees.get_manager(tensor.get_device(), create_if_none_exists=False)


def plain_replica(module: Any) -> Any:
    return type(module)._replicate_for_data_parallel(module)


def replicate_with(module: Any, replica: Callable[[], Any]) -> None:
    """Has DataParallel call this for its copies of the module."""
    module._replicate_for_data_parallel = replica
