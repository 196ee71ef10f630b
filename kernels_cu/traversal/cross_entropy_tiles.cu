// Cross-entropy for short rows that follow each other in C order, as in channels-last images.
//
// Such rows straddle 16-byte boundaries. So a block copies a tile of `on_chip` whole rows to shared
// memory in wide accesses, turns each row into its gradient there, and copies the tile out again.
// kSplit neighbouring lanes share a row, each taking every kSplit-th class.
//
// Needs kThreads, kSplit, kHeld (classes per lane), kSure (how many of those always exist) and
// kResidentBlocks. The loss is the `Math` of cross_entropy.cuh, or one that was defined before this file.
#include "math/softmax.cuh"
#include "traversal/tiles.cuh"

constexpr int kRowsAtOnce = kThreads / kSplit;
using ClassSums = Math::ClassSums<kHeld>;

// x and y point at the row in the tile.
template <class SoftTarget>
DEVICE void process_row(const Args& a, const Position& at, bool exists, Real* x, SoftTarget* y, double& loss_sum,
                        ClassSums& sums) {
  const int part = threadIdx.x % kSplit;
  Bunch<kHeld, kSplit, false> bunch = {part, (a.classes - part + kSplit - 1) / kSplit, kSure};
  if (exists) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      bunch.x[i] = bunch.has(i) ? Acc(widen(x[bunch.class_of(i)])) : -infinity<Acc>();
      if constexpr (kSoft) bunch.y[i] = bunch.has(i) ? Acc(widen(y[bunch.class_of(i)])) : 0;
    }
  }
  auto stats = Math::Stats::empty();
  stats.add(a, at, bunch);
  stats.template merge_lanes<kSplit>(a);
  const auto totals = stats.finish(a, at, exists && part == 0, loss_sum);
  if (!(Math::kTallies || wants_gradient(a)) || !exists) return;
  Math::Gradient(a, at, totals).apply(a, bunch);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (!bunch.has(i)) break;
    if (sums.add(i, bunch.x[i], bunch.y[i]); Math::kTallies) continue;
    put(x + bunch.class_of(i), bunch.x[i]);
    if (kSoft && a.target_grad) put(y + bunch.class_of(i), bunch.y[i]);
  }
}

DEVICE void process_range(const Args& a, const Range& range, double& loss_sum) {
  const int my_row = threadIdx.x / kSplit;
  Real* x = reinterpret_cast<Real*>(dynamic_shared());
  Target* y = reinterpret_cast<Target*>(x + a.on_chip * a.classes);
  const Header header = *a.saved;
  ClassSums sums = {};
  for (i64 first = range.begin + range.block * a.on_chip; first < range.end; first += range.blocks * a.on_chip) {
    const int rows = int(smaller(i64(a.on_chip), range.end - first));
    const i64 start = first * a.classes;
    // Each label is asked for one step ahead, so that its wait overlaps other work.
    Given next(a, first + smaller(my_row, rows - 1));
    copy_in(a.input + start, x, rows * a.classes);
    if constexpr (kSoft) copy_in(a.target + start, y, rows * a.classes);
    finish_copies();
    __syncthreads();  // the tile is in place
                      // Lanes past the last row still take part in their warp's shuffles.
#pragma unroll 1
    for (int done = 0; done < rows; done += kRowsAtOnce) {
      const int row = done + my_row;
      Position at(a, header, next, first + smaller(row, rows - 1), row < rows);
      at.group = range.group;
      next = Given(a, first + smaller(row + kRowsAtOnce, rows - 1));
      process_row(a, at, row < rows, x + row * a.classes, y + row * a.classes, loss_sum, sums);
    }
    __syncthreads();  // every row is done
    if (!wants_gradient(a)) continue;
    if (a.input_grad) copy_out(x, a.input_grad + start, rows * a.classes);
    if (kSoft && a.target_grad) copy_out(y, a.target_grad + start, rows * a.classes);
    __syncthreads();  // the tile has left before the next one arrives
  }
  sums.hand_in<kSplit, false>(a, range, threadIdx.x % kSplit, kSplit);
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks) cross_entropy(const __grid_constant__ Args a) {
  Math::each_range(a, [&](const Range& range, double& loss_sum) { process_range(a, range, loss_sum); });
}
