// The label check as launches of its own, for all but small calls. Needs what labels.cuh needs.
#include "math/labels.cuh"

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

DEVICE void conclude_check(const CheckArgs& a, const LabelCount& counted) {
  const bool bad = counted.first_bad < a.positions.count;
  write_header(a, counted.weight, bad);
  if (!bad) return report_none(a);
  report_bad_label(a, bits_of_label(label_at(a, counted.first_bad)), in_c_order(a, counted.first_bad), a.rule.classes);
}

// What a run of N labels adds to a count, and their classes.
template <int N> struct CheckedRun {
  Vector<Checked, N> checked;
  Choose<kWeighted, Acc, int> weight = 0;
  int first_bad = N;

  DEVICE CheckedRun(const CheckArgs& a, const Label* labels) {
    if (sizeof(Label) == 1 && sizeof(Checked) == 1 && !kLabelsAreMask && !(kWeighted && a.weight)) {
      check_bytes(a.rule, Vector<u32, N / 4>::load(reinterpret_cast<const u32*>(labels), false));
      return;
    }
    const auto vector = Vector<Label, N>::load(labels, false);
#pragma unroll
    for (int i = N - 1; i >= 0; --i) {
      const int label = classify(vector.at(i), a.rule);
      weight += weight_of(a, label), first_bad = label == kBad ? i : first_bad, checked.word[i] = label;
    }
  }

  // Four at a time, or the check would take longer than its read. Each answer is a byte's top bit.
  DEVICE void check_bytes(const LabelRule& rule, Vector<u32, N / 4> words) {
    constexpr u32 kOnes = 0x01010101, kTops = 0x80808080;
#pragma unroll
    for (int w = N / 4 - 1; w >= 0; --w) {
      const auto is_nonzero = [](u32 bytes) { return (((bytes & ~kTops) + ~kTops) | bytes) & kTops; };
      const u32 word = kIsBool<Label> ? is_nonzero(words.word[w]) >> 7 : words.word[w],
                apart = word ^ u8(rule.ignore_index) * kOnes;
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
  const LabelCount none = {0, count};
  LabelCount counted = none;
  const i64 step = i64(gridDim.x) * blockDim.x;
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;

  // In vectors where they can be, and the rest one by one. Both go from the end, which leaves in L2 what
  // the main kernel reads first.
  constexpr int kWidth = sizeof(Label) == 1 && kWeighted ? 16 : 32 / sizeof(Label);
  const bool is_run =
      !a.steps && a.positions.rank == 1 && a.positions.axis[0].stride[0] == 1 && u64(a.labels) % 16 == 0;
  const i64 packed = is_run ? count / kWidth * kWidth : 0;
  for (i64 first = packed - (thread + 1) * kWidth; first >= 0; first -= step * kWidth) {
    const CheckedRun<kWidth> run(a, a.labels + first);
    if (a.checked) *reinterpret_cast<Vector<Checked, kWidth>*>(a.checked + first) = run.checked;
    if (run.first_bad < kWidth) counted.first_bad = smaller(counted.first_bad, first + run.first_bad);
    counted.weight += run.weight;
  }
  check_singly(a, [&](i64 number) { return label_at(a, number); }, packed, thread, step, counted);
  counted = block_reduce(counted, none, merge_counts);
  if (threadIdx.x != 0) return;
  if (a.parts == 1) conclude_check(a, counted);
  else a.counts[blockIdx.x] = counted;
}

// Follows check_labels where that ran on several blocks.
extern "C" __global__ void __launch_bounds__(1024) merge_checks(const __grid_constant__ CheckArgs a) {
  const LabelCount none = {0, a.positions.count};
  LabelCount counted = none;
  for (i64 i = threadIdx.x; i < a.parts; i += blockDim.x) counted = merge_counts(counted, a.counts[i]);
  counted = block_reduce(counted, none, merge_counts);
  if (threadIdx.x == 0) conclude_check(a, counted);
}
