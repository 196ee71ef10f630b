// cap * tanh(x / cap) with its derivative. A logit of -inf stays masked. Needs the type Acc, and kCoarseCap.
#pragma once
#include "core/numerics.cuh"

struct SoftCap {
  Acc cap, inverse;
  Acc bits;  // -2 log2(e) / cap

  DEVICE Tanh<Acc> operator()(Acc x) const {
    Tanh<Acc> z;
    if constexpr (kCoarseCap) {
      // Without tanh's series, a small logit has the rounding error of one as large as the cap. That is far below what
      // a half type has done to it already, and halves the instructions.
      const Acc decay = power_of_two(fabs(x) * bits), share = reciprocal(1 + decay), small = decay * share;
      z = {copysign(cap - (2 * cap) * small, x), 4 * small * share};
    } else {
      z = hyperbolic_tangent(x * inverse), z.value *= cap;
    }
    return {x == -infinity<Acc>() ? x : z.value, z.slope};
  }
};
