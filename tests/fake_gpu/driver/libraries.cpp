// cuBLAS and cuDNN. Each finds one algorithm, which needs no workspace and counts as one launch.
#include <dlfcn.h>

#include "state.h"
using namespace fake;

static int count_launch() {
  launch_count++;
  return 0;
}

extern "C" {

int cublasCreate_v2(void** made) { return give_handle(made); }
int cublasLtMatmulDescCreate(void** made) { return give_handle(made); }
int cublasLtMatrixLayoutCreate(void** made) { return give_handle(made); }
int cublasLtMatmulPreferenceCreate(void** made) { return give_handle(made); }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void* results, int* count) {
  const size_t RESULT_BYTES = 96;  // The size of cublasLtMatmulHeuristicResult_t.
  memset(results, 0, RESULT_BYTES);
  return give(count, 1);
}

int cublasLtMatmul() { return count_launch(); }
int cublasGemmEx() { return count_launch(); }
int cublasGemmStridedBatchedEx() { return count_launch(); }
int cublasSgemm_v2() { return count_launch(); }
int cublasSgemmStridedBatched() { return count_launch(); }

size_t cudnnGetVersion() {
  auto installed_version = (size_t(*)())dlsym(dlopen("libcudnn.so.9", RTLD_LAZY | RTLD_NOLOAD), "cudnnGetVersion");
  return setting("FAKE_GPU_CUDNN", installed_version());
}

int cudnnCreate(void** made) { return give_handle(made); }
int cudnnBackendCreateDescriptor(int, void** made) { return give_handle(made); }
int cudnnBackendExecute() { return count_launch(); }

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(void*, int, int, void*, void*, void*, void*, void*,
                                                             size_t* bytes) {
  return give(bytes, 0);
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(void*, int, int, void*, void*, size_t* bytes) {
  return give(bytes, 0);
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(void*, int, int, void*, void*, void*, void*, void*, void*, void*,
                                                      size_t* bytes) {
  return give(bytes, 0);
}

// Every number, such as a workspace's size, is 0. Every list of descriptors, such as that of engines, has one entry.
int cudnnBackendGetAttribute(void*, int, int type, int64_t wanted, int64_t* count, void* values) {
  const int INT64 = 3, DESCRIPTOR = 15;  // Of cudnnBackendAttributeType_t.
  if (type == INT64 && wanted) *(int64_t*)values = 0;
  return give(count, type == INT64 || (type == DESCRIPTOR && wanted <= 1));
}
}
