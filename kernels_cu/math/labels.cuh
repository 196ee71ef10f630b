// The label check that runs before a loss over class labels, and also finds the denominator of
// its mean. It leaves the loss the labels as it has classified them, in C order and in the narrowest
// type: with few classes, reading int64 labels again would be up to a third of the traffic.
//
// Needs the types Acc, Label, Checked, Weight and Normalizer, and the flags kWeighted and kLabelsAreMask (all
// that are not ignored are class 0).
#pragma once
#include "core/mailbox.cuh"
#include "core/reduce.cuh"
#include "core/vector.cuh"

constexpr int kIgnored = -1;
constexpr int kBad = -2;

using LabelValue = decltype(widen(Label()));
constexpr bool kFloatLabels = LabelValue(0.5) != 0;

struct LabelRule {
  i64 classes;
  i64 can_ignore;  // 0 where the label type cannot hold ignore_index
  u64 ignore_index;
  i64 takes_shares;  // the labels are a mask of two classes, or a float from 0 to 1 between them
};

template <class Float> DEVICE int class_of_float(Float label, const LabelRule& rule) {
  if (rule.takes_shares) return label >= -0.01f && label <= 1.01f ? 0 : kBad;  // allows for rounding
  const int whole = label >= 0 && label <= 1 << 30 ? int(label) : kBad;
  return label == whole && whole < rule.classes ? whole : kBad;
}

// The label as a class, kIgnored or kBad.
DEVICE int classify(Label given, const LabelRule& rule) {
  const LabelValue label = widen(given);
  if (rule.can_ignore && label == LabelValue(i64(rule.ignore_index))) return kIgnored;
  if constexpr (kLabelsAreMask) return 0;
  else if constexpr (kFloatLabels) return class_of_float(label, rule);
  else return u64(label) < u64(rule.classes) ? int(label) : kBad;
}

// As a report holds it.
DEVICE u64 bits_of_label(Label label) { return kFloatLabels ? bit_cast<u64>(double(widen(label))) : u64(widen(label)); }

// What the check leaves for the main kernel, in forward and in backward.
struct alignas(16) Header {
  Acc denominator, inverse;
  Acc spoiled;  // 1 where a bad label makes the one reduced loss NaN
};

struct LabelCount {
  double weight;  // of the kept labels
  i64 first_bad;  // `positions.count` or more if there is none
};

struct CheckArgs {
  Positions<1> positions;
  i64 order[kMaxAxes];  // of their dimensions, outermost first; with `checked`, C order
  LabelRule rule;
  i64 rank;
  i64 shape[kMaxAxes];
  i64 message;  // as in Mailbox
  i64 weight_stride;
  i64 reduced;  // 0 for reduction "none"
  i64 divide_by_weight;
  i64 zero_if_none_kept;  // is the mean, in place of 0 / 0
  i64 steps;              // unless 0, each position gets the next label of its sequence of so many, or none
  i64 parts;              // blocks of check_labels
  const Label* labels;
  Checked* checked;  // or null
  const Weight* weight;
  const Normalizer* normalizer;
  double denominator;  // unless the weights or `normalizer` give it
  LabelCount* counts;
  Header* header;
  Mailbox* mailbox;  // or null
};

DEVICE LabelCount merge_counts(const LabelCount& a, const LabelCount& b) {
  return {a.weight + b.weight, smaller(a.first_bad, b.first_bad)};
}

DEVICE Choose<kWeighted, Acc, int> weight_of(const CheckArgs& a, int label) {
  return label < 0 ? 0 : kWeighted && a.weight ? widen(a.weight[label * a.weight_stride]) : 1;
}

DEVICE void report_none(const CheckArgs& a) {
  if (a.mailbox) tell_host(a.mailbox->finished, 1);
}

// A graph's replays share a mailbox, where the first report stays until the host has read it.
DEVICE void report_bad_label(const CheckArgs& a, u64 label, i64 position, i64 classes) {
  if (!a.mailbox || atomicCAS(&a.mailbox->state, 0ull, 1ull) != 0) return;
  Mailbox& mail = *a.mailbox;
  mail.message = a.message, mail.value = label, mail.bound = classes, mail.position = position, mail.rank = a.rank;
  for (int d = 0; d < kMaxAxes; ++d) mail.shape[d] = a.shape[d];
  // The host may look at any time, so each word arrives after all that it vouches for.
  __threadfence_system(), tell_host(mail.state, 2);
  __threadfence_system(), tell_host(mail.finished, 1);
  __threadfence_system(), tell_host(*mail.alarm, 1);
}

DEVICE void write_header(const CheckArgs& a, double weight, bool bad) {
  double denominator = a.divide_by_weight ? weight : a.denominator;
  if (a.normalizer) denominator = double(widen(*a.normalizer));
  if (a.zero_if_none_kept && denominator == 0 && weight == 0) denominator = 1;
  *a.header = {Acc(denominator), Acc(1 / denominator), Acc(bad && a.reduced)};
}

// Adds the labels from `least` on to a count, one by one, as the thread numbered `thread` of `step`.
template <class Int, class Read>
DEVICE void check_singly(const CheckArgs& a, Read read, Int least, Int thread, Int step, LabelCount& counted) {
  constexpr int kInFlight = 4;
  const Int count = Int(a.positions.count), steps = Int(a.steps);
#pragma unroll 1
  for (Int last = count - 1 - thread; last >= least; last -= kInFlight * step) {
    Label labels[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) labels[i] = read(larger(last - i * step, Int(0)));
#pragma unroll 1
    for (Int i = 0, number = last; i < kInFlight && number >= least; ++i, number -= step) {
      const int label = steps && number % steps == 0 ? kIgnored : classify(labels[0], a.rule);
      if (a.checked) a.checked[steps ? (number ? number : count) - 1 : number] = label;
      if (label == kBad) counted.first_bad = smaller(counted.first_bad, i64(number));
      counted.weight += weight_of(a, label);
#pragma unroll
      for (int next = 1; next < kInFlight; ++next) labels[next - 1] = labels[next];
    }
  }
}

// Starts a small main kernel, in place of a launch of check_labels, where the labels are one run in C
// order. Blocks cannot wait for each other, so each checks them all, and all write the same values.
DEVICE void check_in_each_block(const CheckArgs& a) {
  const auto read = [&](int number) { return a.labels[number * a.positions.axis[0].stride[0]]; };
  const LabelCount none = {0, a.positions.count};
  LabelCount counted = none;
  check_singly<int>(a, read, 0, threadIdx.x, blockDim.x, counted);
  counted = block_reduce(counted, none, merge_counts);
  if (threadIdx.x == 0) {
    const bool bad = counted.first_bad < a.positions.count;
    write_header(a, counted.weight, bad);
    if (blockIdx.x == 0 && bad)
      report_bad_label(a, bits_of_label(read(counted.first_bad)), counted.first_bad, a.rule.classes);
    if (blockIdx.x == 0 && !bad) report_none(a);
  }
  __syncthreads();  // the header and the checked labels are in place
}
