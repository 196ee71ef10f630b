"""Global contrast by its definition, as your own kernel: `python -m examples.quadratic_contrast`.

It shows the error for a block that is too large, and what the linear algorithm saves.
"""

import argparse

import torch

import cupy_losses as cl

SOURCE = """
__global__ void contrast(const float* x, float* out, int channels, int height, int width) {
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  const int row = blockIdx.y * blockDim.y + threadIdx.y;
  if (column >= width || row >= height) return;
  const size_t pixels = size_t(height) * width, p = size_t(row) * width + column;
  double sum = 0;
  for (int c = 0; c < channels; ++c) {
    const float* plane = x + (size_t(blockIdx.z) * channels + c) * pixels;
    for (size_t q = 0; q < pixels; ++q) sum += (plane[p] - plane[q]) * (plane[p] - plane[q]);
  }
  out[blockIdx.z * pixels + p] = sum;
}
"""
QUADRATIC = cl.Kernel(SOURCE, "contrast")


def quadratic_contrast(x: torch.Tensor, side: int = 16) -> torch.Tensor:
    """With a thread for each pixel, in square blocks."""
    images, channels, height, width = x.shape
    out = x.new_empty(images, 1, height, width)
    grid = (-(-width // side), -(-height // side), images)
    QUADRATIC(grid, (side, side), (x, out, channels, height, width))
    return out


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=128 if device == "cuda" else 32, help="a side")
    size = parser.parse_args().size
    x = torch.randn(2, 16, size, size, device=device)
    try:
        quadratic_contrast(x, side=64)
    except cl.LaunchConfigError as error:
        print(f"LaunchConfigError: {error}\n")

    direct, linear = quadratic_contrast(x), cl.global_contrast(x)
    print(f"{tuple(x.shape)}: relative difference {(direct - linear).norm() / direct.norm():.1e}")
    print("quadratic:", cl.benchmark(lambda: quadratic_contrast(x)))
    print("cl.global_contrast:", cl.benchmark(lambda: cl.global_contrast(x)))


if __name__ == "__main__":
    main()
