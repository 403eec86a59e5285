// A small layer's backward in one call, since the host is then what takes the time. It gives the bits of the
// steps in _ops/steps.py, and declines a call for which those do more.
#include <torch/csrc/stable/ops.h>

#include <tuple>

#include "gate_ops.h"
#include "multiplier.h"

namespace cutlass_glu::detail {
namespace {

// Past this M N K the GPU takes longer than Python's steps, which free the saved branches sooner.
constexpr double kMostProducts = 0x1p33;

// A bit for each tensor, by its place in the Layer of _spec/layer.py.
struct Flags {
  explicit Flags(int64_t bits)
      : x(bits & 1),
        w(bits & 2),
        v(bits & 4),
        b(bits & 8),
        c(bits & 16),
        down(bits & 32),
        low_x(bits & 1 << 11),
        low_w(bits & 1 << 12),
        low_v(bits & 1 << 13) {}
  bool x, w, v, b, c, down, low_x, low_w, low_v;
};

using Maybe = OptionalTensor;

// The matrices include their padding if that is worth it.
struct BranchGradients {
  Maybe of_w, of_v;  // With a merged weight, the first has both branches side by side.
  Maybe y, db, dc;
};

// The stable ABI's own ops throw one kind of error, whatever the cause.
Tensor column_sums(const Tensor& matrix) try {
  const int64_t tokens[] = {0};
  return torch::stable::sum(matrix, tokens);
} catch (const std::runtime_error&) {
  throw Declined{};
}

BranchGradients branch_gradients(const Tensor& dout, const Tensor& gate, const Tensor& value,
                                 const Maybe& down, Flags needs, int64_t gate_index, Layout layout,
                                 int64_t kernel, bool only_if_faster) {
  const int64_t m = gate.size(0), n = gate.size(1), pitch = padded_width(n);
  const int64_t width = is_worth_padding(m, n) ? pitch : n;
  const auto matrix_if = [&](bool wanted) { return wanted ? new_matrix(dout, m, width, pitch) : Maybe(); };
  const auto inside = [&](const Maybe& matrix) { return matrix ? without_padding(*matrix, n) : Maybe(); };
  BranchGradients results{{}, {}, matrix_if(needs.down)};
  Writes writes = {Maybe(), Maybe(), inside(results.y)};
  const bool wants_dc = layout == Layout::kSplit ? needs.c : needs.b;
  if (layout == Layout::kSplit) {
    results.of_w = matrix_if(needs.x || needs.w || needs.b || needs.low_x || needs.low_w);
    results.of_v = matrix_if(needs.x || needs.v || needs.c || needs.low_x || needs.low_v);
    writes[0] = inside(results.of_w), writes[1] = inside(results.of_v);
  } else {
    results.of_w = new_matrix(dout, m, 2 * n, 2 * n);
    const int64_t gate_start = layout == Layout::kGateFirst ? 0 : n;
    writes[0] = Matrix(*results.of_w).columns(gate_start, n).tensor();
    writes[1] = Matrix(*results.of_w).columns(n - gate_start, n).tensor();
  }

  const Maybe weight = down && width != n ? copy_with_width(*down, width) : down;
  const auto problem = down ? down_problem(dout, *inside(weight)) : std::nullopt;
  if (problem &&
      run_pass(Pass::kDown, *problem, dout, {gate, value}, writes, gate_index, kernel, only_if_faster)) {
    if (needs.b) results.db = column_sums(*writes[0]);
    if (wants_dc) results.dc = column_sums(*writes[1]);
    return results;
  }
  Tensor dy = dout;
  if (down) {
    // Python makes the copies that the kernel needs, or loads it.
    decline_if(!only_if_faster || last_missing_kernel());
    dy = results.y ? *results.y : new_matrix(dout, m, width, width);
    Multiplier multiplier(dout);
    multiplier.into(dy, {dout, *weight});
    multiplier.finish();
    dy = without_padding(dy, n);
  }
  const int64_t one = 1;
  if (needs.b) results.db = allocate(dout, 1, &n, &one);
  if (wants_dc) results.dc = allocate(dout, 1, &n, &one);
  decline_if(
      !gate_backward(gate, value, dy, writes[0], writes[1], writes[2], results.db, results.dc, gate_index));
  return results;
}

// Autograd would launch a cast for each gradient of a weight that autocast has cast.
Tensor weight_gradient(Multiplier& multiplier, const Matrix& gradient, const Matrix& x, bool is_float32) {
  const Term term{gradient.transposed(), x};
  const int32_t dtype = is_float32 && multiplier.is_small(term) ? aoti_torch_dtype_float32() : kSameDtype;
  const Tensor result = new_matrix(x.owner, gradient.n, x.n, x.n, dtype);
  multiplier.into(result, term);
  return result;
}

// Gradients times weights. The weights have no padding, so beside padded gradients their last rows make a
// product of their own.
void times_weights(Multiplier& multiplier, const Matrix& out, const Term& first,
                   const OptionalTerm& second = {}) {
  const int64_t n = first.b.m, body = n - n % kRowAlignment;
  if (first.a.n == n) return multiplier.into(out, first, second);
  const auto part = [](const Term& term, int64_t start, int64_t count) {
    return Term{term.a.columns(start, count), term.b.rows(start, count)};
  };
  const Term end = part(first, body, n - body);
  const OptionalTerm second_end = second ? OptionalTerm(part(*second, body, n - body)) : std::nullopt;
  decline_if(!multiplier.is_small(end, second_end));
  multiplier.into(out, end, second_end);
  multiplier.finish();
  Multiplier::add_to(out, part(first, 0, body));
  if (second) Multiplier::add_to(out, part(*second, 0, body));
}

// `split` is as in _spec/layouts.py.
Tensor input_gradient(Multiplier& multiplier, const Tensor& dout, const BranchGradients& of, const Tensor& w,
                      const Maybe& v, int64_t split = 0) {
  const Tensor result = new_like_rows(dout, split ? split + v->size(1) : w.size(1));
  if (split) {
    times_weights(multiplier, Matrix(result).columns(0, split), {*of.of_w, w});
    times_weights(multiplier, Matrix(result).columns(split, v->size(1)), {*of.of_v, *v});
  } else {
    times_weights(multiplier, result, {*of.of_w, w}, v ? OptionalTerm({*of.of_v, *v}) : std::nullopt);
  }
  return result;
}

using Gradients = std::tuple<bool, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe>;

// Whether it ran; dx; dw and nothing, or else its two factors; dv, db, dc and the gradients of down, low_x,
// low_w and low_v. A dw that is not small is left to Python, which can first free the branches.
Gradients backward(Tensor dout, Tensor gate, Tensor value, Maybe x, Maybe w, Maybe v, Maybe down, Maybe low_x,
                   Maybe low_w, Maybe low_v, int64_t split, int64_t needed, int64_t float32,
                   int64_t gate_index, int64_t layout_index, int64_t kernel, bool only_if_faster) try {
  const Flags needs(needed), wide(float32);
  const auto layout = static_cast<Layout>(layout_index);
  const int64_t m = gate.size(0), n = gate.size(1);
  const int64_t k = std::max(w ? w->size(1) : x ? x->size(x->dim() - 1) : 0, down ? down->size(0) : 0);
  const bool has_gaps =
      layout == Layout::kInterleaved || (layout != Layout::kSplit && n % kRowAlignment != 0);
  if (m == 0 || n == 0 || k == 0 || double(m) * n * k >= kMostProducts || has_gaps || !dout.is_contiguous() ||
      (x && !x->is_contiguous()) || !has_kernels(dout.get_device_index())) {
    return {};
  }

  const DeviceGuard guard(dout.get_device_index());
  Multiplier multiplier(dout);
  const bool is_padded = is_worth_padding(m, n);
  const int64_t end = n % kRowAlignment;
  if (is_padded && (end == n || (needs.x && !multiplier.is_small(m, w->size(1), end, end)))) return {};
  auto of =
      branch_gradients(as_rows(dout), gate, value, down, needs, gate_index, layout, kernel, only_if_faster);
  Maybe dx, dw, rows, dv, d_down, d_low_x, d_low_w, d_low_v;
  if (needs.down) d_down = weight_gradient(multiplier, dout, *of.y, wide.down);
  of.y.reset();
  if (needs.down && is_padded) {
    multiplier.finish();
    d_down = copy_with_width(Matrix(*d_down).columns(0, n), n);
  }
  if (needs.low_x) d_low_x = input_gradient(multiplier, dout, of, *low_w, low_v, split);
  if (needs.low_w || needs.low_v) {
    const Matrix all(*low_x), for_w = all.columns(0, split ? split : all.n),
                              for_v = all.columns(split, all.n - split);
    if (needs.low_w) d_low_w = weight_gradient(multiplier, *of.of_w, for_w, wide.low_w);
    if (needs.low_v) d_low_v = weight_gradient(multiplier, *of.of_v, for_v, wide.low_v);
  }
  if (needs.x) dx = input_gradient(multiplier, dout, of, *w, v);
  if (needs.v) dv = weight_gradient(multiplier, *of.of_v, *x, wide.v);
  if (needs.w && multiplier.is_small({Matrix(*of.of_w).transposed(), *x})) {
    dw = weight_gradient(multiplier, *of.of_w, *x, wide.w);
  } else if (needs.w) {
    dw = Matrix(*of.of_w).transposed().tensor(), rows = as_rows(*x);
  }
  multiplier.finish();
  const auto cut = [&](const Maybe& one) {
    return is_padded && one ? Matrix(*one).rows(0, n).tensor() : one;
  };
  return {true,   dx,      rows ? dw : cut(dw), rows,        cut(dv), of.db, of.dc,
          d_down, d_low_x, cut(d_low_w),        cut(d_low_v)};
} catch (const Declined&) {
  return {};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cutlass_glu, library) {
  library.def(
      "_backward(Tensor dout, Tensor gate, Tensor value, Tensor? x, Tensor? w, Tensor? v, Tensor? down, "
      "Tensor? low_x, Tensor? low_w, Tensor? low_v, int split, int needed, int float32, int gate_index, "
      "int layout, int kernel, bool only_if_faster) -> "
      "(bool, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)");
}

STABLE_TORCH_LIBRARY_IMPL(cutlass_glu, CUDA, library) { library.impl("_backward", TORCH_BOX(&backward)); }

}  // namespace cutlass_glu::detail
