#include "kernels/sm90/tensor_map.h"

#include "cuda_check.h"
#include "device.h"

namespace cutlass_glu::detail::sm90 {
namespace {

// Looked up at run time, so that the library loads on machines without a driver.
auto find_encoder() {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found;
  check_cuda(
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, &found),
      "finding cuTensorMapEncodeTiled");
  if (found != cudaDriverEntryPointSuccess)
    fail(Status::kCudaError, "the driver lacks cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

CUtensorMapSwizzle swizzle_for(int row_bytes) {
  switch (row_bytes) {
    case 128:
      return CU_TENSOR_MAP_SWIZZLE_128B;
    case 64:
      return CU_TENSOR_MAP_SWIZZLE_64B;
    case 32:
      return CU_TENSOR_MAP_SWIZZLE_32B;
    default:
      return CU_TENSOR_MAP_SWIZZLE_NONE;
  }
}

// wgmma would truncate float32. With this type TMA rounds it first.
CUtensorMapDataType type_for(Format format) {
  if (format == Format::kTf32) return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  return is_float8(format) ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
}

// As the kernel loads it.
Operand x_of(const Problem& problem) {
  const Rounded& rounded = problem.float8.x;
  return is_float8(problem.extents.format) ? Operand{rounded.data, rounded.stride} : problem.operands.x;
}

// Longer reads suit DRAM, but add to the traffic between the halves of L2 where data is read again.
CUtensorMapL2promotion promotion_for(const Plan& plan) {
  return plan.streams_weights ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
}

// How many matrices there are, and how far apart. One that stands alone has a count of 0.
struct Stack {
  int64_t count, stride;
};

CUtensorMap make_map(const Operand& matrix, int64_t rows, int64_t columns, int box_rows, int box_columns,
                     CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B, Stack stack = {},
                     Format format = Format::kHalf) {
  static const auto encoder = find_encoder();
  const int bytes = bytes_of(format);
  const cuuint64_t extents[] = {cuuint64_t(columns), cuuint64_t(rows), cuuint64_t(stack.count)};
  const cuuint64_t pitches[] = {cuuint64_t(matrix.stride * bytes), cuuint64_t(stack.stride * bytes)};
  const cuuint32_t box[] = {cuuint32_t(box_columns), cuuint32_t(box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  const auto encode = [&] {
    return encoder(&map, type_for(format), stack.count ? 3 : 2, const_cast<void*>(matrix.data), extents,
                   pitches, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_for(box_columns * bytes),
                   promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = encode();
  if (result == CUDA_ERROR_INVALID_CONTEXT) {
    // A thread's first CUDA call: the runtime would bind a context for it, but the driver does not.
    check_cuda(cudaSetDevice(current_device_index()), "binding the device to this thread");
    result = encode();
  }
  if (result != CUDA_SUCCESS) fail(Status::kCudaError, "cuTensorMapEncodeTiled failed with code ", result);
  return map;
}

Inputs inputs_of(const Operands& operands, const Extents& extents, const Plan& plan, int w_columns,
                 int v_columns) {
  const Kernel& kernel = *plan.kernel;
  const auto promotion = promotion_for(plan);
  const auto input = [&](const Operand& operand, int rows, int columns, int box_rows, bool read_once) {
    const auto map = [&](int height) {
      return make_map(operand, rows, columns, height, kernel.tile_k, promotion, {}, kernel.format);
    };
    const int edge = rows % box_rows;
    return Input{
        map(box_rows), edge ? map(edge) : CUtensorMap{}, operand, rows, box_rows, edge > 0, read_once, 0};
  };
  Inputs inputs{{input(operands.x, extents.m, extents.k, plan.tile_m / kernel.cluster.n, false)},
                static_cast<int>(ceil_div<int64_t>(extents.k, kernel.tile_k))};
  if (weight_count(kernel.pass) == 1 && !is_by_k(kernel.pass)) {
    inputs.each[kW] = inputs.each[kV] =
        input(operands.w, extents.n, w_columns, plan.tile_n / 2, plan.streams_weights);
  } else if (is_by_k(kernel.pass)) {
    inputs.each[kW].map = make_map(operands.w, extents.k, extents.n, kTileK, kTileK);
    inputs.each[kW].rows = extents.n;
  } else {
    inputs.each[kW] = input(operands.w, extents.n, w_columns, plan.tile_n, plan.streams_weights);
    inputs.each[kV] = input(operands.v, extents.n, v_columns, plan.tile_n, plan.streams_weights);
    inputs.each[kV].first_column = extents.k - v_columns;
  }
  return inputs;
}

}  // namespace

Inputs make_inputs(const Problem& problem, const Plan& plan) {
  const Operands operands{x_of(problem), problem.operands.w, problem.operands.v};
  return inputs_of(operands, problem.extents, plan, problem.extents.k, problem.extents.k);
}

Inputs make_low_rank_inputs(const Problem& problem, const Plan& plan) {
  const Extents& extents = problem.extents;
  if (extents.rank == 0) return {};
  const LowRank& term = problem.low_rank;
  return inputs_of(term.operands, {extents.m, extents.n, extents.rank}, plan, term.w_columns, term.v_columns);
}

WeightBoxes make_weight_boxes(const Problem& problem, const Plan& plan) {
  const Groups& groups = problem.groups;
  const int count = weight_count(problem.pass), rows = plan.tile_n * count / 2,
            scale = groups.interleaves ? count : 1;
  const int64_t n = problem.extents.n * scale, k = problem.extents.k;
  const auto map = [&](const Operand& weight, int64_t expert_stride) {
    const Stack stack{problem.extents.experts, expert_stride};
    return is_by_k(problem.pass) ? make_map(weight, k, n, kTileK, rows, promotion_for(plan), stack)
                                 : make_map(weight, n, k, rows, plan.kernel->tile_k, promotion_for(plan),
                                            stack, problem.extents.format);
  };
  const CUtensorMap first = map(problem.operands.w, groups.w_stride);
  const bool has_v = problem.operands.v.data && !(count == 2 && groups.interleaves);
  if (!has_v) return {{first, first}, rows, scale, rows, 1};
  return {{first, map(problem.operands.v, groups.v_stride)}, rows, scale, count == 2 ? 0 : rows, 3 - count};
}

CUtensorMap make_token_map(const Problem& problem, int box_rows, int part) {
  const Operand x = x_of(problem);
  const Format format = problem.extents.format;
  const int64_t spare = is_expert_down(problem.pass) ? kSpareRows : 0;
  return make_map({part == 0 ? x.data : problem.groups.second_x, x.stride}, problem.extents.m + spare,
                  problem.extents.k, box_rows, kRowBytes / bytes_of(format),
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, {}, format);
}

// It is a stack of matrices of one box's height, each of which ends a row later than the last.
CUtensorMap make_ragged_map(const Operand& matrix, int64_t rows, int64_t columns) {
  const uintptr_t before = reinterpret_cast<uintptr_t>(matrix.data) - kTileK * matrix.stride * kElementBytes;
  return make_map({reinterpret_cast<const void*>(before), matrix.stride}, kTileK, columns, kTileK, kTileK,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, {rows + 1, matrix.stride});
}

CUtensorMap make_box_map(const Operand& matrix, const Output& output, int box_rows, int box_columns) {
  return make_map(matrix, output.m, output.n, box_rows, box_columns);
}

}  // namespace cutlass_glu::detail::sm90
