// Dice, alone or with cross-entropy, as a `Math` for cross-entropy's pixel and tile schedules.
//
// Forward sums, for each class of a group (an image, or the batch), the probability p, the target t
// and their product. Each warp fills its own row of those, which dice_totals.cuh describes. Backward
// is given the loss's slopes by those sums, and takes them through the softmax or the sigmoid.
//
// Needs what cross_entropy.cuh needs, kForward, kSoftmax, kSigmoid (with neither, the input holds
// probabilities), kSquared (sums of p^2 and t^2), kWithEntropy and kUnreduced.
#pragma once
#define OWN_MATH

struct Extra {
  i64 groups;
  i64 positions;   // of a group
  i64 blocks;      // likewise
  double ignored;  // in a mask; NaN if no value is
};

#include "core/sigmoid.cuh"
#include "math/dice_totals.cuh"
#include "math/softmax.cuh"

DEVICE const Slope* slopes_of(const Args& a, int group) {
  return static_cast<const Slope*>(a.more) + i64(group) * a.classes;
}

template <class AnyBunch> DEVICE Slope slope_of(const Args& a, int group, const AnyBunch& bunch, int i) {
  return bunch.has(i) ? slopes_of(a, group)[bunch.class_of(i)] : Slope{};
}

DEVICE Acc upstream_of(const Args& a) { return a.upstream ? *a.upstream : a.assumed; }

// The loss's derivative by a probability.
DEVICE Acc by_probability(const Slope& slope, Acc p, Acc t) {
  return slope.by_predicted * (kSquared ? 2 * p : 1) + slope.by_both * t;
}

template <class AnyBunch> DEVICE Acc target_of(int label, const AnyBunch& bunch, int i) {
  return kSoft ? bunch.y[i] : Acc(bunch.is(i, label));
}

// The softmax. Backward also needs the sum of p * by_probability. Like cross-entropy's own sum, it
// leaves out the label's class, so that nothing cancels at a confident position.
struct Softmax {
  struct Totals : ::Totals { Acc pull; };

  struct Stats {
    ::Stats entropy;
    Acc linear, quadratic;  // in exp(z - max)

    static DEVICE Stats empty() { return {::Stats::empty(), 0, 0}; }

    DEVICE void follow_max(Acc before) {
      const Acc factor = exponential(before - entropy.max);
      linear *= factor, quadratic *= factor * factor;
    }

    template <class AnyBunch> DEVICE void add(const Args& a, const Position& at, const AnyBunch& bunch) {
      const Acc before = entropy.max;
      entropy.add(a, at, bunch);
      if constexpr (kForward) return;
      follow_max(before);
#pragma unroll
      for (int i = 0; i < AnyBunch::kSize; ++i) {
        const Slope slope = slope_of(a, at.group, bunch, i);
        const Acc e = !kSoft && bunch.is(i, at.label) ? 0 : exponential(bunch.x[i] - entropy.max);
        if (kSquared) quadratic += 2 * slope.by_predicted * e * e;
        else linear += slope.by_predicted * e;
        if (kSoft) linear += slope.by_both * bunch.y[i] * e;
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

    DEVICE Totals finish(const Args& a, const Position& at, bool writer, double& loss_sum) const {
      const ::Totals totals = entropy.finish(a, at, kForward && kWithEntropy && writer, loss_sum);
      const Acc share = reciprocal(1 + totals.rest);
      return {totals, (linear + (kSquared ? quadratic * share : 0)) * share};
    }
  };

  struct Gradient {
    ::Gradient entropy;
    int group;
    Acc share, pull, at_label, upstream;

    DEVICE Gradient() {}
    DEVICE Gradient(const Args& a, const Position& at, const Totals& totals)
        : entropy(a, at, totals), group(at.group), share(reciprocal(1 + totals.rest)), pull(totals.pull),
          upstream(upstream_of(a)) {
      // A group whose losses are all dropped may hold NaN.
      if (kUnreduced && !kForward && slopes_of(a, a.extra.groups)[group].by_both != 0) entropy.label = kIgnored;
      if constexpr (kForward || kSoft) return;
      const Focus label = focus_of(totals);
      const Acc own = by_probability(slopes_of(a, group)[larger(at.label, 0)], label.hit, 1);
      at_label = label.hit * (own * label.missed - pull);
      pull += label.hit * own;
    }

    // Replaces x with its gradient or, in forward, x and y with p and t.
    template <class AnyBunch> DEVICE void apply(const Args& a, AnyBunch& bunch) const {
      AnyBunch of_entropy = bunch;
      if constexpr (!kForward && kWithEntropy) entropy.apply<false>(a, of_entropy);
#pragma unroll
      for (int i = 0; i < AnyBunch::kSize; ++i) {
        const Acc p = share * exponential(bunch.x[i] - entropy.max), t = target_of(entropy.label, bunch, i);
        Acc value = p;
        if constexpr (!kForward) {
          value = p * (by_probability(slope_of(a, group, bunch, i), p, kSoft ? t : 0) - pull);
          if (!kSoft && t != 0) value = at_label;
          value = upstream * value + (kWithEntropy ? of_entropy.x[i] : 0);
        }
        bunch.x[i] = entropy.label < 0 ? 0 : value, bunch.y[i] = kSoft && entropy.label < 0 ? 0 : t;
      }
    }
  };
};

// The sigmoid with binary cross-entropy, or no activation. A class's weight is that of its positive examples.
struct Independent {
  using Totals = ::Totals;

  static DEVICE bool counts(const Args& a, int label, Acc t) {
    return label >= 0 && (!kSoft || t != Acc(a.extra.ignored));
  }

  struct Stats {
    Acc loss;

    static DEVICE Stats empty() { return {}; }

    template <class AnyBunch> DEVICE void add(const Args& a, const Position& at, const AnyBunch& bunch) {
#pragma unroll
      for (int i = 0; kForward && kWithEntropy && i < AnyBunch::kSize; ++i) {
        const Acc z = bunch.x[i], t = target_of(at.label, bunch, i);
        const Acc positive = t * class_weight(a, smaller(bunch.class_of(i), a.classes - 1)), negative = 1 - t;
        // Two softplus terms, which share their logarithm. One without weight adds nothing, even if infinite.
        const Acc steep = z < 0 ? positive : negative;
        const Acc term =
            (steep != 0 ? steep * fabs(z) : 0) + (positive + negative) * log_one_plus_fraction(decay_of(z));
        loss += bunch.has(i) && counts(a, at.label, t) ? term : 0;
      }
    }

    DEVICE void merge(const Args&, const Stats& other) { loss += other.loss; }
    template <int kLanes> DEVICE void merge_lanes(const Args&) {
      if constexpr (kForward && kWithEntropy && kLanes > 1) loss = lanes_reduce<kLanes>(loss, Sum());
    }
    DEVICE Totals finish(const Args&, const Position&, bool writer, double& loss_sum) const {
      if (writer) loss_sum += loss;
      return {};
    }
  };

  struct Gradient {
    Position at;
    Acc upstream;

    DEVICE Gradient() {}
    DEVICE Gradient(const Args& a, const Position& at, const Totals&) : at(at), upstream(upstream_of(a)) {}

    template <class AnyBunch> DEVICE void apply(const Args& a, AnyBunch& bunch) const {
#pragma unroll
      for (int i = 0; i < AnyBunch::kSize; ++i) {
        const Acc p = kSigmoid ? sigmoid_of(bunch.x[i]) : bunch.x[i], q = sigmoid_of(negated(bunch.x[i])),
                  t = target_of(at.label, bunch, i);
        const int c = smaller(bunch.class_of(i), a.classes - 1);
        Acc value = p;
        if constexpr (!kForward) {
          const Slope slope = slope_of(a, at.group, bunch, i);
          value = (kSigmoid ? upstream * p * q : upstream) * by_probability(slope, p, t);
          if (kUnreduced && slope.by_predicted == 0 && slope.by_both == 0) value = 0;  // a dropped loss may be NaN
        }
        if constexpr (!kForward && kWithEntropy) value += at.scale * ((1 - t) * p - t * class_weight(a, c) * q);
        bunch.x[i] = counts(a, at.label, t) ? value : 0, bunch.y[i] = counts(a, at.label, t) ? t : 0;
      }
    }
  };
};

DEVICE Acc* row_of_warp(const Args& a, const Range& range) {
  const i64 warp = (range.group * range.blocks + range.block) * (blockDim.x / 32) + threadIdx.x / 32;
  return static_cast<Acc*>(a.more) + warp * row_width(a.classes);
}

struct Math : Choose<kSoftmax, Softmax, Independent> {
  static constexpr bool kTallies = kForward;

  template <int kCount> struct ClassSums {
    Overlap<Acc> of[kCount];

    DEVICE void add(int i, Acc p, Acc t) {
      if constexpr (kForward)
        of[i].both += p * t, of[i].predicted += kSquared ? p * p : p, of[i].actual += kSquared && kSoft ? t * t : t;
    }

    // Of the classes first, first + step, ..., which every kApart-th lane of the warp shares.
    template <int kApart, bool kAgain> DEVICE void hand_in(const Args& a, const Range& range, int first, int step) {
#pragma unroll
      for (int i = 0; kForward && i < kCount; ++i) {
#pragma unroll
        for (int apart = kApart; apart < 32; apart *= 2) of[i].merge(lane_exchange(of[i], apart));
        if (threadIdx.x % 32 < kApart && first + i * step < a.classes) {
          auto& sum = reinterpret_cast<Overlap<Acc>*>(row_of_warp(a, range))[first + i * step];
          if (kAgain) of[i].merge(sum);
          sum = of[i];
        }
        of[i] = {};
      }
    }
  };

  template <class Body> static DEVICE void each_range(const Args& a, Body body) {
    if (gradient_is_ready(a)) return;
    const i64 tasks = a.extra.groups * a.extra.blocks;
    for (i64 nth = blockIdx.x; nth < tasks; nth += gridDim.x) {
      const i64 task = kForward ? nth : tasks - 1 - nth, group = task / a.extra.blocks;  // backward starts in L2
      const Range range = {int(group), group * a.extra.positions, (group + 1) * a.extra.positions,
                           task - group * a.extra.blocks, a.extra.blocks};
      double loss_sum = 0;
      if constexpr (kForward) {
        for (int i = threadIdx.x % 32; i < 3 * a.classes; i += 32) row_of_warp(a, range)[i] = 0;
        __syncwarp();  // the zeros come before the sums
      }
      body(range, loss_sum);
      if constexpr (kForward) {
        const bool is_first = task == 0 && threadIdx.x == 0;
        const Entropy<Acc> entropy = {Acc(lanes_reduce<32>(loss_sum, Sum())), is_first ? a.saved->denominator : 0,
                                      is_first ? a.saved->spoiled : 0};
        if (threadIdx.x % 32 == 0) *reinterpret_cast<Entropy<Acc>*>(row_of_warp(a, range) + 3 * a.classes) = entropy;
      }
    }
  }
};
