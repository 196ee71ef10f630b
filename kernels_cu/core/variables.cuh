// How a loss's variables are given. Generated code follows this file, and specialises Variable for each.
#pragma once

enum Kind {
  kAbsent,   // not at all, and counts as 1
  kNumber,   // by value
  kSingle,   // as an array with one value for all positions
  kFlat,     // as an aligned array laid out like the result
  kVectors,  // as an array in which each of the result's runs is contiguous and aligned
  kRuns,     // or only contiguous
  kStrided,  // as any other array
};

// `Grad` is void if it has no gradient. `kOperand` is that gradient's place among the operands.
template <Kind kHow, class T, class Grad, int kOperand> struct Declared {
  static constexpr Kind kKind = kHow;
  static constexpr bool kHasGradient = !kIsSame<Grad, void>;
  static constexpr int kGradientOperand = kOperand;
  using Type = T;
  using GradType = Choose<kHasGradient, Grad, T>;
};
template <int k> struct Variable;
