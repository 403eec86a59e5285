#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>

#include "casts.h"
#include "cuda_check.h"

namespace cutlass_glu::detail {
namespace {

constexpr int kThreads = 256, kWidth = 4, kRounds = 4;

template <class Element>
struct alignas(kWidth * sizeof(Element)) Pack {
  Element items[kWidth];
};

// Each row of the grid has one array.
template <class Element>
__global__ void __launch_bounds__(kThreads) cast_kernel(const __grid_constant__ Casts casts) {
  const Casts::Item& item = casts.items[blockIdx.y];
  auto* target = static_cast<Element*>(item.target);
  const int64_t first = int64_t{blockIdx.x} * kThreads + threadIdx.x, packs = item.count / kWidth;
#pragma unroll kRounds
  for (int64_t i = first; i < packs; i += int64_t{gridDim.x} * kThreads) {
    const float4 wide = __ldcs(reinterpret_cast<const float4*>(item.source) + i);
    reinterpret_cast<Pack<Element>*>(target)[i] = {
        {Element(wide.x), Element(wide.y), Element(wide.z), Element(wide.w)}};
  }
  if (const int64_t i = packs * kWidth + first; i < item.count) target[i] = Element(item.source[i]);
}

}  // namespace

void launch(const Casts& casts, Stream stream) {
  int64_t longest = 1;
  for (int i = 0; i < casts.size; ++i) longest = std::max(longest, casts.items[i].count);
  const int64_t blocks =
      std::min<int64_t>(ceil_div<int64_t>(longest, kThreads * kWidth * kRounds), INT32_MAX);
  const cudaLaunchConfig_t config{dim3(blocks, casts.size), dim3(kThreads), 0, stream, nullptr, 0};
  const auto kernel = casts.dtype == DataType::kFloat16 ? cast_kernel<__half> : cast_kernel<__nv_bfloat16>;
  check_cuda(cudaLaunchKernelEx(&config, kernel, casts), "the cast kernel");
}

}  // namespace cutlass_glu::detail
