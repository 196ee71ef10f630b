"""References in float64 on plain torch, and the comparison with them."""

import torch

import cupy_losses as cl

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
TOLERANCE = {torch.float16: 6e-4, torch.bfloat16: 4e-3, torch.float32: 3e-6, torch.float64: 1e-12}


def cross_entropy(
    input,
    target,
    weight=None,
    *,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    normalizer=None,
    softcap=None,
    z_loss=0.0,
    class_dim=1,
    **_,
):
    soft, dim = target.is_floating_point(), min(1, input.ndim - 1)
    input = input.movedim(class_dim if dim else 0, dim)
    target = target.movedim(class_dim if dim else 0, dim) if soft else target.long()
    if softcap:
        input = (softcap * torch.tanh(input / softcap)).masked_fill(input.isneginf(), -torch.inf)
    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    if normalizer is None and not z_loss:
        return torch.nn.functional.cross_entropy(
            input, target, weight, reduction=reduction, **options
        )

    losses = torch.nn.functional.cross_entropy(input, target, weight, reduction="none", **options)
    kept = torch.ones_like(losses, dtype=torch.bool) if soft else target != ignore_index
    losses = losses + z_loss * input.logsumexp(dim).square() * kept
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    if normalizer is None:
        normalizer = kept.sum() if soft or weight is None else weight[target[kept]].sum()
    return (losses.sum() / normalizer).reshape(())


def global_contrast(x, normalize=False):
    """The quadratic definition."""
    pixels = x.flatten(2)
    sums = (pixels[..., :, None] - pixels[..., None, :]).square().sum((1, 3))
    return sums.view(len(x), 1, *x.shape[2:]) / (x.shape[1:].numel() if normalize else 1)


def closed_contrast(x, normalize=False):
    """The same in linear time, for inputs too large for that."""
    squares = (x - x.mean(tuple(range(2, x.ndim)), keepdim=True)).square().sum(1, keepdim=True)
    sums = x.shape[2:].numel() * squares + squares.sum(tuple(range(2, x.ndim)), keepdim=True)
    return sums / (x.shape[1:].numel() if normalize else 1)


def cosine_hinge_loss(query, positive, negative, margin=0.2, reduction="mean"):
    cosine = torch.nn.functional.cosine_similarity
    if negative.ndim > query.ndim:
        hardest = cosine(query.unsqueeze(-2), negative, -1).max(-1).values
    else:
        hardest = cosine(query, negative, -1)
    losses = (margin - cosine(query, positive, -1) + hardest).clamp_min(0)
    return {"none": losses, "sum": losses.sum(), "mean": losses.mean()}[reduction]


def info_nce_loss(query, keys, scale=20.0, symmetric=False):
    F, labels = torch.nn.functional, torch.arange(len(query), device=query.device)
    logits = scale * F.normalize(query) @ F.normalize(keys).T
    loss = F.cross_entropy(logits, labels)
    return (loss + F.cross_entropy(logits[:, : len(query)].T, labels)) / 2 if symmetric else loss


def ranking_metrics(scores, relevant, lengths=None):
    """By a sort in plain Python."""
    size, found = scores.shape[-1], []
    scores, relevant = (t.reshape(-1, size).tolist() for t in (scores, relevant))
    lengths = [size] * len(scores) if lengths is None else lengths.flatten().tolist()
    for pool, marks, length in zip(scores, relevant, lengths, strict=True):
        ranked = sorted((-pool[i], marks[i] > 0) for i in range(length))
        if ranks := [rank for rank, (_, hit) in enumerate(ranked, 1) if hit]:
            precision = sum(hits / rank for hits, rank in enumerate(ranks, 1)) / len(ranks)
            found.append([ranks[0] == 1, 1 / ranks[0], precision])
    return torch.tensor(found, dtype=torch.float64).view(-1, 3).mean(0)


def _in_float64(value):
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return value.detach().double().clone() if is_float else value


def differentiate(reference, args, upstream=None, wrt=(0,), **kwargs):
    args = [_in_float64(value) for value in args]
    inputs = [args[i].requires_grad_() for i in wrt]
    result = reference(*args, **{name: _in_float64(value) for name, value in kwargs.items()})
    upstream = torch.ones_like(result) if upstream is None else upstream.double()
    return result.detach(), wrt and torch.autograd.grad(result, inputs, upstream)


def assert_close(actual, expected, tolerance=None):
    """By relative norm, since an absolute tolerance would pass a gradient of zeros."""
    actual, expected = actual.detach().cpu(), torch.as_tensor(expected, dtype=torch.float64).cpu()
    assert actual.shape == expected.shape
    info, finite = torch.finfo(actual.dtype), expected.isfinite()
    torch.testing.assert_close(actual[~finite].double(), expected[~finite], equal_nan=True)
    error = (actual[finite].double() - expected[finite]).norm()
    underflow = info.tiny * (info.eps if info.bits == 16 else 1) / 2 * actual.numel() ** 0.5
    allowed = (tolerance or TOLERANCE[actual.dtype]) * expected[finite].norm() + underflow
    assert error <= allowed, f"relative error {error / expected[finite].norm():.2e}"


def assert_same_bits(first, second):
    assert (first.dtype, first.shape) == (second.dtype, second.shape)
    as_bytes = [t.detach().cpu().flatten().clone().view(torch.uint8) for t in (first, second)]
    assert torch.equal(*as_bytes)


def check_cross_entropy(backend, logits, target, weight=None, **options):
    args, soft = (logits, target, weight), target.is_floating_point()
    wrt = (0, 1) if soft else (0,)
    found = check_op(backend, cl.cross_entropy, cross_entropy, args, wrt, **options)
    gradients, expected_gradients = found
    if not soft:  # the labelled entries are so much larger that they would hide the others
        dim = options.get("class_dim", 1) if logits.ndim > 1 else 0
        classes = torch.arange(logits.shape[dim])
        others = (target.long().unsqueeze(-1) != classes).movedim(-1, dim)
        assert_close(gradients[0][others], expected_gradients[0][others])


def check_op(backend, op, reference, args, wrt=(0,), tolerance=0.0, **options):
    """Compares the result and the gradients, for a random upstream gradient."""
    result = backend.call(op, *args, **options)
    # Large enough that float16 gradients do not underflow.
    upstream = (torch.rand(result.shape) + 0.5).to(result.dtype) * (1 if result.ndim else 64)
    again, gradients = backend.differentiate(op, args, upstream, wrt, **options)
    expected, expected_gradients = differentiate(reference, args, upstream, wrt, **options)
    tolerance = max(tolerance, TOLERANCE[result.dtype])

    assert_close(result, expected, tolerance)
    assert_same_bits(result, again)
    for i, actual, wanted in zip(wrt, gradients, expected_gradients, strict=True):
        assert actual.dtype == args[i].dtype
        assert_close(actual, wanted, max(TOLERANCE[actual.dtype], tolerance))
    return gradients, expected_gradients
