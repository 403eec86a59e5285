// The private ops that launch an element-wise kernel. Each declines if that is not loaded, or is refused.
#include "gate_ops.h"

#include "casts.h"
#include "gate_pass.h"
#include "matrices.h"
#include "problems.h"

namespace cutlass_glu::detail {
namespace {

Branch branch_of(const Tensor& tensor, const Tensor& model) {
  if (model.dim() != 2 || !is_matrix_like(tensor, model, model.size(0), model.size(1))) {
    fail(Status::kInvalidArgument, "the gate kernel takes alike CUDA matrices");
  }
  return {tensor.data_ptr(), tensor.stride(0), tensor.stride(1)};
}

// Those are floats, which would cost float64 its digits.
bool suits_the_limits(const Tensor& gate, int64_t gate_index) {
  return gate_index >= 0 || gate.scalar_type() != ScalarType::Double;
}

bool gate_pass(Tensor gate, Tensor value, Tensor y, int64_t gate_index) {
  const Branch gates = branch_of(gate, gate), values = branch_of(value, gate);
  const int64_t m = gate.size(0), n = gate.size(1);
  const DeviceGuard guard(gate.get_device_index());
  const GatePass pass{scalar_of(gate),          static_cast<int>(gate_index), m, n, gates, values,
                      target_of(y, gate, m, n), limits_of(gate_index)};
  return suits_the_limits(gate, gate_index) && try_launch("gate", pass, gate.get_device_index());
}

// Autocast's casts of float32 tensors, in one launch. Nothing if they are not all fit for that.
std::vector<Tensor> cast(std::vector<Tensor> sources, bool to_bfloat16) try {
  if (sources.empty() || sources.size() > Casts::kMost) return {};
  const int index = sources[0].get_device_index();
  if (!has_kernels(index)) return {};
  for (const Tensor& source : sources) {
    const bool is_aligned = reinterpret_cast<uintptr_t>(source.data_ptr()) % 16 == 0;
    if (source.scalar_type() != ScalarType::Float || !is_like(source, sources[0]) || source.dim() == 0 ||
        !source.is_contiguous() || !is_aligned) {
      return {};
    }
  }
  const DeviceGuard guard(index);
  Casts casts{to_bfloat16 ? DataType::kBFloat16 : DataType::kFloat16, int(sources.size())};
  std::vector<Tensor> results;
  for (const Tensor& source : sources) {
    const int32_t dtype = to_bfloat16 ? aoti_torch_dtype_bfloat16() : aoti_torch_dtype_float16();
    results.push_back(new_like_rows(source, source.size(source.dim() - 1), dtype));
    casts.items[results.size() - 1] = {static_cast<const float*>(source.data_ptr()),
                                       results.back().data_ptr(), source.numel()};
  }
  decline_if(!try_launch("casts", casts, index));
  return results;
} catch (const Declined&) {
  return {};
}

}  // namespace

bool gate_backward(Tensor gate, Tensor value, Tensor dy, OptionalTensor d_gate, OptionalTensor d_value,
                   OptionalTensor y, OptionalTensor db, OptionalTensor dc, int64_t gate_index) try {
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
  pass.limits = limits_of(gate_index);
  if (!suits_the_limits(gate, gate_index)) return false;

  const DeviceGuard guard(gate.get_device_index());
  OptionalTensor workspace;
  if (const int64_t bytes = workspace_bytes(pass); bytes > 0) {
    workspace = new_matrix(gate, 1, bytes, bytes, aoti_torch_dtype_uint8());
    pass.workspace = workspace->data_ptr(), pass.workspace_bytes = bytes;
  }
  return try_launch("gate_backward", pass, gate.get_device_index());
} catch (const Declined&) {
  return false;
}

STABLE_TORCH_LIBRARY_FRAGMENT(cutlass_glu, library) {
  library.def("_cast(Tensor[] sources, bool to_bfloat16) -> Tensor[]");
  library.def("_gate_pass(Tensor gate, Tensor value, Tensor(a!) y, int gate_index) -> bool");
  library.def(
      "_gate_backward(Tensor gate, Tensor value, Tensor dy, Tensor(a!)? d_gate, Tensor(b!)? d_value, "
      "Tensor(c!)? y, Tensor(d!)? db, Tensor(e!)? dc, int gate_index) -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(cutlass_glu, CUDA, library) {
  library.impl("_cast", TORCH_BOX(&cast));
  library.impl("_gate_pass", TORCH_BOX(&gate_pass));
  library.impl("_gate_backward", TORCH_BOX(&gate_backward));
}

}  // namespace cutlass_glu::detail
