// The label check as launches of its own, for all but small calls. Needs what labels.cuh needs.
#include "labels.cuh"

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

DEVICE Label label_at(const CheckArgs& a, i64 number) { return a.labels[locate(a.positions, number).of[0]]; }

DEVICE void conclude_check(const CheckArgs& a, const Census& census) {
  const bool bad = census.first_bad < a.positions.count;
  write_header(a, census.weight, bad);
  if (bad) report_bad_label(a, bits_of_label(label_at(a, census.first_bad)), in_c_order(a, census.first_bad), a.rule.classes);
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
      const int label = classify(pack.at(i), a.rule);
      weight += weight_of(a, label), first_bad = label == kBad ? i : first_bad, checked.word[i] = label;
    }
  }

  // Four at a time, or the check would take longer than its read. Each answer is a byte's top bit.
  DEVICE void check_bytes(const LabelRule& rule, Pack<u32, N / 4> words) {
    constexpr u32 kOnes = 0x01010101, kTops = 0x80808080;
#pragma unroll
    for (int w = N / 4 - 1; w >= 0; --w) {
      const auto is_nonzero = [](u32 bytes) { return (((bytes & ~kTops) + ~kTops) | bytes) & kTops; };
      const u32 word = kIsBool<Label> ? is_nonzero(words.word[w]) >> 7 : words.word[w], apart = word ^ u8(rule.ignore_index) * kOnes;
      const u32 counted = rule.can_ignore ? is_nonzero(apart) : kTops;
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
