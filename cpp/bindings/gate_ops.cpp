// The private ops that launch an element-wise kernel. Each returns false if that has yet to be loaded.
#include <torch/csrc/stable/ops.h>

#include "gate_pass.h"
#include "loaded_kernels.h"
#include "tensors.h"

namespace cutlass_glu::detail {
namespace {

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

Branch branch_of(const Tensor& tensor, const Tensor& model) {
  if (model.dim() != 2 || !is_matrix_like(tensor, model, model.size(0), model.size(1))) {
    fail(Status::kInvalidArgument, "the gate kernel takes alike CUDA matrices");
  }
  return {tensor.data_ptr(), tensor.stride(0), tensor.stride(1)};
}

bool gate_pass(Tensor gate, Tensor value, Tensor y, int64_t gate_index) {
  const Branch gates = branch_of(gate, gate), values = branch_of(value, gate);
  const int64_t m = gate.size(0), n = gate.size(1);
  const DeviceGuard guard(gate.get_device_index());
  const GatePass pass{scalar_of(gate), static_cast<int>(gate_index), m, n, gates,
                      values,          target_of(y, gate, m, n)};
  return launch_if_loaded([&] { launch(pass, current_stream(gate.get_device_index())); });
}

bool gate_backward(Tensor gate, Tensor value, Tensor dy, OptionalTensor d_gate, OptionalTensor d_value,
                   OptionalTensor y, OptionalTensor db, OptionalTensor dc, int64_t gate_index) {
  const Branch gates = branch_of(gate, gate);
  const int64_t m = gate.size(0), n = gate.size(1);
  const auto sums = [&](const OptionalTensor& bias) -> void* {
    if (bias && !(is_like(*bias, gate) && bias->numel() == n && bias->is_contiguous())) {
      fail(Status::kInvalidArgument, "a bias's gradient is no contiguous vector of ", n);
    }
    return bias ? bias->data_ptr() : nullptr;
  };
  GateBackward pass{scalar_of(gate),
                    static_cast<int>(gate_index),
                    m,
                    n,
                    gates,
                    branch_of(value, gate),
                    branch_of(dy, gate),
                    {target_of(d_gate, gate, m, n), target_of(d_value, gate, m, n), target_of(y, gate, m, n)},
                    {sums(db), sums(dc)}};

  const DeviceGuard guard(gate.get_device_index());
  OptionalTensor workspace;
  if (const int64_t bytes = workspace_bytes(pass); bytes > 0) {
    workspace = torch::stable::new_empty(gate, {bytes}, ScalarType::Byte);
    pass.workspace = workspace->data_ptr(), pass.workspace_bytes = bytes;
  }
  return launch_if_loaded([&] { launch(pass, current_stream(gate.get_device_index())); });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cutlass_glu, library) {
  library.def("_gate_pass(Tensor gate, Tensor value, Tensor(a!) y, int gate_index) -> bool");
  library.def(
      "_gate_backward(Tensor gate, Tensor value, Tensor dy, Tensor(a!)? d_gate, Tensor(b!)? d_value, "
      "Tensor(c!)? y, Tensor(d!)? db, Tensor(e!)? dc, int gate_index) -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(cutlass_glu, CUDA, library) {
  library.impl("_gate_pass", TORCH_BOX(&gate_pass));
  library.impl("_gate_backward", TORCH_BOX(&gate_backward));
}

}  // namespace cutlass_glu::detail
