// The label check that runs before a loss over class labels, and also finds the denominator of
// its mean. It leaves the loss the labels as it has classified them, in C order and in the narrowest
// type: with few classes, reading int64 labels again would be up to a third of the traffic.
//
// Needs the types Acc, Label, Checked, Weight and Normalizer, and the flag kWeighted.
#pragma once
#include "pack.cuh"
#include "positions.cuh"
#include "total.cuh"

constexpr int kIgnored = -1;
constexpr int kBad = -2;

struct LabelRule {
  i64 classes;
  i64 can_ignore;  // 0 where the label type cannot hold ignore_index
  u64 ignore_index;
};

// The label as a class, kIgnored or kBad.
DEVICE int classify(Label label, const LabelRule& rule) {
  if (rule.can_ignore && label == Label(rule.ignore_index)) return kIgnored;
  return u64(label) < u64(rule.classes) ? int(label) : kBad;
}

// What the check leaves for the main kernel, in forward and in backward.
struct alignas(16) Header {
  Acc denominator, inverse;
  Acc spoiled;  // 1 where a bad label makes the one reduced loss NaN
  Acc unused;
};

// Host memory, read by interop/reports.py.
struct Mailbox {
  u64 finished;
  u64 state;  // of the report: 0 empty, 1 being written, 2 full
  u64 kept;   // 1 more than the labels that are classes, for a plan that asks
  u64* alarm;
  u64 label;
  i64 is_signed, argument, position, classes, rank;
  i64 shape[kMaxAxes];
};

struct Census {
  double weight;  // of the kept labels
  i64 first_bad;  // `positions.count` or more if there is none
};

struct CheckArgs {
  Positions positions;
  i64 order[kMaxAxes];  // of their dimensions, outermost first; with `checked`, C order
  LabelRule rule;
  i64 rank;
  i64 shape[kMaxAxes];
  i64 argument;  // which name the message gives the labels
  i64 weight_stride;
  i64 reduced;  // 0 for reduction "none"
  i64 divide_by_weight;
  i64 steps;  // unless 0, each position gets the next label of its sequence of so many, or none
  i64 parts;  // blocks of check_labels
  const Label* labels;
  Checked* checked;  // or null
  const Weight* weight;
  const Normalizer* normalizer;
  double denominator;  // unless the weights or `normalizer` give it
  Census* censuses;
  Header* header;
  Mailbox* mailbox;  // or null
};

DEVICE Census merge_censuses(const Census& a, const Census& b) {
  return {a.weight + b.weight, smaller(a.first_bad, b.first_bad)};
}

DEVICE Choose<kWeighted, Acc, int> weight_of(const CheckArgs& a, int label) {
  return label < 0 ? 0 : kWeighted && a.weight ? widen(a.weight[label * a.weight_stride]) : 1;
}

DEVICE void tell_host(u64& word, u64 value) { *static_cast<volatile u64*>(&word) = value; }

template <class AnyArgs> DEVICE void report_none(const AnyArgs& a) {
  if (a.mailbox) tell_host(a.mailbox->finished, 1);
}

// A graph's replays share a mailbox, where the first report stays until the host has read it.
template <class AnyArgs> DEVICE void report_bad_label(const AnyArgs& a, u64 label, i64 position, i64 classes) {
  if (!a.mailbox || atomicCAS(&a.mailbox->state, 0ull, 1ull) != 0) return;
  Mailbox& mail = *a.mailbox;
  mail.label = label;
  mail.is_signed = Label(-1) < Label(1);
  mail.argument = a.argument;
  mail.position = position;
  mail.classes = classes;
  mail.rank = a.rank;
  for (int d = 0; d < kMaxAxes; ++d) mail.shape[d] = a.shape[d];
  // The host may look at any time, so each word arrives after all that it vouches for.
  __threadfence_system(), tell_host(mail.state, 2);
  __threadfence_system(), tell_host(mail.finished, 1);
  __threadfence_system(), tell_host(*mail.alarm, 1);
}

template <class AnyArgs> DEVICE void write_header(const AnyArgs& a, double weight, bool bad) {
  double denominator = a.divide_by_weight ? weight : a.denominator;
  if (a.normalizer) denominator = double(widen(*a.normalizer));
  *a.header = {Acc(denominator), Acc(1 / denominator), Acc(bad && a.reduced)};
}

// A position's number in C order.
DEVICE i64 in_c_order(const CheckArgs& a, i64 number) {
  i64 position = 0;
#pragma unroll 1
  for (i64 nth = a.rank - 1; nth >= 0; number /= a.shape[a.order[nth--]]) {
    i64 term = number % a.shape[a.order[nth]];
#pragma unroll 1
    for (i64 inner = a.order[nth] + 1; inner < a.rank; ++inner) term *= a.shape[inner];
    position += term;
  }
  return position;
}

// Adds the labels from `least` on to a census, one by one, as the thread numbered `thread` of `step`.
template <class Int, class Read> DEVICE void check_singly(const CheckArgs& a, Read read, Int least, Int thread, Int step, Census& census) {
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
      if (label == kBad) census.first_bad = smaller(census.first_bad, i64(number));
      census.weight += weight_of(a, label);
#pragma unroll
      for (int next = 1; next < kInFlight; ++next) labels[next - 1] = labels[next];
    }
  }
}

DEVICE Label label_at(const CheckArgs& a, i64 number) { return a.labels[locate(a.positions, number).of[0]]; }

DEVICE void conclude_check(const CheckArgs& a, const Census& census) {
  const bool bad = census.first_bad < a.positions.count;
  write_header(a, census.weight, bad);
  if (bad) report_bad_label(a, u64(label_at(a, census.first_bad)), in_c_order(a, census.first_bad), a.rule.classes);
  else report_none(a);
}

// What a run of N labels adds to a census, and their classes.
template <int N> struct CheckedRun {
  Pack<Checked, N> checked;
  Choose<kWeighted, Acc, int> weight = 0;
  int first_bad = N;

  DEVICE CheckedRun(const CheckArgs& a, const Label* labels) {
    if (sizeof(Label) == 1 && sizeof(Checked) == 1 && !(kWeighted && a.weight)) {
      check_bytes(a.rule, Pack<u32, N / 4>::load(reinterpret_cast<const u32*>(labels), false));
      return;
    }
    const auto pack = Pack<Label, N>::load(labels, false);
#pragma unroll
    for (int i = N - 1; i >= 0; --i) {
      const int label = classify(pack.word[i], a.rule);
      weight += weight_of(a, label), first_bad = label == kBad ? i : first_bad, checked.word[i] = label;
    }
  }

  // Four at a time, or the check would take longer than its read. Each answer is a byte's top bit.
  DEVICE void check_bytes(const LabelRule& rule, Pack<u32, N / 4> words) {
    constexpr u32 kOnes = 0x01010101, kTops = 0x80808080;
#pragma unroll
    for (int w = N / 4 - 1; w >= 0; --w) {
      const u32 word = words.word[w], apart = word ^ u8(rule.ignore_index) * kOnes;
      const u32 counted = rule.can_ignore ? (((apart & ~kTops) + ~kTops) | apart) & kTops : kTops;
      const u32 is_beyond = ((word & ~kTops) + u32(128 - rule.classes) * kOnes) | word;
      const u32 kept = counted & ~is_beyond, bad = counted & is_beyond;
      weight += count_bits(kept), first_bad = bad ? 4 * w + count_bits((bad - 1) & ~bad) / 8 : first_bad;
      words.word[w] = (word | ((kept ^ kTops) >> 7) * 0xff) ^ bad >> 7;  // kIgnored is 0xff, and kBad 0xfe
    }
    memcpy(&checked, &words, N);
  }
};

extern "C" __global__ void __launch_bounds__(1024) check_labels(const __grid_constant__ CheckArgs a) {
  const i64 count = a.positions.count;
  const Census none = {0, count};
  Census census = none;
  const i64 step = i64(gridDim.x) * blockDim.x;
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;

  // In packs where they can be, and the rest one by one. Both go from the end, which leaves in L2 what
  // the main kernel reads first.
  constexpr int kWidth = sizeof(Label) == 1 && kWeighted ? 16 : 32 / sizeof(Label);
  const bool is_run = !a.steps && a.positions.rank == 1 && a.positions.axis[0].stride[0] == 1 && u64(a.labels) % 16 == 0;
  const i64 packed = is_run ? count / kWidth * kWidth : 0;
  for (i64 first = packed - (thread + 1) * kWidth; first >= 0; first -= step * kWidth) {
    const CheckedRun<kWidth> run(a, a.labels + first);
    if (a.checked) *reinterpret_cast<Pack<Checked, kWidth>*>(a.checked + first) = run.checked;
    if (run.first_bad < kWidth) census.first_bad = smaller(census.first_bad, first + run.first_bad);
    census.weight += run.weight;
  }
  check_singly(a, [&](i64 number) { return label_at(a, number); }, packed, thread, step, census);
  census = block_reduce(census, none, merge_censuses);
  if (threadIdx.x != 0) return;
  if (a.parts == 1) conclude_check(a, census);
  else a.censuses[blockIdx.x] = census;
}

// Follows check_labels where that ran on several blocks.
extern "C" __global__ void __launch_bounds__(1024) merge_checks(const __grid_constant__ CheckArgs a) {
  const Census none = {0, a.positions.count};
  Census census = none;
  for (i64 i = threadIdx.x; i < a.parts; i += blockDim.x) census = merge_censuses(census, a.censuses[i]);
  census = block_reduce(census, none, merge_censuses);
  if (threadIdx.x == 0) conclude_check(a, census);
}

// Starts a small main kernel, in place of a launch of check_labels, where the labels are one run in C
// order. Blocks cannot wait for each other, so each checks them all, and all write the same values.
DEVICE void check_in_each_block(const CheckArgs& a) {
  const auto read = [&](int number) { return a.labels[number * a.positions.axis[0].stride[0]]; };
  const Census none = {0, a.positions.count};
  Census census = none;
  check_singly<int>(a, read, 0, threadIdx.x, blockDim.x, census);
  census = block_reduce(census, none, merge_censuses);
  if (threadIdx.x == 0) {
    const bool bad = census.first_bad < a.positions.count;
    write_header(a, census.weight, bad);
    if (blockIdx.x == 0 && bad) report_bad_label(a, u64(read(census.first_bad)), census.first_bad, a.rule.classes);
    if (blockIdx.x == 0 && !bad) report_none(a);
  }
  __syncthreads();  // the header and the checked labels are in place
}
