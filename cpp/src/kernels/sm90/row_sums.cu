// The gradients of experts' biases. A block adds one strip of columns over one expert's rows, in a fixed
// order.
#include "cuda_check.h"
#include "experts_backward.h"
#include "kernels/elementwise.cuh"

namespace cutlass_glu::detail {
namespace {

constexpr int kUnits = 8, kStrip = kUnits * kRowAlignment, kRowsAtOnce = 32, kBatch = 4;

template <class Element>
__global__ void __launch_bounds__(kUnits* kRowsAtOnce) sum_rows(const __grid_constant__ RowSums step) {
  const int expert = blockIdx.y, own_row = threadIdx.x / kUnits,
            own_column = threadIdx.x % kUnits * kRowAlignment;
  const int strip = blockIdx.x * kStrip, count = min(step.columns - strip - own_column, kRowAlignment);
  const Branch matrix{step.matrix.data, step.matrix.stride, 1};
  const int64_t end = count > 0 ? step.starts[expert + 1] : 0;

  float sums[kRowAlignment] = {};
  for (int64_t first = step.starts[expert] + own_row; first < end; first += kBatch * kRowsAtOnce) {
    uint4 units[kBatch] = {};
    float weights[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t row = first + i * kRowsAtOnce;
      if (row >= end) break;
      weights[i] = step.weights ? step.weights[row] : 1;
      units[i] =
          load<Element>(matrix, step.token_of_row ? step.token_of_row[row] : row, strip + own_column, count);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const auto values = widened<Element>(units[i]);
#pragma unroll
      for (int j = 0; j < kRowAlignment; ++j) sums[j] = fmaf(weights[i], values[j], sums[j]);
    }
  }

  __shared__ float shared[kRowsAtOnce][kStrip];
#pragma unroll
  for (int j = 0; j < kRowAlignment; ++j) shared[own_row][own_column + j] = sums[j];
  __syncthreads();
  if (threadIdx.x >= min(kStrip, step.columns - strip)) return;
  float total = 0;
  for (int row = 0; row < kRowsAtOnce; ++row) total += shared[row][threadIdx.x];
  static_cast<Element*>(step.results.data)[expert * step.results.stride + strip + threadIdx.x] =
      Element(total);
}

}  // namespace

// It does not start early, so that its plain loads find nothing stale.
void launch(const RowSums& step, Stream stream) {
  if (!step.results.data) return;
  const auto kernel =
      step.dtype == DataType::kFloat16 ? sum_rows<cutlass::half_t> : sum_rows<cutlass::bfloat16_t>;
  const cudaLaunchConfig_t config{dim3(ceil_div(step.columns, kStrip), step.experts),
                                  dim3(kUnits * kRowsAtOnce), 0, stream};
  check_cuda(cudaLaunchKernelEx(&config, kernel, step), "summing an expert's rows");
}

}  // namespace cutlass_glu::detail
