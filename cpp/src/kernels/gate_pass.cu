#include "cuda_check.h"
#include "gates.cuh"
#include "kernels/gate_pass.cuh"
#include "loaded_kernels.h"

namespace cutlass_glu::detail {
namespace {

template <class Element>
void launch_typed(const GatePass& pass, Stream stream) {
  const bool vectorised = pass.n % kWidth<Element> == 0 && is_vectorisable<Element>(pass.gate) &&
                          is_vectorisable<Element>(pass.value) &&
                          is_vectorisable<Element>({pass.y.data, pass.y.stride, 1});

  // A block covers several rows where rows are short, or would leave most of a wide block idle.
  const int64_t threads_per_row = ceil_div<int64_t>(pass.n, kWidth<Element>);
  unsigned width = 32;
  while (width / 2 >= threads_per_row) width /= 2;
  while (width < kGateThreads && threads_per_row >= 8 * width) width *= 2;
  const dim3 block(width, kGateThreads / width);
  const int64_t blocks_per_row = ceil_div<int64_t>(threads_per_row, width);
  const int64_t blocks = blocks_per_row * ceil_div<int64_t>(pass.m, block.y);
  if (blocks > INT32_MAX) fail(Status::kUnsupportedProblem, "y is too large for one launch");

  const cudaLaunchConfig_t config{dim3(blocks), block, 0, stream, nullptr, 0};
  const auto kernel =
      kernel_for(vectorised ? gate_kernel<Element, Gates, true> : gate_kernel<Element, Gates, false>,
                 pass.gate_index, vectorised ? "gate_vectorised" : "gate", pass.scalar);
  check_cuda(cudaLaunchKernelEx(&config, kernel, pass, blocks_per_row), "the gate kernel");
}

}  // namespace

void launch(const GatePass& pass, Stream stream) {
  if (pass.m == 0 || pass.n == 0) return;
  with_element(pass.scalar, [&](auto element) { launch_typed<decltype(element)>(pass, stream); });
}

}  // namespace cutlass_glu::detail
