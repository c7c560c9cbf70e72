/* The CUDA runtime and driver calls that torch and Triton make, answered from host memory.
 * Every call ends at once. Kernels do not run here: ../site/ gives them their values. */
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define INTERNAL __attribute__((visibility("hidden")))
#define DEVICE_BYTES (4ul << 30) /* small, so that tests which need gigabytes skip */

/* devices.c */
INTERNAL extern __thread int current_device;
INTERNAL extern bool computes_values;
INTERNAL cudaError_t fail(cudaError_t error);
INTERNAL bool open_context(void);

/* log.c */
INTERNAL void log_call(const char *call, const char *format, ...);

/* memory.c */
INTERNAL bool device_can_reach(const void *address);

/* streams.c */
INTERNAL int device_of_stream(cudaStream_t stream);
int dry_stream_id(cudaStream_t stream);
void dry_skip_ms(double ms);

/* Starts a call that needs a context. The arguments, as printf's, are its details in the log. */
#define NAMED_CALL(name, ...)                                       \
  do {                                                              \
    if (!open_context()) return fail(cudaErrorInitializationError); \
    log_call(name, " " __VA_ARGS__);                                \
  } while (0)
#define CALL(...) NAMED_CALL(__func__, __VA_ARGS__)
