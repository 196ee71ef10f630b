// The sigmoid and softplus, without overflow or cancellation. Needs the type Acc.
#pragma once
#include "numerics.cuh"

// Through the sign bit, so that the compiler can see that x and -x share their decay.
using Bits = Choose<sizeof(Acc) == 8, u64, u32>;
constexpr Bits kSignBit = Bits(1) << (8 * sizeof(Acc) - 1);
DEVICE Acc negated(Acc x) { return bit_cast<Acc>(bit_cast<Bits>(x) ^ kSignBit); }

// exp(-|x|), from which sigmoid and softplus of both x and -x follow without overflow.
DEVICE Acc decay_of(Acc x) { return exponential(bit_cast<Acc>(bit_cast<Bits>(x) | kSignBit)); }
DEVICE Acc sigmoid_of(Acc x) { return (x < 0 ? decay_of(x) : 1) * reciprocal(1 + decay_of(x)); }

// log(1 + u) for u from 0 to 1, as 2 atanh(s), in half the instructions of the general function.
DEVICE float log_one_plus_fraction(float u) {
  const float s = u * fast_reciprocal(2 + u), q = s * s;
  return s * (2 + q * (2.f / 3 + q * (2.f / 5 + q * (2.f / 7 + q * (2.f / 9 + q * (2.f / 11 + q * (2.f / 13)))))));
}
DEVICE double log_one_plus_fraction(double u) { return log1p(u); }

DEVICE Acc softplus_of(Acc x) { return maximum(x, Acc(0)) + log_one_plus_fraction(decay_of(x)); }
