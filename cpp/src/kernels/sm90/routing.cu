// Lays out the rows of a layer of experts, by a stable counting sort of its pairs or from its offsets.
#include <algorithm>

#include "experts.h"
#include "kernels/large_launch.cuh"
#include "kernels/sm90/early_start.cuh"
#include "kernels/sorting.cuh"

namespace cutlass_glu::detail {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kCursors = 8192;  // In a block's shared memory: one for each warp and expert.
constexpr int kBatch = 4;       // Ids that a thread has on their way at once.

// Each warp has one run of the pairs. Calls `visit` with a pair and its expert in every lane, in order.
template <class Visit>
__device__ void for_own_pairs(const Routes& routes, Visit visit) {
  const int64_t span = round_up<int64_t>(ceil_div<unsigned>(routes.pairs, gridDim.x * blockDim.x / 32), 32);
  const int64_t begin = (blockIdx.x * blockDim.x + threadIdx.x) / 32 * span;
  const int64_t end = min(begin + span, int64_t{routes.pairs}), lane = threadIdx.x % 32;
  for (int64_t first = begin; first < end; first += 32 * kBatch) {
    int experts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) experts[i] = expert_of(routes, first + 32 * i + lane, end);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + 32 * i < end) visit(first + 32 * i + lane, experts[i]);
    }
  }
}

// `all` is the block's `size` counts, and `own` the part that this warp adds to.
__device__ void count_own_pairs(const Routes& routes, int* all, int size, int* own) {
  for (int i = threadIdx.x; i < size; i += blockDim.x) all[i] = 0;
  __syncthreads();
  sm90::wait_for_previous_kernel();
  for_own_pairs(routes, [&](int64_t, int expert) {
    if (expert != kNoExpert) atomicAdd(own + expert, 1);
  });
  __syncthreads();
}

__device__ void publish(const Routing& routing, const int* starts) {
  if (blockIdx.x > 0) return;
  for (int i = threadIdx.x; i <= routing.routes.experts; i += blockDim.x)
    routing.routes.starts[i] = starts[i];
  if (threadIdx.x < kCounters) routing.counters[threadIdx.x * kCounterSpacing] = 0;
}

__global__ void __launch_bounds__(kMaxThreads) count_pairs(const __grid_constant__ Routing routing) {
  __shared__ int counts[kMaxExperts];
  const int experts = routing.routes.experts;
  count_own_pairs(routing.routes, counts, experts, counts);
  for (int i = threadIdx.x; i < experts; i += blockDim.x)
    routing.block_counts[blockIdx.x * experts + i] = counts[i];
}

// With several blocks, it follows count_pairs on the same grid.
__global__ void __launch_bounds__(kMaxThreads) place_pairs(const __grid_constant__ Routing routing) {
  __shared__ int cursors[kCursors], starts[kMaxExperts + 1];
  const Routes& routes = routing.routes;
  const int experts = routes.experts, warps = blockDim.x / 32;
  int* const own = cursors + threadIdx.x / 32 * experts;
  count_own_pairs(routes, cursors, warps * experts, own);

  // Each count becomes the number of that expert's pairs in all earlier warps of the grid.
  for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) {
    int earlier = 0, later = 0;
#pragma unroll
    for (unsigned block = 0; block < kSortBlocks; ++block) {
      const bool is_other = block < gridDim.x && block != blockIdx.x;
      const int count = is_other ? __ldcg(routing.block_counts + block * experts + expert) : 0;
      earlier += block < blockIdx.x ? count : 0, later += block < blockIdx.x ? 0 : count;
    }
#pragma unroll 8
    for (int warp = 0; warp < warps; ++warp) {
      const int count = cursors[warp * experts + expert];
      cursors[warp * experts + expert] = earlier;
      earlier += count;
    }
    starts[expert] = earlier + later;
  }
  __syncthreads();
  if (threadIdx.x < 32) running_sums(starts, experts, [&](int expert) { return starts[expert]; });
  __syncthreads();

  publish(routing, starts);
  for_own_pairs(routes, [&](int64_t pair, int expert) {
    const int rank = take_next(own, expert), row = expert == kNoExpert ? kNoRow : starts[expert] + rank;
    if (row != kNoRow) routes.token_of_row[row] = int(pair) / routes.top_k;
    if (row != kNoRow && routes.pair_of_row) routes.pair_of_row[row] = pair;
    if (pair < routes.pairs) routes.row_of_pair[pair] = row;
  });
}

__global__ void __launch_bounds__(kMaxThreads) read_offsets(const __grid_constant__ Routing routing) {
  __shared__ int starts[kMaxExperts + 1];
  const int experts = routing.routes.experts;
  const Outputs& outputs = routing.outputs;
  sm90::wait_for_previous_kernel();
  for (int i = threadIdx.x; i < experts; i += blockDim.x) {
    starts[i] = min(max(index_at(routing.offsets, i), int64_t{0}), outputs.count);
  }
  __syncthreads();
  if (threadIdx.x < 32) {
    running_folds(starts, experts, [&](int i) { return starts[i]; }, [](int a, int b) { return max(a, b); });
  }
  __syncthreads();
  publish(routing, starts);

  const int64_t warps = gridDim.x * blockDim.x / 32, own = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  for (int64_t row = starts[experts] + own; row < outputs.count; row += warps) {
    uint16_t* const zeros = static_cast<uint16_t*>(outputs.rows.data) + row * outputs.rows.stride;
    const int64_t units = reinterpret_cast<uintptr_t>(zeros) % 16 == 0 ? outputs.columns / kRowAlignment : 0;
    for (int64_t i = threadIdx.x % 32; i < units; i += 32) reinterpret_cast<uint4*>(zeros)[i] = {};
    for (int64_t i = units * kRowAlignment + threadIdx.x % 32; i < outputs.columns; i += 32) zeros[i] = 0;
  }
}

}  // namespace

void launch(const Routing& routing, Stream stream) {
  const Routes& routes = routing.routes;
  if (!routes.starts) return;
  if (routing.offsets.data) {
    constexpr int kZeroingBlocks = 128, kThreads = 256;
    const int blocks = std::min(ceil_div(routes.pairs, kThreads), kZeroingBlocks);
    return launch_early(read_offsets, blocks, kThreads, stream, routing, "reading the offsets");
  }
  const int warps =
      std::min({kMaxThreads / 32, kCursors / routes.experts, std::max(4, ceil_div(routes.pairs, 32))});
  const int wanted = ceil_div<int64_t>(routes.pairs, 32 * warps);
  const int blocks = wanted <= kBatch ? 1 : std::min(wanted, kSortBlocks);  // More take another launch.
  if (blocks > 1) launch_early(count_pairs, blocks, 32 * warps, stream, routing, "counting the pairs");
  launch_early(place_pairs, blocks, 32 * warps, stream, routing, "sorting the pairs");
}

}  // namespace cutlass_glu::detail
