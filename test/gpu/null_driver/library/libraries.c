/* cuBLAS and NCCL. */
#include "null.h"

HAS_STREAM(cublasCreate_v2, cublasSetStream_v2) NOTHING(cublasDestroy_v2)
NOTHING(cublasSetWorkspace_v2) NAMES(cublasGetStatusString)
QUEUES(cublasSgemm_v2, products) QUEUES(cublasGemmEx, products)

/* What CuPy's own products call. */
QUEUES(cublasSgemmEx, products)
QUEUES(cublasDgemm_v2, products) QUEUES(cublasGemmStridedBatchedEx, products)
QUEUES(cublasSgemmBatched, products) QUEUES(cublasDgemmBatched, products)
NOTHING(cublasSetMathMode) NOTHING(cublasSetPointerMode_v2)

int cublasGetVersion_v2(void *handle, int *version) { *version = 120900; return 0; }
size_t cublasLtGetVersion() { return 120900; }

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
