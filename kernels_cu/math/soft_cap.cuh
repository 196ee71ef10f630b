// cap * tanh(x / cap) with its derivative. A logit of -inf stays masked. Needs the type Acc, and kCoarseCap.
//
// The coarse form lacks tanh's series, so a small logit has the rounding error of one as large as the cap. That is far
// below what a half type has done to it already, and halves the instructions.
#pragma once
#include "core/numerics.cuh"

struct SoftCap {
  Acc cap, inverse;
  Acc bits;  // -2 log2(e) / cap

  // The unit for exponentials and reciprocals is what bounds a capped loss. With kInPairs two logits share a
  // reciprocal, at the price that the last bit of each depends on the other.
  template <bool kInPairs, int N> DEVICE void apply(const Acc (&x)[N], Tanh<Acc> (&z)[N]) const {
    Acc decay[N], mean[N];
#pragma unroll
    for (int i = 0; i < N; ++i) decay[i] = power_of_two(fabs(x[i]) * bits), mean[i] = fma(decay[i], Acc(0.5), Acc(0.5));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (kCoarseCap) {
        const Acc other = kInPairs && N % 2 == 0 ? mean[i ^ 1] : 1, share = reciprocal(mean[i] * other) * other;
        z[i] = {copysign(cap * share - cap, x[i]), decay[i] * share * share};
      } else {
        z[i] = hyperbolic_tangent(x[i] * inverse), z[i].value *= cap;
      }
      z[i].value = x[i] == -infinity<Acc>() ? x[i] : z[i].value;
    }
  }
};
