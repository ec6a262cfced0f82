// Streams, events and graphs. All work is done at once, so waiting only counts, and fails during a capture.
#include "state.h"
using namespace fake;

static std::atomic<long> wait_count;
static std::atomic<cudaStream_t> capturing_stream;
static std::atomic<unsigned long long> capture_count;

static cudaError_t wait_for_device() {
  wait_count++;
  return capturing_stream.load() ? fail(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

extern "C" {

long fake_waits() { return wait_count; }

cudaError_t cudaDeviceSynchronize() { return wait_for_device(); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait_for_device(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait_for_device(); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return give_handle(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return give_handle(stream); }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return give(priority, 0); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return give_handle(event); }
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) { return give(milliseconds, 1); }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  give(least, 0);
  return give(greatest, -3);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  capture_count++;
  capturing_stream = stream;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  capturing_stream = nullptr;
  return give_handle(graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  bool is_capturing = stream && stream == capturing_stream;
  return give(status, is_capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependency_count) {
  give(id, capture_count.load());
  give(graph, 1L);
  give(dependency_count, 0);
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) { return give(count, 1); }

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* graph, cudaGraph_t, unsigned long long) {
  return give_handle(graph);
}
}
