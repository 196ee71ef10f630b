// Selects the hard positions from their losses: all above a bound, and at least so many of the largest.
//
// Positions are ordered by a key of their loss's bits and then their index, reversed. A radix
// selection finds the key of the last one to keep, a digit in each launch. It counts in integers, so
// the result does not depend on the order of the blocks. Once it is decided, launches exit at once.
//
// Needs the type Acc. A negative loss marks an ignored position, and a NaN is the hardest of all.
#include "core/reduce.cuh"
#include "core/vector.cuh"

constexpr int kThreads = 256, kDigitBits = 11, kWidth = 16 / sizeof(Acc), kInFlight = 4;
constexpr int kBins = 2048;
static_assert(kBins == 1 << kDigitBits);
constexpr int kLossBits = 8 * sizeof(Acc) - 1, kLossDigits = (kLossBits + kDigitBits - 1) / kDigitBits;

struct Key {
  u64 loss, index;

  DEVICE bool reaches(const Key& other) const {
    return loss > other.loss || (loss == other.loss && index >= other.index);
  }
};

struct Selection {
  Key least;      // the digits found so far, and zeros
  u64 remaining;  // to be taken among the keys that share those digits
  u64 is_decided;
  double inverse;  // of the number selected, or NaN for an empty input
};

struct Counts {
  u64 finished_blocks, kept, above;
  u64 bins[kBins];
};

struct Args {
  i64 positions;
  i64 index_digits;
  i64 least_kept;  // negative for a sixteenth of those that are not ignored
  double bound;
  Acc* losses;
  Selection* selection;
  Counts* counts;
  i64 digit;
  double* sums;  // of each block
};

DEVICE u64 bits_of(Acc loss) { return bit_cast<Choose<sizeof(Acc) == 8, u64, u32>>(loss) & ((1ull << kLossBits) - 1); }
DEVICE Key key_of(const Args& a, Acc loss, i64 index) { return {bits_of(loss), u64(a.positions - 1 - index)}; }
DEVICE bool is_above(const Args& a, Acc loss) { return !(loss <= Acc(a.bound)); }

// Calls visit(first index, losses) for each of this thread's vectors. Past the end they read as ignored.
template <class Visit> DEVICE void each_vector(const Args& a, Visit visit) {
  const i64 step = i64(gridDim.x) * blockDim.x * kWidth;
  for (i64 first = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * kWidth; first < a.positions;
       first += kInFlight * step) {
    Vector<Acc, kWidth> vectors[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      vectors[i] = vectors[i].load(a.losses + (first + i * step < a.positions ? first + i * step : first), false);
#pragma unroll
    for (int i = 0; i < kInFlight && first + i * step < a.positions; ++i) {
#pragma unroll
      for (int e = 1; e < kWidth; ++e)
        vectors[i].word[e] = first + i * step + e < a.positions ? vectors[i].word[e] : -1;
      visit(first + i * step, vectors[i].word);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) start_selection(const Args a) {
  for (int i = threadIdx.x; i < kBins; i += blockDim.x) a.counts->bins[i] = 0;
  if (threadIdx.x == 0) *a.selection = {}, a.counts->finished_blocks = a.counts->kept = a.counts->above = 0;
}

// Run by the last block, with all counts in place.
DEVICE void decide_digit(const Args& a, Selection selection, bool of_loss, int shift) {
  __shared__ u64 of_thread[kThreads];
  Counts& counts = *a.counts;
  if (a.digit == 0) {
    const u64 least = a.least_kept < 0 ? counts.kept / 16 : smaller(u64(a.least_kept), counts.kept);
    selection.remaining = least - smaller(least, counts.above);
    selection.inverse = a.positions ? 1.0 / larger(larger(least, counts.above), 1ull) : not_a_number<double>();
  }
  const int each = kBins / blockDim.x, top = kBins - 1 - threadIdx.x * each;  // from the largest down
  u64 mine = 0, before = 0;
  for (int i = 0; i < each; ++i) mine += counts.bins[top - i];
  of_thread[threadIdx.x] = mine;
  __syncthreads();
  for (int thread = 0; thread < threadIdx.x; ++thread) before += of_thread[thread];
  for (int i = 0; i < each; ++i) {
    const u64 here = counts.bins[top - i];
    if (before < selection.remaining && selection.remaining <= before + here) {
      Selection next = selection;
      (of_loss ? next.least.loss : next.least.index) |= u64(top - i) << shift;
      next.remaining -= before, next.is_decided = next.remaining == here;
      *a.selection = next;
    }
    before += here, counts.bins[top - i] = 0;
  }
  if (threadIdx.x != 0) return;
  counts.finished_blocks = 0;
  if (selection.remaining == 0) *a.selection = {{~0ull, 0}, 0, 1, selection.inverse};
}

extern "C" __global__ void __launch_bounds__(kThreads) count_digit(const Args a) {
  __shared__ u32 bins[kBins];
  const Selection selection = *a.selection;
  if (selection.is_decided) return;
  for (int i = threadIdx.x; i < kBins; i += blockDim.x) bins[i] = 0;
  __syncthreads();

  // The first digit of the loss is its highest bits, and the last may overlap the one before.
  const bool of_loss = a.digit < kLossDigits;
  const int known = of_loss ? kLossBits - a.digit * kDigitBits : (kLossDigits + a.index_digits - a.digit) * kDigitBits;
  const int shift = larger(known - kDigitBits, 0);
  struct Seen { u32 kept, above; } seen = {};
  each_vector(a, [&](i64 first, const Acc* losses) {
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      seen.kept += !(losses[e] < 0), seen.above += is_above(a, losses[e]);
      if (losses[e] < 0 || is_above(a, losses[e])) continue;
      const Key key = key_of(a, losses[e], first + e);
      const u64 part = of_loss ? key.loss : key.index, found = of_loss ? selection.least.loss : selection.least.index;
      if ((part ^ found) >> known == 0 && (of_loss || key.loss == selection.least.loss))
        atomicAdd(bins + (part >> shift) % kBins, 1u);
    }
  });
  seen =
      block_reduce(seen, Seen{}, [](const Seen& p, const Seen& q) { return Seen{p.kept + q.kept, p.above + q.above}; });
  if (threadIdx.x == 0) atomicAdd(&a.counts->kept, u64(seen.kept)), atomicAdd(&a.counts->above, u64(seen.above));
  for (int i = threadIdx.x; i < kBins; i += blockDim.x) {
    if (bins[i]) atomicAdd(a.counts->bins + i, u64(bins[i]));
  }
  if (count_block(&a.counts->finished_blocks) == gridDim.x - 1) decide_digit(a, selection, of_loss, shift);
}

// Replaces each loss with its position's share of the mean, and leaves total.cu a sum from each block.
extern "C" __global__ void __launch_bounds__(kThreads, 4) sum_selected(const Args a) {
  const Selection selection = *a.selection;
  double sum = 0;
  each_vector(a, [&](i64 first, const Acc* losses) {
    Vector<Acc, kWidth> shares;
    Acc some = 0;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      const bool counts =
          is_above(a, losses[e]) || (losses[e] >= 0 && key_of(a, losses[e], first + e).reaches(selection.least));
      some += counts ? losses[e] : 0, shares.word[e] = counts ? Acc(selection.inverse) : 0;
    }
    *reinterpret_cast<Vector<Acc, kWidth>*>(a.losses + first) = shares;  // with no hint to leave the cache
    sum += some;
  });
  sum = block_reduce(sum, 0.0, Sum());
  if (threadIdx.x == 0) a.sums[blockIdx.x] = sum * selection.inverse;
}
