// The softmax of a row: a transform of the logits, the sums that a loss needs of them, and the way back from the
// loss's derivatives to the logits. softmax_head.cuh puts a formula between the two.
//
// The transform is a soft cap (kCapped), and then a temperature (kTempered). The sum of exp(z - max) is kept as
// 1 + rest, so that a confident position keeps the digits of its tiny loss and gradient. For that the label's class
// stays out of the running sum or, where that would not do, the classes at the maximum.
//
// These flags say which statistics a loss takes, and no others are summed:
//   kLogProb, kLogit   of the label
//   kLogSumExp, kEntropy, kMeanLogit
//   kOthers            the logsumexp of the classes other than the label's
//   kSpread            -sum of m[c] * log p[c], with m[c] = weight[c] * (target_share * target[c] + uniform_share)
//   kArgmax            the first class at the maximum
// The first array holds the logits, and a second any target. Needs those flags, kLabelled, and what labels.cuh and
// contract.cuh need.
#pragma once
#include "core/contract.cuh"
#include "math/labels.cuh"
#include "math/probability.cuh"
#include "math/soft_cap.cuh"

namespace softmax {

constexpr bool kSoft = kArrays == 2;  // there is a target for each class
constexpr bool kPicksLabel = kLogProb || kLogit || kOthers;
constexpr bool kHasMasses = kSpread || kMeanLogit;  // the mean puts equal masses on the classes
constexpr bool kCountsTop = !kPicksLabel || kEntropy || kArgmax;
constexpr int kNoClass = 0x7fffffff;
constexpr Acc kFarBelow = -1000;  // has the exponential of -inf, and gives no NaN in a product with that

}  // namespace softmax

// All that the gradient needs to know of a position. Forward saves it for long rows. Differences of logits are after
// the temperature, and the logits themselves before it.
struct SoftmaxTotals {
  Acc max, rest;
  Acc picked;     // the label's logit
  Acc mass, gap;  // the sums of mass and of mass * (max - z)
  Acc mean_gap;   // the sum of p * (max - z)
  Acc others_max, others_sum;
  i64 argmax;
};

struct SoftmaxOperands : Operands {
  const Checked* labels;
  const Weight* weight;
  i64 weight_stride;
  Header* header;
  SoftmaxTotals* totals;  // of each position, or null
  SoftCap cap;
  Acc sharpness;  // 1 / temperature
  Acc target_share, uniform_share;
  Acc ignored_loss;
};

namespace softmax {

using Args = SoftmaxOperands;
using Totals = SoftmaxTotals;

template <CapPrecision kPrecision, int N> struct Capped {
  Tanh<Acc> of[N];

  DEVICE Capped(const Args& a, const Acc (&x)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) of[i] = {x[i], 1};
    if constexpr (kCapped) a.cap.apply<kPrecision>(x, of);
  }
};

// A temperature divides the differences of logits, which unlike the logits hold no huge offset.
DEVICE Acc tempered(const Args& a, Acc difference) { return kTempered ? difference * a.sharpness : difference; }

DEVICE Acc class_weight(const Args& a, int c) { return kWeighted ? Acc(widen(a.weight[c * a.weight_stride])) : 1; }

struct Masses {
  Acc uniform;

  DEVICE Acc of(const Args& a, int c, Acc target = 0) const {
    return class_weight(a, c) * (kSoft ? a.target_share * target + uniform : uniform);
  }
};

struct Given : ::Given {
  int label;  // a class (0 without labels), kIgnored or kBad
  Header header;

  DEVICE Given() {}
  DEVICE Given(const Args& a, const Offsets& offsets) : ::Given(a, offsets), header(*a.header) {
    label = kLabelled ? int(a.labels[index]) : a.columns > 0 ? 0 : kIgnored;
  }
};

struct Position : Given {
  int group;
  Acc scale;  // d(result) / d(this position's loss), times the upstream gradient
  Masses masses;

  DEVICE Position() {}
  DEVICE Position(const Args& a, const Given& given, bool exists, int group)
      : Given(given), group(group), scale(upstream * header.inverse), masses{a.uniform_share} {
    if (header.spoiled != 0) label = kBad;
    if (!exists || upstream == 0) label = kIgnored;  // a loss that is dropped may be NaN
  }

  DEVICE bool kept() const { return label >= 0; }
};

// Sums over some classes of a position, relative to a maximum kept beside them.
struct LabelLogit { Acc picked; };  // or 0
struct TopCount { Acc top; };       // of the classes at the maximum
struct MassSums { Acc mass, gap; };
struct Moment { Acc moment; };  // the sum of exp(z - max) * (max - z)
struct Sums : If<kPicksLabel, LabelLogit>, If<kCountsTop, TopCount>, If<kHasMasses, MassSums>, If<kEntropy, Moment> {
  Acc others;  // the sum of exp(z - max) over the classes that are not set apart
};
struct Argmax { Choose<sizeof(Acc) == 8, i64, int> argmax; };

// Statistics of some classes of a position. Those of disjoint classes merge. With kOthers they lack the label's class
// altogether, so that the others keep their digits however far it leads.
template <class S, class First> struct StatsOf : First {
  Acc max;  // never -inf, so that a masked class gives exp(-inf) and not exp(NaN)
  S sums;

  static DEVICE StatsOf empty() {
    StatsOf stats = {};
    stats.max = lowest<Acc>();
    if constexpr (kArgmax) stats.argmax = kNoClass;
    return stats;
  }

  // `top` is at least `max`.
  DEVICE void raise_max(const Args& a, Acc top) {
    const Acc below = tempered(a, max - top), factor = exponential(below);
    if constexpr (kArgmax) this->argmax = top > max ? kNoClass : this->argmax;
    if constexpr (kCountsTop) {
      if (top > max) sums.others += sums.top, sums.top = 0;
    }
    if constexpr (kEntropy) sums.moment = (sums.moment - sums.others * maximum(below, kFarBelow)) * factor;
    if constexpr (kHasMasses) sums.gap += sums.mass != 0 ? sums.mass * (top - max) : 0;
    sums.others *= factor, max = top;
  }

  DEVICE void add_mass(S& to, Acc z, Acc mass) const {
    to.mass += mass;
    if (mass != 0) to.gap += mass * (max - z);  // no mass on a masked class adds nothing
  }

  DEVICE void count(const Args& a, S& to, Acc z) const {
    const Acc below = tempered(a, z - max), e = exponential(below);
    if (z == max) to.top += 1;
    else to.others += e;
    if constexpr (kEntropy) to.moment -= e * maximum(below, kFarBelow);
  }

  template <class F> DEVICE void add(const Args& a, const Position& at, const F& fragment) {
    constexpr int N = F::kSize;
    const Capped<kCountsTop ? kRepeatable : kLastBitVaries, N> capped(a, fragment.value[0]);
    Acc z[N], top = max;
#pragma unroll
    for (int i = 0; i < N; ++i) z[i] = capped.of[i].value;
    const auto pick = [&](bool masks) {
      fragment.find(at.label, [&](int i, bool found) {
        const Acc own = z[i];
        if constexpr (kPicksLabel) sums.picked = found ? own : sums.picked;
        z[i] = masks && found ? -infinity<Acc>() : own;
      });
    };
    if constexpr (kOthers) pick(true);
#pragma unroll
    for (int i = 0; i < N; ++i) top = maximum(top, z[i]);
    raise_max(a, top);

    S more = negative_zeros<Acc, S>();
    if constexpr (kHasMasses) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const bool counts = fragment.has(i) && !(kOthers && fragment.is(i, at.label));
        add_mass(more, z[i], counts ? at.masses.of(a, fragment.column(i), fragment.value[kArrays - 1][i]) : 0);
      }
    }
    // The label's class leaves the sum. Masking z needs fewer registers; skipping its exponential lets the gradient
    // reuse them all, where a thread holds all of a position at once.
    constexpr bool kSkips = !kCountsTop && !kOthers && !F::kIsOneOfMany;
    if constexpr (kPicksLabel && !kOthers && !kSkips) pick(!kCountsTop);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (kCountsTop) {
        count(a, more, z[i]);
      } else {
        // Read inside the branch, z[i] would become z[label], and move to local memory.
        const Acc own = z[i], e = exponential(tempered(a, own - max));
        if (kSkips && fragment.is(i, at.label)) sums.picked += own;
        else more.others += e;
      }
    }
    sums = add_fields<Acc>(sums, more);
    if constexpr (kArgmax) {
      int first = kNoClass;
#pragma unroll
      for (int i = N - 1; i >= 0; --i) first = z[i] == max ? fragment.column(i) : first;
      this->argmax = smaller(int(this->argmax), first);
    }
  }

  DEVICE void merge(const Args& a, StatsOf other) {
    raise_max(a, maximum(max, other.max));
    other.raise_max(a, max);
    sums = add_fields<Acc>(sums, other.sums);
    if constexpr (kArgmax) this->argmax = smaller(this->argmax, other.argmax);
  }

  template <int kLanes> DEVICE void merge_lanes(const Args& a) {
    if constexpr (kLanes > 1) {
      raise_max(a, lanes_reduce<kLanes>(max, [](Acc p, Acc q) { return maximum(p, q); }));
      sums = lanes_reduce<kLanes>(sums, [](const S& p, const S& q) { return add_fields<Acc>(p, q); });
      if constexpr (kArgmax)
        this->argmax = lanes_reduce<kLanes>(this->argmax, [](auto p, auto q) { return smaller(p, q); });
    }
  }

  // With all classes merged.
  DEVICE Totals totals(const Args& a, const Position& at) const {
    Totals totals = {};
    StatsOf all = *this;
    if constexpr (kPicksLabel) totals.picked = sums.picked;
    if constexpr (kOthers) {
      totals.others_max = max, totals.others_sum = sums.others;
      all.raise_max(a, maximum(max, sums.picked));
      if constexpr (kHasMasses) all.add_mass(all.sums, sums.picked, at.kept() ? at.masses.of(a, at.label) : 0);
      if constexpr (kCountsTop) totals.others_sum += sums.top, all.count(a, all.sums, sums.picked);
    }
    Acc apart = exponential(tempered(a, totals.picked - all.max));
    if constexpr (kCountsTop) apart = all.sums.top;
    // max - max turns a logit of +inf into NaN, as in torch.
    totals.max = all.max, totals.rest = all.sums.others + (apart - 1) + (all.max - all.max);
    if constexpr (kHasMasses) totals.mass = all.sums.mass, totals.gap = tempered(a, all.sums.gap);
    if constexpr (kEntropy) totals.mean_gap = all.sums.moment * reciprocal(1 + totals.rest);
    if constexpr (kArgmax) totals.argmax = this->argmax;
    return totals;
  }
};
using Stats = StatsOf<Sums, If<kArgmax, Argmax>>;

DEVICE Probability label_probability(const Args& a, const Totals& totals) {
  return Probability(tempered(a, totals.picked - totals.max), totals.rest);
}

// A position's loss, differentiated by each statistic.
struct Derivatives { Acc log_prob, logit, logsumexp, others, entropy, mean_logit, spread; };

// sum + factor * derivative, which costs nothing where the compiler knows that to be 0.
DEVICE Acc plus(Acc sum, Acc factor, Acc derivative) { return derivative == 0 ? sum : sum + factor * derivative; }

// The gradient of one position, class by class: exp(below) * (per_exp + per_below * below) + per_mass * mass, where
// below is z - max after the temperature.
struct Gradient {
  int label;
  u32 compared;  // the bits of the label that count: all, or none at an ignored position
  Acc max, per_exp, per_below, per_mass;
  Acc at_label;  // the whole gradient of the label's class
  Masses masses;
  Acc mass, rest, log_sum, per_top, per_top_mass, per_target;  // for a target

  DEVICE Gradient() {}
  DEVICE Gradient(const Args& a, const Position& at, const Totals& totals, const Derivatives& by)
      : label(at.label), max(kOthers ? totals.others_max : totals.max), masses(at.masses), mass(totals.mass),
        rest(totals.rest) {
    const Acc scale = tempered(a, at.scale), top_scale = scale * reciprocal(1 + rest);
    const Acc lead = kOthers ? maximum(tempered(a, max - totals.max), kFarBelow) : 0,
              shift = kOthers ? exponential(lead) : 1;
    const Acc pull =
        plus(plus(plus(-by.log_prob, 1, by.logsumexp), mass, by.spread), -(lead + totals.mean_gap), by.entropy);
    per_exp =
        plus(top_scale * shift * pull, totals.others_sum == 0 ? 0 : scale * reciprocal(totals.others_sum), by.others);
    per_below = -top_scale * shift * by.entropy;
    per_mass = scale * (by.mean_logit - by.spread);
    log_sum = log_one_plus(rest), per_top = top_scale * by.logsumexp, per_top_mass = top_scale * by.spread;
    per_target = at.scale * by.spread * a.target_share;

    // Each term is arranged so that nothing cancels as the label's probability nears 1.
    const Probability p = label_probability(a, totals);
    const Acc own = kHasMasses && at.kept() ? masses.of(a, label) : 0;
    Acc sum = plus(by.log_prob * p.missed, p.hit, by.logsumexp);
    if constexpr (kLogit)
      sum = p.hit < Acc(0.5) ? sum + by.logit : (by.log_prob - by.logsumexp) * p.missed + (by.logit + by.logsumexp);
    sum = plus(plus(sum, (mass - own) * p.hit - own * p.missed, by.spread), own, by.mean_logit);
    sum = plus(sum, -p.hit * (maximum(p.below, kFarBelow) + totals.mean_gap), by.entropy);
    compared = at.kept() ? ~0u : 0, at_label = at.kept() ? scale * sum : 0;
    keep_packed(compared);
  }

  // Those of an ignored position are 0 whatever it holds.
  template <bool kMayBeIgnored, class F> DEVICE void apply(const Args& a, F& fragment, ThreadSums&) const {
    constexpr int N = F::kSize;
    Acc(&x)[N] = fragment.value[0], (&y)[N] = fragment.value[kArrays - 1];
    constexpr bool kIsBfloat16 = kIsSame<Variable<0>::GradType, bf16>;
    const Capped<kSoft ? kRepeatable : kIsBfloat16 ? kBfloat16 : kLastBitVaries, N> capped(a, x);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Tanh<Acc> z = capped.of[i];
      const Acc below = tempered(a, z.value - max), target = y[i];
      x[i] = (kEntropy ? per_exp + per_below * maximum(below, kFarBelow) : per_exp) * exponential(below);
      if (!kHasMasses || !fragment.has(i)) continue;
      const Acc own = masses.of(a, fragment.column(i), target);
      x[i] += per_mass * own;
      if constexpr (kSoft) {
        if (z.value == max) x[i] = plus(per_top_mass * (mass - own - own * rest), 1, kLogSumExp ? per_top : 0);
        const Acc weight = class_weight(a, fragment.column(i));
        y[i] =
            weight * a.target_share != 0 && !(kMayBeIgnored && label < 0) ? per_target * weight * (log_sum - below) : 0;
      }
    }
    if constexpr (kMayBeIgnored && kPicksLabel && !kCapped) {
      // One test serves both: every class of an ignored position passes for its label.
#pragma unroll
      for (int i = 0; i < N; ++i) x[i] = fragment.is(i, label, compared) ? at_label : x[i];
    } else {
      if constexpr (kPicksLabel) fragment.find(label, [&](int i, bool found) { x[i] = found ? at_label : x[i]; });
#pragma unroll
      for (int i = 0; i < N; ++i) x[i] = kMayBeIgnored && label < 0 ? 0 : x[i] * capped.of[i].slope;
    }
  }
};

// What every Math on the softmax has.
struct Base : MathDefaults {
  using Given = softmax::Given;
  using Position = softmax::Position;
  using Totals = softmax::Totals;

  static DEVICE Acc padding(int k) { return k == 0 ? -infinity<Acc>() : 0; }
  static constexpr bool kClearsIgnored = true, kSavesTotals = true;
  static DEVICE bool has_totals(const Args& a) { return a.upstream && a.totals; }
  static DEVICE Totals saved_totals(const Args& a, const Position& at) { return a.totals[at.index]; }
};

}  // namespace softmax
