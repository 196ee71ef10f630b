// The sigmoid and softplus, without overflow or cancellation. Needs the type Acc.
#pragma once
#include "core/numerics.cuh"

// Through the sign bit, so that the compiler can see that x and -x share their decay.
using Bits = Choose<sizeof(Acc) == 8, u64, u32>;
constexpr Bits kSignBit = Bits(1) << (8 * sizeof(Acc) - 1);
DEVICE Acc negated(Acc x) { return bit_cast<Acc>(bit_cast<Bits>(x) ^ kSignBit); }

// exp(-|x|), from which sigmoid and softplus of both x and -x follow without overflow. In double, the
// compiler merges repeated calls only of the library's exponential.
DEVICE Acc decay_of(Acc x) {
  const Acc below = bit_cast<Acc>(bit_cast<Bits>(x) | kSignBit);
  return sizeof(Acc) == 8 ? Acc(exp(below)) : exponential(below);
}
DEVICE Acc sigmoid_of(Acc x) { return (x < 0 ? decay_of(x) : 1) * reciprocal(1 + decay_of(x)); }

DEVICE Acc softplus_of(Acc x) { return maximum(x, Acc(0)) + log_one_plus_fraction(decay_of(x)); }
