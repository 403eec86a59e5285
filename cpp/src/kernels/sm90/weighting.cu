// The routing weights in the backward of experts: each row's, and their gradients.
#include "experts_backward.h"
#include "kernels/elementwise.cuh"
#include "kernels/large_launch.cuh"
#include "kernels/sm90/choice_weights.cuh"
#include "kernels/sm90/early_start.cuh"
#include "kernels/sorting.cuh"

namespace cutlass_glu::detail {
namespace {

constexpr int kExpertThreads = 1024, kThreads = 256, kLanesPerPair = 8;

// A block takes an expert.
__global__ void __launch_bounds__(kExpertThreads) weigh_rows(const __grid_constant__ RowWeights step) {
  // Those of floats that are not negative order as the floats do. Both limits leave a normal reciprocal.
  constexpr unsigned kLeastBits = 1 << 23, kMostBits = 253u << 23, kFraction = (1 << 23) - 1;
  __shared__ unsigned largest;
  if (threadIdx.x == 0) largest = kLeastBits;
  __syncthreads();
  sm90::wait_for_previous_kernel();

  const Routes& routes = step.routes;
  const int end = __ldcg(routes.starts + blockIdx.x + 1);
  unsigned own = 0;
#pragma unroll 4
  for (int row = __ldcg(routes.starts + blockIdx.x) + threadIdx.x; row < end; row += kExpertThreads) {
    const float weight = step.weighting.of_rows[row] =
        weight_at(step.weights, __ldcg(routes.pair_of_row + row));
    own = max(own, __float_as_uint(fabsf(weight)));
  }
  own = __reduce_max_sync(kAllLanes, own);
  if (threadIdx.x % 32 == 0) atomicMax(&largest, own);
  __syncthreads();
  if (threadIdx.x == 0) {
    step.weighting.units[blockIdx.x] = __uint_as_float(min(largest + kFraction, kMostBits) & ~kFraction);
  }
}

// This lane's part of it.
template <class Element>
__device__ float dot_with_bias(const WeightGradients& step, int pair) {
  const Branch dout{step.dout.data, step.dout.stride, 1}, bias{step.down_bias, step.h, 1};
  const int token = pair / step.routes.top_k, expert = expert_of(step.routes, pair, step.routes.pairs);
  float sum = 0;
  for (int first = threadIdx.x % kLanesPerPair * kWidth<Element>; first < step.h;
       first += kLanesPerPair * kWidth<Element>) {
    const int count = min(step.h - first, kWidth<Element>);
    const auto left = widened<Element>(load<Element>(dout, token, first, count));
    const auto right = widened<Element>(load<Element>(bias, expert, first, count));
#pragma unroll
    for (int i = 0; i < kWidth<Element>; ++i) {
      if (i < count) sum = fmaf(left[i], right[i], sum);
    }
  }
  return sum;
}

template <class Element>
__global__ void __launch_bounds__(kThreads) add_dots(const __grid_constant__ WeightGradients step) {
  const int pair = blockIdx.x * (kThreads / kLanesPerPair) + threadIdx.x / kLanesPerPair;
  const int lane = threadIdx.x % kLanesPerPair;
  const int row = pair < step.routes.pairs ? __ldcg(step.routes.row_of_pair + pair) : kNoRow;
  float sum = row != kNoRow && step.down_bias ? dot_with_bias<Element>(step, pair) : 0;
  sm90::wait_for_previous_kernel();
  for (int i = lane; row != kNoRow && i < step.dots_each; i += kLanesPerPair) {
    sum += __ldcg(step.dots + int64_t{row} * step.dots_each + i);
  }
#pragma unroll
  for (int distance = 1; distance < kLanesPerPair; distance *= 2)
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  if (lane == 0 && pair < step.routes.pairs) set_weight(step.results, step.scalar, pair, sum);
}

}  // namespace

void launch(const RowWeights& step, Stream stream) {
  if (!step.weighting.of_rows) return;
  launch_early(weigh_rows, step.routes.experts, kExpertThreads, stream, step, "weighing the rows");
}

void launch(const WeightGradients& step, Stream stream) {
  if (!step.results) return;
  const auto kernel =
      step.dtype == DataType::kFloat16 ? add_dots<cutlass::half_t> : add_dots<cutlass::bfloat16_t>;
  launch_early(kernel, ceil_div(step.routes.pairs, kThreads / kLanesPerPair), kThreads, stream, step,
               "adding the routing weights' gradients");
}

}  // namespace cutlass_glu::detail
