// A weight, with its scales if it is float8.
#pragma once

#include "matrices.h"

namespace cutlass_glu::detail {

struct Weight {
  const Tensor& data;
  const OptionalTensor& scale;

  // Whether it has the device and the dtype that go with x.
  bool suits(const Tensor& x) const {
    return scale ? is_beside(data, x) && data.scalar_type() == ScalarType::Float8_e4m3fn : is_like(data, x);
  }

  int element_bytes() const { return scale ? 1 : bytes_of(scalar_of(data)); }

  // It declines a form that _spec/scales.py does not list. Neither tensor may be empty.
  Scales scales(Layout layout) const {
    if (!scale) return {};
    decline_if(!is_beside(*scale, data) || data.numel() == 0);
    Scales found{scale->data_ptr(), type_of(*scale), Scaling::kTensor, 0, 0, 0};
    if (scale->numel() == 1) return found;

    const int64_t last = data.dim() - 1, rows = data.size(last - 1);
    decline_if(scale->dim() != data.dim() ||
               (last == 2 && scale->size(0) != 1 && scale->size(0) != data.size(0)));
    const auto has_shape = [&](int64_t height, int64_t width) {
      return scale->size(last - 1) == height && scale->size(last) == width;
    };
    const bool merged = layout != Layout::kSplit, by_branch = merged && has_shape(2, 1);
    const bool by_block =
        (!merged || rows % (2 * kBlockSide) == 0) &&
        has_shape(ceil_div<int64_t>(rows, kBlockSide), ceil_div<int64_t>(data.size(last), kBlockSide));
    decline_if(by_branch && by_block && layout == Layout::kInterleaved);
    if (!has_shape(1, 1)) {
      decline_if(!has_shape(rows, 1) && !by_block && !by_branch);
      found.scaling = by_block ? Scaling::kBlock : by_branch ? Scaling::kBranch : Scaling::kRow;
    }
    found.row_stride = scale->stride(last - 1), found.column_stride = scale->stride(last);
    found.expert_stride = last == 2 && scale->size(0) > 1 ? scale->stride(0) : 0;
    return found;
  }

 private:
  static FloatType type_of(const Tensor& scale) {
    int32_t code = 0;  // The stable ABI of torch 2.10 has no name for e8m0.
    decline_if(aoti_torch_get_dtype(scale.get(), &code));
    if (code == static_cast<int32_t>(ScalarType::Float8_e8m0fnu)) return FloatType::kE8M0;
    const ScalarType dtype = scale.scalar_type();
    decline_if(dtype != ScalarType::Half && dtype != ScalarType::BFloat16 && dtype != ScalarType::Float);
    return FloatType(scalar_of(scale));
  }
};

inline Tensor new_workspace(const Tensor& like, size_t bytes) {
  const int64_t elements = bytes / kElementBytes;
  return new_matrix(like, 1, elements, elements);
}

}  // namespace cutlass_glu::detail
