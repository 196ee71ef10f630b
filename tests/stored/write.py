"""Wrote this folder's files, in a checkout of version 0.3.1: `python write.py FOLDER`."""

import pickle
import sys

import numpy as np
import torch

import cupy_losses as cl
from cupy_losses import nn

SOURCE = """
template <class T, int kPower> __global__ void power(const T* x, T* out, int n) {
  if (threadIdx.x < n) out[threadIdx.x] = pow(x[threadIdx.x], T(kPower));
}
template <class T> __global__ void slope(const T* x, const T* grad_out, T* grad_x, int n) {
  if (threadIdx.x < n) grad_x[threadIdx.x] = 2 * x[threadIdx.x] * grad_out[threadIdx.x];
}
"""


def definitions():
    kernels = cl.Kernel(SOURCE, "power", constants={"kPower": 2}), cl.Kernel(SOURCE, "slope")
    return {
        "public": {name: getattr(cl, name) for name in cl.__all__},
        "pointwise": cl.pointwise_loss("w * abs(x - y)", inputs=("x", "y"), params={"w": 3.0}),
        "rowwise": cl.rowwise_loss(sums={"s": "x * y"}, value="2 * s", inputs=("x", "y")),
        "kernel": kernels[0],
        "op": cl.define_op(*kernels, inputs={"x": "n"}, output="n"),
        "results": [
            cl.ranking_metrics(np.ones((1, 2)), np.ones((1, 2))),
            cl.benchmark(int, seconds=0),
            cl.device_limits(np.ones(1)),
        ],
    }


def modules():
    """Each with its arguments, its result for those, and its `state_dict`."""
    torch.manual_seed(0)
    x, y, z = torch.randn(3, 4, 3)
    image, labels, mask = (
        torch.randn(2, 3, 4, 4),
        torch.randint(3, (4,)),
        torch.randint(3, (2, 4, 4)),
    )
    signs, weight = y[:, 0].sign(), torch.rand(3)
    each = [
        (nn.CrossEntropyLoss(weight, label_smoothing=0.1, softcap=2.0), (x, labels)),
        (nn.LinearCrossEntropyLoss(3, 5, bias=True, z_loss=0.1), (x, labels)),
        (nn.BCEWithLogitsLoss(pos_weight=weight), (x, y.sigmoid())),
        (nn.SigmoidFocalLoss(gamma=1.0), (x, y.sigmoid())),
        (nn.MarginRankingLoss(0.5), (x[:, 0], z[:, 0], signs)),
        (nn.CosineEmbeddingLoss(), (x, z, signs)),
        (nn.RankingMetrics(), (x, y > 0)),
        (nn.GlobalContrast(normalize=True), (image,)),
        (nn.FocalLoss(weight, gamma=1.5), (image, mask)),
        (nn.DiceLoss(jaccard=True), (image, mask)),
        (nn.DiceCrossEntropyLoss(weight=weight), (image, mask)),
        (nn.OhemCrossEntropyLoss(threshold=0.3), (image, mask)),
        (nn.UpsampledCrossEntropyLoss(), (image[..., :2], mask)),
        *((layer(3, 2), (x,)) for layer in (nn.Linear, nn.LSTM, nn.GRU, nn.RNN)),
        *((loss(), (x, y, z)) for loss in (nn.TripletMarginLoss, nn.CosineHingeLoss)),
        *((loss(), (x, y)) for loss in (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)),
        *((loss(), (x, y)) for loss in (nn.CosineSimilarity, nn.InfoNCELoss)),
        *((loss(), (x, y)) for loss in (nn.KLDivWithLogitsLoss, nn.JSDWithLogitsLoss)),
    ]
    assert {type(module).__name__ for module, _ in each} == set(nn.__all__)
    with torch.no_grad():
        return [(module, args, module(*args), module.state_dict()) for module, args in each]


if __name__ == "__main__":
    with open(f"{sys.argv[1]}/definitions.pickle", "wb") as file:
        pickle.dump(definitions(), file)
    torch.save(modules(), f"{sys.argv[1]}/modules.pt")
