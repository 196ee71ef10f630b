// What a chunked loss needs around its matrix products and the loss of its rows.
//
// list_rows gives each row a slot, the kept rows first, so that a chunk is a run of slots. A chunk's
// rows are gathered, and their gradient is scattered back. Rows that are not kept are never read.
//
// Needs what labels.cuh needs, and the type Real.
#include "math/labels.cuh"

struct ListArgs {
  Positions<1> positions;
  LabelRule rule;
  i64 weight_stride;
  i64 reduced;
  i64 each;         // rows that a block lists
  double steepest;  // bounds the gradient of a logit, besides the class weights
  const Label* labels;
  const Weight* weight;
  Header* header;
  Acc* factor;  // from the gradients of forward to those for an upstream value of 1
  int* rows;    // of the slots
  Checked* slot_labels;
  int* counts;       // of the kept rows of each block, if there are several
  Mailbox* mailbox;  // for the count of all kept rows, or null
};

// Forward differentiates for an upstream value of 1, but in float16 at the largest scale at which no
// logit's gradient can overflow.
DEVICE void choose_scale(const ListArgs& a) {
  constexpr bool kIsNarrow = kIsSame<Real, f16>;
  Acc heaviest = kWeighted ? 0 : 1;
  if constexpr (kIsNarrow && kWeighted) {
    for (i64 c = threadIdx.x; c < a.rule.classes; c += blockDim.x) {
      heaviest = maximum(heaviest, fabs(Acc(widen(a.weight[c * a.weight_stride]))));
    }
    heaviest = block_reduce(heaviest, Acc(0), [](Acc p, Acc q) { return maximum(p, q); });
  }
  if (threadIdx.x != 0) return;
  *a.factor = 1;
  if (!kIsNarrow || !a.reduced) return;
  const float bound = float(larger(heaviest + a.steepest, 1e-30));
  const float scale = bit_cast<float>(bit_cast<u32>(32768 / bound) & 0x7f800000);
  *a.factor = a.header->inverse / scale;
  a.header->inverse = scale;
}

DEVICE int label_of(const ListArgs& a, int row) {
  const int label = classify(a.labels[locate(a.positions, row).of[0]], a.rule);
  return a.header->spoiled != 0 ? kBad : label;
}
DEVICE int end_of_block(const ListArgs& a) { return int(smaller((blockIdx.x + 1) * a.each, a.positions.count)); }

extern "C" __global__ void __launch_bounds__(1024) count_rows(const __grid_constant__ ListArgs a) {
  int kept = 0;
#pragma unroll 4
  for (int row = blockIdx.x * a.each + threadIdx.x; row < end_of_block(a); row += blockDim.x)
    kept += label_of(a, row) >= 0;
  kept = block_reduce(kept, 0, Sum());
  if (threadIdx.x == 0) a.counts[blockIdx.x] = kept;
}

extern "C" __global__ void __launch_bounds__(1024) list_rows(const __grid_constant__ ListArgs a) {
  constexpr int kRun = 4;
  __shared__ int of_warp[32];
  const int count = int(a.positions.count), end = end_of_block(a), lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  // The sum over the lanes, and adds that over the earlier ones to `before`.
  const auto scan = [&](int sum, int& before) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int other = lane_exchange(sum, distance);
      sum += other, before += lane & distance ? other : 0;
    }
    return sum;
  };

  int kept = 0;
  for (int block = lane; block < blockIdx.x; block += 32) kept += a.counts[block];
  kept = lanes_reduce<32>(kept, Sum());
  for (int start = blockIdx.x * a.each; start < end; start += blockDim.x * kRun) {
    const int first = start + threadIdx.x * kRun;
    int labels[kRun], mine = 0, before = kept;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      labels[i] = first + i < end ? label_of(a, first + i) : kIgnored;
      mine += labels[i] >= 0;
    }
    const int in_warp = scan(mine, before);
    if (lane == 0) of_warp[warp] = in_warp;
    __syncthreads();  // every warp's count is in place
    const int theirs = lane < blockDim.x / 32 ? of_warp[lane] : 0;
    before += lanes_reduce<32>(lane < warp ? theirs : 0, Sum());
    kept += lanes_reduce<32>(theirs, Sum());
    __syncthreads();  // and has been read before the next arrives
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (first + i >= end) break;
      const int slot = labels[i] >= 0 ? before++ : count - 1 - (first + i - before);
      a.rows[slot] = first + i, a.slot_labels[slot] = labels[i];
    }
  }
  if (blockIdx.x + 1 < gridDim.x) return;
  if (threadIdx.x == 0 && a.mailbox) tell_host(a.mailbox->count, kept + 1);
  choose_scale(a);
}

// A thread's share of a row, times a factor. Zeros stay zeros whatever that is, and null gives zeros.
template <class From, class To>
DEVICE void copy_row(const From* from, i64 stride, To* to, i64 length, i64 lane, i64 lanes, Acc factor = 1) {
  constexpr int N = 16 / sizeof(To);
  using Read = Vector<From, N>;
  const bool reads_wide = stride == 1 && Read::is_aligned(from), writes_wide = Vector<To, N>::is_aligned(to);
  const auto scaled = [&](Acc value) { return value == 0 ? value : value * factor; };
  for (i64 c = lane * N; c + N <= length; c += lanes * N) {
    const Read vector = !from        ? Read{}
                        : reads_wide ? Read::load(from + c, false)
                                     : Read::gather(from + c * stride, stride);
    Acc values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = scaled(vector.template get<Acc>(i));
    if (writes_wide) Vector<To, N>::round(values).store(to + c);
    else Vector<To, N>::round(values).scatter(to + c, 1);
  }
  for (i64 c = length / N * N + lane; c < length; c += lanes) put(to + c, from ? scaled(widen(from[c * stride])) : 0);
}

struct MoveArgs {
  Positions<1> positions;  // of the input's rows
  i64 length;
  i64 stride;  // along a row that is read
  i64 pitch;   // of the chunk
  i64 lane_bits;
  i64 slots;
  const int* rows;
  const Checked* slot_labels;
  const void* source;
  void* to;
  const Acc* upstream;  // of each row, or null
  i64 upstream_stride;
  Acc* slot_upstream;
};

// Calls move(slot, lane, lanes), with 2^lane_bits threads for each slot.
template <class Move> DEVICE void each_slot(const MoveArgs& a, Move move) {
  const i64 lanes = 1ll << a.lane_bits;
  for (i64 job = i64(blockIdx.x) * blockDim.x + threadIdx.x; job < a.slots * lanes;
       job += i64(gridDim.x) * blockDim.x) {
    move(job >> a.lane_bits, job & (lanes - 1), lanes);
  }
}

extern "C" __global__ void __launch_bounds__(256) gather_rows(const __grid_constant__ MoveArgs a) {
  each_slot(a, [&](i64 slot, i64 lane, i64 lanes) {
    const Real* from = static_cast<const Real*>(a.source) + locate(a.positions, a.rows[slot]).of[0];
    const Acc upstream = a.upstream ? a.upstream[a.rows[slot] * a.upstream_stride] : 1;
    const bool counts = a.slot_labels[slot] >= 0 && upstream != 0;  // or a NaN would reach the weight's gradient
    copy_row(counts ? from : nullptr, a.stride, static_cast<Real*>(a.to) + slot * a.pitch, a.length, lane, lanes);
    if (a.upstream && lane == 0) a.slot_upstream[slot] = upstream;
  });
}

// The bias as each row of the logits, which the product then adds to.
extern "C" __global__ void __launch_bounds__(256) spread_bias(const __grid_constant__ MoveArgs a) {
  each_slot(a, [&](i64 slot, i64 lane, i64 lanes) {
    copy_row(static_cast<const Real*>(a.source), a.stride, static_cast<Real*>(a.to) + slot * a.pitch, a.length, lane,
             lanes);
  });
}

// In float16 the input's gradient stays wide until it is rescaled.
extern "C" __global__ void __launch_bounds__(256) scatter_rows(const __grid_constant__ MoveArgs a) {
  using Early = Choose<kIsSame<Real, f16>, Acc, Real>;
  each_slot(a, [&](i64 slot, i64 lane, i64 lanes) {
    const Acc* from = a.slot_labels[slot] < 0 ? nullptr : static_cast<const Acc*>(a.source) + slot * a.pitch;
    copy_row(from, 1, static_cast<Early*>(a.to) + a.rows[slot] * a.length, a.length, lane, lanes);
  });
}

struct LossArgs {
  i64 slots;
  i64 reduced;
  const int* rows;
  const Checked* slot_labels;
  const Acc* losses;  // of the kept slots
  const Header* header;
  Acc* result;
  double* sums;  // for total.cu, if several blocks reduce
};

extern "C" __global__ void __launch_bounds__(1024) collect_losses(const LossArgs a) {
  double sum = 0;
#pragma unroll 4
  for (i64 slot = i64(blockIdx.x) * blockDim.x + threadIdx.x; slot < a.slots; slot += i64(gridDim.x) * blockDim.x) {
    const int label = a.slot_labels[slot];
    const Acc loss = label >= 0 ? a.losses[slot] : label == kBad ? not_a_number<Acc>() : 0;
    if (a.reduced) sum += loss;
    else a.result[a.rows[slot]] = loss;
  }
  if (!a.reduced) return;
  sum = block_reduce(sum, 0.0, Sum());
  if (threadIdx.x != 0) return;
  if (gridDim.x == 1) *a.result = Acc(sum / a.header->denominator);
  else a.sums[blockIdx.x] = sum;
}

struct RescaleArgs {
  i64 count;
  const void* source;  // null for zeros
  void* to;
  const Acc* factor;
  const Acc* upstream;  // null for 1
};

template <class From, class To> DEVICE void rescale(const RescaleArgs& a) {
  const Acc factor = *a.factor * (a.upstream ? *a.upstream : 1);
  if (a.source == a.to && factor == 1) return;
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  copy_row(static_cast<const From*>(a.source), 1, static_cast<To*>(a.to), a.count, thread, i64(gridDim.x) * blockDim.x,
           factor);
}

extern "C" __global__ void __launch_bounds__(256) rescale_narrow(const RescaleArgs a) { rescale<Real, Real>(a); }
extern "C" __global__ void __launch_bounds__(256) rescale_wide(const RescaleArgs a) { rescale<Acc, Real>(a); }
