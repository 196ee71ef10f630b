// Functions for the formulas of the ranking losses, on dual numbers.
#pragma once
#include "math/dual.cuh"

namespace formula {

// max(x, 0), which passes the derivative at 0 as torch's clamp does.
DEVICE real hinge(real x) { return x < 0 ? real() : x; }

// A vector's length from its sum of squares. At 0 it has no slope.
DEVICE real length(real squares) { return squares == 0 ? real() : sqrt(squares); }

// 1 / max(length, eps), with the derivative of an unclamped length, as in torch's cosine_similarity.
// It is 0 for a zero vector, and NaN where the squares have overflowed.
struct InverseLength {
  Acc value, relative_change;

  DEVICE InverseLength(real squares, real eps) {
    const Acc inverse = squares.value == 0 ? 0 : ::rsqrt(squares.value) + (squares.value - squares.value);
    value = inverse * eps.value > 1 ? reciprocal(eps.value) : inverse;
    relative_change = chain(Acc(-0.5) * value * inverse, squares.change);
  }
};

// The component of a vector along another, from their product and the other's sum of squares.
DEVICE real component(real product, real squares, real eps) {
  const InverseLength inverse(squares, eps);
  const Acc value = product.value * inverse.value;
  return {value, chain(inverse.value, product.change) + chain(value, inverse.relative_change)};
}

// Rounding may not take the value past 1, and keeping it there does not stop the derivative.
DEVICE real cosine(real ab, real aa, real bb, real eps) {
  const real result = component(component(ab, aa, eps), bb, eps);
  return {clamp(result, -1, 1).value, result.change};
}

}  // namespace formula
