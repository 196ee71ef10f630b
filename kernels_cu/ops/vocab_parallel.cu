// A softmax loss over classes that several processes split, in the order of their ranks.
//
// Forward gathers twice. First each process summarises its classes and labels, from which all learn their place, and
// whether any has a bad label. Then a traversal leaves the Stats of this process's classes, and finish_rows merges
// those of all. Backward is the usual one, from the saved Totals.
//
// Needs what softmax_head.cuh needs, and kStatsValues.
#include "math/softmax_head.cuh"

// This process's place among those that split the classes.
struct Shard {
  i64 first, classes;  // its first class, and those of all processes
  Acc uniform_share;
};

struct Summary {
  i64 classes, kept;
  u64 largest;   // of the labels that are not ignored, where a negative one is huge
  i64 position;  // of the first such
};

// The rule has this process's classes. The checked labels have no kBad: a bad label is merely too large.
struct SummaryArgs : CheckArgs {
  i64 process, processes;
  double smoothing;
  Summary* summaries;  // of the processes, and then of the parts
  Shard* shard;
};

DEVICE Summary merge_summaries(const Summary& a, const Summary& b) {
  const bool is_first = a.largest > b.largest || (a.largest == b.largest && a.position < b.position);
  return {a.classes, a.kept + b.kept, is_first ? a.largest : b.largest, is_first ? a.position : b.position};
}

extern "C" __global__ void __launch_bounds__(1024) summarise(const __grid_constant__ SummaryArgs a) {
  const Summary none = {a.rule.classes, 0, 0, a.positions.count};
  Summary summary = none;
#pragma unroll 4
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < a.positions.count; i += a.parts * blockDim.x) {
    const Label label = a.labels[locate(a.positions, i).of[0]];
    const bool is_ignored = classify(label, a.rule) == kIgnored;
    a.checked[i] = is_ignored ? kIgnored : int(smaller(u64(label), u64(softmax::kNoClass)));
    if (!is_ignored) summary = merge_summaries(summary, {0, 1, u64(label), i});
  }
  summary = block_reduce(summary, none, merge_summaries);
  if (threadIdx.x == 0) a.summaries[a.parts == 1 ? a.process : a.processes + blockIdx.x] = summary;
}

// Follows summarise where that ran on several blocks.
extern "C" __global__ void __launch_bounds__(32) join_parts(const __grid_constant__ SummaryArgs a) {
  Summary summary = {a.rule.classes, 0, 0, a.positions.count};
  for (i64 part = threadIdx.x; part < a.parts; part += 32)
    summary = merge_summaries(summary, a.summaries[a.processes + part]);
  summary = lanes_reduce<32>(summary, merge_summaries);
  if (threadIdx.x == 0) a.summaries[a.process] = summary;
}

extern "C" __global__ void __launch_bounds__(32) join_processes(const __grid_constant__ SummaryArgs a) {
  if (threadIdx.x != 0) return;
  i64 first = 0, classes = 0;
  Summary all = {0, 0, 0, a.positions.count};
  for (i64 process = 0; process < a.processes; ++process) {
    if (process == a.process) first = classes;
    classes += a.summaries[process].classes;
    all = merge_summaries(all, a.summaries[process]);
  }
  *a.shard = {first, classes, Acc(a.smoothing / larger(classes, 1ll))};
  const bool bad = all.kept > 0 && all.largest >= u64(classes);
  write_header(a, double(a.summaries[a.process].kept), bad);
  if (bad) report_bad_label(a, all.largest, smaller(all.position, a.positions.count - 1), classes);
  else report_none(a);
}

struct ShardedArgs : SoftmaxOperands {
  const Shard* shard;
  i64 process, processes;
  void* gathered;  // forward only: each process's Stats of each position
};

struct Sharded : softmax::Base {
  using Args = ShardedArgs;
  using Gradient = softmax::HeadGradient;

  struct Position : softmax::Position {
    DEVICE Position() {}
    DEVICE Position(const Args& a, const Given& given, bool exists, int group)
        : softmax::Position(a, given, exists, group) {
      const int own = label - int(a.shard->first);
      if (kept()) label = label >= a.shard->classes ? kBad : u32(own) < u32(a.columns) ? own : softmax::kNoClass;
      masses = {a.shard->uniform_share};
    }
  };

  struct Stats : softmax::Stats {
    static DEVICE Stats empty() { return {softmax::Stats::empty()}; }
    static DEVICE Stats& of(const Args& a, i64 process, const Position& at) {
      return static_cast<Stats*>(a.gathered)[process * a.positions.count + at.index];
    }

    DEVICE Totals finish(const Args& a, const Position& at, bool is_writer, ThreadSums&) const {
      if (is_writer) of(a, a.process, at) = *this;
      return {};
    }
  };
  static_assert(sizeof(Stats) == kStatsValues * sizeof(Acc), "as the host has laid them out");
};

extern "C" __global__ void __launch_bounds__(256) finish_rows(const __grid_constant__ ShardedArgs a) {
  ThreadSums sums = {};
  for (i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x; row < a.positions.count;
       row += i64(gridDim.x) * blockDim.x) {
    const Sharded::Position at(a, softmax::Given(a, locate(a.positions, row)), true, 0);
    auto stats = softmax::HeadStats::empty();
    for (i64 process = 0; process < a.processes; ++process) stats.merge(a, Sharded::Stats::of(a, process, at));
    stats.finish(a, at, true, sums);
  }
  sums.store<1, false>(a);
}
