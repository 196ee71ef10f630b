// Top-1 accuracy, reciprocal rank and average precision, with a block for each pool.
//
// Only the ranks of the relevant candidates matter. A block sorts up to kChunk of those at a time,
// and then finds, for every candidate, the first of them that it is ranked ahead of.
//
// Needs what labels.cuh needs (the labels are the lengths), the types Score and Relevance, kChunk
// and kHasLengths.
#include "math/labels.cuh"

enum Operand { kScores, kRelevant, kLengths };
using Key = decltype(widen(Score()));
constexpr int kInFlight = 4;

struct Metrics { double top1, reciprocal_rank, precision, pools; };

DEVICE Metrics add_metrics(const Metrics& a, const Metrics& b) {
  return {a.top1 + b.top1, a.reciprocal_rank + b.reciprocal_rank, a.precision + b.precision, a.pools + b.pools};
}

struct Args {
  Positions<3> pools;
  LabelRule rule;
  i64 candidates;
  i64 score_stride;
  i64 relevance_stride;
  i64 parts;  // blocks of rank_pools
  const Score* scores;
  const Relevance* relevant;
  const Label* lengths;
  Metrics* partials;
  Acc *top1, *mrr, *map;
};

struct Pool {
  const Args& a;
  OffsetsOf<3> offsets;
  int length;  // negative if it is bad

  DEVICE Pool(const Args& a, i64 number) : a(a), offsets(locate(a.pools, number)) {
    length = kHasLengths ? classify(a.lengths[offsets.of[kLengths]], a.rule) : int(a.candidates);
  }

  // Calls visit(index, score, is_relevant) for this thread's candidates of a step that starts at `first`.
  template <class Visit> DEVICE void step(int first, int end, Visit visit) const {
    Key scores[kInFlight];
    bool relevant[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const i64 index = smaller(int(first + i * blockDim.x + threadIdx.x), end - 1);
      scores[i] = widen(a.scores[offsets.of[kScores] + index * a.score_stride]);
      relevant[i] = widen(a.relevant[offsets.of[kRelevant] + index * a.relevance_stride]) > 0;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (const int index = first + i * blockDim.x + threadIdx.x; index < end) visit(index, scores[i], relevant[i]);
    }
  }
};

// A bitonic sort, from the largest down, which leaves out the comparisons with places past the end.
DEVICE void sort_descending(Key* keys, int count) {
  for (int size = 2; size < 2 * count; size *= 2) {
    for (int distance = size / 2; distance > 0; distance /= 2) {
      for (int i = threadIdx.x; i < count; i += blockDim.x) {
        const int j = i ^ (distance == size / 2 ? size - 1 : distance);
        if (i < j && j < count && keys[i] < keys[j]) {
          const Key lower = keys[i];
          keys[i] = keys[j], keys[j] = lower;
        }
      }
      __syncthreads();
    }
  }
}

struct Ahead { int relevant, irrelevant; };
struct Ranks {
  double precision;
  int best, relevant;
};  // a NaN score makes `precision` NaN

extern "C" __global__ void __launch_bounds__(256) rank_pools(const __grid_constant__ Args a) {
  __shared__ Key keys[kChunk];
  __shared__ Ahead ahead[kChunk], of_thread[256];
  __shared__ int collected;
  const int step = kInFlight * blockDim.x;
  const Ranks none = {0, 0x7fffffff, 0};
  Metrics metrics = {};
  for (i64 number = blockIdx.x; number < a.pools.count; number += gridDim.x) {
    const Pool pool(a, number);
    Ranks ranks = none;
    if (pool.length < 0) ranks.precision = not_a_number<double>();
    for (int start = 0, end = 0; start < pool.length; start = end) {
      if (threadIdx.x == 0) collected = 0;
      int count = 0;
      for (; end < pool.length && count + step <= kChunk; end += step) {
        __syncthreads();  // `collected` has been read, and the last chunk is done with
        pool.step(end, pool.length, [&](int, Key score, bool relevant) {
          if (score != score) ranks.precision = not_a_number<double>();
          if (!relevant) return;
          const int slot = atomicAdd(&collected, 1);
          keys[slot] = score, ahead[slot] = {};
        });
        __syncthreads();
        count = collected;
      }
      sort_descending(keys, count);

      // An irrelevant candidate wins a tie. Among relevant ones any fixed order gives the same sums.
      for (int first = 0; count && first < pool.length; first += step) {
        pool.step(first, pool.length, [&](int index, Key score, bool relevant) {
          if (relevant && start <= index && index < end) return;
          int low = 0;
          for (int high = count; low < high;) {
            const int middle = (low + high) / 2;
            if (relevant && index >= end ? score > keys[middle] : score >= keys[middle]) high = middle;
            else low = middle + 1;
          }
          if (low < count) atomicAdd(relevant ? &ahead[low].relevant : &ahead[low].irrelevant, 1);
        });
      }
      __syncthreads();  // every candidate is counted

      // Running sums of those counts, with a run of the chunk for each thread.
      const int each = (count + blockDim.x - 1) / blockDim.x, from = threadIdx.x * each,
                to = smaller(from + each, count);
      Ahead sum = {};
      const auto add = [&](const Ahead& more) { sum.relevant += more.relevant, sum.irrelevant += more.irrelevant; };
      for (int j = from; j < to; ++j) add(ahead[j]);
      of_thread[threadIdx.x] = sum;
      __syncthreads();
      sum = {};
      for (int thread = 0; from < to && thread < threadIdx.x; ++thread) add(of_thread[thread]);
      for (int j = from; j < to; ++j) {
        add(ahead[j]);
        const int hits = sum.relevant + j + 1, rank = hits + sum.irrelevant;
        ranks = {ranks.precision + double(hits) / rank, smaller(ranks.best, rank), ranks.relevant + 1};
      }
    }
    ranks = block_reduce(ranks, none, [](const Ranks& p, const Ranks& q) {
      return Ranks{p.precision + q.precision, smaller(p.best, q.best), p.relevant + q.relevant};
    });
    __syncthreads();  // before the next pool's reduction
    const double spoiled = ranks.precision * 0;
    metrics = add_metrics(metrics, {spoiled, spoiled, spoiled, 0});
    if (ranks.relevant)
      metrics = add_metrics(metrics, {double(ranks.best == 1), 1.0 / ranks.best, ranks.precision / ranks.relevant, 1});
  }
  if (threadIdx.x == 0) a.partials[blockIdx.x] = metrics;
}

extern "C" __global__ void __launch_bounds__(1024) average_pools(const __grid_constant__ Args a) {
  Metrics sum = {};
  for (i64 i = threadIdx.x; i < a.parts; i += blockDim.x) sum = add_metrics(sum, a.partials[i]);
  sum = block_reduce(sum, Metrics{}, add_metrics);
  if (threadIdx.x != 0) return;
  *a.top1 = Acc(sum.top1 / sum.pools), *a.mrr = Acc(sum.reciprocal_rank / sum.pools),
  *a.map = Acc(sum.precision / sum.pools);
}
