// What the parts of the simulated libraries share.
#pragma once

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

// Our own declarations give the constants and prototypes. A test compares them with NVIDIA's.
#define PROTOTYPE(result, name, parameters) result name parameters;
#define SINGA_DECLARE(loader, FUNCTIONS, CONSTANTS) \
  enum { CONSTANTS(SINGA_ENUMERATOR) };             \
  extern "C" { FUNCTIONS(PROTOTYPE) }
#include <singa/cublas.h>
#include <singa/cudnn.h>
#include <singa/driver.h>
#include <singa/nccl.h>

inline std::recursive_mutex one_at_a_time;
inline thread_local int current_gpu = 0;

// The first misuse. As on a GPU, every later call fails with it.
inline std::string fault;
constexpr int FAULTED = 999;

inline int fail(const std::string& why) {
  if (fault.empty()) fault = "simulator: " + why;
  return FAULTED;
}

#define ENTER                          \
  std::lock_guard lock(one_at_a_time); \
  if (!fault.empty()) return FAULTED
#define REQUIRE(condition, why) \
  if (!(condition)) return fail(std::string(__func__) + ": " + why)

// Adds a line of "name key=value ..." to the recording, if there is one.
__attribute__((format(printf, 1, 2))) void record(const char* format, ...);

// Whether these bytes lie in one allocation on the current GPU.
bool on_gpu(const void* start, size_t size);

// The default stream runs its work at once. An exchange ends as late as the program allows.
struct Exchange;
bool finish(Exchange& exchange, bool wait);
bool is_being_exchanged(const char* start, size_t size);

struct Stream {
  int id, gpu;
  std::vector<std::shared_ptr<Exchange>> unfinished;
};
Stream& stream_of(void* handle);

// With `check`, it only checks the pointers among the arguments.
using KernelEntry = void (*)(void** arguments, bool check);
void run_grid(KernelEntry entry, void** arguments, unsigned blocks, unsigned threads);
