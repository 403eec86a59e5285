// The private ops that run a layer of experts. Like those of gemm_ops.cpp, they decline what needs
// preparation.
#include "expert_tensors.h"
#include "experts_backward.h"

namespace cutlass_glu::detail {
namespace {

// In the branches that a forward keeps. They lie side by side, in a merged weight's order unless that
// interleaves.
std::array<Target, 2> gate_and_value(const Tensor& branches, Layout layout) {
  const int64_t n = branches.size(1) / 2;
  const auto half = [&](bool is_last) {
    return Target{Matrix(branches).columns(is_last * n, n).data(), 2 * n};
  };
  return {half(layout == Layout::kGateLast), half(layout != Layout::kGateLast)};
}

// The output, and if it `saves`, the branches of each pair in their sorted order.
std::tuple<OptionalTensor, OptionalTensor> run_experts(
    Tensor x, Tensor w, OptionalTensor v, OptionalTensor b, OptionalTensor c, Tensor down,
    OptionalTensor down_bias, OptionalTensor ids, OptionalTensor weights, OptionalTensor offsets,
    int64_t gate, int64_t layout, int64_t kernel, bool saves, bool only_if_faster, OptionalTensor w_scale,
    OptionalTensor v_scale, OptionalTensor down_scale) try {
  ExpertTensors tensors{x, w, v, b, c, down, down_bias, ids, weights, offsets, w_scale, v_scale, down_scale};
  if (!tensors.have_kernels_ranks_and_dtype() || (saves && w_scale)) return {};
  const int index = x.get_device_index();
  const DeviceGuard guard(index);
  const Tensor out = new_like_rows(x, down.size(1));
  Experts layer = tensors.layer(out, gate, Layout(layout));
  OptionalTensor branches;
  if (const Extents& extents = layer.up.extents; saves) {
    decline_if(extents.n % kRowAlignment != 0);
    branches = new_matrix(x, extents.m, 2 * extents.n, 2 * extents.n);
    const auto [gates, values] = gate_and_value(*branches, Layout(layout));
    layer.up.traffic = {{}, {gates, values}};
  }

  const GemmLauncher launcher(index, kernel, only_if_faster);
  const auto up_plan = launcher.choose(layer.up), down_plan = launcher.choose(layer.down);
  if (!up_plan || !down_plan) return {};
  const Tensor workspace = new_workspace(x, lay_out(layer, nullptr));
  lay_out(layer, workspace.data_ptr());
  const auto run = [&](const Problem& problem) {
    return launcher.run(problem, &problem == &layer.up ? *up_plan : *down_plan);
  };
  decline_if(!launch(layer, current_stream(index), run));
  return {out, branches};
} catch (const Declined&) {
  return {};
}

// Packed, with the shape and the dtype of `like`.
Tensor new_gradient(const Tensor& like, bool is_transposed = false) {
  if (!is_transposed) return new_like_rows(like, like.size(like.dim() - 1));
  const int64_t strides[] = {like.size(1) * like.size(2), 1, like.size(1)};
  return allocate(like, 3, like.sizes().data(), strides);
}

// Whether it ran, and then the gradients of the tensors from x to the routing weights. The ids have none.
using Gradients = std::tuple<bool, OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor,
                             OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor>;

// `needs` has a bit for each of those.
Gradients experts_backward(Tensor x, Tensor w, OptionalTensor v, OptionalTensor b, OptionalTensor c,
                           Tensor down, OptionalTensor down_bias, OptionalTensor ids, OptionalTensor weights,
                           OptionalTensor offsets, int64_t gate, int64_t layout, int64_t kernel, Tensor dout,
                           OptionalTensor branches, int64_t needs) try {
  ExpertTensors tensors{x, w, v, b, c, down, down_bias, ids, weights, offsets};
  if (!tensors.have_kernels_ranks_and_dtype()) return {};
  const int index = x.get_device_index();
  const DeviceGuard guard(index);
  const Experts layer = tensors.layer(dout, gate, Layout(layout));
  const GemmLauncher launcher(index, kernel, false);
  decline_if(!launcher.choose(layer.up));  // The steps before the first GEMM need Hopper too.
  const int64_t tokens = layer.routing.outputs.count, h = layer.routing.outputs.columns;
  const auto dout_rows = operand_of(dout, x, tokens, h);
  decline_if(!dout_rows || tokens * dout_rows->stride > kMaxGatheredBytes / kElementBytes);
  BackwardInputs inputs{layer, Layout(layout), *dout_rows, {}};
  // Any others, as a hook on saved tensors may give, are computed again.
  const Extents& extents = layer.up.extents;
  if (extents.n % kRowAlignment == 0 && operand_of(branches, x, extents.m, 2 * extents.n) &&
      branches->is_contiguous()) {
    inputs.branches = gate_and_value(*branches, Layout(layout));
  }

  OptionalTensor results[9];
  const auto wanted = [&](int bit, const OptionalTensor& like, bool is_transposed = false) -> void* {
    if (!like || !(needs >> bit & 1)) return nullptr;
    return results[bit].emplace(new_gradient(*like, is_transposed)).data_ptr();
  };
  const bool up_by_k = is_by_k(layer.up.pass);
  const ExpertGradients gradients{wanted(0, x),          wanted(1, w, up_by_k),
                                  wanted(2, v, up_by_k), wanted(3, b),
                                  wanted(4, c),          wanted(5, down, is_by_k(layer.down.pass)),
                                  wanted(6, down_bias),  wanted(8, weights)};
  Arena measure(nullptr);
  lay_out(inputs, gradients, measure);
  const Tensor workspace = new_workspace(x, measure.bytes());
  Arena arena(workspace.data_ptr());
  const auto run = [&](const Problem& problem) {
    const auto plan = launcher.choose(problem);
    return plan && launcher.run(problem, *plan);
  };
  decline_if(!launch(lay_out(inputs, gradients, arena), current_stream(index), run));
  const auto& [dx, dw, dv, db, dc, d_down, d_down_bias, d_ids, d_weights] = results;
  return {true, dx, dw, dv, db, dc, d_down, d_down_bias, d_ids, d_weights};
} catch (const Declined&) {
  return {};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cutlass_glu, library) {
  const std::string layer =
      "(Tensor x, Tensor w, Tensor? v, Tensor? b, Tensor? c, Tensor down, Tensor? down_bias, "
      "Tensor? expert_ids, Tensor? expert_weights, Tensor? offsets, int gate, int layout, int kernel, ";
  library.def(("_run_experts" + layer +
               "bool saves, bool only_if_faster, Tensor? w_scale, Tensor? v_scale, Tensor? down_scale) -> "
               "(Tensor?, Tensor?)")
                  .c_str());
  library.def(("_experts_backward" + layer +
               "Tensor dout, Tensor? branches, int needs) -> "
               "(bool, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)")
                  .c_str());
}

STABLE_TORCH_LIBRARY_IMPL(cutlass_glu, CUDA, library) {
  library.impl("_run_experts", TORCH_BOX(&run_experts));
  library.impl("_experts_backward", TORCH_BOX(&experts_backward));
}

}  // namespace cutlass_glu::detail
