// Allocations and copies. Each card counts what it has handed out, and refuses what exceeds its capacity.
#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "state.h"
using namespace fake;

namespace {

const int PINNED = -1, UNKNOWN = -2;  // In place of a device: pinned host memory, and any other host memory.

struct Block {
  size_t bytes;
  int device;
};

struct Usage {
  size_t used, peak, taken_by_others;
};

// These are never destroyed, since torch frees memory while the process exits.
auto& blocks = *new std::map<char*, Block>;
auto& usage = *new std::map<int, Usage>;
std::mutex lock;
std::atomic<long> transferred_bytes;
std::atomic<bool> hides_free_memory;

size_t free_bytes() {
  size_t gone = usage[current_device].used + usage[current_device].taken_by_others;
  return gone < capacity ? capacity - gone : 0;
}

// A shared mapping takes no room until it is written, and does not count towards `prlimit --data`.
cudaError_t allocate(void** pointer, size_t bytes, int device) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  blocks[(char*)memory] = {bytes, device};
  usage[device].used += bytes;
  usage[device].peak = std::max(usage[device].peak, usage[device].used);
  return give(pointer, memory);
}

int device_of(const void* pointer) {
  std::lock_guard guard(lock);
  auto block = blocks.upper_bound((char*)pointer);
  if (block == blocks.begin()) return UNKNOWN;
  --block;
  bool is_inside = (char*)pointer < block->first + block->second.bytes;
  return is_inside ? block->second.device : UNKNOWN;
}

// A card's default pool has the card's index plus one as its handle.
Usage& usage_of(cudaMemPool_t pool) { return usage[(long)pool - 1]; }

}  // namespace

extern "C" {

long fake_transferred() { return transferred_bytes; }

void fake_hide_free_memory(int hides) { hides_free_memory = hides; }

void fake_take(int device, size_t bytes) {
  std::lock_guard guard(lock);
  usage[device].taken_by_others = bytes;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  std::lock_guard guard(lock);
  if (bytes > free_bytes()) return fail(cudaErrorMemoryAllocation);
  return bytes ? allocate(pointer, bytes, current_device) : give(pointer, nullptr);
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  std::lock_guard guard(lock);
  return allocate(pointer, std::max<size_t>(bytes, 1), PINNED);
}

cudaError_t cudaFree(void* pointer) {
  if (!pointer) return cudaSuccess;
  std::lock_guard guard(lock);
  auto block = blocks.find((char*)pointer);
  if (block == blocks.end()) return fail(cudaErrorInvalidValue);
  usage[block->second.device].used -= block->second.bytes;
  munmap(pointer, block->second.bytes);
  blocks.erase(block);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }
cudaError_t cudaMallocAsync(void** pointer, size_t bytes, cudaStream_t) { return cudaMalloc(pointer, bytes); }
cudaError_t cudaFreeAsync(void* pointer, cudaStream_t) { return cudaFree(pointer); }
cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int device) { return give(pool, 1L + device); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  if (hides_free_memory) return fail(cudaErrorNotSupported);
  std::lock_guard guard(lock);
  give(free, free_bytes());
  return give(total, capacity);
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr which, void* value) {
  std::lock_guard guard(lock);
  bool asks_for_peak = which == cudaMemPoolAttrReservedMemHigh || which == cudaMemPoolAttrUsedMemHigh;
  return give((size_t*)value, asks_for_peak ? usage_of(pool).peak : usage_of(pool).used);
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr which, void*) {
  std::lock_guard guard(lock);
  if (which == cudaMemPoolAttrUsedMemHigh) usage_of(pool).peak = usage_of(pool).used;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  *found = {};
  found->device = device_of(pointer);
  found->devicePointer = (void*)pointer;
  found->type = cudaMemoryTypeDevice;
  if (found->device == PINNED) found->type = cudaMemoryTypeHost;
  if (found->device == UNKNOWN) found->type = cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

// Triton asks this about each tensor, and so refuses one that lies on the CPU.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer) {
  if (device_of((void*)pointer) == UNKNOWN) return CUDA_ERROR_INVALID_VALUE;
  return (CUresult)give((CUdeviceptr*)value, pointer);
}

// operators.py copies the values of tensors. The only copy that is left to this function is that of `item()`.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
  const size_t LARGEST_SCALAR = 16;
  if (kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyHostToDevice) transferred_bytes += bytes;
  if (kind == cudaMemcpyDeviceToHost && bytes <= LARGEST_SCALAR) memcpy(to, from, bytes);
  return cudaSuccess;
}
}
