"""A Linear(6, 1) layer from hand-written kernels: `python -m examples.custom_linear`."""

import torch

import cupy_losses as cl

SOURCE = """
template <class T>
__global__ void forward(const T* x, const T* w, const T* b, T* out, int n, int k, int m) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n * m) return;
  T sum = b[i % m];
  for (int j = 0; j < k; ++j) sum += x[i / m * k + j] * w[i % m * k + j];
  out[i] = sum;
}

// Thread i writes element i of each gradient that has one. They start as zeros.
template <class T>
__global__ void backward(const T* x, const T* w, const T* grad_out,
                         T* grad_x, T* grad_w, T* grad_b, int n, int k, int m) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x, row = i / k, column = i % k;
  if (row < n) for (int j = 0; j < m; ++j) grad_x[i] += grad_out[row * m + j] * w[j * k + column];
  if (row < m) for (int j = 0; j < n; ++j) grad_w[i] += grad_out[j * m + row] * x[j * k + column];
  if (i < m) for (int j = 0; j < n; ++j) grad_b[i] += grad_out[j * m + i];
}
"""

linear = cl.define_op(
    cl.Kernel(SOURCE, "forward"),
    cl.Kernel(SOURCE, "backward"),
    inputs={"x": "*n k", "w": "m k", "b": "m"},
    output="*n m",
)


class Linear(torch.nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(outputs, inputs) / inputs**0.5)
        self.bias = torch.nn.Parameter(torch.zeros(outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self.weight, self.bias)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = Linear(6, 1).to(device, torch.float64)
    for batch in (1, 7, 300):
        x = torch.randn(batch, 6, dtype=torch.float64, device=device, requires_grad=True)
        passed = torch.autograd.gradcheck(linear, (x, layer.weight, layer.bias))
        print(f"batch {batch}: output {tuple(layer(x).shape)}, gradcheck passed: {passed}")
