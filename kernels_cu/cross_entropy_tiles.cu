// Cross-entropy for short rows that follow each other without gaps, as in channels-last images.
//
// Such rows straddle 16-byte boundaries. So a block copies a tile of `on_chip` whole rows to shared
// memory in wide accesses, a thread turns each row into its gradient there, and the block copies
// the tile out again.
//
// Needs kThreads and kResidentBlocks.
#include "cross_entropy.cuh"

constexpr int kBunch = 4;

template <class T> DEVICE void copy_in(const T* from, T* tile, int count) {
  constexpr int kWidth = 16 / sizeof(T), kInFlight = 4;
  using Wide = Pack<T, kWidth>;
  const int packs = Wide::is_aligned(from) ? count / kWidth : 0;
  for (int first = threadIdx.x; first < packs; first += kInFlight * kThreads) {
    Wide loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads < packs) loaded[i] = Wide::load(from + (first + i * kThreads) * kWidth, true);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads < packs) reinterpret_cast<Wide*>(tile)[first + i * kThreads] = loaded[i];
    }
  }
#pragma unroll 8
  for (int i = packs * kWidth + threadIdx.x; i < count; i += kThreads) tile[i] = from[i];
}

template <class T> DEVICE void copy_out(const T* tile, T* to, int count) {
  constexpr int kWidth = 16 / sizeof(T);
  using Wide = Pack<T, kWidth>;
  const int packs = Wide::is_aligned(to) ? count / kWidth : 0;
  for (int i = threadIdx.x; i < packs; i += kThreads) {
    const Wide pack = reinterpret_cast<const Wide*>(tile)[i];
    pack.store(to + i * kWidth);
  }
  for (int i = packs * kWidth + threadIdx.x; i < count; i += kThreads) to[i] = tile[i];
}

// Calls visit(bunch) for the classes of a row in shared memory, a few at a time.
template <class Visit> DEVICE void for_bunches(const Args& a, const Real* x, const Target* y, Visit visit) {
  const auto unpack = [&](auto bunch) {
#pragma unroll
    for (int i = 0; i < bunch.kSize; ++i) {
      bunch.x[i] = i < bunch.count ? Acc(widen(x[bunch.first + i])) : -infinity<Acc>();
      if constexpr (kSoft) bunch.y[i] = i < bunch.count ? Acc(widen(y[bunch.first + i])) : 0;
    }
    return bunch;
  };
  int c = 0;
#pragma unroll 1
  for (; c + kBunch <= a.classes; c += kBunch) visit(unpack(Bunch<kBunch>{c, kBunch}));
  if (c < a.classes) visit(unpack(Bunch<kBunch - 1>{c, a.classes - c}));
}

template <class T, int N> DEVICE void store_bunch(T* to, const Acc (&values)[N], int count) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < count) Pack<T, 1>::round(values + i).scatter(to + i, 1);
  }
}

DEVICE Position position_of(const Args& a, i64 number) {
  const Offsets offsets = locate(a.positions, smaller(number, a.positions.count - 1));
  return Position(a, offsets.of[kTarget], offsets.of[kResult], number < a.positions.count);
}

template <class SoftTarget>
DEVICE void process_row(const Args& a, const Position& at, Real* x, SoftTarget* y, double& loss_sum) {
  Stats stats = Stats::empty();
  for_bunches(a, x, y, [&](const auto& bunch) { stats.add(a, at.label, bunch); });
  const Totals totals = stats.finish(a, at, true, loss_sum);
  if (!wants_gradient(a)) return;
  const Gradient gradient(a, at, totals);
  for_bunches(a, x, y, [&](auto bunch) {
    gradient.apply(a, bunch);
    store_bunch(x + bunch.first, bunch.x, bunch.count);
    if constexpr (kSoft) store_bunch(y + bunch.first, bunch.y, bunch.count);
  });
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
cross_entropy(const __grid_constant__ Args a) {
  if (gradient_is_ready(a)) return;
  Real* x = reinterpret_cast<Real*>(dynamic_shared());
  Target* y = reinterpret_cast<Target*>(x + a.on_chip * a.classes);
  double loss_sum = 0;
  for (i64 first = i64(blockIdx.x) * a.on_chip; first < a.positions.count; first += i64(gridDim.x) * a.on_chip) {
    const int rows = int(smaller(i64(a.on_chip), a.positions.count - first));
    const i64 start = first * a.classes;
    // Each label is asked for one step ahead, so that its wait overlaps other work.
    Position next = position_of(a, first + threadIdx.x);
    copy_in(a.input + start, x, rows * a.classes);
    if constexpr (kSoft) copy_in(a.target + start, y, rows * a.classes);
    __syncthreads();  // the tile is in place
    for (int row = threadIdx.x; row < rows; row += kThreads) {
      const Position at = next;
      if (row + kThreads < rows) next = position_of(a, first + row + kThreads);
      process_row(a, at, x + row * a.classes, y + row * a.classes, loss_sum);
    }
    __syncthreads();  // every row is done
    if (!wants_gradient(a)) continue;
    if (a.input_grad) copy_out(x, a.input_grad + start, rows * a.classes);
    if (kSoft && a.target_grad) copy_out(y, a.target_grad + start, rows * a.classes);
    __syncthreads();  // the tile has left before the next one arrives
  }
  store_block_loss<false>(a, loss_sum);
}
