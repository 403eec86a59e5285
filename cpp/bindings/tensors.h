// What the private ops share. Only torch's stable ABI is used, so that one binary serves every torch
// from 2.10 on.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "error.h"
#include "problem.h"

// Weak, since a CPU build of torch lacks it.
extern "C" __attribute__((weak, visibility("default"))) AOTITorchError
aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);

namespace cutlass_glu::detail {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using torch::stable::accelerator::DeviceGuard;
using OptionalTensor = std::optional<Tensor>;

inline Stream current_stream(int device) {
  void* stream = nullptr;
  if (!aoti_torch_get_current_cuda_stream || aoti_torch_get_current_cuda_stream(device, &stream) != 0) {
    fail(Status::kCudaError, "torch has no CUDA stream for device ", device);
  }
  return static_cast<Stream>(stream);
}

inline Scalar scalar_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::Half:
      return Scalar::kFloat16;
    case ScalarType::BFloat16:
      return Scalar::kBFloat16;
    case ScalarType::Float:
      return Scalar::kFloat32;
    case ScalarType::Double:
      return Scalar::kFloat64;
    default:
      fail(Status::kInvalidArgument, "a tensor has none of the four float dtypes");
  }
}

inline bool is_like(const Tensor& tensor, const Tensor& model) {
  return tensor.scalar_type() == model.scalar_type() && tensor.is_cuda() &&
         tensor.get_device_index() == model.get_device_index();
}

inline bool is_beside(const Tensor& tensor, const Tensor& x) {
  return tensor.is_cuda() && tensor.get_device_index() == x.get_device_index();
}

inline bool is_matrix_like(const Tensor& tensor, const Tensor& model, int64_t m, int64_t n) {
  return is_like(tensor, model) && tensor.dim() == 2 && tensor.size(0) == m && tensor.size(1) == n;
}

// A lone row is given an aligned stride, with which the kernels store it faster.
inline Target target_at(void* data, int64_t m, int64_t n, int64_t stride) {
  return {data, m > 1 ? stride : round_up<int64_t>(n, kRowAlignment)};
}

// A result that Python has allocated.
inline Target target_of(const OptionalTensor& tensor, const Tensor& model, int64_t m, int64_t n) {
  if (!tensor || m == 0 || n == 0) return {};
  if (!is_matrix_like(*tensor, model, m, n) || (n > 1 && tensor->stride(1) != 1) ||
      (m > 1 && tensor->stride(0) < n)) {
    fail(Status::kInvalidArgument, "a result is no [", m, ", ", n, "] matrix with contiguous rows");
  }
  return target_at(tensor->data_ptr(), m, n, tensor->stride(0));
}

}  // namespace cutlass_glu::detail
