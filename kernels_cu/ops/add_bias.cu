// Adds a bias to each row of a dense matrix, for libraries whose product cannot do that itself.
//
// Needs the types Real and Acc, and kWidth, which divides the row length.
#include "core/vector.cuh"

struct BiasArgs {
  i64 rows;
  i64 vectors;  // in a row
  i64 bias_stride;
  Real* matrix;
  const Real* bias;
};

// A job is one vector of columns in kInFlight rows.
extern "C" __global__ void __launch_bounds__(256) add_bias(const BiasArgs a) {
  using Wide = Vector<Real, kWidth>;
  constexpr int kInFlight = 4;
  const i64 count = (a.rows + kInFlight - 1) / kInFlight * a.vectors;
  for (i64 job = i64(blockIdx.x) * blockDim.x + threadIdx.x; job < count; job += i64(gridDim.x) * blockDim.x) {
    const i64 first_row = job / a.vectors * kInFlight, column = job % a.vectors * kWidth;
    Real* at = a.matrix + first_row * a.vectors * kWidth + column;
    Wide loaded[kInFlight];
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
      if (first_row + r < a.rows) loaded[r] = Wide::load(at + r * a.vectors * kWidth, true);
    }
    const Wide bias = Wide::gather(a.bias + column * a.bias_stride, a.bias_stride);
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
      if (first_row + r >= a.rows) break;
      Acc sums[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sums[i] = loaded[r].get<Acc>(i) + bias.get<Acc>(i);
      Wide::round(sums).store(at + r * a.vectors * kWidth);
    }
  }
}
