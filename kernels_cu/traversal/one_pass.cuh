// For kernels that serve as both forward and backward, and may write the gradient in forward.
// Their arguments have `reduced`, `assumed`, `upstream` (null in forward) and `hint`.
#pragma once
#include "core/numerics.cuh"

// In backward: whether forward has already written this very gradient. `assumed` is NaN if it
// wrote none. Zero never matches, since its sign would not be seen.
template <class Args> DEVICE bool gradient_is_ready(const Args& a) {
  if (!a.upstream || !a.reduced) return false;
  const auto upstream = widen(*a.upstream);
  if (a.hint && blockIdx.x == 0 && threadIdx.x == 0) *a.hint = upstream;
  return upstream == a.assumed && upstream != 0;
}

// Which of `count` blocks, or clusters, does what. Backward starts where forward ended, on data that
// may still be in L2.
template <class Args> DEVICE i64 in_order(const Args& a, u32 number, u32 count) {
  return a.upstream ? count - 1 - number : number;
}
