/* What we use of NCCL 2. */
#include "dynlib.h"

typedef struct {
  char bytes[128];
} singa_nccl_id;

#define SINGA_NCCL_FUNCTIONS(X)                                                       \
  X(const char *, ncclGetErrorString, (int))                                          \
  X(const char *, ncclGetLastError, (void *))                                         \
  X(int, ncclGetVersion, (int *))                                                     \
  X(int, ncclGetUniqueId, (singa_nccl_id *))                                          \
  X(int, ncclCommInitRank, (void **, int, singa_nccl_id, int))                        \
  X(int, ncclCommGetAsyncError, (void *, int *))                                      \
  X(int, ncclCommAbort, (void *))                                                     \
  X(int, ncclCommDestroy, (void *))                                                   \
  X(int, ncclBroadcast, (const void *, void *, size_t, int, int, void *, void *))     \
  X(int, ncclReduceScatter, (const void *, void *, size_t, int, int, void *, void *)) \
  X(int, ncclAllGather, (const void *, void *, size_t, int, void *, void *))          \
  X(int, ncclAllReduce, (const void *, void *, size_t, int, int, void *, void *))

#define SINGA_NCCL_CONSTANTS(X) \
  X(ncclSum, 0)                 \
  X(ncclInt32, 2)               \
  X(ncclFloat16, 6)             \
  X(ncclFloat32, 7)

SINGA_DECLARE(singa_load_nccl, SINGA_NCCL_FUNCTIONS, SINGA_NCCL_CONSTANTS)
