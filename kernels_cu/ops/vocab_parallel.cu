// Cross-entropy over classes that several processes split, in the order of their ranks.
//
// Forward gathers twice. First each process offers its count of classes and its largest label, from
// which all learn their place, and whether any has a bad label. Then the row schedule leaves the
// Stats of this process's classes, and finish_rows merges those of all. Backward is cross-entropy's
// own, from the saved Totals.
#include "traversal/cross_entropy_rows.cu"

struct Offer {
  i64 classes, kept;
  u64 largest;   // of the labels that are not ignored, where a negative one is huge
  i64 position;  // of the first such
};

struct ShardArgs {
  Positions positions;
  LabelRule rule;  // with this process's classes
  i64 rank;
  i64 shape[kMaxAxes];
  i64 argument;
  i64 reduced;
  i64 divide_by_weight;
  i64 zero_if_none_kept;
  i64 process;
  i64 processes;
  i64 parts;  // blocks of make_offer
  double smoothing;
  const Label* labels;
  Checked* checked;  // as yet without kBad: a bad label is merely too large
  const Normalizer* normalizer;
  double denominator;
  Offer* offers;  // of the processes, and then of the parts
  const void* gathered;
  Shard* shard;
  Header* header;
  Mailbox* mailbox;
};

DEVICE Offer merge_offers(const Offer& a, const Offer& b) {
  const bool is_first = a.largest > b.largest || (a.largest == b.largest && a.position < b.position);
  return {a.classes, a.kept + b.kept, is_first ? a.largest : b.largest, is_first ? a.position : b.position};
}

extern "C" __global__ void __launch_bounds__(1024) make_offer(const __grid_constant__ ShardArgs a) {
  const Offer none = {a.rule.classes, 0, 0, a.positions.count};
  Offer offer = none;
#pragma unroll 4
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < a.positions.count; i += a.parts * blockDim.x) {
    const Label label = a.labels[locate(a.positions, i).of[0]];
    const bool is_ignored = classify(label, a.rule) == kIgnored;
    a.checked[i] = is_ignored ? kIgnored : int(smaller(u64(label), u64(kElsewhere)));
    if (!is_ignored) offer = merge_offers(offer, {0, 1, u64(label), i});
  }
  offer = block_reduce(offer, none, merge_offers);
  if (threadIdx.x == 0) a.offers[a.parts == 1 ? a.process : a.processes + blockIdx.x] = offer;
}

// Follows make_offer where that ran on several blocks.
extern "C" __global__ void __launch_bounds__(32) join_offer(const __grid_constant__ ShardArgs a) {
  Offer offer = {a.rule.classes, 0, 0, a.positions.count};
  for (i64 part = threadIdx.x; part < a.parts; part += 32) offer = merge_offers(offer, a.offers[a.processes + part]);
  offer = lanes_reduce<32>(offer, merge_offers);
  if (threadIdx.x == 0) a.offers[a.process] = offer;
}

extern "C" __global__ void __launch_bounds__(32) settle_offers(const __grid_constant__ ShardArgs a) {
  if (threadIdx.x != 0) return;
  i64 first = 0, classes = 0;
  Offer all = {0, 0, 0, a.positions.count};
  for (i64 process = 0; process < a.processes; ++process) {
    if (process == a.process) first = classes;
    classes += a.offers[process].classes;
    all = merge_offers(all, a.offers[process]);
  }
  *a.shard = {first, classes, a.processes, i64(a.gathered) - i64(a.shard), Acc(a.smoothing / larger(classes, 1ll))};
  const bool bad = all.kept > 0 && all.largest >= u64(classes);
  write_header(a, double(a.offers[a.process].kept), bad);
  if (bad) report_bad_label(a, all.largest, smaller(all.position, a.positions.count - 1), classes);
  else report_none(a);
}

extern "C" __global__ void __launch_bounds__(256) finish_rows(const __grid_constant__ Args a) {
  const i64 count = a.positions.count;
  const Stats* gathered = reinterpret_cast<const Stats*>(static_cast<char*>(a.more) + shard_of(a).gathered);
  double loss_sum = 0;
  for (i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x; row < count; row += i64(gridDim.x) * blockDim.x) {
    const Position at(a, locate(a.positions, row), true);
    Stats stats = Stats::empty();
    for (i64 process = 0; process < shard_of(a).processes; ++process)
      stats.merge(a, gathered[process * count + at.index]);
    stats.finish<true>(a, at, true, loss_sum);
  }
  store_block_loss<false>(a, loss_sum);
}
