/* Streams and events. No work is ever pending, so each wait ends at once. */
#include "dry.h"
#include <time.h>

struct CUstream_st {
  int id, device;
};

struct CUevent_st {
  int device;
  bool timed, recorded;
  double ms;
};

static int stream_count;
static double skipped_ms;

static bool is_default(cudaStream_t stream) {
  return !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
}

static double now_ms(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e3 + now.tv_nsec / 1e6 + skipped_ms;
}

/* Work that is left out still takes time on events, as a benchmark may size its batches by that. */
void dry_skip_ms(double ms) { skipped_ms += ms; }

int dry_stream_id(cudaStream_t stream) { return is_default(stream) ? 0 : stream->id; }
int device_of_stream(cudaStream_t stream) { return is_default(stream) ? current_device : stream->device; }

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *out, unsigned flags, int priority) {
  CALL();
  *out = malloc(sizeof **out);
  **out = (struct CUstream_st){__sync_add_and_fetch(&stream_count, 1), current_device};
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  CALL("stream=%d", dry_stream_id(stream));
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  CALL("stream=%d", dry_stream_id(stream));
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  CALL("stream=%d event=%p", dry_stream_id(stream), event);
  return cudaSuccess;
}

/* Graphs: a capture is refused, so none is ever under way. */

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  return fail(cudaErrorNotSupported);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *capture, cudaGraph_t *graph,
                                     const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
  return cudaSuccess;
}

/* Events */

cudaError_t cudaEventCreate(cudaEvent_t *out) { return cudaEventCreateWithFlags(out, 0); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *out, unsigned flags) {
  CALL();
  *out = malloc(sizeof **out);
  **out = (struct CUevent_st){.device = current_device, .timed = !(flags & cudaEventDisableTiming)};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  CALL();
  free(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  CALL("stream=%d event=%p", dry_stream_id(stream), event);
  if (event->device != device_of_stream(stream)) return fail(cudaErrorInvalidResourceHandle);
  event->recorded = true;
  event->ms = now_ms();
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  CALL("event=%p", event);
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  CALL("event=%p", event);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
  CALL();
  bool have_times = start->timed && start->recorded && end->timed && end->recorded;
  if (!have_times || start->device != end->device) return fail(cudaErrorInvalidResourceHandle);
  *ms = end->ms - start->ms;
  return cudaSuccess;
}
