#pragma once

namespace cutlass_glu::detail {

// Op provides Params, SharedStorage, kThreads, kBlocksPerSm, kStartsEarly, make_params() and run().
template <class Op>
__global__ void __launch_bounds__(Op::kThreads, Op::kBlocksPerSm)
    dual_gemm_kernel(const __grid_constant__ typename Op::Params params) {
  extern __shared__ __align__(1024) char shared[];
  Op::run(params, *reinterpret_cast<typename Op::SharedStorage*>(shared));
}

}  // namespace cutlass_glu::detail
