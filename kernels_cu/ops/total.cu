// The launch that adds up the losses of a large grid's blocks. Needs the type Acc.
#include "traversal/total.cuh"

struct TotalArgs {
  i64 parts;
  double divisor;
  const double* sums;
  const Acc* denominator;  // replaces `divisor`, unless it is null or 0
  Acc* loss;
};

extern "C" __global__ void __launch_bounds__(1024) total_loss(const TotalArgs a) {
  const double sum = block_reduce(sum_strided<16>(a.sums, int(a.parts), blockDim.x), 0.0, Sum());
  if (threadIdx.x == 0) *a.loss = Acc(sum / (a.denominator && *a.denominator != 0 ? *a.denominator : a.divisor));
}
