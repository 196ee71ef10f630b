// Scales each row to a given length. The rows are written where a loss's gradient would be.
//
// The variables are the array and that length. Needs what contract.cuh needs.
#pragma once
#include "core/contract.cuh"
#include "math/ranking.cuh"

struct UnitRowsArgs : Operands { double least_length; };

struct UnitRows : MathDefaults {
  using Args = UnitRowsArgs;
  using Position = PlainPosition;
  using Totals = Acc;

  struct Stats {
    Acc squares;

    static DEVICE Stats empty() { return {}; }
    template <class F> DEVICE void add(const Args&, const Position&, const F& fragment) {
      Acc more = 0;
#pragma unroll
      for (const Acc x : fragment.value[0]) more += x * x;
      squares += more;
    }
    DEVICE void merge(const Args&, const Stats& other) { squares += other.squares; }
    template <int kLanes> DEVICE void merge_lanes(const Args& a) { merge_over_lanes<kLanes>(a, *this); }
    DEVICE Totals finish(const Args&, const Position&, bool, ThreadSums&) const { return squares; }
  };

  struct Gradient {
    Acc factor;

    DEVICE Gradient() {}
    DEVICE Gradient(const Args& a, const Position& at, Acc squares, bool, ThreadSums&)
        : factor(at.variables[1] * formula::InverseLength(squares, a.least_length).value) {}
    template <bool, class F> DEVICE void apply(const Args&, F& fragment, ThreadSums&) const {
#pragma unroll
      for (Acc& x : fragment.value[0]) x *= factor;
    }
  };
};
