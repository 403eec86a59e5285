// The private ops that run a layer of experts. Like those of gemm_ops.cpp, they decline what needs
// preparation.
#include "expert_tensors.h"
#include "experts_backward.h"

namespace cutlass_glu::detail {
namespace {

// Null unless both have aligned rows of whole units.
std::array<Operand, 2> branches_of(const OptionalTensor& gates, const OptionalTensor& values, const Tensor& x,
                                   const Extents& extents) {
  const auto first = operand_of(gates, x, extents.m, extents.n),
             second = operand_of(values, x, extents.m, extents.n);
  if (!first || !second || extents.n % kRowAlignment != 0) return {};
  return {*first, *second};
}

// With `gates` and `values`, it also writes the branches there, a row for each pair in their sorted order.
OptionalTensor run_experts(Tensor x, Tensor w, OptionalTensor v, OptionalTensor b, OptionalTensor c,
                           Tensor down, OptionalTensor down_bias, OptionalTensor ids, OptionalTensor weights,
                           OptionalTensor offsets, OptionalTensor gates, OptionalTensor values, int64_t gate,
                           int64_t layout, int64_t kernel, bool only_if_faster) try {
  ExpertTensors tensors{x, w, v, b, c, down, down_bias, ids, weights, offsets};
  if (!tensors.have_kernels_ranks_and_dtype()) return {};
  const int index = x.get_device_index();
  const DeviceGuard guard(index);
  const Tensor out = new_like_rows(x, down.size(1));
  Experts layer = tensors.layer(out, gate, Layout(layout));
  if (gates) {
    const auto branches = branches_of(gates, values, x, layer.up.extents);
    decline_if(!branches[0].data);
    for (int i = 0; i < 2; ++i)
      layer.up.traffic.writes[i] = {const_cast<void*>(branches[i].data), branches[i].stride};
  }

  const GemmLauncher launcher(index, kernel, only_if_faster);
  const auto up_plan = launcher.choose(layer.up), down_plan = launcher.choose(layer.down);
  if (!up_plan || !down_plan) return {};
  const Tensor workspace = new_workspace(x, lay_out(layer, nullptr));
  lay_out(layer, workspace.data_ptr());
  const auto run = [&](const Problem& problem) {
    return launcher.run(problem, &problem == &layer.up ? *up_plan : *down_plan);
  };
  return launch(layer, current_stream(index), run) ? OptionalTensor(out) : std::nullopt;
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
                           OptionalTensor offsets, OptionalTensor gates, OptionalTensor values, Tensor dout,
                           int64_t needs, int64_t gate, int64_t layout, int64_t kernel) try {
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
  const BackwardInputs inputs{layer, Layout(layout), *dout_rows,
                              branches_of(gates, values, x, layer.up.extents)};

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

#define EXPERT_TENSORS                                                                    \
  "Tensor x, Tensor w, Tensor? v, Tensor? b, Tensor? c, Tensor down, Tensor? down_bias, " \
  "Tensor? expert_ids, Tensor? expert_weights, Tensor? offsets, "

STABLE_TORCH_LIBRARY_FRAGMENT(cutlass_glu, library) {
  library.def("_run_experts(" EXPERT_TENSORS
              "Tensor(a!)? gates, Tensor(b!)? values, int gate, int layout, int kernel, bool only_if_faster) "
              "-> Tensor?");
  library.def("_experts_backward(" EXPERT_TENSORS
              "Tensor? gates, Tensor? values, Tensor dout, int needs, int gate, int layout, int kernel) -> "
              "(bool, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)");
}

STABLE_TORCH_LIBRARY_IMPL(cutlass_glu, CUDA, library) {
  library.impl("_run_experts", TORCH_BOX(&run_experts));
  library.impl("_experts_backward", TORCH_BOX(&experts_backward));
}

}  // namespace cutlass_glu::detail
