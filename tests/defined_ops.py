"""An op of each kind that users can define, with its reference."""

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


def log_cosh_reference(x, y, *, scale=1.0, reduction="mean"):
    return reduce(torch.log(torch.cosh(scale * (x - y))) / scale, reduction)


def cosine_distance_reference(a, b, *, reduction="mean"):
    a, b = torch.broadcast_tensors(a, b)
    return reduce(1 - (a * b).sum(-1) / (a.square().sum(-1) * b.square().sum(-1)).sqrt(), reduction)


def scaled_tanh_reference(x, gain, *, slope=1.0):
    return gain * torch.tanh(slope * x)


class AsModule(torch.nn.Module):
    def __init__(self, op, **options):
        super().__init__()
        self.op, self.options = op, options

    def forward(self, first, second):
        return self.op(first, second, **self.options)
