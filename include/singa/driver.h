/* What we use of the CUDA driver. The _v2 names are those that cuda.h's macros give. */
#include "dynlib.h"

#define SINGA_DRIVER_FUNCTIONS(X)                                                             \
  X(int, cuInit, (unsigned))                                                                  \
  X(int, cuGetErrorString, (int, const char **))                                              \
  X(int, cuDeviceGet, (int *, int))                                                           \
  X(int, cuDevicePrimaryCtxRetain, (void **, int))                                            \
  X(int, cuCtxSetCurrent, (void *))                                                           \
  X(int, cuStreamCreateWithPriority, (void **, unsigned, int))                                \
  X(int, cuStreamSynchronize, (void *))                                                       \
  X(int, cuStreamWaitEvent, (void *, void *, unsigned))                                       \
  X(int, cuEventCreate, (void **, unsigned))                                                  \
  X(int, cuEventRecord, (void *, void *))                                                     \
  X(int, cuEventQuery, (void *))                                                              \
  X(int, cuEventSynchronize, (void *))                                                        \
  X(int, cuEventDestroy_v2, (void *))                                                         \
  X(int, cuMemcpyHtoDAsync_v2, (uint64_t, const void *, size_t, void *))                      \
  X(int, cuMemcpyDtoHAsync_v2, (void *, uint64_t, size_t, void *))                            \
  X(int, cuMemcpyDtoDAsync_v2, (uint64_t, uint64_t, size_t, void *))                          \
  X(int, cuLaunchKernel,                                                                      \
    (void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *,    \
     void **, void **))

#define SINGA_DRIVER_CONSTANTS(X) \
  X(CUDA_ERROR_NOT_READY, 600)    \
  X(CU_STREAM_NON_BLOCKING, 1)    \
  X(CU_EVENT_DISABLE_TIMING, 2)

SINGA_DECLARE(singa_load_driver, SINGA_DRIVER_FUNCTIONS, SINGA_DRIVER_CONSTANTS)
