"""An op of each kind that users can define, with its reference."""

from types import SimpleNamespace

import torch

import cupy_losses as cl

log_cosh = cl.pointwise_loss(
    "log(cosh(scale * (x - y))) / scale", inputs=("x", "y"), params={"scale": 1.0}
)
cosine_distance = cl.rowwise_loss(
    sums={"ab": "a * b", "aa": "a * a", "bb": "b * b"},
    value="1 - ab / sqrt(aa * bb)",
    inputs=("a", "b"),
)

scaled_distance = cl.rowwise_loss(
    sums={"d": "square(scale * a - b)"},
    value="sqrt(d) + shift * scale",
    inputs=("a", "b"),
    params={"scale": 1.0, "shift": 0.0},
)
poly1 = cl.softmax_loss("-log_prob + eps * (1 - prob)", params={"eps": 1.0})
policy = cl.softmax_loss(
    "-advantage * exp(log_prob - old) - 0.01 * entropy", inputs=("old", "advantage")
)
EVERYTHING = cl.softmax_loss(
    "w * (square(logit - others) + entropy) - log_prob * prob"
    " + tanh(logsumexp - mean_logit) / classes",
    params={"w": 0.5},
)

SCALED_TANH = """
template <class T> struct Wide { using Type = float; };
template <> struct Wide<double> { using Type = double; };

template <class T>
__global__ void forward(const T* x, const T* gain, T* out, double slope, long long n, int c) {
  using W = typename Wide<T>::Type;
  const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (i < n * c) out[i] = W(gain[i % c]) * tanh(W(slope) * W(x[i]));
}

template <class T>
__global__ void backward(const T* x, const T* gain, const T* grad_out, T* grad_x, T* grad_gain,
                         double slope, long long n, int c) {
  using W = typename Wide<T>::Type;
  const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (i < n * c) {
    const W t = tanh(W(slope) * W(x[i]));
    grad_x[i] = W(grad_out[i]) * W(gain[i % c]) * W(slope) * (1 - t * t);
  }
  if (i < c) {
    W sum = 0;
    for (long long j = i; j < n * c; j += c) sum += W(grad_out[j]) * tanh(W(slope) * W(x[j]));
    grad_gain[i] = sum;
  }
}
"""


def define_scaled_tanh(source=SCALED_TANH):
    return cl.define_op(
        cl.Kernel(source, "forward"),
        cl.Kernel(source, "backward"),
        inputs={"x": "*n c", "gain": "c"},
        output="*n c",
        params={"slope": 1.0},
    )


scaled_tanh = define_scaled_tanh()


def reduce(losses, reduction):
    return losses if reduction == "none" else getattr(losses, reduction)()


def log_cosh_reference(x, y, scale=1.0, *, reduction="mean"):
    return reduce(torch.log(torch.cosh(scale * (x - y))) / scale, reduction)


def cosine_distance_reference(a, b, *, reduction="mean"):
    a, b = torch.broadcast_tensors(a, b)
    return reduce(1 - (a * b).sum(-1) / (a.square().sum(-1) * b.square().sum(-1)).sqrt(), reduction)


def scaled_distance_reference(a, b, scale=1.0, shift=0.0, *, reduction="mean"):
    return reduce((scale * a - b).square().sum(-1).sqrt() + shift * scale, reduction)


def on_the_softmax(formula):
    """The reference of a `softmax_loss`. `formula` takes the statistics, the inputs and params."""

    def reference(
        logits, labels, *inputs, reduction="mean", ignore_index=-100, normalizer=None, class_dim=1,
        temperature=1.0, softcap=None, check=None, **params,
    ):  # fmt: skip
        z = logits.movedim(class_dim if logits.ndim > 1 else 0, -1)
        if softcap:
            z = (softcap * torch.tanh(z / softcap)).masked_fill(z.isneginf(), -torch.inf)
        z = z / temperature
        labels = z.new_zeros(z.shape[:-1]) if labels is None else labels
        kept = labels.long() != ignore_index
        is_label = (labels.long() * kept)[..., None] == torch.arange(z.shape[-1], device=z.device)
        logs = z.log_softmax(-1)
        log_prob = logs.masked_fill(~is_label, 0).sum(-1)
        statistics = SimpleNamespace(
            log_prob=log_prob,
            prob=log_prob.exp(),
            logit=z.masked_fill(~is_label, 0).sum(-1),
            logsumexp=z.logsumexp(-1),
            others=z.masked_fill(is_label, -torch.inf).logsumexp(-1),
            entropy=-(logs.exp() * logs.masked_fill(logs.isneginf(), 0)).sum(-1),
            mean_logit=z.mean(-1),
            classes=z.shape[-1],
        )
        losses = torch.where(kept, formula(statistics, *inputs, **params), 0)
        if reduction != "mean":
            return reduce(losses, reduction)
        return losses.sum() / (normalizer or kept.sum().clamp_min(min(kept.numel(), 1)))

    return reference


poly1_reference = on_the_softmax(lambda s, eps=1.0: -s.log_prob + eps * (1 - s.prob))
policy_reference = on_the_softmax(
    lambda s, old, advantage: advantage * -(s.log_prob - old).exp() - 0.01 * s.entropy
)
everything_reference = on_the_softmax(
    lambda s, w=0.5: (
        w * ((s.logit - s.others).square() + s.entropy)
        - s.log_prob * s.prob
        + (s.logsumexp - s.mean_logit).tanh() / s.classes
    )
)


def scaled_tanh_reference(x, gain, *, slope=1.0):
    return gain * torch.tanh(slope * x)


class AsModule(torch.nn.Module):
    def __init__(self, op, **options):
        super().__init__()
        self.op, self.options = op, options

    def forward(self, first, second):
        return self.op(first, second, **self.options)
