/* cuDNN, which computes nothing.
 *
 * If NULL_DRIVER_CUDNN names the real library, that one checks every descriptor, chooses engines
 * and compiles their kernels. It needs no GPU for this, given an H100's properties for a handle.
 */
#include "null.h"

enum { TYPE_HANDLE = 0, TYPE_DESCRIPTOR = 15, TYPE_CHAR = 24, DEVICEPROP_DESCRIPTOR = 38 };
enum {
  HEURISTIC_GRAPH = 201, HEURISTIC_DEVICEPROP = 204, PLAN_HANDLE = 400, WORKSPACE_SIZE = 402,
  PLAN_DEVICEPROP = 407, NUMERICAL_NOTE = 1303, DEVICEPROP_JSON = 2702
};

static const char H100[] =
    "{\"deviceName\": \"Null H100\", \"deviceVer\": 900, \"multiProcessorCount\": 132,"
    " \"warpSize\": 32, \"maxSharedMemoryPerBlock\": 49152, \"maxRegistersPerSM\": 65536,"
    " \"maxSharedMemoryPerBlockOptin\": 232448, \"reservedSharedMemoryPerBlock\": 1024,"
    " \"oversizedSharedMemoryPerBlock\": 0, \"maxCtasPerSM\": 32, \"regsPerBlock\": 65536,"
    " \"maxThreadsPerBlock\": 1024, \"maxThreadsPerSM\": 2048, \"l2CacheSize\": 52428800,"
    " \"maxBlockSize\": [1024, 1024, 64], \"maxGridSize\": [2147483647, 65535, 65535],"
    " \"totalGlobalMem\": 85899345920, \"smClockRateKHz\": 1980000, \"memClockRateKHz\": 2619000,"
    " \"memoryBusWidth\": 5120, \"pciDeviceId\": 9008, \"isTccDriver\": 0, \"cudaDeviceId\": 0,"
    " \"supportCoopLaunch\": 1, \"driverVer\": 12090}";

const char *null_device_properties() { return H100; }

static void *real_cudnn() {
  static void *library;
  const char *path = getenv("NULL_DRIVER_CUDNN");
  if (path && !library && !(library = dlopen(path, RTLD_NOW | RTLD_LOCAL))) abort();
  return library;
}

#define REAL(name) ((__typeof__(name) *)dlsym(real_cudnn(), #name))

HAS_STREAM(cudnnCreate, cudnnSetStream) QUEUES(cudnnBackendExecute, convolutions)

size_t cudnnGetVersion() { return real_cudnn() ? REAL(cudnnGetVersion)() : 92900; }

const char *cudnnGetErrorString(int status) {
  return real_cudnn() ? REAL(cudnnGetErrorString)(status) : describe(status);
}

void cudnnGetLastErrorString(char *text, size_t size) {
  if (real_cudnn()) REAL(cudnnGetLastErrorString)(text, size);
}

int cudnnBackendCreateDescriptor(int kind, void **out) {
  *out = HANDLE;
  return real_cudnn() ? REAL(cudnnBackendCreateDescriptor)(kind, out) : 0;
}

int cudnnBackendDestroyDescriptor(void *descriptor) {
  return real_cudnn() ? REAL(cudnnBackendDestroyDescriptor)(descriptor) : 0;
}

int cudnnBackendFinalize(void *descriptor) {
  return real_cudnn() ? REAL(cudnnBackendFinalize)(descriptor) : 0;
}

int cudnnBackendSetAttribute(void *descriptor, int name, int type, int64_t count,
                             const void *values) {
  static void *device;
  if (!real_cudnn()) return 0;
  __auto_type set = REAL(cudnnBackendSetAttribute);
  if (!device) {
    cudnnBackendCreateDescriptor(DEVICEPROP_DESCRIPTOR, &device);
    set(device, DEVICEPROP_JSON, TYPE_CHAR, strlen(H100), H100);
    if (cudnnBackendFinalize(device)) abort();
  }
  if (name == PLAN_HANDLE) return set(descriptor, PLAN_DEVICEPROP, TYPE_DESCRIPTOR, 1, &device);
  if (name == HEURISTIC_GRAPH) set(descriptor, HEURISTIC_DEVICEPROP, TYPE_DESCRIPTOR, 1, &device);
  return type == TYPE_HANDLE ? 0 : set(descriptor, name, type, count, values);
}

/* Ours has one engine, with no numerical notes. Other values stay as the caller set them. */
int cudnnBackendGetAttribute(void *descriptor, int name, int type, int64_t room, int64_t *count,
                             int64_t *values) {
  if (real_cudnn())
    return REAL(cudnnBackendGetAttribute)(descriptor, name, type, room, count, values);
  *count = name != NUMERICAL_NOTE;
  if (name == WORKSPACE_SIZE) *values = 4 << 20;
  return 0;
}

/* The real library wants these of a driver. A test may look at each kernel that it loads. */
NOTHING(cuCtxGetLimit) NOTHING(cuCtxPopCurrent) NOTHING(cuCtxPushCurrent) NOTHING(cuStreamGetCtx)
NOTHING(cuLinkCreate) NOTHING(cuLinkAddData) NOTHING(cuLinkComplete) NOTHING(cuLinkDestroy)
NOTHING(cuLaunchCooperativeKernel) NOTHING(cuLaunchKernelEx) NOTHING(cuLibraryLoadFromFile)
NOTHING(cuLibraryUnload) NOTHING(cuKernelSetAttribute) NOTHING(cuOccupancyMaxPotentialClusterSize)
MAKES(cuLibraryGetKernel) MAKES(cuKernelGetFunction) GIVES(cuKernelGetAttribute, int, 0)

void (*null_on_cubin)(const void *);

int cuLibraryLoadData(void **library, const void *cubin) {
  if (null_on_cubin) null_on_cubin(cubin);
  *library = HANDLE;
  return 0;
}
