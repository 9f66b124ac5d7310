/* cuBLAS, cuDNN and NCCL. A handle of the first two points to its stream. */
#include "null.h"

#define HAS_STREAM(create, set_stream)              \
  GIVES(create, void *, calloc(1, sizeof(void *)))  \
  int set_stream(void **handle, void *stream) { *handle = stream; return 0; }
#define QUEUES(name, field) int name(void **handle) { return queue(*handle, &null_state.field); }

HAS_STREAM(cublasCreate_v2, cublasSetStream_v2) NOTHING(cublasDestroy_v2)
NOTHING(cublasSetWorkspace_v2) NAMES(cublasGetStatusString)
QUEUES(cublasSgemm_v2, products) QUEUES(cublasGemmEx, products)

/* What CuPy's own products call. */
QUEUES(cublasSgemmEx, products)
QUEUES(cublasDgemm_v2, products) QUEUES(cublasGemmStridedBatchedEx, products)
QUEUES(cublasSgemmBatched, products) QUEUES(cublasDgemmBatched, products)
NOTHING(cublasSetMathMode) NOTHING(cublasSetPointerMode_v2)

int cublasGetVersion_v2(void *handle, int *version) { *version = 120900; return 0; }

HAS_STREAM(cudnnCreate, cudnnSetStream) NAMES(cudnnGetErrorString)
NOTHING(cudnnGetLastErrorString) NOTHING(cudnnBackendDestroyDescriptor)
NOTHING(cudnnBackendSetAttribute) NOTHING(cudnnBackendFinalize)
QUEUES(cudnnBackendExecute, convolutions)

size_t cudnnGetVersion() { return 90000; }
int cudnnBackendCreateDescriptor(int kind, void **out) { *out = HANDLE; return 0; }

/* There is one engine, with no numerical notes. Other values stay as the caller set them. */
int cudnnBackendGetAttribute(void *descriptor, int name, int type, int64_t room, int64_t *count,
                             int64_t *values) {
  enum { WORKSPACE_SIZE = 402, NUMERICAL_NOTE = 1303 };
  *count = name != NUMERICAL_NOTE;
  if (name == WORKSPACE_SIZE) *values = 4 << 20;
  return 0;
}

/* No rank waits for another. */
GIVES(ncclGetVersion, int, 22700) MAKES(ncclCommInitRank) NAMES(ncclGetErrorString)
NOTHING(ncclCommAbort) NOTHING(ncclCommDestroy) NOTHING(ncclCommFinalize)

const char *ncclGetLastError() { return ""; }
int ncclGetUniqueId(char *id) { memset(id, 0, 128); return 0; }
int ncclCommGetAsyncError(void *communicator, int *status) { return *status = 0; }

int ncclAllReduce(void *from, void *to, size_t count, int type, int op, void *comm, void *stream) {
  return queue(stream, &null_state.collectives);
}

int ncclReduceScatter(void *from, void *to, size_t count, int type, int op, void *comm, void *on) {
  return queue(on, &null_state.collectives);
}

int ncclBroadcast(void *from, void *to, size_t count, int type, int root, void *comm, void *on) {
  return queue(on, &null_state.collectives);
}

int ncclAllGather(void *from, void *to, size_t count, int type, void *comm, void *stream) {
  return queue(stream, &null_state.collectives);
}
