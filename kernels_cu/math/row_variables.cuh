// A formula's variables, as the row schedule asks for them.
//
// The first kReads variables are the arrays, and the others are params. The operands are the
// variables, then the result, then the gradients, which share one layout unless kHardest.
#pragma once
#include "math/formula.cuh"

using Real = Variable<0>::Type;

DEVICE int row_length(const Args& a) { return a.row_length; }
DEVICE i64 column_stride(const Args& a, int operand) { return a.column_stride[operand]; }
DEVICE constexpr int gradient_operand(int k) { return kVariables + 1 + (kHardest && k == kReads - 1); }
DEVICE bool has_totals(const Args&) { return false; }

template <int N, int kCount = kReads> struct Piece : Piece<N, kCount - 1> {
  Vector<typename Variable<kCount - 1>::Type, N> last;

  template <int k> DEVICE auto& vector() { return static_cast<Piece<N, k + 1>*>(this)->last; }
};
template <int N> struct Piece<N, 0> {};

struct Row {
  i64 index;
  bool counts;  // it exists, and backward has not dropped its loss, which may be NaN
  Acc scale;
  Acc params[kVariables];  // after the arrays' places

  DEVICE Row(const Args& a, const Offsets& offsets, bool exists) : index(offsets.of[kVariables]) {
    for_indices<kVariables>([&](auto which) {
      constexpr int k = decltype(which)::k;
      if constexpr (k >= kReads && Variable<k>::kKind == kStrided)
        params[k] = Acc(widen(input_of<k>(a)[offsets.of[k]]));
      else params[k] = constant_of<k>(a);
    });
    const Acc upstream = a.upstream ? widen(a.upstream[index * a.upstream_stride]) : a.assumed;
    scale = upstream * inverse_denominator(a), counts = exists && upstream != 0;
  }

  // By one thread of the row.
  DEVICE void store_loss(const Args& a, Acc loss, double& loss_sum) const {
    if (a.upstream) return;
    if (a.reduced) loss_sum += loss;
    else put(static_cast<Result*>(a.losses) + index, loss);
  }
};
