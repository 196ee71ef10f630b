// The two ways in which a row's terms become one value. Either starts as all zeros, merges in any
// order, and gives the derivative by a term. Needs the type Acc.
#pragma once
#include "core/numerics.cuh"

struct PlainSum {
  Acc sum;

  struct Derivative {
    Acc factor;
    DEVICE Acc operator()(Acc) const { return factor; }
  };

  static DEVICE PlainSum of(Acc term, Acc) { return {term}; }
  DEVICE void merge(const PlainSum& other) { sum += other.sum; }
  DEVICE Acc value() const { return sum; }
  DEVICE Derivative derivative(Acc factor) const { return {factor}; }
};

// (part / whole)^power, and 1 where they are equal, whatever they and the power are.
DEVICE float share_to_the(float part, float whole, float power) {
  const float logarithm = fast_log2(part * fast_reciprocal(whole));
  return part == whole ? 1 : fast_exp2(power * (logarithm >= 0 ? -1e-30f : logarithm));  // rounding may not make a tie
}
DEVICE double share_to_the(double part, double whole, double power) {
  return part == whole ? 1 : pow(part / whole, power);
}

// A p-norm, relative to its largest term so that no power overflows. For an infinite p, `sum` counts
// the terms that equal the largest, which share the derivative.
struct Norm {
  Acc top, sum, p;

  struct Derivative {
    Acc factor, top, p;
    DEVICE Acc operator()(Acc term) const {
      return term == 0 ? 0 : (term < 0 ? -factor : factor) * share_to_the(fabs(term), top, p - 1);
    }
  };

  static DEVICE Norm of(Acc term, Acc p) { return {fabs(term), 1, p}; }
  DEVICE void merge(const Norm& other) {
    const Norm high = top < other.top ? other : *this, low = top < other.top ? *this : other;
    p = maximum(p, other.p);
    top = high.top, sum = high.sum + low.sum * share_to_the(low.top, high.top, p);
  }
  DEVICE Acc value() const { return top == 0 && sum == sum ? 0 : top * raised(sum, reciprocal(p)) + (sum - sum); }
  DEVICE Derivative derivative(Acc factor) const { return {factor * raised(sum, reciprocal(p) - 1), top, p}; }
};
