// Cross-entropy where a position's classes lie side by side: its mathematics on the row schedule.
#include "math/softmax.cuh"

constexpr int kReads = kSoft ? 2 : 1;

DEVICE int row_length(const Args& a) { return a.classes; }
DEVICE i64 column_stride(const Args& a, int operand) { return a.class_stride[operand]; }
DEVICE constexpr int gradient_operand(int k) { return kInputGrad + k; }

template <int k> DEVICE auto input_of(const Args& a) {
  if constexpr (k == 0) return a.input;
  else return a.target;
}
template <int k> DEVICE auto gradient_of(const Args& a) {
  if constexpr (k == 0) return a.input_grad;
  else return a.target_grad;
}

template <int N> DEVICE Bunch<N, 1, true> unpack(const Piece<N>& piece, int first_class) {
  Bunch<N, 1, true> bunch = {first_class, N};
#pragma unroll
  for (int i = 0; i < N; ++i) bunch.set(i, piece, i);
  return bunch;
}

template <int N> DEVICE void add_piece(const Args& a, const Position& at, Piece<N> piece, int column, Stats& stats) {
  stats.add(a, at, unpack(piece, column));
}

template <int N>
DEVICE void differentiate_piece(const Args& a, const Gradient& gradient, Piece<N> piece, int column,
                                Acc (&values)[kReads][N]) {
  auto bunch = unpack(piece, column);
  gradient.apply<false>(a, bunch);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    values[0][i] = bunch.x[i];
    if constexpr (kSoft) values[kReads - 1][i] = bunch.y[i];
  }
}

#include "traversal/rows.cuh"

extern "C" __global__ void CLUSTER_DIMS __launch_bounds__(kThreads, kResidentBlocks)
    cross_entropy(const __grid_constant__ Args a) {
  check_if_asked(a);
  process_rows(a);
}
