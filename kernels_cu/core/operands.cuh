// The arguments of a kernel that serves as both forward and backward of a loss, and the sums with which it ends.
//
// A loss has variables. The first kArrays have a row of values for each position, and the others one value. The
// operands, which have strides, are the variables, then the result, then the arrays' gradients.
//
// Needs the types Acc and Result, kArrays, kVariables, kOperands, kGradients (how many variables have one) and each
// Variable.
#pragma once
#include "core/positions.cuh"
#include "core/total.cuh"
#include "core/vector.cuh"

constexpr int kResult = kVariables;
using Offsets = OffsetsOf<kOperands>;

struct Operands {
  Positions<kOperands> positions;
  i64 column_stride[kOperands];
  int columns;
  int on_chip;                        // rows: vectors per thread in shared memory; tiles: positions per tile
  int reduced;                        // 0 for reduction "none"
  Acc assumed;                        // the upstream value that forward writes, or wrote, the gradients for; else NaN
  const void* variables[kVariables];  // or the bits of a double
  void* gradients[kVariables];        // null if not wanted; of a kSingle, a double for each block
  double inverse;                     // of the mean's denominator
  const Acc* denominator;             // replaces `inverse`, unless it is null or, for the loss, 0
  void*
      losses;  // forward only, unless it only writes gradients: a double for each block, or a Result for each position
  Acc* total;  // forward only: the reduced loss, if this kernel is to finish it
  const Result* upstream;  // backward only
  i64 upstream_stride;     // 0 or 1
  double* hint;            // backward only: where the host learns the upstream value
};

template <int k> DEVICE auto input_of(const Operands& a) {
  return static_cast<const typename Variable<k>::Type*>(a.variables[k]);
}
template <int k> DEVICE auto gradient_of(const Operands& a) {
  return static_cast<typename Variable<k>::GradType*>(Variable<k>::kHasGradient ? a.gradients[k] : nullptr);
}

// The value of a variable that is the same everywhere, and otherwise 0.
template <int k> DEVICE Acc constant_of(const Operands& a) {
  if constexpr (Variable<k>::kKind == kSingle) return Acc(widen(*input_of<k>(a)));
  else if constexpr (Variable<k>::kKind == kNumber) return Acc(bit_cast<double>(a.variables[k]));
  else return Variable<k>::kKind == kAbsent;
}

DEVICE bool wants_gradient(const Operands& a) {
  u64 any = 0;
  for_indices<kVariables>([&](auto k) { any |= u64(gradient_of<k>(a)); });
  return any != 0;
}

// The same for one variable, where it is known that some gradient is wanted.
template <int k> DEVICE bool is_wanted(const Operands& a) {
  return Variable<k>::kHasGradient && (kGradients == 1 || gradient_of<k>(a));
}

DEVICE Acc inverse_denominator(const Operands& a) { return a.denominator ? 1 / *a.denominator : Acc(a.inverse); }

// In backward: whether forward has already written these very gradients.
DEVICE bool gradient_is_ready(const Operands& a) {
  if (!a.upstream || !a.reduced) return false;
  const Acc upstream = widen(*a.upstream);
  if (a.hint && blockIdx.x == 0 && threadIdx.x == 0) *a.hint = upstream;
  return was_guessed(upstream, a.assumed);
}

// Which of `count` blocks, or clusters, does what. Backward starts where forward ended, on data that may still be
// in L2.
DEVICE i64 in_order(const Operands& a, u32 number, u32 count) { return a.upstream ? count - 1 - number : number; }

// A learnt parameter, whose gradient is a sum over all positions.
template <int k> constexpr bool kIsLearnt = Variable<k>::kKind == kSingle && Variable<k>::kHasGradient;

// A thread's share of the sums over positions.
struct ThreadSums {
  double loss, gradient[kVariables];

  // By one thread of the position, in forward.
  DEVICE void add_loss(const Operands& a, i64 index, Acc value) {
    if (a.reduced) loss += value;
    else put(static_cast<Result*>(a.losses) + index, value);
  }

  // Ends the kernel. kInFirstThread says that no other thread has any of the loss.
  template <int kCluster, bool kInFirstThread> DEVICE void store(const Operands& a) const {
    for_indices<kVariables>([&](auto k) {
      if constexpr (kIsLearnt<k>) {
        if (a.gradients[k]) store_gradient<kCluster>(a, gradient[k], static_cast<double*>(a.gradients[k]));
      }
    });
    if (!a.losses || !a.reduced) return;
    const double sum = kInFirstThread ? loss : block_reduce(loss, 0.0, Sum());
    sum_over_blocks(sum, static_cast<double*>(a.losses), a.total != nullptr, [&](double whole) {
      *a.total = Acc(a.denominator && *a.denominator != 0 ? whole / *a.denominator : whole * a.inverse);
    });
  }

  // The blocks of a cluster, which have no static shared memory, leave a value for each warp.
  template <int kCluster> static DEVICE void store_gradient(const Operands& a, double sum, double* parts) {
    const i64 block = in_order(a, blockIdx.x / kCluster, gridDim.x / kCluster) * kCluster + blockIdx.x % kCluster;
    if constexpr (kCluster > 1) {
      sum = lanes_reduce<32>(sum, Sum());
      if (threadIdx.x % 32 == 0) parts[(block * blockDim.x + threadIdx.x) / 32] = sum;
    } else {
      sum = block_reduce(sum, 0.0, Sum());
      if (threadIdx.x == 0) parts[block] = sum;
      __syncthreads();  // before the next reduction
    }
  }
};
