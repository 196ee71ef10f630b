// The focal loss with a target for each class:
//
//   loss = sum over c of weight[c] * target[c] * term(c),  term = -(1 - p)^gamma * log p
//
// A term needs the softmax's totals, and so a second sum over the row, which by then is on the chip. As in softmax.cuh,
// the classes at the maximum stay out of the sums, so that a confident row keeps its digits.
//
// The variables are the logits, the target and, if kArrays is 3, the classes' weights. Then come gamma and whether the
// check has found a bad target. Needs what contract.cuh needs.
#pragma once
#include "core/contract.cuh"
#include "math/probability.cuh"

struct SoftFocalArgs : Operands {};

struct SoftFocal : MathDefaults {
  using Args = SoftFocalArgs;
  enum { kGamma = kArrays, kSpoiled };
  static constexpr bool kSumsTwice = true;
  static DEVICE Acc padding(int k) { return k == 0 ? -infinity<Acc>() : 0; }

  struct Totals {
    Acc max, rest;  // the exponentials add up to 1 + rest
    Parts pull;     // how much the loss falls as each class's log p rises
  };

  struct Position : PlainPosition {
    using PlainPosition::PlainPosition;
    DEVICE bool kept() const { return counts && variables[kSpoiled] == 0; }
  };

  // One class of a fragment.
  struct Class {
    Probability p;
    bool is_top;
    Acc weight, mass, gamma;

    template <class F>
    DEVICE Class(const Position& at, const Totals& totals, const F& fragment, int i)
        : p(fragment.value[0][i] - totals.max, totals.rest), is_top(fragment.value[0][i] == totals.max),
          weight(kArrays == 3 ? fragment.value[kArrays - 1][i] : 1), mass(weight * fragment.value[1][i]),
          gamma(at.variables[kGamma]) {}

    DEVICE Acc term() const { return raised(p.missed, gamma) * p.surprise; }

    // The term's gradient over cross-entropy's. As `missed` nears 0, so does `surprise`.
    DEVICE Acc pull() const {
      const Acc ratio = p.hit == 0 ? 0 : p.missed < Acc(1e-30) ? 1 : p.hit * p.surprise * reciprocal(p.missed);
      return raised(p.missed, gamma) * (1 + gamma * ratio);
    }
  };

  struct Stats {
    Acc max;  // never -inf
    Parts sum;

    static DEVICE Stats empty() { return {lowest<Acc>()}; }

    DEVICE void raise_max(Acc top) {
      if (top > max) sum = {0, (sum.others + sum.top) * exponential(max - top)}, max = top;
    }
    template <class F> DEVICE void add(const Args&, const Position&, const F& fragment) {
      Acc top = max;
#pragma unroll
      for (const Acc z : fragment.value[0]) top = maximum(top, z);
      raise_max(top);
#pragma unroll
      for (const Acc z : fragment.value[0]) sum.add(z == top, exponential(z - top));
    }
    DEVICE void merge(const Args&, Stats other) { raise_max(other.max), other.raise_max(max), sum.add(other.sum); }
    template <int kLanes> DEVICE void merge_lanes(const Args& a) { merge_over_lanes<kLanes>(a, *this); }

    // A row that is all -inf, or has +inf, gives NaN.
    DEVICE Totals finish(const Args&, const Position&, bool, ThreadSums&) const {
      return {max, sum.top == 0 ? not_a_number<Acc>() : sum.others + (sum.top - 1) + (max - max)};
    }
  };

  struct SecondSums {
    Acc loss;
    Parts pull;

    static DEVICE SecondSums empty() { return {}; }

    template <class F> DEVICE void add(const Args&, const Position& at, const Totals& totals, const F& fragment) {
#pragma unroll
      for (int i = 0; i < F::kSize; ++i) {
        const Class each(at, totals, fragment, i);
        if (each.mass == 0) continue;  // adds nothing, even if it is masked
        loss += each.mass * each.term();
        pull.add(each.is_top, each.mass * each.pull());
      }
    }
    DEVICE void merge(const Args&, const SecondSums& other) { loss += other.loss, pull.add(other.pull); }
    template <int kLanes> DEVICE void merge_lanes(const Args& a) { merge_over_lanes<kLanes>(a, *this); }

    DEVICE void finish(const Args& a, const Position& at, Totals& totals, bool is_writer, ThreadSums& sums) const {
      totals.pull = pull;
      if (is_writer && !a.upstream) sums.add_loss(a, at.index, at.kept() ? loss : not_a_number<Acc>());
    }
  };

  struct Gradient {
    Position at;
    Totals totals;

    DEVICE Gradient() {}
    DEVICE Gradient(const Args&, const Position& at, const Totals& totals, bool, ThreadSums&)
        : at(at), totals(totals) {}

    template <bool, class F> DEVICE void apply(const Args&, F& fragment, ThreadSums&) const {
      const Parts& all = totals.pull;
#pragma unroll
      for (int i = 0; i < F::kSize; ++i) {
        const Class each(at, totals, fragment, i);
        const Acc own = each.mass == 0 ? 0 : each.mass * each.pull();
        // p * (all pull) - own, rearranged so that nothing cancels as p nears 1.
        const Acc foreign = each.is_top ? all.others + (all.top - own) : all.top + (all.others - own);
        fragment.value[0][i] = at.scale * (each.p.hit * foreign - each.p.missed * own);
        fragment.value[1][i] = each.weight == 0 ? 0 : at.scale * each.weight * each.term();
      }
    }
  };
};
