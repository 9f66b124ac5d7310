/* Memory and copies. A page before each block holds its size. */
#include "null.h"

enum { PAGE = 4096 };

static int map(void **out, size_t size, int access, int64_t *held) {
  char *start = mmap(0, PAGE + size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return cudaErrorMemoryAllocation;
  mprotect(start, PAGE, PROT_READ | PROT_WRITE);
  __atomic_add_fetch(held, *(size_t *)start = size, __ATOMIC_RELAXED);
  *out = start + PAGE;
  return 0;
}

static int unmap(char *block, int64_t *held) {
  if (!block) return 0;
  size_t size = *(size_t *)(block - PAGE);
  __atomic_sub_fetch(held, size, __ATOMIC_RELAXED);
  return munmap(block - PAGE, PAGE + size);
}

static size_t free_bytes() {
  int64_t left = null_state.capacity - null_state.device_bytes;
  return left > 0 ? left : 0;
}

/* The host cannot touch a device's block. */
int cudaMalloc(void **out, size_t size) {
  if (size > free_bytes()) return cudaErrorMemoryAllocation;
  ADD(mallocs, 1);
  return map(out, size, PROT_NONE, &null_state.device_bytes);
}

int cudaHostAlloc(void **out, size_t size) {
  return map(out, size, PROT_READ | PROT_WRITE, &null_state.pinned_bytes);
}

int cudaFree(void *block) { return unmap(block, &null_state.device_bytes); }
int cudaFreeHost(void *block) { return unmap(block, &null_state.pinned_bytes); }

int cudaMemGetInfo(size_t *available, size_t *total) {
  *available = free_bytes(), *total = null_state.capacity;
  return 0;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, void *address) {
  *attributes = (struct cudaPointerAttributes){cudaMemoryTypeDevice, .devicePointer = address};
  return 0;
}

int cudaMemsetAsync(void *target, int value, size_t size, void *stream) {
  return queue(stream, &null_state.copies);
}

int cudaMemcpyAsync(void *target, const void *source, size_t size, int kind, void *stream) {
  if (kind == cudaMemcpyDeviceToHost) memset(target, 0, size);
  return queue(stream, &null_state.copies);
}

int cudaMemset() { return queue(NULL, &null_state.copies); }

int cudaMemcpy(void *target, const void *source, size_t size, int kind) {
  ADD(waits, kind == cudaMemcpyDeviceToHost);
  return cudaMemcpyAsync(target, source, size, kind, NULL);
}

int cuMemcpyHtoDAsync_v2(void *target, const void *source, size_t size, void *stream) {
  return cudaMemcpyAsync(target, source, size, cudaMemcpyHostToDevice, stream);
}

int cuMemcpyDtoHAsync_v2(void *target, const void *source, size_t size, void *stream) {
  return cudaMemcpyAsync(target, source, size, cudaMemcpyDeviceToHost, stream);
}

int cuMemcpyDtoDAsync_v2(void *target, const void *source, size_t size, void *stream) {
  return cudaMemcpyAsync(target, source, size, cudaMemcpyDeviceToDevice, stream);
}
