// From the tensors of a dense call to its problems.
#pragma once

#include "problems.h"
#include "weights.h"

namespace cutlass_glu::detail {

// Python offers float32 only where torch allows TF32.
inline std::optional<DataType> gemm_dtype(const Tensor& x) {
  return x.is_cuda() && x.scalar_type() == ScalarType::Float ? DataType::kTFloat32 : kernel_dtype(x);
}

inline bool take_weight(Weight weight, const Tensor& x, int64_t rows, int64_t columns, const void*& data,
                        int64_t& stride) {
  const Tensor& matrix = weight.data;
  if (!weight.suits(x) || matrix.dim() != 2 || matrix.size(0) != rows || matrix.size(1) != columns)
    return false;
  const auto found =
      loadable_rows(data = matrix.data_ptr(), matrix.sizes(), matrix.strides(), weight.element_bytes());
  if (found) stride = found->stride;
  return found.has_value();
}

inline bool take_bias(const OptionalTensor& bias, const Tensor& x, int64_t length, const void*& data) {
  if (!bias) return true;
  data = bias->data_ptr();
  return is_like(*bias, x) && bias->dim() == 1 && bias->size(0) == length && bias->is_contiguous();
}

// The call as ForwardArgs without y; nothing unless the kernels can read every tensor as it is.
inline std::optional<ForwardArgs> describe(const Tensor& x, const Tensor& w, const OptionalTensor& v,
                                           const OptionalTensor& b, const OptionalTensor& c, Layout layout,
                                           const OptionalTensor& w_scale = {},
                                           const OptionalTensor& v_scale = {}) {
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
inline bool add_low_rank(Problem& problem, const Tensor& x, const OptionalTensor& low_x,
                         const OptionalTensor& low_w, const OptionalTensor& low_v, Layout layout) {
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

inline bool suits_down(const Tensor& x, const Extents& extents, const Tensor& down,
                       const OptionalTensor& bias) {
  if (down.dim() != 2 || !is_matrix_like(down, x, down.size(0), extents.n)) return false;
  return !bias || (is_like(*bias, x) && bias->dim() == 1 && bias->size(0) == down.size(0));
}

// The product of y with `down`, which has yet to be given y and its output. Nothing unless the kernels can
// read `down` and its bias as they are.
inline std::optional<Problem> projection_of(ForwardArgs args, const Tensor& x, Weight down,
                                            const OptionalTensor& bias) {
  if (down.data.dim() != 2) return std::nullopt;
  args.layout = Layout::kSplit, args.k = args.n, args.n = down.data.size(0), args.b = args.c = nullptr;
  if (!take_weight(down, x, args.n, args.k, args.w, args.w_stride) || !take_bias(bias, x, args.n, args.b))
    return std::nullopt;
  args.v = args.w, args.v_stride = args.w_stride, args.x_stride = round_up<int64_t>(args.k, kRowAlignment);
  args.v_scales = args.w_scales = down.scales(Layout::kSplit);
  Problem problem = validated(args);
  problem.pass = Pass::kLinear, problem.operands.x = {};
  return problem;
}

}  // namespace cutlass_glu::detail
