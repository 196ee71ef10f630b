// The mathematics of cross-entropy, shared by its three schedules.
//
// A position has logits z (after the soft cap) and puts a mass a[c] on each class:
//   labels:         a[c] = weight[c] * ((1 - smoothing) * (c == label) + smoothing / classes)
//   probabilities:  a[c] = weight[c] * ((1 - smoothing) * target[c]    + smoothing / classes)
//   loss = sum a[c] * (logsumexp - z[c]) + z_loss * logsumexp^2
// With kFocal, labels alone, that is multiplied by (1 - the label's probability)^gamma.
//
// The sum of exp(z - max) is kept as 1 + rest, so that a confident position keeps the digits of its
// tiny loss and gradient. For that, the label's class stays out of the running sum; with
// probabilities, the classes at the maximum do.
//
// Needs what labels.cuh needs, the types Real and Target, and the flags kSoft (the target holds
// probabilities), kSmoothed, kCapped, kZLoss, kFocal, kSelects (an ignored position's loss is -1, for
// selection.cu), kTempered (the logits are divided by a temperature) and kSharded (see
// vocab_parallel.cu). A loss that builds on this one defines OWN_MATH and its `Extra` arguments before
// including it, and its `Math` after.
#pragma once
#include "core/vector.cuh"
#include "math/focus.cuh"
#include "math/labels.cuh"
#include "traversal/one_pass.cuh"
#include "traversal/total.cuh"

constexpr bool kSpread = kSoft || kSmoothed;  // every class may have mass
static_assert(!kTempered || !(kSpread || kCapped || kFocal), "a temperature goes with plain labels");

enum Operand { kInput, kTarget, kInputGrad, kTargetGrad, kResult };

// All that the gradient needs to know of a position. Forward saves it for long rows.
struct alignas(16) Totals { Acc max, rest, picked, mass; };  // picked: z of the label's class

#ifndef OWN_MATH
struct Extra { i64 unused; };
constexpr bool kReadsEachUpstream = true;
#else
constexpr bool kReadsEachUpstream = false;
#endif

// This process's place among those that split the classes.
struct alignas(16) Shard {
  i64 first, classes;  // its first class, and those of all processes
  i64 processes;
  i64 gathered;  // bytes from here to each one's Stats of each position, in forward
  Acc uniform_share;
};
constexpr int kElsewhere = 0x7fffffff;  // a label that is another process's class

struct Args {
  Positions positions;
  Extra extra;
  i64 class_stride[kOperands];
  i64 weight_stride;
  Acc target_share;   // 1 - smoothing
  Acc uniform_share;  // smoothing / classes
  Acc cap;
  Acc inverse_cap;
  Acc z_loss;
  Acc gamma;
  Acc sharpness;  // 1 / temperature
  int classes;
  int reduced;       // 0 for reduction "none"
  int saves_totals;  // a Totals for each position follows the header
  int on_chip;       // rows: pieces per thread in shared memory; tiles: positions per tile
  const Real* input;
  const Target* target;  // the probabilities, or the checked labels
  const Weight* weight;
  Header* saved;
  Real* input_grad;     // null if not wanted
  Target* target_grad;  // null if not wanted
  Acc assumed;          // the upstream value that forward writes, or wrote, the gradient for
  void* losses;         // forward only: a double for each block, or an Acc for each position
  Acc* total;           // forward only: the reduced loss, if this kernel is to finish it
  const Acc* upstream;  // backward only
  i64 upstream_stride;  // 0 or 1
  double* hint;         // backward only: where the host learns the upstream value
  void* more;           // for OWN_MATH; the Shard; with kSelects, each position's share of the loss
  CheckArgs check;      // forward only: all zeros, unless this kernel is to check the labels too
};

DEVICE bool wants_gradient(const Args& a) { return a.input_grad || (kSoft && a.target_grad); }
DEVICE bool has_totals(const Args& a) { return a.upstream && a.saves_totals; }
DEVICE double mean_of(const Args& a, double sum) { return sum / a.saved->denominator; }
DEVICE void check_if_asked(const Args& a) {
  if (!kSharded && a.check.header) check_in_each_block(a.check);
}

DEVICE const Shard& shard_of(const Args& a) { return *static_cast<const Shard*>(a.more); }

// A temperature divides the differences of logits, which unlike the logits hold no huge offset.
DEVICE Acc tempered(const Args& a, Acc difference) { return kTempered ? difference * a.sharpness : difference; }

DEVICE Acc class_weight(const Args& a, int c) {
  if constexpr (kWeighted) return Acc(widen(a.weight[c * a.weight_stride]));
  else return 1;
}

// The mass of a class, less the part that a label puts on its own class.
DEVICE Acc spread_mass(const Args& a, int c, Acc probability) {
  const Acc uniform = kSharded ? shard_of(a).uniform_share : a.uniform_share;
  return class_weight(a, c) * (kSoft ? a.target_share * probability + uniform : uniform);
}

DEVICE Tanh<Acc> capped(const Args& a, Acc x) {
  if constexpr (!kCapped) return {x, 1};
  const Tanh<Acc> t = hyperbolic_tangent(x * a.inverse_cap);
  return {x == -infinity<Acc>() ? x : a.cap * t.value, t.slope};
}

// N neighbouring elements of the input and, if it holds probabilities, of the target.
struct NoPack {};
template <int N> struct SoftPart { Vector<Target, N> y; };
template <int N> struct Piece : Choose<kSoft, SoftPart<N>, NoPack> {
  Vector<Real, N> x;

  template <int k> DEVICE auto& vector() {
    if constexpr (k == 0) return x;
    else return this->y;
  }

  DEVICE void load(const Real* input, const Target* target, bool last_use) {
    x = Vector<Real, N>::load(input, last_use);
    if constexpr (kSoft) this->y = Vector<Target, N>::load(target, last_use);
  }

  // Stands for a class past the last.
  static DEVICE Piece masked() {
    Acc values[N];
#pragma unroll
    for (Acc& value : values) value = -infinity<Acc>();
    Piece piece = {};
    piece.x = Vector<Real, N>::round(values);
    return piece;
  }
};

// Up to N classes of one position: first, first + kStep, and so on. Past `count`, x is -inf.
// `sure` is a part of `count` that the compiler knows.
// kRare says that few of a position's bunches hold its label, so that a branch pays.
template <int N, int kStep, bool kRare> struct Bunch {
  static constexpr int kSize = N;
  static constexpr bool kRarelyLabelled = kRare;
  int first, count, sure;
  Acc x[N], y[N];

  template <class AnyPiece> DEVICE void set(int i, const AnyPiece& piece, int element) {
    x[i] = piece.x.template get<Acc>(element);
    if constexpr (kSoft) y[i] = piece.y.template get<Acc>(element);
  }

  DEVICE bool has(int i) const { return i < sure || i < count; }
  DEVICE int class_of(int i) const { return first + i * kStep; }

  // Whether element i is the label's class, in the bits of `compared`. Either form is one instruction.
  DEVICE bool is(int i, int label, u32 compared = ~0u) const {
    return ((N == 1 ? label ^ first : (label - first) ^ i * kStep) & compared) == 0;
  }

  // Calls visit(i, whether element i is the label's class), unless it is plain that none is.
  template <class Visit> DEVICE void find(int label, Visit visit) const {
    if (!kSoft && (!kRare || u32(label - first) < u32(N * kStep))) {
#pragma unroll
      for (int i = 0; i < N; ++i) visit(i, is(i, label));
    }
  }
};

// What is read for a position, apart from its classes. Nothing here waits for the loads.
struct Given {
  int label;
  Acc upstream;

  DEVICE Given(const Args& a, i64 index) : upstream(a.upstream ? *a.upstream : a.assumed) {
    label = !kSoft ? int(widen(a.target[index])) : a.classes > 0 ? 0 : kIgnored;
    if (a.upstream && a.upstream_stride) upstream = a.upstream[index];
  }
};

DEVICE int label_in_shard(const Args& a, int label) {
  const int own = label - int(shard_of(a).first);
  return label >= shard_of(a).classes ? kBad : u32(own) < u32(a.classes) ? own : kElsewhere;
}

struct Position {
  i64 index;   // in C order, as in the result of reduction "none"
  int label;   // a class (0 for probabilities), kIgnored or kBad
  Acc scale;   // d(result) / d(this position's loss), times the upstream gradient
  Acc weight;  // of the label
  int group;   // of its Range

  DEVICE Position() {}
  DEVICE Position(const Args& a, const Header& header, const Given& given, i64 index, bool exists)
      : index(index), label(given.label), scale(given.upstream * header.inverse) {
    if (kSharded && kept()) label = label_in_shard(a, label);
    if (header.spoiled != 0) label = kBad;
    if (!exists || (kReadsEachUpstream && given.upstream == 0)) label = kIgnored;  // a loss that is dropped may be NaN
    weight = !kWeighted ? 1 : kept() ? class_weight(a, label) : 0;
    if (kSelects && a.more) scale *= static_cast<const Acc*>(a.more)[index];
  }
  DEVICE Position(const Args& a, i64 index, bool exists) : Position(a, *a.saved, Given(a, index), index, exists) {}
  DEVICE Position(const Args& a, const Offsets& offsets, bool exists) : Position(a, offsets.of[kResult], exists) {}

  DEVICE bool kept() const { return label >= 0; }
  DEVICE Totals& saved_totals(const Args& a) const { return reinterpret_cast<Totals*>(a.saved + 1)[index]; }

  // The mass that the label puts on its own class.
  DEVICE Acc label_mass(const Args& a) const { return kSoft ? 0 : a.target_share * weight; }
};

DEVICE Focus focus_of(const Totals& totals) { return Focus(totals.picked - totals.max, totals.rest); }

// Sums over some classes of a position, relative to a maximum kept beside them.
struct SpreadSums {
  Acc mass;  // sum of spread_mass
  Acc gap;   // sum of spread_mass * (max - z)
};
struct Sums : Choose<kSpread, SpreadSums, NoPack> {
  Acc apart;   // labels: z of the label's class, or 0; probabilities: how many z equal the maximum
  Acc others;  // sum of exp(z - max) over the other classes
};

template <class S> DEVICE S add_sums(S a, const S& b) {
  a.apart += b.apart, a.others += b.others;
  if constexpr (kSpread) a.mass += b.mass, a.gap += b.gap;
  return a;
}

// Statistics of some classes of a position. Those of disjoint classes merge.
template <class S> struct StatsOf {
  Acc max;  // never -inf, so that a masked class gives exp(-inf) and not exp(NaN)
  S sums;

  static DEVICE StatsOf empty() { return {lowest<Acc>(), {}}; }

  // `top` is at least `max`.
  DEVICE void raise_max(const Args& a, Acc top) {
    if (kSoft && top > max) sums.others += sums.apart, sums.apart = 0;
    sums.others *= exponential(tempered(a, max - top));
    if constexpr (kSpread) sums.gap += sums.mass != 0 ? sums.mass * (top - max) : 0;
    max = top;
  }

  template <class AnyBunch> DEVICE void add(const Args& a, const Position& at, const AnyBunch& bunch) {
    constexpr int N = AnyBunch::kSize;
    const int label = at.label;
    Acc z[N], top = max;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      z[i] = capped(a, bunch.x[i]).value;
      top = maximum(top, z[i]);
    }
    raise_max(a, top);
    if constexpr (kSpread) {
      SpreadSums more = {};
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Acc mass = bunch.has(i) ? spread_mass(a, bunch.class_of(i), bunch.y[i]) : 0;
        more.mass += mass;
        if (mass != 0) more.gap += mass * (max - z[i]);  // no mass on a masked class adds nothing
      }
      sums.mass += more.mass, sums.gap += more.gap;
    }
    // The label's class leaves the sum. Masking z needs fewer registers; skipping its exponential
    // lets the gradient reuse them all, where a thread holds all of a position at once.
    if constexpr (AnyBunch::kRarelyLabelled) {
      bunch.find(label, [&](int i, bool found) {
        const Acc own = z[i];
        sums.apart = found ? own : sums.apart, z[i] = found ? -infinity<Acc>() : own;
      });
    }
    Acc others = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Acc e = exponential(tempered(a, z[i] - max)), own = kSoft ? 1 : z[i];
      if (kSoft ? z[i] == max : !AnyBunch::kRarelyLabelled && bunch.is(i, label)) sums.apart += own;
      else others = i == 0 ? e : others + e;
    }
    sums.others += others;
  }

  DEVICE void merge(const Args& a, StatsOf other) {
    raise_max(a, maximum(max, other.max));
    other.raise_max(a, max);
    sums = add_sums(sums, other.sums);
  }

  template <int kLanes> DEVICE void merge_lanes(const Args& a) {
    if constexpr (kLanes > 1) {
      raise_max(a, lanes_reduce<kLanes>(max, [](Acc p, Acc q) { return maximum(p, q); }));
      sums = lanes_reduce<kLanes>(sums, [](const S& p, const S& q) { return add_sums(p, q); });
    }
  }

  // With all classes merged. One thread per position is its `writer`: in forward it stores the
  // position's loss, or adds that to `loss_sum`. With only a shard's classes, it stores these.
  template <bool kWhole = !kSharded>
  DEVICE Totals finish(const Args& a, const Position& at, bool writer, double& loss_sum) const {
    if constexpr (!kWhole) {
      if (writer) static_cast<StatsOf*>(a.losses)[at.index] = *this;
      return {};
    }
    const Acc held_out = kSoft ? sums.apart : exponential(tempered(a, sums.apart - max));
    // max - max turns a logit of +inf into NaN, as in torch.
    Totals totals = {max, sums.others + (held_out - 1) + (max - max), sums.apart, 0};
    if constexpr (kSpread) totals.mass = sums.mass;
    if (!writer || a.upstream) return totals;

    const Acc log_sum = log_one_plus(totals.rest), label_mass = at.label_mass(a);
    Acc loss = (label_mass + totals.mass) * log_sum;
    if (label_mass != 0) loss += label_mass * tempered(a, max - totals.picked);
    if constexpr (kSpread) loss += sums.gap;
    if constexpr (kZLoss) loss += a.z_loss * (max + log_sum) * (max + log_sum);
    if constexpr (kFocal) loss *= raised(focus_of(totals).missed, a.gamma);
    if (!at.kept()) loss = at.label == kBad ? not_a_number<Acc>() : kSelects ? -1 : 0;

    if (a.reduced) loss_sum += loss;
    else static_cast<Acc*>(a.losses)[at.index] = loss;
    if (a.saves_totals) at.saved_totals(a) = totals;
    return totals;
  }
};
using Stats = StatsOf<Sums>;

// The gradient of one position, class by class.
struct Gradient {
  int label;
  u32 compared;  // the bits of the label that count: all, or none at an ignored position
  Acc max, scale;
  Acc per_exp;                               // multiplies exp(z - max)
  Acc at_label;                              // labels: the whole gradient of the label's class
  Acc mass, pull, rest, top_scale, log_sum;  // probabilities

  DEVICE Gradient() {}
  DEVICE Gradient(const Args& a, const Position& at, const Totals& totals)
      : label(at.label), max(totals.max), scale(at.scale), mass(totals.mass), rest(totals.rest) {
    if constexpr (kFocal) scale *= focus_of(totals).slope(a.gamma);
    if constexpr (kTempered) scale *= a.sharpness;
    log_sum = kSoft || kZLoss ? log_one_plus(rest) : 0;
    pull = kZLoss ? 2 * a.z_loss * (max + log_sum) : 0;
    top_scale = scale * reciprocal(1 + rest);
    const Acc label_mass = at.label_mass(a);
    per_exp = top_scale * (label_mass + mass + pull);
    // (all mass) * p - (own mass), rearranged so that nothing cancels as p nears 1.
    const Acc own_spread = kSmoothed && at.kept() ? spread_mass(a, label, 0) : 0;
    const Acc e = exponential(tempered(a, totals.picked - max));
    const Acc others = rest + (1 - e);
    at_label = top_scale * ((mass - own_spread + pull) * e - (label_mass + own_spread) * others);
    compared = at.kept() ? ~0u : 0, at_label = at.kept() ? at_label : 0;
    keep_packed(compared);
  }

  // Replaces x and y with their gradients. Those of an ignored position are 0 whatever it holds.
  template <bool kMayBeIgnored = true, class AnyBunch> DEVICE void apply(const Args& a, AnyBunch& bunch) const {
    constexpr int N = AnyBunch::kSize;
    Acc cap_slope[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Tanh<Acc> z = capped(a, bunch.x[i]);
      cap_slope[i] = z.slope;
      bunch.x[i] = per_exp * exponential(tempered(a, z.value - max));
      if (kSpread && bunch.has(i)) {
        const Acc own = spread_mass(a, bunch.class_of(i), bunch.y[i]);
        bunch.x[i] -= scale * own;
        if constexpr (kSoft) {
          if (z.value == max) bunch.x[i] = top_scale * (mass - own + pull - own * rest);
          const Acc share = a.target_share * class_weight(a, bunch.class_of(i));
          bunch.y[i] = share != 0 && !(kMayBeIgnored && label < 0) ? scale * share * (log_sum + (max - z.value)) : 0;
        }
      }
    }
    if constexpr (kMayBeIgnored && !kSoft && !kCapped) {
      // One test serves both: every class of an ignored position passes for its label.
#pragma unroll
      for (int i = 0; i < N; ++i) bunch.x[i] = bunch.is(i, label, compared) ? at_label : bunch.x[i];
    } else {
      bunch.find(label, [&](int i, bool found) { bunch.x[i] = found ? at_label : bunch.x[i]; });
#pragma unroll
      for (int i = 0; i < N; ++i) bunch.x[i] = kMayBeIgnored && label < 0 ? 0 : bunch.x[i] * cap_slope[i];
    }
  }
};

// Some positions, and which of how many blocks that share them this one is.
struct Range {
  int group;
  i64 begin, end, block, blocks;
};

// What the pixel and tile schedules ask of a loss. Where it has kTallies, its Gradient gives values
// that are summed for each class, in a ClassSums, instead of being stored.
#ifndef OWN_MATH
struct Math {
  using Stats = ::Stats;
  using Totals = ::Totals;
  using Gradient = ::Gradient;
  static constexpr bool kTallies = false;
  template <int kCount> struct ClassSums {
    DEVICE void add(int, Acc, Acc) {}
    template <int kApart, bool kAgain> DEVICE void hand_in(const Args&, const Range&, int, int) {}
  };

  // `body` takes a range, and this thread's share of the loss to add to.
  template <class Body> static DEVICE void each_range(const Args& a, Body body) {
    check_if_asked(a);
    if (gradient_is_ready(a)) return;
    double loss_sum = 0;
    body(Range{0, 0, a.positions.count, in_order(a, blockIdx.x, gridDim.x), gridDim.x}, loss_sum);
    store_block_loss<false>(a, loss_sum);
  }
};
#endif
