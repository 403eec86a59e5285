#pragma once

#include <cuda_runtime_api.h>

#include "error.h"

namespace cutlass_glu::detail {

inline void check_cuda(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so it must not surface again in a later call.
  fail(Status::kCudaError, action, " failed: ", cudaGetErrorString(result));
}

}  // namespace cutlass_glu::detail
