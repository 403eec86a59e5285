// Allocations and views by the shim's own entries, each microseconds faster than from Python.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "rows.h"
#include "tensors.h"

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

inline Tensor new_matrix(const Tensor& like, int64_t m, int64_t n, int64_t pitch,
                         int32_t dtype = kSameDtype) {
  const int64_t sizes[] = {m, n}, strides[] = {std::max<int64_t>(pitch, 1), 1};
  return allocate(like, 2, sizes, strides, dtype);
}

// Contiguous, with all but the last of `like`'s sizes.
inline Tensor new_like_rows(const Tensor& like, int64_t n, int32_t dtype = kSameDtype) {
  std::vector<int64_t> sizes(like.sizes().begin(), like.sizes().end()), strides(sizes.size(), 1);
  sizes.back() = n;
  for (size_t dim = sizes.size() - 1; dim > 0; --dim)
    strides[dim - 1] = strides[dim] * std::max<int64_t>(sizes[dim], 1);
  return allocate(like, sizes.size(), sizes.data(), strides.data(), dtype);
}

// A view that costs nothing until a tensor is made of it.
struct Matrix {
  // The rows of a matrix, or of a contiguous tensor.
  Matrix(const Tensor& tensor) : owner(tensor), n(tensor.size(tensor.dim() - 1)) {
    if (tensor.dim() == 2) {
      m = tensor.size(0), row_stride = tensor.stride(0), column_stride = tensor.stride(1);
    } else {
      decline_if(!tensor.is_contiguous());
      const auto sizes = tensor.sizes();
      m = std::accumulate(sizes.begin(), sizes.end() - 1, int64_t{1}, std::multiplies());
      row_stride = std::max<int64_t>(n, 1);
    }
  }

  Matrix transposed() const {
    Matrix result = *this;
    std::swap(result.m, result.n), std::swap(result.row_stride, result.column_stride);
    return result;
  }

  Matrix columns(int64_t first, int64_t count) const {
    Matrix result = *this;
    result.offset += first * column_stride, result.n = count;
    return result;
  }

  Matrix rows(int64_t first, int64_t count) const { return transposed().columns(first, count).transposed(); }

  // Only a 16-bit one may have an offset.
  void* data() const { return static_cast<char*>(owner.data_ptr()) + offset * kElementBytes; }

  Tensor tensor() const {
    const int64_t sizes[] = {m, n}, strides[] = {row_stride, column_stride};
    AtenTensorHandle made = nullptr;
    decline_if(aoti_torch__reinterpret_tensor(owner.get(), 2, sizes, strides, offset, &made));
    return Tensor(made);
  }

  Tensor owner;
  int64_t m, n, row_stride, column_stride = 1, offset = 0;
};

// The first n columns.
inline Tensor without_padding(const Tensor& matrix, int64_t n) {
  return matrix.size(1) == n ? matrix : Matrix(matrix).columns(0, n).tensor();
}

inline Tensor as_rows(const Tensor& tensor) { return tensor.dim() == 2 ? tensor : Matrix(tensor).tensor(); }

}  // namespace cutlass_glu::detail
