// The private ops that launch a GEMM. Each runs a call that needs no preparation, and declines any other:
// Python then finds out why. `kernel` indexes kernels(), or is -1 for the planner's choice.
#include <array>
#include <string>
#include <tuple>

#include "dense_tensors.h"
#include "multiplier.h"

namespace cutlass_glu::detail {
namespace {

// The memory must outlast the problem's launch.
OptionalTensor add_workspace(Problem& problem, const Tensor& x) {
  const size_t bytes = lay_out(problem, nullptr);
  if (bytes == 0) return {};
  const Tensor workspace = new_workspace(x, bytes);
  lay_out(problem, workspace.data_ptr());
  return workspace;
}

// y is never a result here, so its kernel writes it in float8 if it can.
Tensor run_with_float8_down(Problem up, Problem down, const Plan& plan, const GemmLauncher& launcher,
                            const Tensor& x) {
  const auto down_plan = launcher.choose(down);
  decline_if(!down_plan || up.extents.m == 0);
  const auto rounded_x = add_workspace(up, x), rounded_y = add_workspace(down, x);
  up.float8.y = down.float8.x;
  OptionalTensor y;
  if (!can_round_y(*plan.kernel)) {
    const int64_t pitch = padded_width(up.extents.n);
    y = new_matrix(x, up.extents.m, pitch, pitch);
    up.output.y = y->data_ptr(), up.output.stride = pitch;
  }
  const Tensor out = new_like_rows(x, down.extents.n);
  down.output.y = out.data_ptr(), down.output.stride = down.extents.n;
  decline_if(!launcher.run(up, plan) || !launcher.run(down, *down_plan));
  return out;
}

// Right after the dual GEMM that writes y. False unless a kernel of ours is expected to beat cuBLAS, as it
// does for few tokens by loading `down` while that GEMM ends.
bool try_down_kernel(const ForwardArgs& args, const Tensor& y, const Tensor& down, const OptionalTensor& bias,
                     const Tensor& out, int64_t kernel) {
  const bool is_forced = forced_kernel(kernel, Pass::kLinear, Format::kHalf);
  if (!kernel_dtype(y) || y.numel() == 0 || args.n % kRowAlignment != 0) return false;
  if (!is_forced && Multiplier(y).is_small(args.m, down.size(0), args.n, 0)) return false;
  auto problem = projection_of(args, y, {down, std::nullopt}, bias);
  if (!problem) return false;
  problem->operands.x = {y.data_ptr(), args.n};
  problem->output.y = out.data_ptr(), problem->output.stride = problem->extents.n;
  const GemmLauncher launcher(y.get_device_index(), kernel, !is_forced);
  const auto plan = launcher.choose(*problem);
  return plan && launcher.run(*problem, *plan);
}

// The output, and with kPass == kSave the gate and the value; or nothing.
template <Pass kPass>
std::array<OptionalTensor, 3> run_layer(const Tensor& x, const Tensor& w, const OptionalTensor& v,
                                        const OptionalTensor& b, const OptionalTensor& c, int64_t gate,
                                        Layout layout, int64_t kernel, bool only_if_faster,
                                        const OptionalTensor& down, const OptionalTensor& down_bias,
                                        const OptionalTensor& low_x, const OptionalTensor& low_w,
                                        const OptionalTensor& low_v, const OptionalTensor& w_scale,
                                        const OptionalTensor& v_scale, const OptionalTensor& down_scale) try {
  const auto args = describe(x, w, v, b, c, layout, w_scale, v_scale);
  if (!args || (down_scale && (!down || kPass == Pass::kSave))) return {};
  Problem problem = validated(*args);
  if (!add_low_rank(problem, x, low_x, low_w, low_v, layout)) return {};
  if (down && !down_scale && !suits_down(x, problem.extents, *down, down_bias)) return {};
  const int index = x.get_device_index();
  const DeviceGuard guard(index);
  const GemmLauncher launcher(index, kernel, only_if_faster && !down_scale);
  problem.pass = kPass, problem.extents.feeds_float8 = down_scale.has_value();
  problem.output.gate = gate, problem.output.limits = limits_of(gate);
  const auto plan = launcher.choose(problem);
  if (!plan) return {};
  if (down_scale) {
    const auto projection = projection_of(*args, x, {*down, down_scale}, down_bias);
    if (!projection) return {};
    return {run_with_float8_down(problem, *projection, *plan, launcher, x)};
  }
  const auto rounded_x = add_workspace(problem, x);

  const int64_t m = args->m, n = args->n;
  const int64_t width = down && is_worth_padding(m, n) ? padded_width(n) : n;
  std::array<OptionalTensor, 3> results = {down ? new_matrix(x, m, width, width) : new_like_rows(x, n)};
  const Target y = target_at(results[0]->data_ptr(), m, n, width);
  problem.output.y = y.data, problem.output.stride = y.stride;
  if constexpr (kPass == Pass::kSave) {
    const int64_t pitch = padded_width(n);
    results[1] = new_matrix(x, m, n, pitch), results[2] = new_matrix(x, m, n, pitch);
    problem.traffic = {{}, {{results[1]->data_ptr(), pitch}, {results[2]->data_ptr(), pitch}, y}};
  }
  if (!launcher.run(problem, *plan)) return {};
  if (down) {
    const Tensor out = new_like_rows(x, down->size(0));
    if (!try_down_kernel(*args, *results[0], *down, down_bias, out, kernel)) {
      const Tensor weight = width == n ? *down : copy_with_width(*down, width, results[0]);
      Multiplier multiplier(x);
      multiplier.into(out, {*results[0], Matrix(weight).transposed()}, {}, down_bias);
      multiplier.finish();
    }
    results[0] = out;
  }
  return results;
} catch (const Declined&) {
  return {};
}

OptionalTensor dual_gemm(Tensor x, Tensor w, OptionalTensor v, OptionalTensor b, OptionalTensor c,
                         int64_t gate, int64_t layout, int64_t kernel, bool only_if_faster,
                         OptionalTensor down, OptionalTensor down_bias, OptionalTensor low_x,
                         OptionalTensor low_w, OptionalTensor low_v, OptionalTensor w_scale,
                         OptionalTensor v_scale, OptionalTensor down_scale) {
  return run_layer<Pass::kForward>(x, w, v, b, c, gate, Layout(layout), kernel, only_if_faster, down,
                                   down_bias, low_x, low_w, low_v, w_scale, v_scale, down_scale)[0];
}

std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> saving_dual_gemm(
    Tensor x, Tensor w, OptionalTensor v, OptionalTensor b, OptionalTensor c, int64_t gate, int64_t layout,
    int64_t kernel, bool only_if_faster, OptionalTensor down, OptionalTensor down_bias, OptionalTensor low_x,
    OptionalTensor low_w, OptionalTensor low_v, OptionalTensor w_scale, OptionalTensor v_scale,
    OptionalTensor down_scale) {
  const auto [y, gates, values] =
      run_layer<Pass::kSave>(x, w, v, b, c, gate, Layout(layout), kernel, only_if_faster, down, down_bias,
                             low_x, low_w, low_v, w_scale, v_scale, down_scale);
  return {y, gates, values};
}

bool gemm_pass(Tensor x, Tensor w, OptionalTensor v, OptionalTensor b, OptionalTensor c, OptionalTensor low_x,
               OptionalTensor low_w, OptionalTensor low_v, OptionalTensor read_0, OptionalTensor read_1,
               OptionalTensor write_0, OptionalTensor write_1, OptionalTensor y, int64_t pass_index,
               int64_t gate, int64_t layout, int64_t kernel, bool only_if_faster) try {
  const auto pass = static_cast<Pass>(pass_index);
  std::optional<Problem> problem;
  if (pass == Pass::kDown) {
    problem = down_problem(x, w);
  } else if (auto args = describe(x, w, v, b, c, static_cast<Layout>(layout))) {
    problem = validate_inputs(*args);
  }
  return problem && add_low_rank(*problem, x, low_x, low_w, low_v, Layout(layout)) &&
         run_pass(pass, *problem, x, {read_0, read_1}, {write_0, write_1, y}, gate, kernel, only_if_faster);
} catch (const Declined&) {
  return false;
}

// a b, plus the second such term and the bias. Nothing unless that is small.
OptionalTensor small_product(Tensor a, Tensor b, OptionalTensor second_a, OptionalTensor second_b,
                             OptionalTensor bias) try {
  const Matrix rows(a);
  const int64_t m = rows.m, n = b.size(1);
  const OptionalTerm second = second_a ? OptionalTerm({*second_a, *second_b}) : std::nullopt;
  Multiplier multiplier(a);
  if (!multiplier.is_small({rows, b}, second) || !is_matrix_like(b, a, rows.n, n) ||
      (second &&
       !(is_matrix_like(*second_a, a, m, second->b.m) && is_matrix_like(*second_b, a, second->b.m, n))) ||
      (bias && !(is_like(*bias, a) && bias->numel() == n))) {
    return {};
  }
  const DeviceGuard guard(a.get_device_index());
  const Tensor out = new_like_rows(a, n);
  multiplier.into(out, {rows, b}, second, bias);
  multiplier.finish();
  return out;
} catch (const Declined&) {
  return {};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cutlass_glu, library) {
  const std::string layer =
      "(Tensor x, Tensor w, Tensor? v, Tensor? b, Tensor? c, int gate, int layout, int kernel, "
      "bool only_if_faster, Tensor? down, Tensor? down_bias, Tensor? low_x, Tensor? low_w, Tensor? low_v, "
      "Tensor? w_scale, Tensor? v_scale, Tensor? down_scale)";
  library.def(("_dual_gemm" + layer + " -> Tensor?").c_str());
  library.def(("_saving_dual_gemm" + layer + " -> (Tensor?, Tensor?, Tensor?)").c_str());
  library.def(
      "_small_product(Tensor a, Tensor b, Tensor? second_a, Tensor? second_b, Tensor? bias) -> Tensor?");
  library.def(
      "_gemm_pass(Tensor x, Tensor w, Tensor? v, Tensor? b, Tensor? c, Tensor? low_x, Tensor? low_w, "
      "Tensor? low_v, Tensor? read_0, Tensor? read_1, Tensor(a!)? write_0, Tensor(b!)? write_1, "
      "Tensor(c!)? y, int pass_index, int gate, int layout, int kernel, bool only_if_faster) -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(cutlass_glu, CUDA, library) {
  library.impl("_dual_gemm", TORCH_BOX(&dual_gemm));
  library.impl("_saving_dual_gemm", TORCH_BOX(&saving_dual_gemm));
  library.impl("_small_product", TORCH_BOX(&small_product));
  library.impl("_gemm_pass", TORCH_BOX(&gemm_pass));
}

}  // namespace cutlass_glu::detail
