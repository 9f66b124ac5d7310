// A kernel's threads. Each runs to its end or to a barrier, where its fiber gives way to the next.
#include <setjmp.h>
#include <ucontext.h>

#include "simulator.h"

struct Index {
  unsigned x, y, z;
};
extern "C" {
Index threadIdx, blockIdx, blockDim{1, 1, 1}, gridDim{1, 1, 1};
}

// A block or a warp. Threads that have returned are not waited for.
struct Team {
  unsigned alive, arrived, round;
  uint64_t values[2][1024];  // Two, since a thread may reach the next barrier before all have read.
};

struct Fiber {
  jmp_buf state;  // swapcontext would make a system call at every switch.
  bool made, busy;
};

static Team block, warps[32];
static Fiber fibers[1024], *running;
static jmp_buf scheduler;
static KernelEntry kernel;
static void** kernel_arguments;
static unsigned started;
static bool progressed;

__attribute__((noinline)) static void give_way() {
  if (!_setjmp(running->state)) _longjmp(scheduler, 1);
}

static void serve() {
  for (;; give_way()) {
    running->busy = true;
    while (started < blockDim.x) {
      threadIdx.x = started++;
      kernel(kernel_arguments, false);
      block.alive--, warps[threadIdx.x / 32].alive--, progressed = true;
    }
    running->busy = false;
  }
}

__attribute__((noinline)) static void resume(Fiber* fiber) {
  running = fiber;
  if (_setjmp(scheduler)) return;
  if (running->made) _longjmp(running->state, 1);
  constexpr size_t STACK = 128 << 10;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {malloc(STACK), 0, STACK};
  makecontext(&start, serve, 0);
  running->made = true;
  setcontext(&start);
}

// Waits for the rest of the warp or block, and returns the values that they all brought.
extern "C" const uint64_t* sim_meet(bool whole_block, uint64_t value) {
  const unsigned me = threadIdx.x;
  Team& team = whole_block ? block : warps[me / 32];
  const unsigned round = team.round;
  uint64_t* values = team.values[round % 2];
  if (!team.arrived++) std::fill_n(values, whole_block ? blockDim.x : 32, 0);
  values[whole_block ? me : me % 32] = value, progressed = true;
  while (team.round == round) {
    if (team.arrived == team.alive) team.arrived = 0, team.round++, progressed = true;
    else give_way();
  }
  threadIdx.x = me;
  return values;
}

extern "C" void sim_fail(const char* why) { fail(why); }

void run_grid(KernelEntry entry, void** arguments, unsigned blocks, unsigned threads) {
  kernel = entry, kernel_arguments = arguments, gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = blocks; blockIdx.x--;) {  // Backwards, since a GPU promises no order.
    started = 0, block.alive = threads;
    for (unsigned w = 0; w * 32 < threads; w++) warps[w].alive = std::min(32u, threads - w * 32);
    unsigned used = 0;
    while (started < threads) resume(&fibers[used++]);
    while (block.alive) {
      progressed = false;
      for (unsigned i = 0; i < used; i++)
        if (fibers[i].busy) resume(&fibers[i]);
      if (!progressed) return void(fail("a kernel's threads wait at different barriers"));
    }
  }
}
