// What the parts of the fake driver share. No kernel runs, and the device's memory is the host's.
// build.py adds a function that only reports success for every entry point that is not defined here.
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdlib>
#include <cstring>

#pragma GCC visibility push(hidden)
namespace fake {

inline double setting(const char* name, double usual) {
  const char* text = getenv(name);
  return text ? atof(text) : usual;
}

inline const int device_count = setting("FAKE_GPU_COUNT", 2);
inline const int compute_capability = setting("FAKE_GPU_SM", 89);
inline const size_t capacity = setting("FAKE_GPU_GIB", 80) * (1 << 30);
inline const size_t most_shared_bytes = compute_capability == 90 ? 232448 : 101376;

inline thread_local int current_device;
inline thread_local cudaError_t last_error;
inline std::atomic<long> launch_count;

inline cudaError_t fail(cudaError_t error) {
  last_error = error;
  return error;
}

// Answers a query through its output argument, which may be null.
template <class T, class V>
cudaError_t give(T* out, V value) {
  if (out) *out = (T)value;
  return cudaSuccess;
}

// Makes a stream, an event or any other object that its user only passes back.
inline std::atomic<long> last_handle{0x1000};
template <class T>
cudaError_t give_handle(T* out) {
  return give(out, last_handle += 16);
}

}  // namespace fake
#pragma GCC visibility pop
