#pragma once

#include <array>
#include <atomic>

#include "cuda_check.h"
#include "device.h"
#include "kernels/entry.cuh"
#include "loaded_kernels.h"
#include "planner.h"

namespace cutlass_glu::detail {

template <class Op>
void launch_op(const Problem& problem, const Plan& plan, Stream stream) {
  constexpr int kSharedBytes = sizeof(typename Op::SharedStorage);
  static_assert(kSharedBytes <= Op::kSharedLimit, "the tile's stages do not fit in shared memory");

  // The opt-in to more than 48 KB holds for one device only.
  static std::array<std::atomic<bool>, kMaxDevices> opted_in;
  std::atomic<bool>& done = opted_in.at(current_device_index());
  const auto opt_in = [&] {
    check_cuda(
        cudaFuncSetAttribute(dual_gemm_kernel<Op>, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
        "reserving shared memory");
    done.store(true, std::memory_order_release);
  };
  if (!done.load(std::memory_order_acquire)) opt_in();

  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config{dim3(plan.blocks), dim3(Op::kThreads), kSharedBytes, stream, attributes, 0};
  if constexpr (Op::kStartsEarly) {
    cudaLaunchAttribute& early = attributes[config.numAttrs++];
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
  }
  if (const unsigned size = plan.kernel->cluster.size(); size > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {size, 1, 1};
  }
  const auto params = Op::make_params(problem, plan);
  const auto kernel = kernel_for(dual_gemm_kernel<Op>, problem.output.gate, plan.kernel->name,
                                 scalar_of(problem.dtype), kSharedBytes);
  cudaError_t result = cudaLaunchKernelEx(&config, kernel, params);
  if (result == cudaErrorInvalidValue) {
    // A new context, as after cudaDeviceReset(), has forgotten the opt-in.
    opt_in();
    result = cudaLaunchKernelEx(&config, kernel, params);
  }
  check_cuda(result, plan.kernel->name);
}

}  // namespace cutlass_glu::detail
