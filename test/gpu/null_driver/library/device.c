/* The device and its kernels. */
#include "null.h"

enum { VERSION = 12090, MULTIPROCESSORS = 132, MOST_THREADS = 1024 };

static __thread void *context;
static char primary_context;

NOTHING(cuInit) NOTHING(cudaGetLastError) NOTHING(cudaProfilerStart) NOTHING(cudaProfilerStop)
GIVES(cuDriverGetVersion, int, VERSION) GIVES(cudaDriverGetVersion, int, VERSION)
GIVES(cudaRuntimeGetVersion, int, VERSION)
GIVES(cuDeviceGetCount, int, 1) GIVES(cudaGetDeviceCount, int, 1)
GIVES(cuDeviceGet, int, 0) GIVES(cuCtxGetDevice, int, 0) GIVES(cudaGetDevice, int, 0)
GIVES(cuDevicePrimaryCtxRetain, void *, &primary_context) GIVES(cuCtxGetCurrent, void *, context)
NAMES(cudaGetErrorName) NAMES(cudaGetErrorString)

int cuGetErrorName(int status, const char **text) { *text = describe(status); return 0; }
int cuGetErrorString(int status, const char **text) { *text = describe(status); return 0; }
int cuCtxSetCurrent(void *current) { context = current; return 0; }
int cudaDeviceGetPCIBusId(char *id, int size) { snprintf(id, size, "0000:01:00.0"); return 0; }

int cudaSetDevice(int id) {
  return id ? cudaErrorInvalidDevice : cuCtxSetCurrent(&primary_context);
}

int cudaDeviceGetAttribute(int *value, int attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = 9; break;
    case cudaDevAttrMultiProcessorCount: *value = MULTIPROCESSORS; break;
    case cudaDevAttrWarpSize: *value = 32; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = MOST_THREADS; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = 2048; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = 48 << 10; break;
    case cudaDevAttrUnifiedAddressing: *value = 1; break;
    default: *value = 0;
  }
  return 0;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
  *properties = (struct cudaDeviceProp){
      .name = "Null H100", .major = 9, .totalGlobalMem = null_state.capacity, .warpSize = 32,
      .multiProcessorCount = MULTIPROCESSORS, .maxThreadsPerBlock = MOST_THREADS};
  return 0;
}

/* NVRTC asks for the driver's private tables, for its cache. There are none. */
int cuGetExportTable(void **table) { *table = NULL; return cudaErrorNotSupported; }

/* How cuda-bindings finds the driver's functions. */
int cuGetProcAddress_v2(const char *name, void **function) {
  void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  char newer[128];
  snprintf(newer, sizeof newer, "%s_v2", name);
  if (!(*function = dlsym(self, newer))) *function = dlsym(self, name);
  return 0;
}

MAKES(cuModuleLoadData) MAKES(cuModuleGetFunction) NOTHING(cuModuleUnload)
NOTHING(cuFuncSetAttribute)

/* Attribute 0 is the most threads in a block. */
int cuFuncGetAttribute(int *value, int attribute) {
  *value = attribute ? 0 : MOST_THREADS;
  return 0;
}

int cuLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x,
                   unsigned y, unsigned z, unsigned shared_bytes, void *stream) {
  int empty = !grid_x || !grid_y || !grid_z || !x || !y || !z;
  if (empty || grid_x > INT32_MAX || grid_y > 65535 || grid_z > 65535 || x * y * z > MOST_THREADS)
    return cudaErrorInvalidConfiguration;
  return queue(stream, &null_state.kernels);
}
