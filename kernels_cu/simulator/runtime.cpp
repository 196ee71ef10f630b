// Runs a grid on one CPU thread: a cluster of blocks at a time, with its threads as fibers.
//
// A thread runs until it must wait, so a missing barrier shows as a wrong result every time. A
// thread that never waits hands its fiber to the next one and costs no switch. Switches use
// _setjmp and _longjmp, which unlike swapcontext make no system call.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#define _XOPEN_SOURCE 700
#define _DEFAULT_SOURCE
#define _DARWIN_C_SOURCE
#include "simulator/runtime.h"

#include <setjmp.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <memory>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
#define __sanitizer_start_switch_fiber(...) ((void)0)
#define __sanitizer_finish_switch_fiber(...) ((void)0)
#endif

namespace cupy_losses_simulator {

Running running;

namespace {

constexpr size_t kStackBytes = 256 << 10, kGuardBytes = 16 << 10;

struct Fiber {
  jmp_buf place;
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  bool begun = false;
  Fiber* next = nullptr;  // in the one queue that holds it
  unsigned thread = 0;    // within the cluster
  Index index = {};       // within the block
  unsigned rank = 0;      // of the block within the cluster
  unsigned awaited[2] = {};
};

struct Queue {
  Fiber *first = nullptr, *last = nullptr;

  void take_all(Queue& other) {
    if (!other.first) return;
    (first ? last->next : first) = other.first;
    last = other.last;
    other = {};
  }
  void push(Fiber* fiber) {
    fiber->next = nullptr;
    Queue one = {fiber, fiber};
    take_all(one);
  }
  Fiber* pop() {
    Fiber* fiber = first;
    if (fiber) first = fiber->next;
    return fiber;
  }
};

Queue ready;

struct Barrier {
  unsigned expected = 0, arrived = 0, generation = 0;
  Queue waiting;

  bool complete() const { return arrived != 0 && arrived == expected; }
  void release() {
    arrived = 0;
    ++generation;
    ready.take_all(waiting);
  }
};

struct Warp : Barrier {
  void* values[32] = {};
  void (*exchange)(void* const*) = nullptr;
};

struct Block : Barrier {
  std::vector<Warp> warps;
  std::vector<char> shared;
};

Fiber host, *current;
std::vector<std::unique_ptr<Fiber>> fibers;
std::vector<Fiber*> idle;

Body body;
void* const* arguments;
std::vector<Block> blocks;
Barrier cluster;
unsigned threads_per_block, started, first_block_x;
const char* failure;

void work();

void resume(Fiber* to) {
  current = to;
  __sanitizer_start_switch_fiber(nullptr, to->stack, to->stack_bytes);
  if (to->begun) _longjmp(to->place, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = const_cast<void*>(to->stack);
  context.uc_stack.ss_size = to->stack_bytes;
  makecontext(&context, work, 0);
  to->begun = true;
  setcontext(&context);
}

void arrive_on_stack() {
  [[maybe_unused]] const bool from_host = !host.stack;
  __sanitizer_finish_switch_fiber(nullptr, from_host ? &host.stack : nullptr, from_host ? &host.stack_bytes : nullptr);
}

void switch_to(Fiber* to) {
  if (!_setjmp(current->place)) resume(to);
  arrive_on_stack();
}

Fiber* spare_fiber() {
  if (idle.empty()) {
    void* memory = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
      failure = "no memory for a thread's stack";
      return &host;
    }
    mprotect(memory, kGuardBytes, PROT_NONE);
    fibers.push_back(std::make_unique<Fiber>());
    fibers.back()->stack = static_cast<char*>(memory) + kGuardBytes;
    fibers.back()->stack_bytes = kStackBytes;
    return fibers.back().get();
  }
  Fiber* fiber = idle.back();
  idle.pop_back();
  return fiber;
}

bool all_started() { return started == threads_per_block * blocks.size(); }

void describe_current() {
  running.thread = current->index;
  running.block.x = first_block_x + current->rank;
  running.shared = blocks[current->rank].shared.data();
}

// Whichever fiber can go on, or the host when none can.
Fiber* successor() {
  if (Fiber* fiber = ready.pop()) return fiber;
  if (!all_started()) return spare_fiber();
  if (cluster.expected != 0) failure = "threads wait at different barriers or shuffles, and would hang";
  return &host;
}

void park(Barrier& barrier) {
  barrier.waiting.push(current);
  switch_to(successor());
  describe_current();
}

Warp& current_warp() { return blocks[current->rank].warps[current->thread / 32]; }

void release_if_complete(Warp& warp) {
  if (!warp.complete()) return;
  if (warp.exchange) warp.exchange(warp.values);
  warp.release();
}

void run_next_thread() {
  const Index size = running.block_size;
  const unsigned thread = started % threads_per_block;
  current->rank = started++ / threads_per_block;
  current->thread = thread;
  current->index = thread < size.x ? Index{thread, 0, 0}
                                   : Index{thread % size.x, thread / size.x % size.y, thread / size.x / size.y};
  describe_current();
  body(arguments);

  // As on the device, barriers do not wait for a thread that has exited.
  Warp& warp = current_warp();
  warp.values[thread % 32] = nullptr;
  --warp.expected;
  release_if_complete(warp);
  for (Barrier* barrier : {static_cast<Barrier*>(&blocks[current->rank]), &cluster}) {
    --barrier->expected;
    if (barrier->complete()) barrier->release();
  }
}

void work() {
  arrive_on_stack();
  for (;;) {
    while (!ready.first && !all_started()) run_next_thread();
    Fiber* next = successor();
    idle.push_back(current);
    switch_to(next);
  }
}

void run_cluster(unsigned shared_bytes) {
  started = 0;
  cluster = {threads_per_block * unsigned(blocks.size())};
  for (Block& block : blocks) {
    static_cast<Barrier&>(block) = {threads_per_block};
    block.shared.assign(shared_bytes, char(0xff));  // NaN in every float type
    block.warps.assign((threads_per_block + 31) / 32, {{32}});
    block.warps.back().expected = (threads_per_block - 1) % 32 + 1;
  }
  if (Fiber* first = spare_fiber(); first != &host) switch_to(first);
}

Barrier& barrier_of(Scope scope) { return scope == Scope::kBlock ? blocks[current->rank] : cluster; }

}  // namespace

void arrive(Scope scope) {
  Barrier& barrier = barrier_of(scope);
  current->awaited[int(scope)] = barrier.generation;
  ++barrier.arrived;
  if (barrier.complete()) barrier.release();
}

void wait(Scope scope) {
  Barrier& barrier = barrier_of(scope);
  if (barrier.generation == current->awaited[int(scope)]) park(barrier);
}

void meet_warp(void* value, void (*exchange)(void* const*)) {
  Warp& warp = current_warp();
  if (warp.arrived++ != 0 && warp.exchange != exchange) fail("the lanes of a warp meet at different shuffles");
  warp.exchange = exchange;
  warp.values[current->thread % 32] = value;
  if (warp.complete()) release_if_complete(warp);
  else park(warp);
}

char* peer_shared(int rank) {
  if (unsigned(rank) >= blocks.size()) fail("no such block in the cluster");
  if (blocks[rank].expected == 0) fail("the shared memory of a block is read after it has exited");
  return blocks[rank].shared.data();
}

void fail(const char* message) {
  failure = message;
  resume(&host);
  __builtin_unreachable();
}

const char* launch(Body kernel, void* const* kernel_arguments, const unsigned* shape) {
  body = kernel;
  arguments = kernel_arguments;
  running.grid_size = {shape[0], shape[1], shape[2]};
  running.block_size = {shape[3], shape[4], shape[5]};
  threads_per_block = shape[3] * shape[4] * shape[5];
  blocks = std::vector<Block>(shape[6]);
  failure = nullptr;
  host = {};
  host.begun = true;
  current = &host;
  for (running.block.z = 0; running.block.z < shape[2] && !failure; ++running.block.z) {
    for (running.block.y = 0; running.block.y < shape[1] && !failure; ++running.block.y) {
      for (first_block_x = 0; first_block_x < shape[0] && !failure; first_block_x += shape[6]) run_cluster(shape[7]);
    }
  }
  if (failure) {  // fibers were abandoned in mid-kernel: start them all afresh
    ready = {};
    idle.clear();
    for (auto& fiber : fibers) {
      fiber->begun = false;
      idle.push_back(fiber.get());
    }
  }
  return failure;
}

}  // namespace cupy_losses_simulator
