// What a simulated kernel and the scheduler in runtime.cpp share.
#pragma once

#pragma GCC visibility push(default)
namespace cupy_losses_simulator {

struct Index { unsigned x, y, z; };

// Describes the thread that is running.
struct Running {
  Index thread, block, block_size, grid_size;
  char* shared;
};
extern __thread Running running;

enum class Scope { kBlock, kCluster };
void arrive(Scope scope);
void wait(Scope scope);

// Returns once the whole warp has called it. Before that, `exchange` runs once on the 32 lanes'
// `value` pointers; a lane that the block does not have, or that has exited, is null.
void meet_warp(void* value, void (*exchange)(void* const* values));

char* peer_shared(int rank);

// Abandons the launch and reports `message` to Python.
[[noreturn]] void fail(const char* message);

using Body = void (*)(void* const* arguments);
// `shape` is the grid, the block, the cluster size and the dynamic shared bytes.
// Returns null, or what went wrong. One launch runs at a time.
const char* launch(Body body, void* const* arguments, const unsigned* shape);

}  // namespace cupy_losses_simulator
#pragma GCC visibility pop
