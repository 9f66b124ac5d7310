// The driver, and the calls that the simulated CuPy makes.
#include <unistd.h>

#include <cstdarg>

#include "simulator.h"

static bool recording;
static std::string recorded;

void record(const char* format, ...) {
  if (!recording || in_graph) return;
  char line[256];
  va_list values;
  va_start(values, format);
  vsnprintf(line, sizeof line, format, values);
  va_end(values);
  std::lock_guard lock(one_at_a_time);
  recorded += line + std::string("\n");
}

extern "C" void sim_record(const char* line) { record("%s", line); }
extern "C" void sim_start_recording() { recorded.clear(), recording = true; }
extern "C" const char* sim_stop_recording() { return recording = false, recorded.c_str(); }
extern "C" const char* sim_capture_error() { return capture_error.c_str(); }
extern "C" const char* sim_fault() { return fault.c_str(); }

// Devices. A context is its GPU's number, plus one.

extern "C" int sim_gpu_count() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  std::string list = visible ? visible : "0,1,2,3";
  return list.empty() || list[0] == '-' ? 0 : 1 + std::count(list.begin(), list.end(), ',');
}

extern "C" int sim_current_gpu() { return current_gpu; }

int cuInit(unsigned) {
  static pid_t first = getpid();
  return first == getpid() ? 0 : 3;  // CUDA does not survive a fork.
}

int cuGetErrorString(int status, const char** text) {
  *text = status >= 900 ? capture_error.c_str() : "initialization error";
  if (!fault.empty()) *text = fault.c_str();
  return 0;
}

int cuDeviceGet(int* device, int number) {
  ENTER;
  REQUIRE(number >= 0 && number < sim_gpu_count(), "no such GPU");
  *device = number;
  return 0;
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  *context = reinterpret_cast<void*>(intptr_t(device) + 1);
  return 0;
}

int cuCtxSetCurrent(void* context) {
  current_gpu = reinterpret_cast<intptr_t>(context) - 1;
  return cuInit(0);
}

// Memory. All ones are a NaN in every float type.

constexpr int PINNED = -1;
constexpr size_t MARGIN = 256;
struct Allocation {
  size_t size;
  int gpu;
};
static std::map<const char*, Allocation> allocations;

static bool lies_on(int gpu, const void* address, size_t size) {
  auto start = static_cast<const char*>(address);
  auto found = allocations.upper_bound(start);
  if (found == allocations.begin()) return false;
  auto& [base, allocation] = *--found;
  return allocation.gpu == gpu && start + size <= base + allocation.size;
}

bool on_gpu(const void* start, size_t size) { return !size || lies_on(current_gpu, start, size); }

extern "C" bool sim_on_gpu(const void* start) { return on_gpu(start, 1); }

extern "C" char* sim_allocate(size_t size, bool pinned) {
  std::lock_guard lock(one_at_a_time);
  void* block;
  if (size >> 33 || posix_memalign(&block, MARGIN, size + 2 * MARGIN)) return nullptr;
  char* start = static_cast<char*>(memset(block, 0xff, size + 2 * MARGIN)) + MARGIN;
  allocations[start] = {size, pinned ? PINNED : current_gpu};
  return start;
}

extern "C" void sim_free(char* start) {
  std::lock_guard lock(one_at_a_time);
  size_t size = allocations.extract(start).mapped().size;
  record("free address=%zu", size_t(start));
  for (char* margin : {start - MARGIN, start + size})
    if (std::count(margin, margin + MARGIN, char(0xff)) != MARGIN) fail("a write out of bounds");
  if (is_being_exchanged(start, size)) fail("a buffer was freed during its exchange");
  else free(start - MARGIN);
}

extern "C" void sim_check_pointer(const void* pointer) {
  if (pointer && !on_gpu(pointer, 1) && !lies_on(PINNED, pointer, 1))
    fail("a kernel was given memory that is not on its GPU");
}

// Streams and events.

Stream& stream_of(void* handle) {
  static std::map<int, Stream> defaults;
  if (handle) return *static_cast<Stream*>(handle);
  return defaults.try_emplace(current_gpu, Stream{0, current_gpu, {}}).first->second;
}

static bool drain(Stream& stream, bool wait) {
  auto& queue = stream.unfinished;
  while (!queue.empty() && finish(*queue.front(), wait)) queue.erase(queue.begin());
  return queue.empty();
}

int cuStreamCreateWithPriority(void** stream, unsigned flags, int) {
  ENTER;
  static int count;
  REQUIRE(flags == CU_STREAM_NON_BLOCKING, "this stream would take turns with the default one");
  *stream = new Stream{++count, current_gpu, {}};
  return 0;
}

int cuStreamSynchronize(void* stream) {
  ENTER;
  if (Graph* graph = stream_of(stream).capture) return invalidate(graph, "a capture was awaited");
  record("cuStreamSynchronize stream=%d", stream_of(stream).id);
  REQUIRE(drain(stream_of(stream), true), "the host would wait for ever behind an exchange");
  return 0;
}

int cuEventCreate(void** event, unsigned) {
  ENTER;
  static int count;
  *event = new Event{++count, {0, current_gpu, {}}};
  return 0;
}

int cuEventRecord(void* handle, void* stream) {
  ENTER;
  auto& event = *static_cast<Event*>(handle);
  REQUIRE(event.point.gpu == stream_of(stream).gpu, "the event and the stream are on two GPUs");
  if (stream_of(stream).capture) return capture_record(event, stream_of(stream));
  event.point = stream_of(stream);
  record("cuEventRecord event=%d stream=%d", event.id, event.point.id);
  return 0;
}

int cuStreamWaitEvent(void* stream, void* handle, unsigned) {
  ENTER;
  auto& event = *static_cast<Event*>(handle);
  if (event.point.capture || stream_of(stream).capture)
    return capture_wait(stream_of(stream), event);
  record("cuStreamWaitEvent event=%d stream=%d", event.id, stream_of(stream).id);
  drain(event.point, true);  // What remains lacks a rank, and the stream is stuck behind it.
  for (auto& each : event.point.unfinished) stream_of(stream).unfinished.push_back(each);
  return fault.empty() ? 0 : FAULTED;
}

int cuEventQuery(void* handle) {
  ENTER;
  auto& event = *static_cast<Event*>(handle);
  if (event.point.capture) return invalidate(event.point.capture, "a captured event was queried");
  record("cuEventQuery event=%d", event.id);
  return drain(event.point, false) ? 0 : CUDA_ERROR_NOT_READY;
}

int cuEventSynchronize(void* handle) {
  ENTER;
  auto& event = *static_cast<Event*>(handle);
  if (event.point.capture) return invalidate(event.point.capture, "a captured event was awaited");
  record("cuEventSynchronize event=%d", event.id);
  REQUIRE(drain(event.point, true), "the host would wait for ever behind an exchange");
  return 0;
}

int cuEventDestroy_v2(void* event) {
  std::lock_guard lock(one_at_a_time);
  delete static_cast<Event*>(event);
  return 0;
}

// Copies and kernels.

int cuMemcpyHtoDAsync_v2(uint64_t target, const void* source, size_t size, void* stream) {
  ENTER;
  REQUIRE(on_gpu((void*)target, size), "the target is not on this GPU");
  REQUIRE(lies_on(PINNED, source, size), "a copy from pageable memory may make the host wait");
  CAPTURE(stream, [=](void* on) { return cuMemcpyHtoDAsync_v2(target, source, size, on); });
  record("cuMemcpyHtoDAsync bytes=%zu stream=%d", size, stream_of(stream).id);
  memcpy((void*)target, source, size);
  return 0;
}

int cuMemcpyDtoHAsync_v2(void* target, uint64_t source, size_t size, void* stream) {
  ENTER;
  REQUIRE(on_gpu((void*)source, size), "the source is not on this GPU");
  if (Graph* graph = stream_of(stream).capture) return invalidate(graph, "a capture was read from");
  REQUIRE(drain(stream_of(stream), true), "the host would wait for ever behind an exchange");
  record("cuMemcpyDtoHAsync bytes=%zu stream=%d", size, stream_of(stream).id);
  memcpy(target, (void*)source, size);
  return 0;
}

int cuMemcpyDtoDAsync_v2(uint64_t target, uint64_t source, size_t size, void* stream) {
  ENTER;
  REQUIRE(on_gpu((void*)target, size) && on_gpu((void*)source, size), "not on this GPU");
  CAPTURE(stream, [=](void* on) { return cuMemcpyDtoDAsync_v2(target, source, size, on); });
  record("cuMemcpyDtoDAsync bytes=%zu stream=%d", size, stream_of(stream).id);
  memcpy((void*)target, (void*)source, size);
  return 0;
}

struct Function {
  std::string name;
  KernelEntry entry;
  int gpu;
  const size_t* sizes;  // Of its parameters, and then 0.
};

extern "C" Function* sim_load_function(const char* name, KernelEntry entry, const size_t* sizes()) {
  return new Function{name, entry, current_gpu, sizes()};
}

static Call frozen_launch(Function& function, unsigned blocks, unsigned threads, void** arguments) {
  std::vector<std::vector<char>> values;
  for (size_t i = 0; function.sizes[i]; i++)
    values.emplace_back((char*)arguments[i], (char*)arguments[i] + function.sizes[i]);
  return [=, &function](void* on) mutable {
    std::vector<void*> addresses;
    for (auto& each : values) addresses.push_back(each.data());
    return cuLaunchKernel(&function, blocks, 1, 1, threads, 1, 1, 0, on, addresses.data(), nullptr);
  };
}

int cuLaunchKernel(void* handle, unsigned blocks, unsigned grid_y, unsigned grid_z,
                   unsigned threads, unsigned block_y, unsigned block_z, unsigned shared,
                   void* stream, void** arguments, void**) {
  ENTER;
  auto& function = *static_cast<Function*>(handle);
  REQUIRE(function.gpu == current_gpu, "the kernel was loaded on another GPU");
  REQUIRE(blocks && threads && threads <= 1024, "an invalid grid");
  REQUIRE(grid_y * grid_z * block_y * block_z == 1 && !shared, "not simulated");
  CAPTURE(stream, frozen_launch(function, blocks, threads, arguments));
  record("cuLaunchKernel kernel=%s blocks=%u stream=%d", function.name.c_str(), blocks,
         stream_of(stream).id);
  if (stream) drain(stream_of(stream), true);  // It follows the exchanges on its own stream.
  function.entry(arguments, true);
  if (fault.empty()) run_grid(function.entry, arguments, blocks, threads);
  return fault.empty() ? 0 : FAULTED;
}
