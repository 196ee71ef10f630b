// Gives each row a slot, the kept rows first, so that a chunk of work is a run of slots. The last kernel sums the
// slots' losses.
//
// Needs what labels.cuh needs.
#include "math/labels.cuh"

struct ListArgs {
  i64 count;
  i64 each;               // rows that a block lists
  i64 tokens;             // labels of a row
  const Checked* labels;  // or null, to keep all rows
  const Header* header;
  int* rows;  // of the slots
  Checked* slot_labels;
  int* counts;       // of the kept rows of each block, if there are several
  Mailbox* mailbox;  // for the count of all kept rows, or null
};

// A row is kept if any of its labels is a class.
DEVICE int label_of(const ListArgs& a, int row) {
  int label = kIgnored;
  for (i64 k = 0; k < a.tokens && label < 0; ++k) {
    const int token = a.labels ? a.labels[row * a.tokens + k] : 0;
    label = token == kIgnored ? label : token;
  }
  return a.header->spoiled != 0 ? kBad : label;
}
DEVICE int end_of_block(const ListArgs& a) { return int(smaller((blockIdx.x + 1) * a.each, a.count)); }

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
  const int count = int(a.count), end = end_of_block(a), lane = threadIdx.x % 32, warp = threadIdx.x / 32;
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
  if (blockIdx.x + 1 == gridDim.x && threadIdx.x == 0 && a.mailbox) tell_host(a.mailbox->count, kept + 1);
}

struct ScaleArgs {
  i64 weights;
  i64 weight_stride;
  double steepest;     // what a logit's gradient can have beyond the heaviest weight
  double temperature;  // which divides it
  const Weight* weight;
  const Header* header;
  Header* scaled;  // for the loss of the rows
  Acc* factor;     // from the gradients that it then gives to those for an upstream value of 1
};

// In float16, forward differentiates at the largest scale at which no logit's gradient can overflow.
extern "C" __global__ void __launch_bounds__(1024) choose_scale(const ScaleArgs a) {
  Acc heaviest = a.weight ? 0 : 1;
  for (i64 c = threadIdx.x; c < a.weights; c += blockDim.x) {
    heaviest = maximum(heaviest, fabs(Acc(widen(a.weight[c * a.weight_stride]))));
  }
  heaviest = block_reduce(heaviest, Acc(0), [](Acc p, Acc q) { return maximum(p, q); });
  if (threadIdx.x != 0) return;
  const float bound = float(larger((heaviest + a.steepest) / a.temperature, 1e-30));
  const float scale = bit_cast<float>(bit_cast<u32>(32768 / bound) & 0x7f800000);
  *a.scaled = {1 / scale, scale, a.header->spoiled}, *a.factor = a.header->inverse / scale;
}

struct LossArgs {
  i64 slots;
  const Checked* slot_labels;
  const Acc* losses;  // of the kept slots
  const Header* header;
  Acc* result;
  double* sums;  // for total.cu, if there are several blocks
};

extern "C" __global__ void __launch_bounds__(1024) sum_losses(const LossArgs a) {
  double sum = 0;
#pragma unroll 4
  for (i64 slot = i64(blockIdx.x) * blockDim.x + threadIdx.x; slot < a.slots; slot += i64(gridDim.x) * blockDim.x) {
    const int label = a.slot_labels[slot];
    sum += label >= 0 ? a.losses[slot] : label == kBad ? not_a_number<Acc>() : 0;
  }
  sum = block_reduce(sum, 0.0, Sum());
  if (threadIdx.x != 0) return;
  if (gridDim.x == 1) *a.result = Acc(sum / a.header->denominator);
  else a.sums[blockIdx.x] = sum;
}
