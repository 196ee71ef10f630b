// Runs a grid. Each CPU thread takes a cluster of blocks at a time, whose threads are fibers.
//
// A thread runs until it must wait, so a missing barrier shows as a wrong result every time. A
// thread that never waits hands its fiber to the next one, and costs no switch.
#include "simulator/fiber.h"  // before any system header
#include "simulator/runtime.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <thread>
#include <vector>

namespace cupy_losses_simulator {

__thread Running running;

namespace {

struct Thread : Fiber {
  Thread* next = nullptr;  // in the one queue that holds it
  unsigned number = 0;     // within the block
  unsigned rank = 0;       // of the block within the cluster
  Index index = {};
  unsigned awaited[2] = {};  // the generation that it arrived in, for each Scope
};

struct Queue {
  Thread *first = nullptr, *last = nullptr;

  void take_all(Queue& other) {
    if (!other.first) return;
    (first ? last->next : first) = other.first;
    last = other.last;
    other = {};
  }
  void push(Thread* thread) {
    thread->next = nullptr;
    Queue one = {thread, thread};
    take_all(one);
  }
  Thread* pop() {
    Thread* thread = first;
    if (thread) first = thread->next;
    return thread;
  }
};

struct Barrier {
  unsigned expected = 0, arrived = 0, generation = 0;
  Queue waiting;

  bool complete() const { return arrived != 0 && arrived == expected; }
};

struct Warp : Barrier {
  void* values[32] = {};
  void (*exchange)(void* const*) = nullptr;
};

struct Block : Barrier {
  std::vector<Warp> warps;
  std::vector<char> shared;
};

struct Grid {
  Body body;
  void* const* arguments;
  Index size, block_size;
  unsigned cluster, shared_bytes;
  std::atomic<unsigned long long> next_block{0};
  std::atomic<const char*> failure{nullptr};

  unsigned threads_per_block() const { return block_size.x * block_size.y * block_size.z; }
  unsigned long long blocks() const { return 1ull * size.x * size.y * size.z; }
};

Index unravel(unsigned long long number, Index size) {
  if (number < size.x) return {unsigned(number), 0, 0};
  return {unsigned(number % size.x), unsigned(number / size.x % size.y), unsigned(number / size.x / size.y)};
}

void work();

struct alignas(128) Scheduler {
  Grid* grid;
  Running* view;  // `running`, of the CPU thread in use
  Thread host, *current;
  std::deque<Thread> threads;
  std::vector<Thread*> idle;
  Queue ready;
  std::vector<Block> blocks;
  Barrier cluster;
  unsigned threads_per_block, next_number, next_rank, first_block_x;

  bool all_started() const { return next_rank == blocks.size(); }
  Block& block() { return blocks[current->rank]; }
  Warp& warp() { return block().warps[current->number / 32]; }
  Barrier& barrier(Scope scope) { return scope == Scope::kBlock ? block() : cluster; }

  void release_if_complete(Barrier& barrier) {
    if (!barrier.complete()) return;
    barrier.arrived = 0;
    ++barrier.generation;
    ready.take_all(barrier.waiting);
  }
  void release_if_complete(Warp& warp) {
    if (warp.complete() && warp.exchange) warp.exchange(warp.values);
    release_if_complete(static_cast<Barrier&>(warp));
  }

  Thread* spare() {
    if (!idle.empty()) {
      Thread* thread = idle.back();
      idle.pop_back();
      return thread;
    }
    Thread thread;
    thread.entry = work;
    if (thread.allocate_stack(threads.size())) return &threads.emplace_back(thread);
    grid->failure = "no memory for a thread's stack";
    return &host;
  }

  // Whichever fiber can go on, or the host when none can.
  Thread* successor() {
    if (Thread* thread = ready.pop()) return thread;
    if (!all_started()) return spare();
    if (cluster.expected != 0) grid->failure = "threads wait at different barriers or shuffles, and would hang";
    return &host;
  }

  void switch_to(Thread* to) {
    Thread* from = current;
    current = to;
    if (!_setjmp(from->place)) to->resume();
    Fiber::land(host);
  }

  void describe_current() {
    view->thread = current->index;
    view->block.x = first_block_x + current->rank;
    view->shared = block().shared.data();
  }

  void park(Barrier& barrier) {
    barrier.waiting.push(current);
    switch_to(successor());
    describe_current();
  }

  void run_next_thread() {
    current->rank = next_rank;
    current->number = next_number;
    current->index = unravel(next_number, grid->block_size);
    if (++next_number == threads_per_block) next_number = 0, ++next_rank;
    describe_current();
    grid->body(grid->arguments);

    // As on the device, barriers do not wait for a thread that has exited.
    warp().values[current->number % 32] = nullptr;
    --warp().expected, --block().expected, --cluster.expected;
    release_if_complete(warp());
    release_if_complete(block());
    release_if_complete(cluster);
  }

  void run_cluster(unsigned long long first_block) {
    view->block = unravel(first_block, grid->size);
    first_block_x = view->block.x;
    next_number = next_rank = 0;
    cluster = {threads_per_block * grid->cluster};
    for (Block& block : blocks) {
      static_cast<Barrier&>(block) = {threads_per_block};
      block.shared.assign(grid->shared_bytes, char(0xff));  // NaN in every float type
      block.warps.assign((threads_per_block + 31) / 32, {{32}});
      block.warps.back().expected = (threads_per_block - 1) % 32 + 1;
    }
    if (Thread* first = spare(); first != &host) switch_to(first);
  }

  void run(Grid& launched);
};

__thread Scheduler* scheduler;

void work() {
  Scheduler& self = *scheduler;
  Fiber::land(self.host);
  for (;;) {
    while (!self.ready.first && !self.all_started()) self.run_next_thread();
    Thread* next = self.successor();
    self.idle.push_back(self.current);
    self.switch_to(next);
  }
}

void Scheduler::run(Grid& launched) {
  scheduler = this;
  grid = &launched;
  view = &running;
  view->grid_size = grid->size;
  view->block_size = grid->block_size;
  threads_per_block = grid->threads_per_block();
  blocks = std::vector<Block>(grid->cluster);
  host = {};
  current = &host;
  while (!grid->failure) {
    const unsigned long long first = grid->next_block.fetch_add(grid->cluster);
    if (first >= grid->blocks()) return;
    run_cluster(first);
  }
  // Fibers may have been abandoned in mid-kernel: start them all afresh.
  ready = {};
  idle.clear();
  for (Thread& thread : threads) {
    thread.entry = work;
    idle.push_back(&thread);
  }
}

}  // namespace

void arrive(Scope scope) {
  Scheduler& self = *scheduler;
  Barrier& barrier = self.barrier(scope);
  self.current->awaited[int(scope)] = barrier.generation;
  ++barrier.arrived;
  self.release_if_complete(barrier);
}

void wait(Scope scope) {
  Scheduler& self = *scheduler;
  Barrier& barrier = self.barrier(scope);
  if (barrier.generation == self.current->awaited[int(scope)]) self.park(barrier);
}

void meet_warp(void* value, void (*exchange)(void* const*)) {
  Scheduler& self = *scheduler;
  Warp& warp = self.warp();
  if (warp.arrived++ != 0 && warp.exchange != exchange) fail("the lanes of a warp meet at different shuffles");
  warp.exchange = exchange;
  warp.values[self.current->number % 32] = value;
  if (warp.complete()) self.release_if_complete(warp);
  else self.park(warp);
}

char* peer_shared(int rank) {
  std::vector<Block>& blocks = scheduler->blocks;
  if (unsigned(rank) >= blocks.size()) fail("no such block in the cluster");
  if (blocks[rank].expected == 0) fail("the shared memory of a block is read after it has exited");
  return blocks[rank].shared.data();
}

void fail(const char* message) {
  scheduler->grid->failure = message;
  scheduler->current = &scheduler->host;
  scheduler->host.resume();
}

const char* launch(Body body, void* const* arguments, const unsigned* shape) {
  Grid grid = {body, arguments, {shape[0], shape[1], shape[2]}, {shape[3], shape[4], shape[5]}, shape[6], shape[7]};
  // A CPU thread must have enough work to repay its start, and the stacks of all are bounded.
  constexpr unsigned long long kMostWorkers = 16, kThreadsPerWorker = 2048, kMostStacks = 4096;
  static Scheduler* const schedulers = new Scheduler[kMostWorkers];
  static const unsigned long long cores = std::thread::hardware_concurrency();
  const unsigned long long threads = grid.threads_per_block();
  const auto workers = std::min(
      {kMostWorkers, cores, grid.blocks() * threads / kThreadsPerWorker, kMostStacks / (threads * grid.cluster)});
  std::vector<std::thread> helpers;
  for (unsigned i = 1; i < workers; ++i) helpers.emplace_back([&grid, i] { schedulers[i].run(grid); });
  schedulers[0].run(grid);
  for (std::thread& helper : helpers) helper.join();
  return grid.failure;
}

}  // namespace cupy_losses_simulator
