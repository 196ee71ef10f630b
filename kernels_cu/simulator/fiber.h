// Stacks that take turns on one CPU thread.
//
// A switch uses _setjmp and _longjmp, which unlike swapcontext make no system call.
#pragma once
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#define _XOPEN_SOURCE 700
#define _DEFAULT_SOURCE
#define _DARWIN_C_SOURCE
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
#define __sanitizer_start_switch_fiber(...) ((void)0)
#define __sanitizer_finish_switch_fiber(...) ((void)0)
#endif

namespace cupy_losses_simulator {

struct Fiber {
  jmp_buf place;
  void (*entry)() = nullptr;  // null once it runs, and for the CPU thread's own stack
  const void* stack = nullptr;
  size_t stack_bytes = 0;

  // Stacks are never freed. `number` staggers their tops, which would otherwise share cache sets.
  bool allocate_stack(size_t number) {
    constexpr size_t kBytes = 320 << 10, kGuard = 16 << 10;
    void* memory = mmap(nullptr, kGuard + kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return false;
    mprotect(memory, kGuard, PROT_NONE);
    stack = static_cast<char*>(memory) + kGuard;
    stack_bytes = kBytes - number * 1088 % (64 << 10);
    return true;
  }

  // Leaves the running fiber, for good unless it has saved its `place`.
  [[noreturn]] void resume() {
    __sanitizer_start_switch_fiber(nullptr, stack, stack_bytes);
    if (entry) begin();
    _longjmp(place, 1);
  }

  // The first thing to do on a stack after a switch. It tells AddressSanitizer, and learns from it
  // where the CPU thread's own stack is.
  static void land([[maybe_unused]] Fiber& host) {
    __sanitizer_finish_switch_fiber(nullptr, host.stack ? nullptr : &host.stack,
                                    host.stack ? nullptr : &host.stack_bytes);
  }

 private:
  __attribute__((noinline)) void begin() {
    static thread_local ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = const_cast<void*>(stack);
    context.uc_stack.ss_size = stack_bytes;
    makecontext(&context, entry, 0);
    entry = nullptr;
    setcontext(&context);
  }
};

}  // namespace cupy_losses_simulator
