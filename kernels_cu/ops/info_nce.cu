// What InfoNCE needs around its matrix products and cross-entropy: the labels, the mean, and the
// gradient of the logits, which in the symmetric loss belongs to a row and a column at once.
//
// Needs the types Logit and Acc, and kSymmetric.
#include "core/reduce.cuh"
#include "core/vector.cuh"

constexpr int kWidth = 16 / sizeof(Logit), kThreads = 256, kInFlight = 4;

struct Scales {
  Acc gain;   // of the logits' gradient
  Acc share;  // of one loss in the mean, over that gain
};

struct Args {
  i64 queries;
  i64 pitch;         // of the logits and their gradient: whole vectors
  i64 vector_lanes;  // threads along a row, in differentiate
  const Logit* logits;
  int* labels;
  Acc* losses;  // of each row and then, if kSymmetric, of each column
  Scales* scales;
  Acc* result;
  Logit* gradient;
  const Acc* upstream;
  Acc* factor;
};

extern "C" __global__ void __launch_bounds__(kThreads) count_up(const Args a) {
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < a.queries; i += i64(gridDim.x) * blockDim.x)
    a.labels[i] = int(i);
}

// No entry of the gradient exceeds the sum of the losses, or 2. It is stored times a gain that takes
// that bound to the top of float16, so that a confident batch does not underflow.
extern "C" __global__ void __launch_bounds__(1024) take_mean(const Args a) {
  double sum = 0;
  for (i64 i = threadIdx.x; i < a.queries; i += blockDim.x)
    sum += a.losses[i] + (kSymmetric ? a.losses[a.queries + i] : 0);
  sum = block_reduce(sum, 0.0, Sum());
  if (threadIdx.x != 0) return;
  const double terms = double(a.queries) * (1 + kSymmetric);
  const Acc gain = kIsHalf<Logit> ? 16384 / larger(smaller(sum, 1.0), 1e-30) : 1;
  *a.result = Acc(sum / terms);
  *a.scales = {gain, Acc(1 / (larger(terms, 1.0) * gain))};
}

// Row or column i, as seen from its right answer: another entry z has probability exp(z - answer - loss).
struct Line {
  Acc answer, loss;

  DEVICE Line() {}
  DEVICE Line(const Args& a, const Acc* losses, i64 i) : answer(widen(a.logits[i * (a.pitch + 1)])), loss(losses[i]) {}
  DEVICE Acc probability(Acc z) const { return exponential(z - answer - loss); }
};

// A thread keeps one vector of columns, and walks down the rows.
extern "C" __global__ void __launch_bounds__(kThreads) differentiate(const Args a) {
  if (blockIdx.x == 0 && threadIdx.x == 0) *a.factor = *a.upstream * a.scales->share;
  const Acc gain = a.scales->gain;
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x,
            row_lanes = i64(gridDim.x) * blockDim.x / a.vector_lanes;
  if (thread / a.vector_lanes >= row_lanes) return;
  for (i64 column = thread % a.vector_lanes * kWidth; column < a.pitch; column += a.vector_lanes * kWidth) {
    Line columns[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth * kSymmetric; ++i)
      columns[i] = Line(a, a.losses + a.queries, smaller(column + i, a.queries - 1));
    for (i64 first = thread / a.vector_lanes; first < a.queries; first += kInFlight * row_lanes) {
      Vector<Logit, kWidth> loaded[kInFlight];
      Line rows[kInFlight];
#pragma unroll
      for (int r = 0; r < kInFlight; ++r) {
        const i64 row = smaller(first + r * row_lanes, a.queries - 1);
        loaded[r] = loaded[r].load(a.logits + row * a.pitch + column, false);
        rows[r] = Line(a, a.losses, row);
      }
#pragma unroll
      for (int r = 0; r < kInFlight; ++r) {
        const i64 row = first + r * row_lanes;
        if (row >= a.queries) break;
        Acc values[kWidth];
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          const Acc z = loaded[r].get<Acc>(i);
          values[i] =
              gain * (rows[r].probability(z) + (kSymmetric && column + i < a.queries ? columns[i].probability(z) : 0));
        }
        if (u64(row - column) < kWidth) {
          const Acc own = gain * (expm1(-rows[r].loss) + (kSymmetric ? expm1(-a.losses[a.queries + row]) : 0));
#pragma unroll
          for (int i = 0; i < kWidth; ++i) values[i] = row - column == i ? own : values[i];
        }
        Vector<Logit, kWidth>::round(values).store(a.gradient + row * a.pitch + column);
      }
    }
  }
}
