#include <algorithm>

#include "experts.h"
#include "kernels/elementwise.cuh"
#include "kernels/large_launch.cuh"
#include "kernels/sm90/choice_weights.cuh"
#include "kernels/sm90/early_start.cuh"
#include "kernels/sorting.cuh"

namespace cutlass_glu::detail {
namespace {

constexpr int kThreads = 128;
constexpr int kBatch = 8;  // Rows that a thread has on their way at once.

// A lane's choice, of 32 from `first` on.
struct Choice {
  int row = kNoRow;
  float weight = 0;

  __device__ Choice(const ChoiceSum& sum, unsigned token, int first) {
    const int index = first + threadIdx.x % 32;
    if (index >= sum.top_k) return;
    const int pair = token * sum.top_k + index;
    row = __ldcg(sum.row_of_pair + pair), weight = weight_at(sum.weights, pair);
  }
};

// A warp takes 512 bytes of one token's output.
template <class Element>
__global__ void __launch_bounds__(kThreads, 8) sum_choices(const __grid_constant__ ChoiceSum sum) {
  using Floats = cutlass::Array<float, kWidth<Element>>;
  const Outputs& outputs = sum.outputs;
  const unsigned token = blockIdx.x;
  const int64_t column = (int64_t{blockIdx.y} * blockDim.x + threadIdx.x) * kWidth<Element>;
  const Element* const source = static_cast<const Element*>(sum.rows.data) + column;
  // The down pass has written neither of these, so they can be read while it runs.
  Choice choice(sum, token, 0);
  sm90::wait_for_previous_kernel();

  Floats total;
  total.clear();
  for (int first = 0; first < sum.top_k; first += kBatch) {
    if (first > 0 && first % 32 == 0) choice = Choice(sum, token, first);
    uint4 units[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = __shfl_sync(kAllLanes, choice.row, first + i);
      const bool counts = row != kNoRow && column < outputs.columns;
      units[i] = counts ? __ldcs(reinterpret_cast<const uint4*>(source + row * sum.rows.stride)) : uint4{};
    }
    __syncwarp();  // Or the compiler waits for each load before it starts the next.
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      // The weight of an absent choice may be NaN.
      const float weight = __shfl_sync(kAllLanes, choice.row == kNoRow ? 0 : choice.weight, first + i);
      const Floats wide = widened<Element>(units[i]);
#pragma unroll
      for (int j = 0; j < kWidth<Element>; ++j) total[j] = fmaf(weight, wide[j], total[j]);
    }
  }

  const auto results = cutlass::NumericArrayConverter<Element, float, kWidth<Element>>{}(total);
  Element* const target = static_cast<Element*>(outputs.rows.data) + token * outputs.rows.stride + column;
  if (column + kWidth<Element> <= outputs.columns && reinterpret_cast<uintptr_t>(target) % 16 == 0) {
    *reinterpret_cast<uint4*>(target) = reinterpret_cast<const uint4&>(results);
  } else {
#pragma unroll
    for (int j = 0; j < kWidth<Element>; ++j) {
      if (column + j < outputs.columns) target[j] = results[j];
    }
  }
}

}  // namespace

void launch(const ChoiceSum& sum, Stream stream) {
  if (!sum.row_of_pair) return;
  const auto kernel =
      sum.dtype == DataType::kFloat16 ? sum_choices<cutlass::half_t> : sum_choices<cutlass::bfloat16_t>;
  const int64_t units = ceil_div<int64_t>(sum.outputs.columns, kRowAlignment);
  const int threads = std::min<int64_t>(round_up<int64_t>(units, 32), kThreads);
  const dim3 grid(sum.outputs.count, ceil_div<int64_t>(units, threads));
  launch_early(kernel, grid, threads, stream, sum, "summing the choices");
}

}  // namespace cutlass_glu::detail
