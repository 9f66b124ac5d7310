// What the parts of the simulated libraries share.
#pragma once

#include <algorithm>
#include <cstring>
#include <functional>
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

struct Graph;
struct Stream {
  int id, gpu;
  std::vector<std::shared_ptr<Exchange>> unfinished;
  Graph* capture = nullptr;
  std::map<int, size_t> follows;  // In a capture: the last node of each stream that it is behind.
};
Stream& stream_of(void* handle);

struct Event {
  int id;
  Stream point;
  std::shared_ptr<Event> twin;  // What stands for a captured event in its graph.
};

// Stream capture. Its errors are not sticky: they only spoil the capture.
using Call = std::function<int(void* stream)>;
constexpr int NOT_CAPTURED = -1;
inline bool in_graph;
inline std::string capture_error;
int capture(void* stream, Call call);
int capture_record(Event& event, Stream& stream);
int capture_wait(Stream& stream, Event& event);
int invalidate(Graph* graph, const std::string& why, int status = 0);
#define CAPTURE(stream, ...) \
  if (int status = capture(stream, __VA_ARGS__); status != NOT_CAPTURED) return status

// These compute at once. graphs.cpp has the functions that programs call, which may be captured.
#define cublasGemmEx run_gemm
#define cudnnBackendExecute run_plan

// With `check`, it only checks the pointers among the arguments.
using KernelEntry = void (*)(void** arguments, bool check);
void run_grid(KernelEntry entry, void** arguments, unsigned blocks, unsigned threads);
