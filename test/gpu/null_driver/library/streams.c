/* Streams, events and graphs. A stream joins a capture by waiting for one of its events. */
#include "null.h"

typedef struct {
  int64_t waits;   /* How often the host had waited when it was recorded. */
  int64_t capture; /* The number of the capture that recorded it, or 0. */
} Event;

enum { MOST_CAPTURING = 16 };

static void *capturing[MOST_CAPTURING]; /* The first began the capture. */
static int capturing_count, spoiled;
static __thread int began_capture;

static int is_capturing(void *stream) {
  for (int i = 0; i < capturing_count; i++)
    if (capturing[i] == stream) return 1;
  return 0;
}

static int refuse() {
  spoiled = 1;
  return cudaErrorStreamCaptureUnsupported;
}

static int queue(void *stream, int64_t *counter) {
  if (began_capture && !is_capturing(stream)) ADD(escaped, 1);
  __atomic_add_fetch(counter, 1, __ATOMIC_RELAXED);
  return 0;
}

static int wait_unless(int captured) {
  if (captured) return refuse();
  ADD(waits, 1);
  return 0;
}

static int in_capture(const Event *event) {
  return capturing_count && event->capture == null_state.captures;
}

MAKES(cuStreamCreateWithPriority) MAKES(cudaStreamCreate) MAKES(cudaStreamCreateWithFlags)
MAKES(cudaStreamCreateWithPriority) NOTHING(cudaStreamDestroy) NOTHING(cuStreamDestroy_v2)
GIVES(cudaEventElapsedTime, float, 0)

int cudaDeviceSynchronize() { return wait_unless(capturing_count); }

/* The driver's and the runtime's functions differ only in their names. */
#define STREAMS_AND_EVENTS(prefix, create, destroy)                                          \
  GIVES(prefix##create, void *, calloc(1, sizeof(Event)))                                    \
  int prefix##destroy(Event *event) { free(event); return 0; }                               \
  int prefix##StreamSynchronize(void *stream) { return wait_unless(is_capturing(stream)); }  \
  int prefix##EventSynchronize(Event *event) { return wait_unless(in_capture(event)); }      \
  int prefix##StreamQuery(void *stream) { return is_capturing(stream) ? refuse() : 0; }      \
  int prefix##EventRecord(Event *event, void *stream) {                                      \
    *event = (Event){null_state.waits, is_capturing(stream) ? null_state.captures : 0};      \
    return 0;                                                                                \
  }                                                                                          \
  int prefix##EventQuery(Event *event) {                                                     \
    if (in_capture(event)) return refuse();                                                  \
    return null_state.busy && event->waits == null_state.waits ? cudaErrorNotReady : 0;      \
  }                                                                                          \
  int prefix##StreamWaitEvent(void *stream, Event *event) {                                  \
    if (is_capturing(stream)) return in_capture(event) ? 0 : refuse();                       \
    if (!in_capture(event)) return 0;                                                        \
    if (!stream || capturing_count == MOST_CAPTURING) return refuse();                       \
    capturing[capturing_count++] = stream;                                                   \
    return 0;                                                                                \
  }
STREAMS_AND_EVENTS(cu, EventCreate, EventDestroy_v2)
STREAMS_AND_EVENTS(cuda, EventCreateWithFlags, EventDestroy)

int cudaStreamBeginCapture(void *stream) {
  if (!stream) return cudaErrorStreamCaptureUnsupported;
  if (capturing_count) return cudaErrorIllegalState;
  ADD(captures, 1);
  capturing[0] = stream, capturing_count = began_capture = 1, spoiled = 0;
  return 0;
}

int cudaStreamEndCapture(void *stream, void **graph) {
  if (!capturing_count || stream != capturing[0]) return cudaErrorIllegalState;
  capturing_count = began_capture = 0;
  *graph = spoiled ? NULL : HANDLE;
  return spoiled ? cudaErrorStreamCaptureInvalidated : 0;
}

int cudaStreamIsCapturing(void *stream, int *status) { *status = is_capturing(stream); return 0; }

NOTHING(cudaGraphDestroy) NOTHING(cudaGraphUpload)

int cudaGraphInstantiate(void **out) { ADD(graphs, 1); *out = HANDLE; return 0; }
int cudaGraphExecDestroy() { ADD(graphs, -1); return 0; }
int cudaGraphLaunch(void *graph, void *stream) { return queue(stream, &null_state.graph_launches); }
