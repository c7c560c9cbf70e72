/* Devices, contexts and errors. */
#include "dry.h"
#include <dlfcn.h>
#include <fcntl.h>

enum { MAX_DEVICES = 16, WARP = 32, MULTIPROCESSORS = 132, THREADS = 1024, SHARED_BYTES = 232448 };

__thread int current_device;
bool computes_values;
static __thread cudaError_t last_error;
static bool contexts[MAX_DEVICES];
static bool initialized, forked_after_init;

static int setting(const char *name, int fallback) {
  const char *text = getenv(name);
  return text ? atoi(text) : fallback;
}

static int device_count(void) {
  int count = setting("DRY_CUDA_DEVICES", 1);
  return count < MAX_DEVICES ? count : MAX_DEVICES;
}

static void note_fork(void) { forked_after_init = initialized; }

__attribute__((constructor)) static void set_up(void) {
  computes_values = setting("DRY_CUDA_VALUES", 1);
  pthread_atfork(NULL, NULL, note_fork);
}

/* As on a GPU, a child that was forked after the first call cannot use CUDA. */
static bool initialize(void) {
  initialized = true;
  return !forked_after_init;
}

bool open_context(void) {
  if (!initialize()) return false;
  /* A real context keeps descriptors too, which the leak tests must allow for. */
  if (!contexts[current_device]) open("/dev/null", O_RDONLY | O_CLOEXEC);
  contexts[current_device] = true;
  return true;
}

int dry_has_context(int device) { return contexts[device]; }

cudaError_t fail(cudaError_t error) {
  last_error = error;
  return error;
}

/* The runtime API */

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaGetDeviceCount(int *count) {
  if (!initialize()) return fail(cudaErrorInitializationError);
  *count = device_count();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
  if (!initialize()) return fail(cudaErrorInitializationError);
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= device_count()) return fail(cudaErrorInvalidDevice);
  current_device = device;
  CALL();
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
  CALL();
  return cudaSuccess;
}

/* An H100's properties, so that Triton compiles for a real architecture. */
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = "Dry CUDA (not a GPU)",
      .major = 9,
      .totalGlobalMem = DEVICE_BYTES,
      .warpSize = WARP,
      .multiProcessorCount = MULTIPROCESSORS,
      .maxThreadsPerBlock = THREADS,
      .maxThreadsPerMultiProcessor = 2048,
      .maxThreadsDim = {THREADS, THREADS, 64},
      .maxGridSize = {0x7fffffff, 65535, 65535},
      .sharedMemPerBlock = 49152,
      .regsPerBlock = 65536,
  };
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  *value = THREADS;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can_access, int device, int peer) {
  *can_access = 0;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
  *version = CUDA_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

/* The driver API, for Triton and for torch's questions about contexts */

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return (CUresult)cudaDriverGetVersion(version); }
CUresult cuCtxGetCurrent(CUcontext *out) { return cuDevicePrimaryCtxRetain(out, current_device); }
CUresult cuCtxSetCurrent(CUcontext context) { return CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { return cuDeviceGet(device, current_device); }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return CUDA_SUCCESS; }

CUresult cuCtxGetLimit(size_t *value, CUlimit limit) {
  *value = 1 << 20;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = "refused by the dry driver";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  *count = device_count();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = WARP; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = MULTIPROCESSORS; break;
    default: *value = SHARED_BYTES; /* the only other one that Triton acts on */
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  *flags = 0;
  *active = contexts[device];
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  *context = (CUcontext)&contexts[device];
  return CUDA_SUCCESS;
}
