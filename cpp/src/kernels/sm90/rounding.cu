// Rounds 16-bit activations for a float8 GEMM.
#include "kernels/elementwise.cuh"
#include "kernels/large_launch.cuh"
#include "kernels/sm90/e4m3.cuh"
#include "kernels/sm90/early_start.cuh"
#include "planner.h"

namespace cutlass_glu::detail {
namespace {

constexpr int kThreads = 256, kUnits = 4;  // Of 16 bytes, for each thread.
constexpr int kEarlyBlocks = 1024;         // About as many as can start while the kernel before is ending.
constexpr int kThreadColumns = kUnits * kRowAlignment;
static_assert(kThreads * kThreadColumns >= kMaxWholeK, "a block must hold a row");

// A *team* of neighbouring threads takes the columns that share a scale.
struct Rounding {
  Operand x;
  Rounded to;
  int k;
  int team_log2, teams_in_row;
  bool follows_gemm;
};

template <class Element>
__global__ void __launch_bounds__(kThreads) round_activations(const __grid_constant__ Rounding job) {
  __shared__ float of_warps[kThreads / 32];
  const int size = 1 << job.team_log2, member = threadIdx.x & (size - 1);
  const int64_t team = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> job.team_log2;
  const int64_t row = team >> 32 ? team / job.teams_in_row : unsigned(team) / job.teams_in_row;
  const int group = team - row * job.teams_in_row;
  const auto column_of = [&](int unit) {
    return ((int64_t{group} * kUnits + unit) * size + member) * kRowAlignment;
  };
  const bool has_row = row < job.to.rows;
  const Element* const source = static_cast<const Element*>(job.x.data) + row * job.x.stride;
  // A GEMM of ours has waited for all before it, so the next one may start on its weights at once.
  if (job.follows_gemm) asm volatile("griddepcontrol.launch_dependents;");
  const int64_t share = (int64_t{group} * size + member) * kThreadColumns;
  if (!job.follows_gemm && blockIdx.x < kEarlyBlocks && has_row && share < job.k)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(source + share));
  sm90::wait_for_previous_kernel();

  uint4 units[kUnits];
#pragma unroll
  for (int i = 0; i < kUnits; ++i) {
    const bool is_whole = has_row && column_of(i) + kRowAlignment <= job.k;
    units[i] = is_whole ? __ldcg(reinterpret_cast<const uint4*>(source + column_of(i))) : uint4{};
  }
  if (const int tail = job.k % kRowAlignment; tail > 0 && has_row) {
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      if (column_of(i) != job.k - tail) continue;
#pragma unroll
      for (int j = 0; j < kRowAlignment - 1; ++j) {
        if (j < tail) reinterpret_cast<Vector<Element>&>(units[i])[j] = source[column_of(i) + j];
      }
    }
  }

  float largest = 0;
#pragma unroll
  for (const uint4& unit : units) {
    const auto wide = widened<Element>(unit);
#pragma unroll
    for (int j = 0; j < kRowAlignment; ++j) largest = fmaxf(largest, fabsf(wide[j]));
  }
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    if (step < size) largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, step));
  }
  if (size > 32) {
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = largest;
    __syncthreads();
    for (int i = 0; i < size / 32; ++i) largest = fmaxf(largest, of_warps[(threadIdx.x - member) / 32 + i]);
  }
  if (!has_row) return;

  const sm90::E4m3Unit unit(largest);
  // A row's scale goes to each of its groups, so that any kernel can read it.
  const bool has_group = job.teams_in_row > 1 ? member == 0 : member < job.to.stride / kBlockSide;
  if (has_group) job.to.scales[int64_t{group + member} * job.to.rows + row] = unit.scale;
  char* const target = static_cast<char*>(job.to.data) + row * job.to.stride;
#pragma unroll
  for (int i = 0; i < kUnits; ++i) {
    const auto wide = widened<Element>(units[i]);
    const auto four = [&](int j) {
      return unit.round(wide[j], wide[j + 1]) | uint32_t{unit.round(wide[j + 2], wide[j + 3])} << 16;
    };
    // The last group ends in zeros, so that a gather need not know where K ends.
    if (column_of(i) < job.to.stride) *reinterpret_cast<uint2*>(target + column_of(i)) = {four(0), four(4)};
  }
}

void launch_rounding(DataType dtype, Operand from, int columns, const Rounded& to, bool by_row,
                     bool follows_gemm, Stream stream) {
  const int64_t length = by_row ? to.stride : kBlockSide;
  int team_log2 = 0;
  while (kThreadColumns << team_log2 < length) ++team_log2;
  const Rounding job{from, to, columns, team_log2, int(to.stride / length), follows_gemm};
  const int64_t blocks = ceil_div<int64_t>(int64_t{to.rows} * job.teams_in_row << team_log2, kThreads);
  const auto kernel = dtype == DataType::kFloat16 ? round_activations<cutlass::half_t>
                                                  : round_activations<cutlass::bfloat16_t>;
  launch_early(kernel, dim3(blocks), kThreads, stream, job, "rounding to float8");
}

}  // namespace

void round_x(const Problem& problem, Stream stream) {
  const Extents& extents = problem.extents;
  const bool by_row = extents.format == Format::kFloat8Rows && extents.k <= kMaxWholeK;
  launch_rounding(problem.dtype, problem.operands.x, extents.k, problem.float8.x, by_row, false, stream);
}

void round_y(const Problem& problem, Stream stream) {
  const Output& output = problem.output;
  launch_rounding(problem.dtype, {output.y, output.stride}, output.n, problem.float8.y, false, true, stream);
}

}  // namespace cutlass_glu::detail
