"""Losses over several gloo processes, which share the GPU where there is one."""

import copy
from contextlib import nullcontext
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.tensor import DTensor, init_device_mesh

import cupy_losses as cl
from cupy_losses.interop.torch.backend import TORCH
from tests import segmentation_reference as reference
from tests.busy import busy_stream
from tests.reference import assert_close, cross_entropy, differentiate


def join(rank, size, folder):
    address, timeout = f"file://{folder}/store", timedelta(seconds=120)
    dist.init_process_group("gloo", address, timeout, world_size=size, rank=rank)
    torch.manual_seed(0)


def check_ddp_after_an_error(rank, model, x, labels, device):
    def gradient_of(labels):
        model.zero_grad()
        cl.cross_entropy(model(x), labels).backward()
        return model.module.weight.grad.clone()

    expected, bad = gradient_of(labels), labels + 4 * rank
    for _ in range(2):
        raises = pytest.raises(IndexError, match="this step's forward") if rank else nullcontext()
        with busy_stream(device), raises:
            gradient_of(bad)
        assert_close(gradient_of(labels), expected)


def dice_worker(rank, folder, device):
    join(rank, 2, folder)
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
    check_ddp_after_an_error(rank, model, x[own], labels[own].clamp_min(0), device)
    dist.destroy_process_group()


def test_batch_dice_over_two_processes(torch_backend, tmp_path):
    torch.multiprocessing.spawn(dice_worker, (tmp_path, torch_backend.device), nprocs=2)


def check_shards(logits, labels, sizes, group=None, op=cl.vocab_parallel_cross_entropy, **options):
    rank = dist.get_rank(group)
    shard = logits.split(sizes, -1)[rank].clone().requires_grad_()
    loss = op(shard, labels, process_group=group, **options)
    upstream = (torch.rand(loss.shape) + 0.5).to(loss)
    args = logits, labels
    expected, [gradient] = differentiate(cross_entropy, args, upstream, class_dim=-1, **options)
    assert_close(loss, expected)
    assert_close(torch.autograd.grad(loss, shard, upstream)[0], gradient.split(sizes, -1)[rank])


def shard_worker(rank, folder, device):
    join(rank, 3, folder)
    pair = dist.new_group([0, 2])
    logits, labels = (3 * torch.randn(3, 7, 50)).to(device), torch.randint(50, (3, 7)).to(device)
    labels[0, :5] = torch.tensor([0, 19, 20, 49, -100])
    logits[0, 4] = torch.nan
    everything = {"label_smoothing": 0.1, "softcap": 5.0, "z_loss": 0.01, "normalizer": 9}
    clean = logits.nan_to_num()
    for sizes in ([20, 1, 29], [0, 25, 25]):
        check_shards(clean, labels, sizes)
        check_shards(clean + 1000, labels, sizes, reduction="none")
    check_shards(clean.bfloat16(), labels.short(), [16, 17, 17], **everything)
    check_shards(clean[:0], labels[:0], [20, 1, 29])
    compiled = torch.compile(cl.vocab_parallel_cross_entropy, fullgraph=True, backend="aot_eager")
    check_shards(clean, labels, [20, 1, 29], op=compiled)
    if rank != 1:
        check_shards(clean, labels, [20, 30], pair, reduction="sum")
    masked = clean.index_fill(-1, torch.arange(20, 49).to(device), -torch.inf)
    check_shards(masked, labels.clamp_max(19), [20, 29, 1])  # all of one shard

    shard = logits.split([20, 1, 29], -1)[rank]
    for label, holders in ((50, (0, 1, 2)), (-1, (1,))):
        bad = labels.clone()
        bad[2, 3] = label if rank in holders else 0
        with pytest.raises(IndexError, match=rf"target\[2, 3\] is {label}, .* for 50 classes"):
            cl.vocab_parallel_cross_entropy(shard, bad)
        assert cl.vocab_parallel_cross_entropy(shard, bad, check="deferred").isnan()
        with pytest.raises(IndexError, match=f"is {label}"):
            cl.raise_pending_errors()
    assert cl.vocab_parallel_cross_entropy(shard, labels).isfinite()

    # With a backward to come no process raises before it, whether or not its own stream is idle.
    shard = shard.clone().requires_grad_()
    for has_backward in (True, False):
        with busy_stream(device) if rank else nullcontext():
            loss = cl.vocab_parallel_cross_entropy(shard, bad)
            cl.mse_loss(shard, shard)
        following = partial(cl.vocab_parallel_cross_entropy, shard, labels)
        with pytest.raises(IndexError, match="is -1"):
            (loss.backward if has_backward else following)()
        following().backward()
    dist.destroy_process_group()


def test_shards_over_two_and_three_processes(torch_backend, tmp_path):
    torch.multiprocessing.spawn(shard_worker, (tmp_path, torch_backend.device), nprocs=3)


def test_shards_need_a_group():
    shard, labels = torch.zeros(2, 3), torch.zeros(2, dtype=torch.long)
    with pytest.raises(RuntimeError, match="init_process_group"):
        cl.vocab_parallel_cross_entropy(shard, labels)
    with pytest.raises(TypeError, match="needs torch tensors"):
        cl.vocab_parallel_cross_entropy(shard.numpy(), labels.numpy())
    with pytest.raises(TypeError, match="must be a torch ProcessGroup"):
        cl.vocab_parallel_cross_entropy(shard, labels, process_group="world")


def alone_worker(rank, folder, device):
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", world_size=1, rank=0)
    torch.manual_seed(0)
    logits, labels = torch.randn(3, 5, 7).to(device), torch.randint(5, (3, 7)).to(device)
    check_shards(logits.mT, labels, [5])
    TORCH.all_gather(
        logits.view(-1).view(torch.uint8), dist.group.WORLD.group_name
    )  # which one rank skips
    for op in (cl.dice_loss, cl.dice_cross_entropy):
        shared = partial(op, batch=True, process_group=dist.group.WORLD)
        expected = cl.value_and_grad(op)(logits, labels, batch=True)
        assert all(map(torch.equal, cl.value_and_grad(shared)(logits, labels), expected))

    gathered = funcol.all_gather_tensor(logits, 0, dist.group.WORLD)
    assert cl.cross_entropy(gathered[1:], labels[1:]) == cl.cross_entropy(logits[1:], labels[1:])
    spread = DTensor.from_local(logits, init_device_mesh(device, (1,)))
    with pytest.raises(TypeError, match=r"input must be a plain dense array.*DTensor"):
        cl.cross_entropy(spread[1:], labels[1:])
    dist.destroy_process_group()


def test_a_single_rank_which_is_nccl_on_the_gpu(torch_backend, tmp_path):
    torch.multiprocessing.spawn(alone_worker, (tmp_path, torch_backend.device))
