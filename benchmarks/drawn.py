"""Seeded random workloads of every op, which nobody tuned for."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import cupy_losses as cl

from . import formulas, twins
from .recurrent import Recurrent
from .workload import BF16, FP16, FP32, FP64, Workload, label, option_words

Shape = tuple[int, ...]

_FORMULAS = {"pointwise_loss": formulas.SQUARED[1:], "rowwise_loss": formulas.COSINE[1:]}
_ALONE = SimpleNamespace(group_name="alone", size=lambda: 1, rank=lambda: 0)
_ARITHMETIC = ("linear", "linear_cross_entropy", "info_nce_loss", "upsampled_cross_entropy")
_NO_SCALAR = ("linear", "global_contrast", "cosine_similarity", "token_log_probs")
_SUMS_FIRST = ("dice_loss", "dice_cross_entropy", "ohem_cross_entropy")


def _laid_out(x: Tensor, layout: str) -> Tensor:
    if layout == "sliced":  # from rows that are one element longer
        return torch.nn.functional.pad(x, (0, 1))[..., :-1]
    if layout == "offset":
        return torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape)
    if layout == "transposed":
        return x.mT.contiguous().mT
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if layout == "channels-last" else x


@dataclass
class Drawn(Workload):
    op: str
    shape: Shape  # of the first input
    dtype: torch.dtype
    layout: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    others: Callable[[Drawn, Tensor], list[Tensor]] = lambda *_: []
    note: str = ""  # about the other inputs
    differentiated: int = 1
    group = "sweep"

    def __post_init__(self) -> None:
        self.ours, self.in_torch = _FORMULAS.get(self.op) or (
            getattr(cl, self.op),
            twins.of(self.op),
        )

    @property
    def name(self) -> str:
        options = option_words(self.options)
        words = [self.op, label(self.shape, self.dtype), self.layout, self.note, *options]
        return " ".join(filter(None, words + ["forward"] * (not self.differentiated)))

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device="cuda")

    def inputs(self) -> tuple[Tensor, ...]:
        torch.manual_seed(0)
        first = self.randn(*self.shape)
        arrays = first, *self.others(self, first)
        return tuple(_laid_out(x, self.layout) if x.shape == first.shape else x for x in arrays)

    def keywords(self) -> dict[str, Any]:
        if "weight" not in self.options:
            return self.options
        return self.options | {"weight": self.randn(self.shape[1]).abs()}

    @property
    def is_scalar(self) -> bool:
        return self.op not in _NO_SCALAR and self.options.get("reduction") != "none"

    @property
    def is_streaming(self) -> bool:
        """Whether its bytes should set its time."""
        return self.op not in _ARITHMETIC and self.op != "ranking_metrics"

    def upstreams(self, *inputs: Tensor) -> list[Tensor]:
        return [] if self.is_scalar else [torch.rand_like(self.ours(*inputs, **self.keywords()))]

    def floor_bytes(self, *inputs: Tensor) -> float | None:
        """With a second read wherever backward needs more than a guess of one value."""
        if not self.is_streaming:
            return None
        read, written = (sum(x.nbytes for x in inputs[:n]) for n in (None, self.differentiated))
        result = self.ours(*inputs, **self.keywords()).nbytes
        if not self.differentiated:
            return read + result
        is_twice = not self.is_scalar or self.op in _SUMS_FIRST or "parallel" in self.op
        return read * (1 + is_twice) + written + 2 * result


class _Draw(random.Random):
    """The choices for one workload. Each method that is named after a family makes one."""

    def __init__(self, seed: str) -> None:
        super().__init__(seed)
        self.dtype = self.choices([BF16, FP16, FP32, FP64], [7, 3, 8, 2])[0]
        size = self.between(400, 2**24) if self.chance(0.35) else self.between(2**25, 2**29)
        self.elements = size // self.dtype.itemsize

    def chance(self, share: float) -> bool:
        return self.random() < share

    def between(self, low: int, high: int) -> int:
        return round(math.exp(self.uniform(math.log(low), math.log(max(high, low)))))

    def size(self, low: int, high: int) -> int:
        """Half are multiples of 8, as people choose them."""
        size = self.between(low, high)
        return size + -size % 8 if size > 16 and self.chance(0.5) else size

    def some(self, **values: Any) -> dict[str, Any]:
        return {name: value for name, value in values.items() if self.chance(0.2)}

    def reduction(self) -> dict[str, Any]:
        return self.some(reduction=self.choice(["none", "none", "sum"]))

    def batch(self, *each: int) -> Shape:
        return max(self.elements // math.prod(each), 1), *each

    def rows(self, most: int) -> tuple[Shape, str]:
        layout = self.choices(["", "sliced", "offset", "transposed"], [14, 2, 2, 2])[0]
        return self.batch(self.size(2, min(most, self.elements))), layout

    def images(self, most: int) -> tuple[Shape, str]:
        classes, rank = self.between(2, most), 3 if self.chance(0.2) else 2
        side = min(self.elements // classes / self.between(1, 64), 2**22) ** (1 / rank)
        sides = [self.size(max(int(side / 1.4), 2), int(side * 1.4)) for _ in range(rank)]
        return self.batch(classes, *sides), self.choices(
            ["", "channels-last", "sliced"], [12, 6, 1]
        )[0]

    def labels(self, dim: int, classes: int, ratio: int = 1) -> dict[str, Any]:
        kinds = [torch.int64] * 3 + [torch.uint8 if classes < 256 else torch.int32]
        dtype = self.choice(kinds)

        def make(_: Drawn, x: Tensor) -> list[Tensor]:
            batch, *sides = x.select(dim, 0).shape
            shape = batch, *(side * ratio for side in sides)
            return [torch.randint(classes, shape, dtype=dtype, device="cuda")]

        words = [str(dtype).removeprefix("torch.")] * (dtype != torch.int64) + [f"x{ratio}"] * (
            ratio > 1
        )
        return {"others": make, "note": " ".join(words)}

    def entropy(self, op: str) -> Drawn:
        shape, layout = self.images(300) if self.chance(0.4) else self.rows(500_000)
        options = self.some(label_smoothing=0.1, weight=True) | self.reduction()
        options |= self.some(softcap=30.0, z_loss=1e-4) if len(shape) == 2 else {}
        target = self.labels(1, shape[1])
        if self.chance(0.12):
            target = {
                "others": lambda w, x: [w.randn(*x.shape).softmax(1)],
                "note": "probabilities",
            }
        return Drawn(op, shape, self.dtype, layout, options, **target)

    def tokens(self, op: str) -> Drawn:
        vocabulary = self.size(100, min(500_000, self.elements))
        steps = self.size(2, min(4096, self.elements // vocabulary))
        options = self.some(temperature=0.7) if op == "token_log_probs" else {}
        if "parallel" in op:
            options = self.some(label_smoothing=0.1) | {"process_group": _ALONE}
        layout, shape = self.choice(["", "", "", "sliced"]), self.batch(steps, vocabulary)
        return Drawn(op, shape, self.dtype, layout, options, **self.labels(-1, vocabulary))

    def divergence(self, op: str) -> Drawn:
        shape, layout = self.rows(500_000)
        options = self.some(temperature=2.0) | self.reduction()
        return Drawn(op, shape, self.dtype, layout, options, lambda w, x: [w.randn(*x.shape)])

    def elementwise(self, op: str) -> Drawn:
        shape, layout = self.images(100) if self.chance(0.3) else self.rows(10_000)
        options = {} if op in _FORMULAS else {"reduction": "mean"} | self.reduction()
        if op == "margin_ranking_loss":
            return Drawn(op, shape, self.dtype, layout, options, lambda w, x: [-x, x.sign()], "", 2)
        return Drawn(op, shape, self.dtype, layout, options, lambda w, x: [torch.rand_like(x)])

    def vectors(self, op: str) -> Drawn:
        count = 3 if op in ("triplet_margin_loss", "cosine_hinge_loss") else 2
        candidates = self.between(2, 200) if op == "cosine_hinge_loss" and self.chance(0.5) else 1
        self.elements //= 1 + candidates
        is_planes = op == "cosine_similarity" and self.chance(0.4)
        shape, layout = self.images(600) if is_planes else self.rows(8192)
        options = self.some(p=self.choice([1.0, 3.0]), swap=True) if "triplet" in op else {}

        def others(w: Drawn, x: Tensor) -> list[Tensor]:
            last = (len(x), candidates, x.shape[1]) if candidates > 1 else x.shape
            arrays = [w.randn(*x.shape) for _ in range(count - 2)] + [w.randn(*last)]
            return arrays + [w.randn(len(x)).sign()] * (op == "cosine_embedding_loss")

        note = f"{candidates} negatives" * (candidates > 1)
        return Drawn(op, shape, self.dtype, layout, options, others, note, count)

    def segmentation(self, op: str) -> Drawn:
        ratio = self.choice([2, 3, 4, 8]) if "upsampled" in op else 1
        self.elements = max(self.elements // ratio**3, 100)
        shape, layout = self.images(200)
        options = self.some(batch=True, squared_pred=True) if "dice" in op else {}
        options |= self.some(align_corners=True) if ratio > 1 else {}
        target = self.labels(1, shape[1], ratio)
        if "dice" in op and self.chance(0.3):
            options["activation"] = "sigmoid"
            target = {"others": lambda w, x: [(torch.rand_like(x) < 0.1).byte()]}
        return Drawn(op, shape, self.dtype, layout, options, **target)

    def contrast(self, op: str) -> Drawn:
        shape, layout = self.images(600)
        return Drawn(op, shape, self.dtype, layout)

    def metrics(self, op: str) -> Drawn:
        self.elements //= 8
        shape, layout = self.rows(100_000)
        others = lambda w, x: [torch.rand_like(x) < 0.01 + 1 / shape[1]]  # noqa: E731
        return Drawn(op, shape, self.dtype, layout, {}, others, "", 0)

    def product(self, op: str) -> Drawn:
        features = self.size(16, 4096)
        work = self.elements * (300 if self.dtype.itemsize == 2 else 30) // features
        work = min(max(work, 100), self.elements)  # the logits
        if op == "info_nce_loss":
            shape, options = (self.size(math.isqrt(work), 0), features), self.some(symmetric=True)
            return Drawn(
                op, shape, self.dtype, "", options, lambda w, x: [w.randn(*x.shape)], "", 2
            )
        columns = self.size(2, min(work, 2**27 // features, 8192 if op == "linear" else 500_000))
        shape = max(min(work // columns, self.elements // features), 1), features
        has_bias = op == "linear" or self.chance(0.3)

        def others(w: Drawn, x: Tensor) -> list[Tensor]:
            labels = [torch.randint(columns, (len(x),), device="cuda")] * (op != "linear")
            return [
                w.randn(columns, features) / features**0.5,
                *labels,
                *[w.randn(columns)] * has_bias,
            ]

        note = f"to {columns}" + " with bias" * has_bias
        return Drawn(op, shape, self.dtype, "", {}, others, note, 3 if op == "linear" else 2)

    def recurrent(self, op: str) -> Recurrent:
        sizes = self.between(4, 120), self.size(1, 256), self.size(8, 512), self.size(8, 768)
        return Recurrent(op.upper(), sizes, self.dtype, trains=self.chance(0.8))


_FAMILIES: dict[Callable[[_Draw, str], Drawn | Recurrent], str] = {
    _Draw.entropy: "cross_entropy " * 9,
    _Draw.tokens: "token_log_probs causal_lm_loss vocab_parallel_cross_entropy",
    _Draw.divergence: "kl_div_with_logits jsd_with_logits",
    _Draw.elementwise: "mse_loss l1_loss smooth_l1_loss huber_loss "
    "binary_cross_entropy_with_logits sigmoid_focal_loss margin_ranking_loss pointwise_loss",
    _Draw.vectors: "cosine_similarity triplet_margin_loss cosine_embedding_loss cosine_hinge_loss "
    "rowwise_loss",
    _Draw.segmentation: "focal_loss dice_loss dice_cross_entropy ohem_cross_entropy "
    "upsampled_cross_entropy",
    _Draw.contrast: "global_contrast",
    _Draw.metrics: "ranking_metrics",
    _Draw.product: "linear linear_cross_entropy info_nce_loss",
    _Draw.recurrent: "lstm gru rnn",
}
OPS = [(family, op) for family, names in _FAMILIES.items() for op in names.split()]


def draw(seed: int, number: int) -> Drawn | Recurrent:
    """The ops take turns, and cross-entropy has several."""
    family, op = OPS[number % len(OPS)]
    choices = _Draw(f"{seed} {number}")
    workload = family(choices, op)
    if isinstance(workload, Drawn) and choices.chance(0.2):
        workload.differentiated = 0
    return workload
