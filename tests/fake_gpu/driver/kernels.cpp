// Launches of torch's and Triton's kernels. Each is counted, and its configuration is checked as a card would.
#include "state.h"
using namespace fake;

static const unsigned MOST_THREADS = 1024;

// What `kernel<<<...>>>` hands from its call site to its launch.
static thread_local struct {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
} pushed;

static cudaError_t launch(dim3 grid, dim3 block, size_t shared_bytes) {
  launch_count++;
  size_t threads = (size_t)block.x * block.y * block.z;
  bool is_empty = !grid.x || !grid.y || !grid.z || !threads;
  bool grid_fits = grid.x < 1u << 31 && grid.y < 65536 && grid.z < 65536;
  bool block_fits = threads <= MOST_THREADS && shared_bytes <= most_shared_bytes;
  return !is_empty && grid_fits && block_fits ? cudaSuccess : fail(cudaErrorInvalidConfiguration);
}

extern "C" {

long fake_launches() { return launch_count; }

// The runtime, as torch uses it.

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pushed = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(void*, dim3 grid, dim3 block, void**, size_t shared_bytes, cudaStream_t) {
  return launch(grid, block, shared_bytes);
}

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t shared_bytes, cudaStream_t) {
  return launch(grid, block, shared_bytes);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return launch(config->gridDim, config->blockDim, config->dynamicSmemBytes);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* count, const void*, int, size_t, unsigned) {
  return give(count, 2);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* found, const void*) {
  *found = {};
  found->maxThreadsPerBlock = MOST_THREADS;
  found->binaryVersion = found->ptxVersion = compute_capability;
  return cudaSuccess;
}

// The driver, as Triton and torch's run-time compiler use it.

CUresult cuModuleLoadData(CUmodule* module, const void*) { return (CUresult)give_handle(module); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) { return (CUresult)give_handle(function); }

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  switch (which) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return (CUresult)give(value, MOST_THREADS);
    case CU_FUNC_ATTRIBUTE_NUM_REGS: return (CUresult)give(value, 32);
    default: return (CUresult)give(value, 0);
  }
}

CUresult cuLaunchKernel(CUfunction, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream, void**, void**) {
  return (CUresult)launch({grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction, void**, void**) {
  dim3 grid(config->gridDimX, config->gridDimY, config->gridDimZ);
  dim3 block(config->blockDimX, config->blockDimY, config->blockDimZ);
  return (CUresult)launch(grid, block, config->sharedMemBytes);
}
}
