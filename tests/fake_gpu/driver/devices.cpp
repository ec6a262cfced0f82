// The cards and their properties, as CUDA's runtime, its driver and NVML report them.
#include <dlfcn.h>

#include "state.h"
using namespace fake;

static const int CUDA_13 = 13000;

static int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return compute_capability / 10;
    case cudaDevAttrComputeCapabilityMinor: return compute_capability % 10;
    case cudaDevAttrMultiProcessorCount: return 128;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 1536;
    case cudaDevAttrMaxRegistersPerBlock: return 65536;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return most_shared_bytes;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return most_shared_bytes;
    default: return 1;
  }
}

static long succeed() { return 0; }

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) { return give(count, device_count); }
cudaError_t cudaGetDevice(int* device) { return give(device, current_device); }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDA_13); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, CUDA_13); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) { return give(value, attribute(which)); }
cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) { return give(can_access, 0); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaSetDevice(int device) {
  if (device >= device_count) return fail(cudaErrorInvalidDevice);
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  memset(card, 0, sizeof *card);
  strcpy(card->name, "NVIDIA fake GPU");
  card->totalGlobalMem = capacity;
  card->major = attribute(cudaDevAttrComputeCapabilityMajor);
  card->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  card->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  card->warpSize = attribute(cudaDevAttrWarpSize);
  card->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  card->maxThreadsDim[0] = card->maxThreadsDim[1] = card->maxThreadsPerBlock;
  card->maxThreadsDim[2] = 64;
  card->maxGridSize[0] = attribute(cudaDevAttrMaxGridDimX);
  card->maxGridSize[1] = card->maxGridSize[2] = 65535;
  card->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->maxBlocksPerMultiProcessor = 24;
  card->regsPerBlock = card->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  card->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = card->sharedMemPerMultiprocessor = most_shared_bytes;
  card->l2CacheSize = 72 << 20;
  card->memoryBusWidth = 384;
  card->unifiedAddressing = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  void* defined = dlsym(RTLD_DEFAULT, name);
  give(function, defined ? defined : (void*)succeed);
  return give(status, cudaDriverEntryPointSuccess);
}

CUresult cuDriverGetVersion(int* version) { return (CUresult)give(version, CUDA_13); }
CUresult cuDeviceGetCount(int* count) { return (CUresult)give(count, device_count); }
CUresult cuDeviceGet(CUdevice* device, int index) { return (CUresult)give(device, index); }
CUresult cuCtxGetDevice(CUdevice* device) { return (CUresult)give(device, current_device); }
CUresult cuCtxGetCurrent(CUcontext* context) { return (CUresult)give(context, 1L); }
CUresult cuGetErrorString(CUresult, const char** text) { return (CUresult)give(text, "refused by the fake GPU"); }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  give(flags, 0);
  return (CUresult)give(is_active, 1);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return (CUresult)give(value, attribute(which));
}

int nvmlDeviceGetCount_v2(int* count) { return give(count, device_count); }
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) { return give(count, 0); }
}
