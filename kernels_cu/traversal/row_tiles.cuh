// The row schedule's mathematics for short rows that follow each other without gaps.
//
// Such rows straddle 16-byte boundaries, and several lanes would each repeat the work for the whole
// row. So a block copies a tile of `on_chip` rows of each array to shared memory, where one thread
// goes along each row and leaves the gradients in its place.
//
// Needs what rows.cuh needs, kRun (elements at a time; 0 for no tiles) and kTail (the row length modulo kRun). A
// gradient has the type of its array.
#pragma once
#include "traversal/rows.cuh"
#include "traversal/tiles.cuh"

// A tile has a multiple of 16 rows, which aligns the next one.
template <int k> DEVICE auto* tile_of(const Args& a) {
  using T = typename Variable<k>::Type;
  if constexpr (k == 0) return reinterpret_cast<T*>(dynamic_shared());
  else return reinterpret_cast<T*>(tile_of<k - 1>(a) + a.on_chip * row_length(a));
}

// N elements of a row, with the alignment that all rows of its length have.
template <class T, int N> struct alignas(widest_access((kRun | kTail | 16) * sizeof(T))) Run { T of[N]; };

template <int k, int N> DEVICE auto& run_at(const Args& a, int element) {
  return *reinterpret_cast<Run<typename Variable<k>::Type, N>*>(tile_of<k>(a) + element);
}

// Calls visit(piece, its first element in the tile, Index<its length>) along a row.
template <class Visit> DEVICE void each_piece(const Args& a, int row, Visit visit) {
  const auto at = [&](int element, auto length) {
    constexpr int N = decltype(length)::k;
    Piece<N> piece;
    for_indices<kReads>([&](auto index) {
      constexpr int k = decltype(index)::k;
      const auto run = run_at<k, N>(a, element);
      piece.template vector<k>() = piece.template vector<k>().gather(run.of, 1);
    });
    visit(piece, element, length);
  };
  const int tail = (row + 1) * row_length(a) - kTail;
#pragma unroll 1
  for (int element = row * row_length(a); element < tail; element += kRun) at(element, Index<kRun>());
  if constexpr (kTail > 0) at(tail, Index<kTail>());
}

template <class Second> DEVICE void process_tile_row(const Args& a, const Position& at, int row, double& loss_sum) {
  Stats stats = Stats::empty();
  if (at.kept()) each_piece(a, row, [&](auto piece, int, auto) { add_piece(a, at, piece, 0, stats); });
  Totals totals = stats.finish(a, at, true, loss_sum);
  if constexpr (Second::kWanted) {
    Second sums = Second::empty();
    if (at.kept()) each_piece(a, row, [&](auto piece, int, auto) { sums.add(at, totals, piece); });
    sums.finish(a, at, totals, true, loss_sum);
  }
  if (!wants_gradient(a)) return;
  const Gradient gradient(a, at, totals);
  each_piece(a, row, [&](auto piece, int element, auto length) {
    constexpr int N = decltype(length)::k;
    Acc values[kReads][N] = {};
    if (at.kept()) differentiate_piece(a, gradient, piece, 0, values);
    for_indices<kReads>([&](auto index) {
      constexpr int k = decltype(index)::k;
      if (!gradient_of<k>(a)) return;
      Run<typename Variable<k>::Type, N> run;
      piece.template vector<k>().round(values[k]).scatter(run.of, 1);
      run_at<k, N>(a, element) = run;
    });
  });
}

// The whole kernel.
template <class Second = NoSecondSums> DEVICE void process_tiles(const Args& a) {
  if (gradient_is_ready(a)) return;
  double loss_sum = 0;
  for (i64 first = in_order(a, blockIdx.x, gridDim.x) * a.on_chip; first < a.positions.count;
       first += i64(gridDim.x) * a.on_chip) {
    const int rows = int(smaller(i64(a.on_chip), a.positions.count - first));
    for_indices<kReads>([&](auto index) {
      constexpr int k = decltype(index)::k;
      copy_in(input_of<k>(a) + first * row_length(a), tile_of<k>(a), rows * row_length(a));
    });
    finish_copies();
    __syncthreads();  // the tiles are in place
#pragma unroll 1
    for (int row = threadIdx.x; row < rows; row += kThreads) {
      process_tile_row<Second>(a, Position(a, locate(a.positions, first + row), true), row, loss_sum);
    }
    __syncthreads();  // every row is done
    if (!wants_gradient(a)) continue;
    for_indices<kReads>([&](auto index) {
      constexpr int k = decltype(index)::k;
      auto* to = reinterpret_cast<typename Variable<k>::Type*>(gradient_of<k>(a));
      if (to) copy_out(tile_of<k>(a), to + first * row_length(a), rows * row_length(a));
    });
    __syncthreads();  // the tiles have left before the next arrive
  }
  store_block_loss<false>(a, loss_sum);
}
