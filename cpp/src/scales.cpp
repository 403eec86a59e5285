#include "scales.h"

#include <algorithm>

namespace cutlass_glu::detail {
namespace {

constexpr Status kInvalid = Status::kInvalidArgument;

void check_kind(const char* name, const Scales& scales, int64_t rows, Layout layout) {
  if (scales.type < FloatType::kFloat16 || scales.type > FloatType::kE8M0 ||
      scales.type == FloatType::kFloat64)
    fail(kInvalid, name, ".type is ", static_cast<int>(scales.type),
         "; expected kFloat16, kBFloat16, kFloat32 or kE8M0");
  if (scales.scaling < Scaling::kTensor || scales.scaling > Scaling::kBlock)
    fail(kInvalid, name, ".scaling is ", static_cast<int>(scales.scaling), ", which is no Scaling");
  if (scales.scaling == Scaling::kBranch && layout == Layout::kSplit)
    fail(kInvalid, name,
         ".scaling is kBranch; expected kTensor, kRow or kBlock for a weight that is not merged");
  if (scales.scaling == Scaling::kBlock && layout != Layout::kSplit && rows % (2 * kBlockSide) != 0) {
    fail(kInvalid, name, " is by block, but the merged weight's n of ", rows / 2, " is no multiple of ",
         kBlockSide, "; pass w and v apart");
  }
  if (const int bytes = scale_bytes(scales.type); reinterpret_cast<uintptr_t>(scales.data) % bytes != 0)
    fail(kInvalid, name, " is not on a ", bytes, "-byte boundary");
}

}  // namespace

CheckedScales checked_scales(const char* name, const Scales& scales, int64_t experts, int64_t rows,
                             int64_t columns, Layout layout) {
  if (!scales.data) return {};
  check_kind(name, scales, rows, layout);
  const bool by_block = scales.scaling == Scaling::kBlock, by_row = scales.scaling == Scaling::kRow;
  const int64_t height = by_block ? ceil_div<int64_t>(rows, kBlockSide)
                         : by_row ? rows
                                  : 1 + (scales.scaling == Scaling::kBranch);
  const int64_t width = by_block ? ceil_div<int64_t>(columns, kBlockSide) : 1;
  const int bytes = scale_bytes(scales.type);

  int64_t span = 1;
  const auto step = [&](const char* field, int64_t given, int64_t packed, int64_t count) {
    const int64_t stride = given == Scales::kPacked ? packed : given;
    if (stride < 0 || __int128{stride} * count > kMaxSpan / 32)
      fail(kInvalid, name, ".", field, " is ", given, "; expected kPacked, or a count of scales");
    span += std::max<int64_t>(count - 1, 0) * stride;
    return stride;
  };
  const int64_t column_stride = step("column_stride", scales.column_stride, 1, width);
  const int64_t row_stride = step("row_stride", scales.row_stride, width * column_stride, height);
  const int64_t expert_stride = step("expert_stride", scales.expert_stride, height * row_stride, experts);

  constexpr int kBlockShift = 7;
  static_assert(1 << kBlockShift == kBlockSide);
  ScaleTable first{
      static_cast<const char*>(scales.data),       scales.type,           by_block ? kBlockShift : 0,
      by_block || by_row ? row_stride * bytes : 0, column_stride * bytes, expert_stride * bytes};
  int64_t second_row = layout == Layout::kSplit ? 0 : height / 2;
  if (layout == Layout::kInterleaved && by_block) second_row = 0, --first.shift;
  if (layout == Layout::kInterleaved && by_row) second_row = 1, first.row_stride *= 2;
  ScaleTable second = first;
  second.data += second_row * row_stride * bytes;
  return {first, second, {name, scales.data, 1, span, span, bytes}};
}

}  // namespace cutlass_glu::detail
