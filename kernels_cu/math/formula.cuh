// What pointwise and rowwise formulas share. Generated code follows this file. It specialises
// Variable for each of the formula's inputs and params, and defines the formula on dual numbers.
//
// Needs the types Acc and Result, kVariables and kOperands.
#pragma once
#include "core/positions.cuh"
#include "core/vector.cuh"
#include "math/dual.cuh"
#include "traversal/one_pass.cuh"
#include "traversal/total.cuh"

using formula::real;

// How a variable is given.
enum Kind {
  kAbsent,   // not at all, and counts as 1
  kNumber,   // by value
  kSingle,   // as an array with one value for all positions
  kFlat,     // as an aligned array laid out like the result
  kPacks,    // as an array in which each of the result's runs is contiguous and aligned
  kRuns,     // or only contiguous
  kStrided,  // as any other array
};

// `Grad` is Acc where the variable is broadcast, and its gradient is summed afterwards.
template <Kind kHow, class T, class Grad, bool kDifferentiable> struct Declared {
  static constexpr Kind kKind = kHow;
  static constexpr bool kHasGradient = kDifferentiable;
  using Type = T;
  using GradType = Grad;
};
template <int k> struct Variable;

struct Args {
  Positions positions;
  i64 column_stride[kOperands];  // of rows
  Axis candidates;               // of rows, where the hardest of several counts
  double inverse;                // of the denominator
  int row_length;
  int reduced;
  int on_chip;
  u64 variables[kVariables];  // addresses, or the bits of a double
  u64 gradients[kVariables];  // 0 if not wanted
  Acc assumed;
  const Acc* denominator;  // replaces `inverse`, unless it is null or, for the loss, 0
  void* losses;            // forward only: a double for each block, or a Result for each position
  Acc* total;              // forward only: the reduced loss, if this kernel is to finish it
  const Result* upstream;  // backward only
  i64 upstream_stride;
  double* hint;
};

template <int k> DEVICE auto input_of(const Args& a) {
  return reinterpret_cast<const typename Variable<k>::Type*>(a.variables[k]);
}
template <int k> DEVICE auto gradient_of(const Args& a) {
  return reinterpret_cast<typename Variable<k>::GradType*>(Variable<k>::kHasGradient ? a.gradients[k] : 0);
}

// The value of a variable that is the same everywhere, and otherwise 0.
template <int k> DEVICE Acc constant_of(const Args& a) {
  if constexpr (Variable<k>::kKind == kSingle) return Acc(widen(*input_of<k>(a)));
  else if constexpr (Variable<k>::kKind == kNumber) return Acc(bit_cast<double>(a.variables[k]));
  else return Variable<k>::kKind == kAbsent;
}

DEVICE bool wants_gradient(const Args& a) {
  u64 any = 0;
#pragma unroll
  for (const u64 address : a.gradients) any |= address;
  return any != 0;
}

DEVICE Acc inverse_denominator(const Args& a) { return a.denominator ? 1 / *a.denominator : Acc(a.inverse); }
DEVICE double mean_of(const Args& a, double sum) {
  return a.denominator && *a.denominator != 0 ? sum / *a.denominator : sum * a.inverse;
}

// Values as dual numbers that change along the one numbered `along`, or along none.
template <int N> struct Duals {
  real of[N];

  DEVICE Duals(const Acc (&values)[N], int along = -1) {
#pragma unroll
    for (int k = 0; k < N; ++k) of[k] = real(values[k], k == along);
  }
};
