/* An H100 that does nothing. Work is counted and dropped, and whatever is read back is zero.
 *
 * A function names only the leading parameters that it looks at. One that is not defined here
 * returns cudaErrorNotSupported.
 */
#pragma once
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* site/null_gpu.py has the same fields, and says what they mean. */
struct {
  int64_t kernels, convolutions, products, copies, collectives, graph_launches, waits, mallocs;
  int64_t captures, graphs, escaped, device_bytes, pinned_bytes, capacity, busy;
} null_state = {.capacity = 80LL << 30};

static int64_t handles;

#define ADD(field, n) __atomic_add_fetch(&null_state.field, n, __ATOMIC_RELAXED)
#define HANDLE ((void *)(16 * __atomic_add_fetch(&handles, 1, __ATOMIC_RELAXED)))

#define NOTHING(name) int name() { return 0; }
#define GIVES(name, type, value) int name(type *out) { *out = (type)(value); return 0; }
#define MAKES(name) GIVES(name, void *, HANDLE)
#define NAMES(name) const char *name(int status) { return describe(status); }

/* A library's handle points to its stream. */
#define HAS_STREAM(create, set_stream)              \
  GIVES(create, void *, calloc(1, sizeof(void *)))  \
  int set_stream(void **handle, void *stream) { *handle = stream; return 0; }
#define QUEUES(name, field) int name(void **handle) { return queue(*handle, &null_state.field); }

static const char *describe(int status) {
  switch (status) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorIllegalState: return "the stream is not in a state for this";
    case cudaErrorStreamCaptureUnsupported: return "not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated: return "a previous error spoiled the capture";
    default: return "not in the null driver";
  }
}

int null_missing() { return cudaErrorNotSupported; }

/* Count a piece of work that is queued on this stream. It is in streams.c. */
static int queue(void *stream, int64_t *counter);
