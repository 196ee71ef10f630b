// The launch that adds up a double from each block of a grid: a loss, or a learnt parameter's gradient.
// Needs the types Acc and Out.
#include "core/total.cuh"
#include "core/vector.cuh"

struct TotalArgs {
  i64 parts;
  const double* sums;
  double inverse;
  const Acc* denominator;  // replaces `inverse`, unless it is null or 0
  Out* total;
  const Acc* upstream;  // of a gradient that forward has written for `assumed`, and otherwise null
  Acc assumed;
};

extern "C" __global__ void __launch_bounds__(1024) total(const TotalArgs a) {
  if (a.upstream && was_guessed(*a.upstream, a.assumed)) return;
  const double sum = block_reduce(sum_strided<16>(a.sums, int(a.parts), blockDim.x), 0.0, Sum());
  if (threadIdx.x == 0) put(a.total, a.denominator && *a.denominator != 0 ? sum / *a.denominator : sum * a.inverse);
}
