// The private ops that launch a GEMM. Each runs a call that needs no preparation, and declines any other:
// Python then finds out why. `kernel` indexes kernels(), or is -1 for the planner's choice.
#include <array>
#include <string>
#include <tuple>

#include "multiplier.h"
#include "validate.h"
#include "weights.h"

namespace cutlass_glu::detail {
namespace {

// Python offers float32 only where torch allows TF32.
std::optional<DataType> gemm_dtype(const Tensor& x) {
  return x.is_cuda() && x.scalar_type() == ScalarType::Float ? DataType::kTFloat32 : kernel_dtype(x);
}

bool take_weight(Weight weight, const Tensor& x, int64_t rows, int64_t columns, const void*& data,
                 int64_t& stride) {
  const Tensor& matrix = weight.data;
  if (!weight.suits(x) || matrix.dim() != 2 || matrix.size(0) != rows || matrix.size(1) != columns)
    return false;
  const auto found =
      loadable_rows(data = matrix.data_ptr(), matrix.sizes(), matrix.strides(), weight.element_bytes());
  if (found) stride = found->stride;
  return found.has_value();
}

bool take_bias(const OptionalTensor& bias, const Tensor& x, int64_t length, const void*& data) {
  if (!bias) return true;
  data = bias->data_ptr();
  return is_like(*bias, x) && bias->dim() == 1 && bias->size(0) == length && bias->is_contiguous();
}

// The call as ForwardArgs without y; nothing unless the kernels can read every tensor as it is.
std::optional<ForwardArgs> describe(const Tensor& x, const Tensor& w, const OptionalTensor& v,
                                    const OptionalTensor& b, const OptionalTensor& c, Layout layout,
                                    const OptionalTensor& w_scale = {}, const OptionalTensor& v_scale = {}) {
  const auto dtype = gemm_dtype(x);
  const bool merged = layout != Layout::kSplit;
  if (!dtype || x.dim() < 1 || w.dim() != 2 || merged == v.has_value() || (merged && c)) return std::nullopt;
  const int64_t weight_rows = w.size(0);
  if (merged && weight_rows % 2 != 0) return std::nullopt;

  ForwardArgs args;
  args.dtype = *dtype;
  args.layout = layout;
  args.activation = gates().front().spellings[0];  // Any that the build has. Callers then set an index.
  args.n = merged ? weight_rows / 2 : weight_rows;
  args.k = x.size(x.dim() - 1);

  const auto tokens =
      loadable_rows(args.x = x.data_ptr(), x.sizes(), x.strides(), bytes_of(scalar_of(*dtype)));
  if (!tokens || !take_weight({w, w_scale}, x, weight_rows, args.k, args.w, args.w_stride) ||
      (v && !take_weight({*v, v_scale}, x, weight_rows, args.k, args.v, args.v_stride)) ||
      !take_bias(b, x, weight_rows, args.b) || !take_bias(c, x, weight_rows, args.c)) {
    return std::nullopt;
  }
  args.m = tokens->count, args.x_stride = tokens->stride;
  args.w_scales = Weight{w, w_scale}.scales(layout);
  if (v) args.v_scales = Weight{*v, v_scale}.scales(layout);
  if (args.m > kMaxExtent || args.n > kMaxExtent || args.k > kMaxExtent) return std::nullopt;
  return args;
}

// Adds the low-rank term, if there is one. False if the kernels cannot read it as it is.
bool add_low_rank(Problem& problem, const Tensor& x, const OptionalTensor& low_x, const OptionalTensor& low_w,
                  const OptionalTensor& low_v, Layout layout) {
  if (!low_x) return true;
  if (!low_w || !is_like(*low_x, x) || low_x->dim() < 1) return false;
  const int64_t m = problem.extents.m, n = problem.extents.n, rank = low_x->size(low_x->dim() - 1);
  LowRank& term = problem.low_rank;
  if (layout != Layout::kSplit) {
    const auto args = describe(*low_x, *low_w, low_v, std::nullopt, std::nullopt, layout);
    if (!args || args->m != m || args->n != n) return false;
    term = {validate_inputs(*args).operands, int(rank), int(rank)};
  } else {
    if (!low_v || low_w->dim() != 2 || low_v->dim() != 2) return false;
    const int64_t of_w = low_w->size(1), of_v = low_v->size(1);
    const auto rows = operand_of(as_rows(*low_x), x, m, rank);
    const auto w = operand_of(low_w, x, n, of_w), v = operand_of(low_v, x, n, of_v);
    const bool are_apart = of_w > 0 && of_v > 0 && of_w + of_v == rank && of_w % kRowAlignment == 0;
    if (!rows || !w || !v || !(are_apart || (of_w == rank && of_v == rank))) return false;
    term = {{*rows, *w, *v}, int(of_w), int(of_v)};
  }
  problem.extents.rank = rank;
  return true;
}

bool suits_down(const Tensor& x, const Extents& extents, const Tensor& down, const OptionalTensor& bias) {
  if (down.dim() != 2 || !is_matrix_like(down, x, down.size(0), extents.n)) return false;
  return !bias || (is_like(*bias, x) && bias->dim() == 1 && bias->size(0) == down.size(0));
}

// Python names the cause of any error.
Problem problem_of(const ForwardArgs& args) try { return validate_inputs(args); } catch (const Error&) {
  throw Declined{};
}

// The product of y with a float8 `down`. It has yet to be given y and its output.
Problem float8_projection(ForwardArgs args, const Tensor& x, Weight down, const OptionalTensor& bias) {
  decline_if(down.data.dim() != 2);
  args.layout = Layout::kSplit, args.k = args.n, args.n = down.data.size(0), args.b = args.c = nullptr;
  decline_if(!take_weight(down, x, args.n, args.k, args.w, args.w_stride) ||
             !take_bias(bias, x, args.n, args.b));
  args.v = args.w, args.v_stride = args.w_stride, args.x_stride = round_up<int64_t>(args.k, kRowAlignment);
  args.v_scales = args.w_scales = down.scales(Layout::kSplit);
  Problem problem = problem_of(args);
  problem.pass = Pass::kLinear, problem.operands.x = {};
  return problem;
}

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
  Problem problem = problem_of(*args);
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
    const Problem projection = float8_projection(*args, x, {*down, down_scale}, down_bias);
    return {run_with_float8_down(problem, projection, *plan, launcher, x)};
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
    const Tensor weight = width == n ? *down : copy_with_pitch(*down, width);
    if (width != n) zero_padding(weight, n), zero_padding(*results[0], n);
    Multiplier multiplier(x);
    multiplier.into(out, {*results[0], Matrix(weight).transposed()}, {}, down_bias);
    multiplier.finish();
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
