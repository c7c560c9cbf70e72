/* Device and pinned memory. Both are host memory, and a table says which is which. */
#include "dry.h"
#include <sys/mman.h>

enum { PINNED = -1, MAX_RANGES = 1 << 16, KNOWN_REGISTER_FLAGS = 15, BYTES_PER_MS = 10 << 20 };

typedef struct {
  const char *start; /* NULL stands for pageable memory */
  size_t size;
  int device; /* or PINNED */
} Range;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Range ranges[MAX_RANGES];
static int range_count;

static void unlock_in_child(void) { pthread_mutex_init(&lock, NULL); }

__attribute__((constructor)) static void set_up(void) { pthread_atfork(NULL, NULL, unlock_in_child); }

static Range overlapping(const char *address, size_t size) {
  Range found = {0};
  pthread_mutex_lock(&lock);
  for (Range *range = ranges; range < ranges + range_count && !found.start; range++)
    if (range->start < address + size && address < range->start + range->size) found = *range;
  pthread_mutex_unlock(&lock);
  return found;
}

static cudaError_t add_range(const char *address, size_t size, int device) {
  pthread_mutex_lock(&lock);
  bool fits = range_count < MAX_RANGES;
  if (fits) ranges[range_count++] = (Range){address, size, device};
  pthread_mutex_unlock(&lock);
  return fits ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

/* Returns the size of the range that started there, or 0. */
static size_t remove_range(const char *address) {
  size_t size = 0;
  pthread_mutex_lock(&lock);
  for (Range *range = ranges; range < ranges + range_count && !size; range++) {
    if (range->start != address) continue;
    size = range->size;
    *range = ranges[--range_count];
  }
  pthread_mutex_unlock(&lock);
  return size;
}

static const char *kind(Range range) {
  return !range.start ? "pageable" : range.device == PINNED ? "pinned" : "device";
}

static bool overruns(Range range, const char *address, size_t size) {
  return range.start && (address < range.start || address + size > range.start + range.size);
}

static cudaError_t allocate(void **out, size_t size, int device) {
  if (!size) size = 1;
  *out = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return *out == MAP_FAILED ? fail(cudaErrorMemoryAllocation) : add_range(*out, size, device);
}

static cudaError_t release(void *address) {
  size_t size = remove_range(address);
  if (size) munmap(address, size);
  return cudaSuccess;
}

static cudaError_t copy(const char *call, void *target, const void *source, size_t size,
                        cudaStream_t stream) {
  Range to = overlapping(target, size), from = overlapping(source, size);
  NAMED_CALL(call, "stream=%d bytes=%zu source=%s target=%s", dry_stream_id(stream), size,
             kind(from), kind(to));
  if (overruns(to, target, size) || overruns(from, source, size)) return fail(cudaErrorInvalidValue);
  if (computes_values)
    memmove(target, source, size);
  else
    dry_skip_ms((double)size / BYTES_PER_MS);
  return cudaSuccess;
}

bool device_can_reach(const void *address) { return overlapping(address, 1).start != NULL; }

cudaError_t cudaMalloc(void **out, size_t size) {
  CALL("bytes=%zu", size);
  return allocate(out, size, current_device);
}

cudaError_t cudaHostAlloc(void **out, size_t size, unsigned flags) {
  CALL("bytes=%zu", size);
  return allocate(out, size, PINNED);
}

cudaError_t cudaFree(void *address) {
  CALL();
  return release(address);
}

cudaError_t cudaFreeHost(void *address) {
  CALL();
  return release(address);
}

cudaError_t cudaHostRegister(void *address, size_t size, unsigned flags) {
  CALL("bytes=%zu", size);
  if (!size || flags & ~KNOWN_REGISTER_FLAGS) return fail(cudaErrorInvalidValue);
  if (overlapping(address, size).start) return fail(cudaErrorHostMemoryAlreadyRegistered);
  return add_range(address, size, PINNED);
}

cudaError_t cudaHostUnregister(void *address) {
  CALL();
  return remove_range(address) ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *address) {
  CALL();
  Range range = overlapping(address, 1);
  *out = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
  if (range.start) out->type = range.device == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  if (range.device != PINNED) out->device = range.device;
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, enum cudaMemcpyKind way) {
  return copy(__func__, target, source, size, NULL);
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind way,
                            cudaStream_t stream) {
  return copy(__func__, target, source, size, stream);
}

cudaError_t cudaMemcpyPeerAsync(void *target, int target_device, const void *source,
                                int source_device, size_t size, cudaStream_t stream) {
  return copy(__func__, target, source, size, stream);
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t size, cudaStream_t stream) {
  CALL("stream=%d", dry_stream_id(stream));
  memset(target, value, size);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  CALL();
  *available = *total = DEVICE_BYTES;
  return cudaSuccess;
}
