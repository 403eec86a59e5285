// The private ops under torch.ops.cutlass_glu.forward. Only torch's stable ABI is used, so that one binary
// serves every torch from 2.10 on.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "cost_model.h"
#include "error.h"
#include "gate_pass.h"
#include "plan_cache.h"
#include "rows.h"

// Weak, since a CPU build of torch lacks it.
extern "C" __attribute__((weak, visibility("default"))) AOTITorchError
aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);

namespace cutlass_glu::detail {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using torch::stable::accelerator::DeviceGuard;
using OptionalTensor = std::optional<Tensor>;

Stream current_stream(int device) {
  void* stream = nullptr;
  if (!aoti_torch_get_current_cuda_stream || aoti_torch_get_current_cuda_stream(device, &stream) != 0) {
    fail(Status::kCudaError, "torch has no CUDA stream for device ", device);
  }
  return static_cast<Stream>(stream);
}

// The call as ForwardArgs without y; nothing unless the kernels can read every tensor as it is.
std::optional<ForwardArgs> describe(const Tensor& x, const Tensor& w, const OptionalTensor& v,
                                    const OptionalTensor& b, const OptionalTensor& c, Layout layout) {
  const ScalarType dtype = x.scalar_type();
  const bool merged = layout != Layout::kSplit;
  if (dtype != ScalarType::Half && dtype != ScalarType::BFloat16) return std::nullopt;
  if (!x.is_cuda() || x.dim() < 1 || w.dim() != 2 || merged == v.has_value() || (merged && c))
    return std::nullopt;
  const int64_t weight_rows = w.size(0);
  if (merged && weight_rows % 2 != 0) return std::nullopt;

  ForwardArgs args;
  args.dtype = dtype == ScalarType::Half ? DataType::kFloat16 : DataType::kBFloat16;
  args.layout = layout;
  args.n = merged ? weight_rows / 2 : weight_rows;
  args.k = x.size(x.dim() - 1);

  const auto like_x = [&, device = x.get_device_index()](const Tensor& tensor) {
    return tensor.scalar_type() == dtype && tensor.is_cuda() && tensor.get_device_index() == device;
  };
  const auto take_rows = [](const Tensor& tensor, const void*& data, int64_t& stride) {
    data = tensor.data_ptr();
    const auto rows = loadable_rows(data, tensor.sizes(), tensor.strides());
    if (rows) stride = rows->stride;
    return rows;
  };
  const auto take_weight = [&](const Tensor& weight, const void*& data, int64_t& stride) {
    return like_x(weight) && weight.dim() == 2 && weight.size(0) == weight_rows && weight.size(1) == args.k &&
           take_rows(weight, data, stride);
  };
  const auto take_bias = [&](const Tensor& bias, const void*& data) {
    data = bias.data_ptr();
    return like_x(bias) && bias.dim() == 1 && bias.size(0) == weight_rows && bias.is_contiguous();
  };

  const auto tokens = take_rows(x, args.x, args.x_stride);
  if (!tokens || !take_weight(w, args.w, args.w_stride) || (v && !take_weight(*v, args.v, args.v_stride)) ||
      (b && !take_bias(*b, args.b)) || (c && !take_bias(*c, args.c))) {
    return std::nullopt;
  }
  args.m = tokens->count;
  if (args.m > kMaxExtent || args.n > kMaxExtent || args.k > kMaxExtent) return std::nullopt;
  return args;
}

const Device* try_describe(int index) {
  try {
    return &describe_device(index);
  } catch (const Error&) {
    return nullptr;  // The driver may be too old for this library and yet serve torch, and so the fallback.
  }
}

// By the shim's own entry, which is microseconds faster than new_empty's way through the dispatcher.
OptionalTensor try_allocate(const Tensor& x, int64_t n, DataType dtype) {
  std::vector<int64_t> shape(x.sizes().begin(), x.sizes().end()), strides(shape.size(), 1);
  shape.back() = n;
  for (size_t dim = shape.size() - 1; dim > 0; --dim)
    strides[dim - 1] = strides[dim] * std::max<int64_t>(shape[dim], 1);
  const int32_t scalar =
      dtype == DataType::kFloat16 ? aoti_torch_dtype_float16() : aoti_torch_dtype_bfloat16();
  AtenTensorHandle y = nullptr;
  const AOTITorchError error =
      aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), scalar,
                               aoti_torch_device_type_cuda(), x.get_device_index(), &y);
  // The stable ABI loses the error's type and text; Python gets them by trying again.
  return error ? std::nullopt : OptionalTensor(Tensor(y));
}

// Runs a call that needs no preparation, and declines any other by returning None: Python then finds out why.
// `kernel` indexes kernels(), or is -1 for the planner's choice.
OptionalTensor dual_gemm(Tensor x, Tensor w, OptionalTensor v, OptionalTensor b, OptionalTensor c,
                         int64_t gate, int64_t layout, int64_t kernel, bool only_if_faster) {
  auto args = describe(x, w, v, b, c, static_cast<Layout>(layout));
  if (!args) return std::nullopt;
  const int index = x.get_device_index();
  const Device* device = try_describe(index);
  if (!device) return std::nullopt;
  const Extents extents{args->m, args->n, args->k};
  const auto plan =
      kernel < 0 ? cached_plan(extents, index) : plan_with(kernels().at(kernel), extents, *device);
  if (!plan || (only_if_faster && plan->microseconds > fallback_microseconds(extents, *device))) {
    return std::nullopt;
  }

  const DeviceGuard guard(index);
  OptionalTensor y = try_allocate(x, args->n, args->dtype);
  if (y) {
    args->y = y->data_ptr();
    args->activation = gates().at(gate).spellings[0];
    launch(validate(*args), *plan, current_stream(index));
  }
  return y;
}

Scalar scalar_of(const Tensor& tensor) {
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
      fail(Status::kInvalidArgument, "the gate kernel takes floating-point tensors only");
  }
}

void gate_pass(Tensor gate, Tensor value, Tensor y, int64_t gate_index) {
  const auto branch = [&](const Tensor& tensor) {
    if (!tensor.is_cuda() || tensor.get_device_index() != y.get_device_index() || tensor.dim() != 2 ||
        tensor.scalar_type() != y.scalar_type() || !tensor.sizes().equals(y.sizes()) || !y.is_contiguous()) {
      fail(Status::kInvalidArgument, "the gate kernel takes three alike CUDA matrices, the last contiguous");
    }
    return Branch{tensor.data_ptr(), tensor.stride(0), tensor.stride(1)};
  };
  const Branch gates = branch(gate), values = branch(value);
  const DeviceGuard guard(y.get_device_index());
  launch(
      GatePass{scalar_of(y), static_cast<int>(gate_index), y.size(0), y.size(1), gates, values, y.data_ptr()},
      current_stream(y.get_device_index()));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cutlass_glu, library) {
  library.def(
      "_dual_gemm(Tensor x, Tensor w, Tensor? v, Tensor? b, Tensor? c, int gate, int layout, int kernel, "
      "bool only_if_faster) -> Tensor?");
  library.def("_gate_pass(Tensor gate, Tensor value, Tensor(a!) y, int gate_index) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(cutlass_glu, CUDA, library) {
  library.impl("_dual_gemm", TORCH_BOX(&dual_gemm));
  library.impl("_gate_pass", TORCH_BOX(&gate_pass));
}

}  // namespace cutlass_glu::detail
