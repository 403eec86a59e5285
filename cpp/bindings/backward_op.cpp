// A small layer's backward in one call, since the host is then what takes the time. It runs the launches of
// the steps in _engine/passes.py, to the same bits, and declines a call for which those do more.
#include <torch/csrc/stable/ops.h>

#include <tuple>

#include "gate_ops.h"
#include "loaded_kernels.h"
#include "matrices.h"
#include "problems.h"

namespace cutlass_glu::detail {
namespace {

// Past this M N K the GPU takes longer than Python's steps, which free the saved branches sooner.
constexpr double kMostProducts = 0x1p33;

// Which gradients are needed: a bit for each, in the order of TENSORS in _spec/layer.py.
struct Needs {
  explicit Needs(int64_t bits)
      : x(bits & 1),
        w(bits & 2),
        v(bits & 4),
        b(bits & 8),
        c(bits & 16),
        down(bits & 32),
        low_x(bits & 128),
        low_w(bits & 256),
        low_v(bits & 512) {}
  bool x, w, v, b, c, down, low_x, low_w, low_v;
};

struct BranchGradients {
  OptionalTensor of_w, of_v;  // With a merged weight, the first has both branches side by side.
  OptionalTensor y, db, dc;
};

// `dout @ down` with the gate's backward as its epilogue. False if that is slower, or cannot run.
bool try_down_pass(const Tensor& dout, const Tensor& down, const Tensor& gate, const Tensor& value,
                   const OptionalTensor (&writes)[3], int64_t gate_index, int64_t kernel,
                   bool only_if_faster) {
  const int64_t m = gate.size(0), n = gate.size(1);
  auto problem = down_problem(dout, down);
  const auto gates = operand_of(gate, dout, m, n), values = operand_of(value, dout, m, n);
  if (!problem || !gates || !values) return false;
  const int index = dout.get_device_index();
  const auto plan = choose_plan(Pass::kDown, problem->extents, index, kernel, only_if_faster);
  if (!plan) return false;
  problem->pass = Pass::kDown;
  problem->traffic = {{*gates, *values}, {}};
  for (int i = 0; i < Traffic::kWrites; ++i) problem->traffic.writes[i] = target_of(writes[i], dout, m, n);
  problem->output.gate = gate_index;
  problem->output.y = problem->traffic.writes[2].data,
  problem->output.stride = problem->traffic.writes[2].stride;
  decline_if(!launch_if_loaded([&] { launch(*problem, *plan, current_stream(index)); }));
  return true;
}

BranchGradients branch_gradients(const Tensor& dout, const Tensor& gate, const Tensor& value,
                                 const OptionalTensor& down, Needs needs, int64_t gate_index, Layout layout,
                                 int64_t kernel, bool only_if_faster) {
  const int64_t m = gate.size(0), n = gate.size(1), pitch = padded_width(n);
  const auto matrix_if = [&](bool wanted) {
    return wanted ? new_matrix(dout, m, n, pitch) : OptionalTensor();
  };
  BranchGradients results{{}, {}, matrix_if(needs.down)};
  OptionalTensor writes[3] = {{}, {}, results.y};
  const bool wants_dc = layout == Layout::kSplit ? needs.c : needs.b;
  if (layout == Layout::kSplit) {
    writes[0] = results.of_w = matrix_if(needs.x || needs.w || needs.b || needs.low_x || needs.low_w);
    writes[1] = results.of_v = matrix_if(needs.x || needs.v || needs.c || needs.low_x || needs.low_v);
  } else {
    results.of_w = new_matrix(dout, m, 2 * n, 2 * n);
    const int64_t gate_start = layout == Layout::kGateFirst ? 0 : n;
    writes[0] = window(*results.of_w, m, n, 2 * n, 1, gate_start);
    writes[1] = window(*results.of_w, m, n, 2 * n, 1, n - gate_start);
  }

  if (down && try_down_pass(dout, *down, gate, value, writes, gate_index, kernel, only_if_faster)) {
    const int64_t tokens[] = {0};
    if (needs.b) results.db = torch::stable::sum(*writes[0], tokens);
    if (wants_dc) results.dc = torch::stable::sum(*writes[1], tokens);
    return results;
  }
  Tensor dy = dout;
  if (down) {
    decline_if(!only_if_faster);  // Python makes the copies that the kernel needs.
    dy = results.y ? *results.y : new_matrix(dout, m, n, n);
    multiply(dy, dout, *down);
  }
  const int64_t one = 1;
  if (needs.b) results.db = allocate(dout, 1, &n, &one);
  if (wants_dc) results.dc = allocate(dout, 1, &n, &one);
  decline_if(
      !gate_backward(gate, value, dy, writes[0], writes[1], results.y, results.db, results.dc, gate_index));
  return results;
}

Tensor weight_gradient(const Tensor& gradient, const Tensor& rows) {
  const Tensor result = new_matrix(rows, gradient.size(1), rows.size(1), rows.size(1));
  multiply(result, transposed(gradient), rows);
  return result;
}

Tensor input_gradient(const Tensor& dout, const BranchGradients& of, const Tensor& w,
                      const OptionalTensor& v) {
  const Tensor result = new_like_rows(dout, w.size(1)), rows = as_rows(result);
  multiply(rows, *of.of_w, w);
  if (v) multiply(rows, *of.of_v, *v, rows);
  return result;
}

using Maybe = OptionalTensor;
using Gradients = std::tuple<bool, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe>;

// Whether it ran; dx; the two factors of dw; dv, db, dc and the gradients of down, low_x, low_w and low_v.
// dw is left to Python, which can first free the branches.
Gradients backward(Tensor dout, Tensor gate, Tensor value, Maybe x, Maybe w, Maybe v, Maybe down, Maybe low_x,
                   Maybe low_w, Maybe low_v, int64_t needed, int64_t gate_index, int64_t layout_index,
                   int64_t kernel, bool only_if_faster) try {
  const Needs needs(needed);
  const auto layout = static_cast<Layout>(layout_index);
  const int64_t m = gate.size(0), n = gate.size(1);
  const int64_t k = std::max(w ? w->size(1) : x ? x->size(x->dim() - 1) : 0, down ? down->size(0) : 0);
  const bool has_gaps =
      layout == Layout::kInterleaved || (layout != Layout::kSplit && n % kRowAlignment != 0);
  if (m == 0 || n == 0 || k == 0 || double(m) * n * k >= kMostProducts || is_worth_padding(m, n) ||
      has_gaps || !dout.is_contiguous() || (x && !x->is_contiguous())) {
    return {};
  }
  const Device* device = try_describe(dout.get_device_index());
  if (!device || device->capability < min_capability()) return {};

  const DeviceGuard guard(dout.get_device_index());
  const Tensor rows = as_rows(dout);
  auto of = branch_gradients(rows, gate, value, down, needs, gate_index, layout, kernel, only_if_faster);
  Maybe dx, dv, d_down, d_low_x, d_low_w, d_low_v;
  if (needs.down) d_down = weight_gradient(rows, *of.y);
  of.y.reset();
  if (needs.low_x) d_low_x = input_gradient(dout, of, *low_w, low_v);
  if (needs.low_w) d_low_w = weight_gradient(*of.of_w, as_rows(*low_x));
  if (needs.low_v) d_low_v = weight_gradient(*of.of_v, as_rows(*low_x));
  if (needs.x) dx = input_gradient(dout, of, *w, v);
  if (needs.v) dv = weight_gradient(*of.of_v, as_rows(*x));
  const Maybe left = needs.w ? transposed(*of.of_w) : Maybe(), right = needs.w ? as_rows(*x) : Maybe();
  return {true, dx, left, right, dv, of.db, of.dc, d_down, d_low_x, d_low_w, d_low_v};
} catch (const Declined&) {
  return {};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cutlass_glu, library) {
  library.def(
      "_backward(Tensor dout, Tensor gate, Tensor value, Tensor? x, Tensor? w, Tensor? v, Tensor? down, "
      "Tensor? low_x, Tensor? low_w, Tensor? low_v, int needed, int gate_index, int layout, int kernel, "
      "bool only_if_faster) -> (bool, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, "
      "Tensor?, "
      "Tensor?, Tensor?)");
}

STABLE_TORCH_LIBRARY_IMPL(cutlass_glu, CUDA, library) { library.impl("_backward", TORCH_BOX(&backward)); }

}  // namespace cutlass_glu::detail
