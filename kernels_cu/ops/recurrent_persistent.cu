// The schedule that takes all steps in one launch, with the recurrent weights on the chip.
//
// A cluster, often of one block, takes a tile of sequences in one direction. Each block has kUnits of
// the units, and the weights that lead to them. In each turn a thread plays two parts:
//  - It multiplies. It holds 4 rows of the block's weights, and one of several slices of their columns,
//    and leaves its share of each sequence's product in shared memory.
//  - It is one unit of one sequence. It adds up those shares, advances, and hands what it offers to
//    every block of the cluster.
//
// Needs what recurrent.cuh needs, kThreads, kResidentBlocks, kCluster, kUnits, kForwardSlices,
// kBackwardSlices, and kInRegisters (blocks of 4 by 4 weights; any more are in shared memory).
#include "ops/recurrent.cuh"

struct alignas(16) Four { Acc of[4]; };

template <bool kForward> struct Product {
  using Walker = Unit<kForward>;
  static constexpr int kRows = Walker::kReceives * kUnits, kColumns = Walker::kOffers * kPadded;
  static constexpr int kSlices = kForward ? kForwardSlices : kBackwardSlices, kWorkers = kRows / 4 * kSlices;
  static constexpr int kBlocks = (kColumns / 4 + kSlices - 1) / kSlices, kHeld = smaller(kBlocks, kInRegisters);
  static constexpr int kOffered = kBlocks * kSlices;  // Fours, with zeros after the last column

  Four held[kHeld][4];  // a block's rows

  // Shared memory: the other weights, the bias, and for each sequence its shares, what it offers (in two
  // copies, since a peer may be a turn ahead) and its span.
  static DEVICE Four* stored() { return reinterpret_cast<Four*>(dynamic_shared()); }
  static DEVICE Acc* bias() { return reinterpret_cast<Acc*>(stored() + (kBlocks - kHeld) * 4 * kWorkers); }
  static constexpr int kPerSequence = kWorkers + 2 * kOffered + 1;
  static DEVICE Four* shares(int nth) { return reinterpret_cast<Four*>(bias() + kSlots * kUnits) + nth * kPerSequence; }
  static DEVICE Four* offered(int nth, int turn) { return shares(nth) + kWorkers + turn % 2 * kOffered; }
  static DEVICE Span& span(int nth) { return *reinterpret_cast<Span*>(shares(nth) + kPerSequence - 1); }

  DEVICE Product(const Args& a, int direction, int first_unit) {
    const int row = threadIdx.x % (kRows / 4) * 4, unit = first_unit + row % kUnits;
    const Real* weights = a.weights + i64(direction) * kGates * kPadded * kPadded;
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      const int column = (b * kSlices + slice()) * 4;
      Four block[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (threadIdx.x >= kWorkers || unit >= kPadded || column >= kColumns) break;
        // Backward multiplies by the transpose.
        const int at =
            kForward ? (row / kUnits * kPadded + unit + i) * kPadded + column : (column + i) * kPadded + unit;
        const auto four = Vector<Real, 4>::load(weights + at, false);
#pragma unroll
        for (int j = 0; j < 4; ++j) (kForward ? block[i].of[j] : block[j].of[i]) = four.template get<Acc>(j);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (b < kHeld) held[b][i] = block[i];
        else if (threadIdx.x < kWorkers) stored()[((b - kHeld) * 4 + i) * kWorkers + threadIdx.x] = block[i];
      }
    }
  }

  static DEVICE int slice() { return threadIdx.x / (kRows / 4); }

  DEVICE void multiply(int nth, int turn) const {
    Four sums = {};
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      const Four values = offered(nth, turn)[b * kSlices + slice()];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Four row =
            b < kHeld ? held[smaller(b, kHeld - 1)][i] : stored()[((b - kHeld) * 4 + i) * kWorkers + threadIdx.x];
#pragma unroll
        for (int j = 0; j < 4; ++j) sums.of[i] += row.of[j] * values.of[j];
      }
    }
    shares(nth)[threadIdx.x] = sums;
  }

  static DEVICE Acc total(int nth, int row) {
    Four sums = {};  // four chains of additions, to wait less for each
#pragma unroll
    for (int s = 0; s < kSlices; ++s) sums.of[s % 4] += reinterpret_cast<const Acc*>(shares(nth))[s * kRows + row];
    return (sums.of[0] + sums.of[1]) + (sums.of[2] + sums.of[3]);
  }
};

DEVICE void arrive() {
  if constexpr (kCluster > 1) cluster_arrive();
}
DEVICE void wait_for_all() {
  if constexpr (kCluster > 1) cluster_wait();
  else __syncthreads();
}

template <bool kForward> DEVICE void walk_tile(const Args& a, int direction, int tile, int tiles) {
  using Weights = Product<kForward>;
  using Walker = Unit<kForward>;
  const int first_unit = blockIdx.x % kCluster * kUnits, own = threadIdx.x % kUnits, nth = threadIdx.x / kUnits;
  // Tiles take turns through the batch, which evens out their work if it is sorted by length.
  const int sequences = (a.batch - tile + tiles - 1) / tiles;
  const bool exists = nth < sequences && first_unit + own < kPadded;
  const Weights weights(a, direction, first_unit);
  Walker unit(a, direction, exists ? tile + nth * tiles : tile, first_unit + own);

  for (int i = threadIdx.x; i < sequences * Weights::kPerSequence; i += kThreads) Weights::shares(0)[i] = {};
  __syncthreads();  // the zeros are in place
  if (nth < sequences && own == 0) Weights::span(nth) = Walker(a, direction, tile + nth * tiles, 0).span;
  for (int s = 0; kForward && exists && nth == 0 && s < kSlots; ++s) {
    Weights::bias()[s * kUnits + own] = a.bias[(direction * kSlots + s) * kPadded + unit.unit];
  }
  if (exists) {
    unit.start();
    unit.row = unit.row_of(0), unit.later_row = unit.row_of(1);
    unit.load(0);
  }
  arrive(), wait_for_all();  // every block of the cluster is ready to be written to

#pragma unroll 1
  for (int turn = 0; turn <= a.steps; ++turn) {
#pragma unroll 1
    for (int each = 0; threadIdx.x < Weights::kWorkers && each < sequences; ++each) {
      if (Weights::span(each).has(turn - 1)) weights.multiply(each, turn);
    }
    __syncthreads();  // the shares are in place
    if (exists) {
      Acc received[Walker::kReceives], offers[Walker::kOffers];
#pragma unroll
      for (int g = 0; g < Walker::kReceives; ++g) received[g] = Weights::total(nth, g * kUnits + own);
      unit.advance(turn, received, Weights::bias() + own, kUnits, offers);
#pragma unroll
      for (int g = 0; g < Walker::kOffers; ++g) {
        Acc* to = reinterpret_cast<Acc*>(Weights::offered(nth, turn + 1)) + g * kPadded + unit.unit;
        if constexpr (kCluster == 1) *to = offers[g];
        else for_indices<kCluster>([&](auto rank) { store_to_peer(to, rank, offers[g]); });
      }
    }
    arrive();  // before the accesses to global memory, which it would wait for
    if (exists) {
      unit.store(turn);
      unit.row = unit.later_row, unit.later_row = unit.row_of(turn + 2);
      unit.load(turn + 1);
    }
    wait_for_all();  // the offers are in place, and the shares have been read
  }
  if (exists) unit.finish();
}

template <bool kForward> DEVICE void walk_tiles(const Args& a) {
  const int tiles = (a.batch + a.tile - 1) / a.tile;
  for (int number = blockIdx.x / kCluster; number < tiles * a.directions; number += gridDim.x / kCluster) {
    walk_tile<kForward>(a, number % a.directions, number / a.directions, tiles);
  }
}

extern "C" __global__ void CLUSTER_DIMS __launch_bounds__(kThreads, kResidentBlocks)
    forward(const __grid_constant__ Args a) {
  walk_tiles<true>(a);
}
extern "C" __global__ void CLUSTER_DIMS __launch_bounds__(kThreads, kResidentBlocks)
    backward(const __grid_constant__ Args a) {
  walk_tiles<false>(a);
}
