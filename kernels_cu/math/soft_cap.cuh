// cap * tanh(x / cap) with its derivative. A logit of -inf stays masked. Needs the type Acc, and kCoarseCap.
//
// The coarse form lacks tanh's series, so a small logit has the rounding error of one as large as the cap. That is far
// below what a half type has done to it already, and halves the instructions.
#pragma once
#include "core/numerics.cuh"

enum CapPrecision {
  kRepeatable,     // equal logits stay equal
  kLastBitVaries,  // two logits share a reciprocal
  kBfloat16,       // enough for a gradient that is rounded to that
};

struct SoftCap {
  Acc cap, inverse;
  Acc bits;  // -2 log2(e) / cap

  DEVICE Tanh<Acc> operator()(Acc x) const {
    Tanh<Acc> z;
    if constexpr (kCoarseCap) {
      const Acc decay = power_of_two(fabs(x) * bits);
      z = from(decay, reciprocal(halfway_to_one(decay))), z.value = copysign(z.value, x);
    } else {
      z = hyperbolic_tangent(x * inverse), z.value *= cap;
    }
    return {x == -infinity<Acc>() ? x : z.value, z.slope};
  }

  // The unit for exponentials and reciprocals is what bounds a capped loss, so the looser precisions spare it.
  template <CapPrecision kPrecision, int N> DEVICE void apply(const Acc (&x)[N], Tanh<Acc> (&z)[N]) const {
    if constexpr (kCoarseCap && kPrecision != kRepeatable && N % 2 == 0) {
      Acc largest = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) largest = maximum(largest, fabs(x[i]));
      if (kPrecision == kBfloat16 && largest <= 2 * cap) {  // so the slope does not cancel
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const Acc t = fast_tanh(x[i] * inverse);
          z[i] = {cap * t, 1 - t * t};
        }
        return;
      }
      if (kPrecision == kLastBitVaries && largest <= 16 * cap) {  // so none is masked, and no product overflows
#pragma unroll
        for (int i = 0; i < N; i += 2) {
          const Acc one = power_of_two(x[i] * bits), other = power_of_two(x[i + 1] * bits);
          const Acc both = reciprocal(halfway_to_one(one) * halfway_to_one(other));
          z[i] = from(one, both * halfway_to_one(other)), z[i + 1] = from(other, both * halfway_to_one(one));
        }
        return;
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) z[i] = (*this)(x[i]);
  }

  static DEVICE Acc halfway_to_one(Acc x) { return fma(x, Acc(0.5), Acc(0.5)); }

  // With decay = exp(-2 x / cap), and share = 2 / (1 + decay).
  DEVICE Tanh<Acc> from(Acc decay, Acc share) const { return {cap * share - cap, decay * share * share}; }
};
