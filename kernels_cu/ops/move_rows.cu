// What chunked products need around cuBLAS: a chunk's rows are gathered by their slots (see kept_rows.cu), and their
// gradient is scattered back. Rows that are not kept are never read.
//
// Needs the types Real, Acc and Checked.
#include "core/positions.cuh"
#include "core/vector.cuh"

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

// An upstream gradient, with so many values for each slot.
struct Upstream {
  const Acc* values;
  i64 each;
};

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
  i64 results;  // that have an upstream gradient
  Upstream upstreams[3];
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
    // A row whose results are all dropped may hold NaN, which would reach the weight's gradient.
    bool counts = a.results == 0;
    for (int r = 0; r < a.results; ++r) {
      const auto [values, each] = a.upstreams[r];
      for (i64 k = 0; k < each && !counts; ++k) counts = values[slot * each + k] != 0;
    }
    counts &= a.slot_labels[slot] >= 0;
    copy_row(counts ? from : nullptr, a.stride, static_cast<Real*>(a.to) + slot * a.pitch, a.length, lane, lanes);
  });
}

// The bias, or zeros, as each row of the logits, which the product then adds to.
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

struct RescaleArgs {
  i64 count;
  const void* source;  // null for zeros
  void* to;
  const Acc *factor, *upstream;  // null for 1
};

template <class From, class To> DEVICE void rescale(const RescaleArgs& a) {
  const Acc factor = (a.factor ? *a.factor : 1) * (a.upstream ? *a.upstream : 1);
  if (a.source == a.to && factor == 1) return;
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  copy_row(static_cast<const From*>(a.source), 1, static_cast<To*>(a.to), a.count, thread, i64(gridDim.x) * blockDim.x,
           factor);
}

extern "C" __global__ void __launch_bounds__(256) rescale_narrow(const RescaleArgs a) { rescale<Real, Real>(a); }
extern "C" __global__ void __launch_bounds__(256) rescale_wide(const RescaleArgs a) { rescale<Acc, Real>(a); }
