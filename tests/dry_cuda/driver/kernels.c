/* Kernel launches, which are checked and logged but compute nothing. */
#include "dry.h"

enum { MAX_THREADS = 1024, MAX_GRID_YZ = 65535 };

static __thread cudaStream_t configured_stream;

/* A module, and also its one function. It is never freed, so that a later launch can be refused. */
typedef struct {
  bool is_loaded;
} Module;

cudaError_t dry_launch(cudaStream_t stream) {
  NAMED_CALL("launch", "stream=%d", dry_stream_id(stream));
  if (device_of_stream(stream) != current_device) return fail(cudaErrorInvalidResourceHandle);
  return cudaSuccess;
}

/* Torch's kernels. Where values count, one that Python has not replaced is an error. */

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments,
                             size_t shared, cudaStream_t stream) {
  return computes_values ? fail(cudaErrorNoKernelImageForDevice) : dry_launch(stream);
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void **arguments,
                               size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

cudaError_t __cudaGetKernel(cudaKernel_t *kernel, const void *function) {
  *kernel = (cudaKernel_t)function;
  return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  configured_stream = stream;
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void *stream) {
  *(cudaStream_t *)stream = configured_stream;
  return cudaSuccess;
}

/* Triton's kernels */

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  Module *loaded = malloc(sizeof *loaded);
  loaded->is_loaded = true;
  *module = (CUmodule)loaded;
  return memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MAX_THREADS : 0;
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  ((Module *)module)->is_loaded = false;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute a, int value) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute attribute, CUdeviceptr address) {
  *(CUdeviceptr *)out = address;
  return device_can_reach((void *)address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters,
                          void **extra) {
  if (!function || !((Module *)function)->is_loaded) return CUDA_ERROR_INVALID_HANDLE;
  bool grid_fits = config->gridDimX && config->gridDimY <= MAX_GRID_YZ && config->gridDimZ <= MAX_GRID_YZ;
  if (!grid_fits || config->blockDimX > MAX_THREADS) return CUDA_ERROR_INVALID_VALUE;
  return (CUresult)dry_launch(config->hStream);
}
