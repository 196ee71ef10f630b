"""Batch Dice over two gloo processes, which share the GPU where there is one."""

import copy
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import cupy_losses as cl

from . import segmentation_reference as reference
from .reference import assert_close


def worker(rank, folder, device):
    address, timeout = f"file://{folder}/store", timedelta(seconds=120)
    dist.init_process_group("gloo", address, timeout, world_size=2, rank=rank)
    torch.manual_seed(0)
    x, labels = torch.randn(5, 3, 6, 6).double().to(device), torch.randint(4, (5, 6, 6)).to(device)
    labels[0, :4] = -100
    own, weight = slice(0, 2) if rank else slice(2, 5), torch.rand(4).double().to(device)
    alone = torch.nn.Conv2d(3, 4, 1).to(device, torch.float64)
    model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    options = {"batch": True, "weight": weight, "process_group": dist.group.WORLD}

    def shared(logits, labels):
        return cl.dice_cross_entropy(logits, labels, **options)

    expected = reference.dice_cross_entropy(alone(x), labels, **options)
    expected.backward()
    for function in (shared, torch.compile(shared, fullgraph=True, backend="aot_eager")):
        model.zero_grad()
        loss = function(model(x[own]), labels[own])
        loss.backward()
        assert_close(loss, expected.detach())
        assert_close(model.module.weight.grad, alone.weight.grad)

    logits = alone(x).detach()
    local = cl.dice_loss(logits[own], labels[own], batch=True)
    assert_close(local, reference.dice_loss(logits[own], labels[own], batch=True))
    assert_close(shared(logits[: 5 * rank], labels[: 5 * rank]), expected.detach())  # one has none
    with pytest.raises(ValueError, match="process_group needs batch=True"):
        cl.dice_loss(logits, labels, process_group=dist.group.WORLD)

    # A bad label raises where it is, and the other process does not hang.
    if rank:
        with pytest.raises(IndexError, match="is 4"):
            shared(logits, labels.clamp_min(4))
    else:
        assert shared(logits, labels).isnan()
    dist.destroy_process_group()


def test_batch_dice_over_two_processes(torch_backend, tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path, torch_backend.device), nprocs=2)
