// A loss that is a formula of sums along each row.
//
// Needs kSums, kNorms (each "sum" is a p-norm, with p the last variable), what contract.cuh needs, and definitions of
// terms_of and value_of.
#pragma once
#include "core/contract.cuh"
#include "math/dual.cuh"
#include "math/row_sums.cuh"

DEVICE void terms_of(const real* variables, real* terms);
DEVICE real value_of(const real* sums, const real* variables);

struct RowwiseArgs : Operands {
  Axis<kOperands> candidates;  // for hardest.cuh
};

struct Rowwise : MathDefaults {
  using Args = RowwiseArgs;
  using Position = PlainPosition;
  using RowSum = Choose<kNorms, Norm, PlainSum>;
  struct Totals { RowSum of[kSums]; };

  // The terms of the sums at one element, changing along one variable or along none.
  struct Terms {
    real of[kSums];

    template <class F> DEVICE Terms(const Position& at, const F& fragment, int i, int along = -1) {
      Duals variables(at.variables, along);
      for_indices<kArrays>([&](auto k) { variables.of[k].value = fragment.value[k][i]; });
      terms_of(variables.of, of);
    }
  };

  static DEVICE real value(const Position& at, const Totals& totals, int along_sum, int along_variable = -1) {
    real sums[kSums];
#pragma unroll
    for (int s = 0; s < kSums; ++s) sums[s] = real(totals.of[s].value(), s == along_sum);
    return value_of(sums, Duals(at.variables, along_variable).of);
  }
  static DEVICE Acc loss(const Position& at, const Totals& totals) { return value(at, totals, -1).value; }

  struct Stats : Totals {
    static DEVICE Stats empty() { return {}; }

    template <class F> DEVICE void add(const Args& a, const Position& at, const F& fragment) {
      Stats more = {};
#pragma unroll
      for (int i = 0; i < F::kSize; ++i) {
        if (!fragment.has(i)) break;
        const Terms terms(at, fragment, i);
#pragma unroll
        for (int s = 0; s < kSums; ++s) more.of[s].merge(RowSum::of(terms.of[s].value, at.variables[kVariables - 1]));
      }
      merge(a, more);
    }

    DEVICE void merge(const Args&, const Stats& other) {
#pragma unroll
      for (int s = 0; s < kSums; ++s) of[s].merge(other.of[s]);
    }
    template <int kLanes> DEVICE void merge_lanes(const Args& a) { merge_over_lanes<kLanes>(a, *this); }

    DEVICE Totals finish(const Args& a, const Position& at, bool is_writer, ThreadSums& sums) const {
      if (is_writer && !a.upstream) sums.add_loss(a, at.index, loss(at, *this));
      return *this;
    }
  };

  struct Gradient {
    Position at;
    RowSum::Derivative by_term[kSums];

    DEVICE Gradient() {}
    DEVICE Gradient(const Args&, const Position& at, const Totals& totals, bool is_writer, ThreadSums& sums) : at(at) {
#pragma unroll
      for (int s = 0; s < kSums; ++s) by_term[s] = totals.of[s].derivative(at.scale * value(at, totals, s).change);
      for_indices<kVariables>([&](auto k) {
        if (kIsLearnt<k> && is_writer && at.kept()) sums.gradient[k] += at.scale * value(at, totals, -1, k).change;
      });
    }

    // Adds the loss's derivative by a variable, through the terms of one element.
    template <class F> DEVICE void add_to(Acc& sum, const F& fragment, int i, int variable) const {
      const Terms terms(at, fragment, i, variable);
#pragma unroll
      for (int s = 0; s < kSums; ++s) {
        const Acc more = sum + by_term[s](terms.of[s].value) * terms.of[s].change;
        sum = terms.of[s].change == 0 ? sum : more;  // as in `chain`
      }
    }

    template <bool, class F> DEVICE void apply(const Args& a, F& fragment, ThreadSums& sums) const {
      const F given = fragment;
      for_indices<kVariables>([&](auto k) {
        Acc learnt = 0;
        if constexpr (k < kArrays) {
          for (Acc& each : fragment.value[k]) each = 0;
          if (!is_wanted<k>(a)) return;
        }
#pragma unroll
        for (int i = 0; i < F::kSize; ++i) {
          if constexpr (k < kArrays) add_to(fragment.value[k][i], given, i, k);
          else if (kIsLearnt<k> && given.has(i)) add_to(learnt, given, i, k);
        }
        if (kIsLearnt<k>) sums.gradient[k] += learnt;
      });
    }
  };
};
