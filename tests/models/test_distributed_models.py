"""Fused models under DDP and FSDP2: two gloo processes on the CPU, and one rank on a GPU."""

import copy
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

import cupy_losses as cl

from .tiny import assert_same_step, batch_of, loss_and_gradients, tiny

# What FSDP2 shards apart from the layers and the root.
UNITS = {
    "nothing": lambda model: [],
    "the head": lambda model: [model.lm_head],
    "the norm with the head": lambda model: [[model.model.norm, model.lm_head]],
}


def sharded(model, units, mesh):
    for unit in [*model.model.layers, *UNITS[units](model), model]:
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    return model


def worker(rank, size, folder, device):
    backend, timeout = "nccl" if device == "cuda" else "gloo", timedelta(seconds=120)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, world_size=size, rank=rank)
    torch.manual_seed(0)
    stock, mesh = tiny().to(device), init_device_mesh(device, (size,))
    batches = [batch_of(device=device) for _ in range(size)]
    steps = [loss_and_gradients(copy.deepcopy(stock), batch) for batch in batches]
    averaged = {name: sum(step[1][name] for step in steps) / size for name in steps[0][1]}

    def check(model, call):
        for _ in range(2):
            outputs = []
            loss, gradients = loss_and_gradients(
                model,
                batches[rank],
                lambda **batch: outputs.append(call(**batch)) or outputs[0],  # noqa: B023
            )
            whole = {
                k: g.full_tensor() if isinstance(g, DTensor) else g for k, g in gradients.items()
            }
            assert outputs[0].logits is None
            assert_same_step((loss, whole), (steps[rank][0], averaged))

    for fuses_first in (True, False):
        before, after = (cl.fuse_lm_head, lambda model: model)[:: 1 if fuses_first else -1]
        model = before(copy.deepcopy(stock))
        check(model, after(torch.nn.parallel.DistributedDataParallel(model)))
        for units in UNITS:
            model = after(sharded(before(copy.deepcopy(stock)), units, mesh))
            check(model, model)
    dist.destroy_process_group()


def test_ddp_and_fsdp2(torch_backend, tmp_path):
    size = 1 if torch_backend.device == "cuda" else 2
    torch.multiprocessing.spawn(worker, (size, tmp_path, torch_backend.device), nprocs=size)
