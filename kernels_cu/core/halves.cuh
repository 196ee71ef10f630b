// What a user's template gets for float16 and bfloat16 arrays: types that convert to and from
// float, so that arithmetic on them is done in float. Nothing here enters the global namespace.
#pragma once

namespace cupy_losses {

#include "core/numerics.cuh"

template <class Bits> struct Half {
  Bits stored;

  Half() = default;
  DEVICE Half(float value) : stored{u16(narrow_pair(Bits{}, value, 0))} {}
  DEVICE operator float() const { return widen(stored); }
  DEVICE Half& operator+=(float other) { return *this = *this + other; }
  DEVICE Half& operator-=(float other) { return *this = *this - other; }
  DEVICE Half& operator*=(float other) { return *this = *this * other; }
  DEVICE Half& operator/=(float other) { return *this = *this / other; }
};

using float16 = Half<f16>;
using bfloat16 = Half<bf16>;

}  // namespace cupy_losses

#undef DEVICE
