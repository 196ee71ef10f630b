// Dice, alone or with cross-entropy.
//
// Forward sums, for each class of a group (an image, or the batch), the probability p, the target t and their product.
// Each warp fills its own row of those, which dice_totals.cuh describes. Backward is given the loss's derivatives by
// those sums, and takes them through the softmax or the sigmoid.
//
// Needs what softmax_head.cuh needs for cross-entropy, kForward, kSoftmax, kSigmoid (with neither, the input holds
// probabilities), kSquared (sums of p^2 and t^2), kWithEntropy and kUnreduced.
#pragma once
#include "math/softmax_head.cuh"
#include "ops/dice_totals.cuh"

struct DiceArgs : SoftmaxOperands {
  i64 groups;
  i64 group_positions, group_blocks;
  double ignored;             // in a mask; NaN if no value is
  Acc* warp_sums;             // forward only
  const BySums* derivatives;  // backward only
};

namespace dice {

using Args = DiceArgs;
using softmax::class_weight, softmax::kSoft, softmax::Position;

DEVICE const BySums* derivatives_of(const Args& a, int group) { return a.derivatives + i64(group) * a.columns; }

template <class F> DEVICE BySums derivative_of(const Args& a, int group, const F& fragment, int i) {
  return fragment.has(i) ? derivatives_of(a, group)[fragment.column(i)] : BySums{};
}

// The loss's derivative by a probability.
DEVICE Acc by_probability(const BySums& by, Acc p, Acc t) {
  return by.by_predicted * (kSquared ? 2 * p : 1) + by.by_both * t;
}

template <class F> DEVICE Acc target_of(int label, const F& fragment, int i) {
  return kSoft ? fragment.value[kArrays - 1][i] : Acc(fragment.is(i, label));
}

// The softmax. Backward also needs the sum of p * by_probability. Like cross-entropy's own sum, it
// leaves out the label's class, so that nothing cancels at a confident position.
struct Softmax {
  struct Totals : SoftmaxTotals { Acc pull; };

  struct Stats {
    softmax::HeadStats entropy;
    Acc linear, quadratic;  // in exp(z - max)

    static DEVICE Stats empty() { return {softmax::HeadStats::empty(), 0, 0}; }

    DEVICE void follow_max(Acc before) {
      const Acc factor = exponential(before - entropy.max);
      linear *= factor, quadratic *= factor * factor;
    }

    template <class F> DEVICE void add(const Args& a, const Position& at, const F& fragment) {
      const Acc before = entropy.max;
      entropy.add(a, at, fragment);
      if constexpr (kForward) return;
      follow_max(before);
#pragma unroll
      for (int i = 0; i < F::kSize; ++i) {
        const BySums by = derivative_of(a, at.group, fragment, i);
        const Acc e = !kSoft && fragment.is(i, at.label) ? 0 : exponential(fragment.value[0][i] - entropy.max);
        if (kSquared) quadratic += 2 * by.by_predicted * e * e;
        else linear += by.by_predicted * e;
        if (kSoft) linear += by.by_both * fragment.value[kArrays - 1][i] * e;
      }
    }

    DEVICE void merge(const Args& a, Stats other) {
      const Acc mine = entropy.max, its = other.entropy.max;
      entropy.merge(a, other.entropy);
      other.entropy = entropy;
      follow_max(mine), other.follow_max(its);
      linear += other.linear, quadratic += other.quadratic;
    }

    template <int kLanes> DEVICE void merge_lanes(const Args& a) {
      const Acc before = entropy.max;
      entropy.merge_lanes<kLanes>(a);
      if constexpr (!kForward && kLanes > 1) {
        follow_max(before);
        linear = lanes_reduce<kLanes>(linear, Sum());
        if (kSquared) quadratic = lanes_reduce<kLanes>(quadratic, Sum());
      }
    }

    DEVICE Totals finish(const Args& a, const Position& at, bool is_writer, ThreadSums& sums) const {
      const SoftmaxTotals totals = entropy.finish(a, at, kForward && kWithEntropy && is_writer, sums);
      const Acc share = reciprocal(1 + totals.rest);
      return {totals, (linear + (kSquared ? quadratic * share : 0)) * share};
    }
  };

  struct Gradient {
    softmax::HeadGradient entropy;
    int group;
    Acc share, pull, at_label, upstream;

    DEVICE Gradient() {}
    DEVICE Gradient(const Args& a, const Position& at, const Totals& totals, bool, ThreadSums& sums)
        : entropy(a, at, totals, false, sums), group(at.group), share(reciprocal(1 + totals.rest)), pull(totals.pull),
          upstream(at.upstream) {
      // A group whose losses are all dropped may hold NaN.
      if (kUnreduced && !kForward && derivatives_of(a, a.groups)[group].by_both != 0) entropy.label = kIgnored;
      if constexpr (kForward || kSoft) return;
      const Probability label = softmax::label_probability(a, totals);
      const Acc own = by_probability(derivatives_of(a, group)[larger(at.label, 0)], label.hit, 1);
      at_label = label.hit * (own * label.missed - pull);
      pull += label.hit * own;
    }

    // In forward it leaves the probabilities, and any targets that count.
    template <bool, class F> DEVICE void apply(const Args& a, F& fragment, ThreadSums& sums) const {
      F of_entropy = fragment;
      if constexpr (!kForward && kWithEntropy) entropy.apply<false>(a, of_entropy, sums);
#pragma unroll
      for (int i = 0; i < F::kSize; ++i) {
        const Acc p = share * exponential(fragment.value[0][i] - entropy.max),
                  t = target_of(entropy.label, fragment, i);
        Acc value = p;
        if constexpr (!kForward) {
          value = p * (by_probability(derivative_of(a, group, fragment, i), p, kSoft ? t : 0) - pull);
          if (!kSoft && t != 0) value = at_label;
          value = upstream * value + (kWithEntropy ? of_entropy.value[0][i] : 0);
        }
        fragment.value[0][i] = entropy.label < 0 ? 0 : value;
        if constexpr (kSoft) fragment.value[kArrays - 1][i] = entropy.label < 0 ? 0 : t;
      }
    }
  };
};

// The sigmoid with binary cross-entropy, or no activation. A class's weight is that of its positive examples.
struct Independent {
  struct Totals {};

  static DEVICE bool counts(const Args& a, int label, Acc t) { return label >= 0 && (!kSoft || t != Acc(a.ignored)); }

  struct Stats {
    Acc loss;

    static DEVICE Stats empty() { return {}; }

    template <class F> DEVICE void add(const Args& a, const Position& at, const F& fragment) {
#pragma unroll
      for (int i = 0; kForward && kWithEntropy && i < F::kSize; ++i) {
        const Acc z = fragment.value[0][i], t = target_of(at.label, fragment, i);
        const Acc positive = t * class_weight(a, smaller(fragment.column(i), a.columns - 1)), negative = 1 - t;
        // Two softplus terms, which share their logarithm. One without weight adds nothing, even if infinite.
        const Acc steep = z < 0 ? positive : negative;
        const Acc term =
            (steep != 0 ? steep * fabs(z) : 0) + (positive + negative) * log_one_plus_fraction(decay_of(z));
        loss += fragment.has(i) && counts(a, at.label, t) ? term : 0;
      }
    }

    DEVICE void merge(const Args&, const Stats& other) { loss += other.loss; }
    template <int kLanes> DEVICE void merge_lanes(const Args&) {
      if constexpr (kForward && kWithEntropy && kLanes > 1) loss = lanes_reduce<kLanes>(loss, Sum());
    }
    DEVICE Totals finish(const Args&, const Position&, bool is_writer, ThreadSums& sums) const {
      if (is_writer) sums.loss += loss;
      return {};
    }
  };

  struct Gradient {
    Position at;

    DEVICE Gradient() {}
    DEVICE Gradient(const Args&, const Position& at, const Totals&, bool, ThreadSums&) : at(at) {}

    template <bool, class F> DEVICE void apply(const Args& a, F& fragment, ThreadSums& sums) const {
#pragma unroll
      for (int i = 0; i < F::kSize; ++i) {
        const Acc p = kSigmoid ? sigmoid_of(fragment.value[0][i]) : fragment.value[0][i],
                  q = sigmoid_of(negated(fragment.value[0][i])), t = target_of(at.label, fragment, i);
        const int c = smaller(fragment.column(i), a.columns - 1);
        Acc value = p;
        if constexpr (!kForward) {
          const BySums by = derivative_of(a, at.group, fragment, i);
          value = (kSigmoid ? at.upstream * p * q : at.upstream) * by_probability(by, p, t);
          if (kUnreduced && by.by_predicted == 0 && by.by_both == 0) value = 0;  // a dropped loss may be NaN
        }
        if constexpr (!kForward && kWithEntropy) value += at.scale * ((1 - t) * p - t * class_weight(a, c) * q);
        fragment.value[0][i] = counts(a, at.label, t) ? value : 0;
        if constexpr (kSoft) fragment.value[kArrays - 1][i] = counts(a, at.label, t) ? t : 0;
      }
    }
  };
};

DEVICE Acc* row_of_warp(const Args& a, const Range& range) {
  const i64 warp = (range.group * range.blocks + range.block) * (blockDim.x / 32) + threadIdx.x / 32;
  return a.warp_sums + warp * row_width(a.columns);
}

}  // namespace dice

struct Dice : softmax::Base {
  using Args = DiceArgs;
  using Activation = Choose<kSoftmax, dice::Softmax, dice::Independent>;
  using Stats = Activation::Stats;
  using Totals = Activation::Totals;
  using Gradient = Activation::Gradient;

  static constexpr bool kSumsColumns = kForward, kSavesTotals = false;
  static DEVICE bool has_totals(const Args&) { return false; }

  template <int kSlots> struct ColumnSums {
    Overlap<Acc> of[kSlots];

    template <class F> DEVICE void add(int slot, const Position& at, const F& fragment, int i) {
      const Acc p = fragment.value[0][i], t = dice::target_of(at.label, fragment, i);
      of[slot].merge({p * t, kSquared ? p * p : p, kSquared && softmax::kSoft ? t * t : t});
    }

    // Of the classes first, first + step, ..., which every kApart-th lane of the warp shares.
    template <int kApart, bool kAdds> DEVICE void flush(const Args& a, const Range& range, int first, int step) {
#pragma unroll
      for (int i = 0; i < kSlots; ++i) {
#pragma unroll
        for (int apart = kApart; apart < 32; apart *= 2) of[i].merge(lane_exchange(of[i], apart));
        if (threadIdx.x % 32 < kApart && first + i * step < a.columns) {
          auto& sum = reinterpret_cast<Overlap<Acc>*>(dice::row_of_warp(a, range))[first + i * step];
          if (kAdds) of[i].merge(sum);
          sum = of[i];
        }
        of[i] = {};
      }
    }
  };

  template <int, bool, class Body> static DEVICE void each_range(const Args& a, Body body) {
    if (gradient_is_ready(a)) return;
    const i64 tasks = a.groups * a.group_blocks;
    for (i64 nth = blockIdx.x; nth < tasks; nth += gridDim.x) {
      const i64 task = kForward ? nth : tasks - 1 - nth, group = task / a.group_blocks;  // backward starts in L2
      const Range range = {int(group), group * a.group_positions, (group + 1) * a.group_positions,
                           task - group * a.group_blocks, a.group_blocks};
      ThreadSums sums = {};
      if constexpr (kForward) {
        for (int i = threadIdx.x % 32; i < 3 * a.columns; i += 32) dice::row_of_warp(a, range)[i] = 0;
        __syncwarp();  // the zeros come before the sums
      }
      body(range, sums);
      if constexpr (kForward) {
        const bool is_first = task == 0 && threadIdx.x == 0;
        const Entropy<Acc> entropy = {Acc(lanes_reduce<32>(sums.loss, Sum())), is_first ? a.header->denominator : 0,
                                      is_first ? a.header->spoiled : 0};
        if (threadIdx.x % 32 == 0)
          *reinterpret_cast<Entropy<Acc>*>(dice::row_of_warp(a, range) + 3 * a.columns) = entropy;
      }
    }
  }
};
