// Allocations, views and cuBLAS's GEMMs by the shim's own entries, each microseconds faster than from Python.
#pragma once

#include <algorithm>
#include <vector>

#include "rows.h"
#include "tensors.h"

// Weak, since a CPU build of torch lacks them.
extern "C" {
__attribute__((weak, visibility("default"))) AOTITorchError aoti_torch_cuda_mm_out(AtenTensorHandle out,
                                                                                   AtenTensorHandle a,
                                                                                   AtenTensorHandle b);
__attribute__((weak, visibility("default"))) AOTITorchError
aoti_torch_cuda_addmm_out(AtenTensorHandle out, AtenTensorHandle sum, AtenTensorHandle a, AtenTensorHandle b,
                          double beta, double alpha);
}

namespace cutlass_glu::detail {

// The op gives the call back to Python. The shim loses an error's type and text, and Python gets them so.
struct Declined {};

inline void decline_if(bool condition) {
  if (condition) throw Declined{};
}

// These two are as in _engine/padding.py.
constexpr int64_t padded_width(int64_t n) { return n % kRowAlignment == 0 ? n : round_up<int64_t>(n, 32); }
constexpr bool is_worth_padding(int64_t m, int64_t n) { return n % kRowAlignment != 0 && m >= 256; }

constexpr int32_t kSameDtype = -1;

inline Tensor allocate(const Tensor& like, size_t rank, const int64_t* sizes, const int64_t* strides,
                       int32_t dtype = kSameDtype) {
  decline_if(dtype == kSameDtype && aoti_torch_get_dtype(like.get(), &dtype));
  AtenTensorHandle made = nullptr;
  decline_if(aoti_torch_empty_strided(rank, sizes, strides, dtype, aoti_torch_device_type_cuda(),
                                      like.get_device_index(), &made));
  return Tensor(made);
}

inline Tensor new_matrix(const Tensor& like, int64_t m, int64_t n, int64_t pitch) {
  const int64_t sizes[] = {m, n}, strides[] = {std::max<int64_t>(pitch, 1), 1};
  return allocate(like, 2, sizes, strides);
}

// Contiguous, with all but the last of `like`'s sizes.
inline Tensor new_like_rows(const Tensor& like, int64_t n, int32_t dtype = kSameDtype) {
  std::vector<int64_t> sizes(like.sizes().begin(), like.sizes().end()), strides(sizes.size(), 1);
  sizes.back() = n;
  for (size_t dim = sizes.size() - 1; dim > 0; --dim)
    strides[dim - 1] = strides[dim] * std::max<int64_t>(sizes[dim], 1);
  return allocate(like, sizes.size(), sizes.data(), strides.data(), dtype);
}

inline Target target_of_rows(const Tensor& contiguous, int64_t m, int64_t n) {
  return {contiguous.data_ptr(), m > 1 ? n : round_up<int64_t>(n, kRowAlignment)};
}

inline Tensor window(const Tensor& tensor, int64_t m, int64_t n, int64_t row_stride, int64_t column_stride,
                     int64_t offset = 0) {
  const int64_t sizes[] = {m, n}, strides[] = {row_stride, column_stride};
  AtenTensorHandle made = nullptr;
  decline_if(aoti_torch__reinterpret_tensor(tensor.get(), 2, sizes, strides, offset, &made));
  return Tensor(made);
}

inline Tensor transposed(const Tensor& matrix) {
  return window(matrix, matrix.size(1), matrix.size(0), matrix.stride(1), matrix.stride(0));
}

inline Tensor as_rows(const Tensor& tensor) {
  if (tensor.dim() == 2) return tensor;
  const int64_t n = tensor.size(tensor.dim() - 1);
  decline_if(!tensor.is_contiguous() || n == 0);
  return window(tensor, tensor.numel() / n, n, n, 1);
}

// out = a b, plus `sum` if that is given. It may be `out` itself.
inline void multiply(const Tensor& out, const Tensor& a, const Tensor& b, const OptionalTensor& sum = {}) {
  decline_if(sum ? aoti_torch_cuda_addmm_out(out.get(), sum->get(), a.get(), b.get(), 1, 1)
                 : aoti_torch_cuda_mm_out(out.get(), a.get(), b.get()));
}

}  // namespace cutlass_glu::detail
