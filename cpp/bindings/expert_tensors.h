// From the tensors of a call of experts to its layer, for the ops of both passes.
#pragma once

#include "problems.h"
#include "weights.h"

namespace cutlass_glu::detail {

inline bool has_sizes(const Tensor& tensor, std::initializer_list<int64_t> sizes) {
  return std::equal(sizes.begin(), sizes.end(), tensor.sizes().begin(), tensor.sizes().end());
}

inline void take_weights(ExpertsArgs& args, const Tensor& x, Weight w, std::optional<Weight> v, Weight down) {
  const auto take = [&](Weight weight, int64_t rows, int64_t columns, Layout layout, const void*& data,
                        int64_t& stride, int64_t& expert_stride, Scales& scales) {
    const Tensor& stack = weight.data;
    decline_if(!weight.suits(x) || !has_sizes(stack, {args.experts, rows, columns}));
    const auto found = loadable_matrices(data = stack.data_ptr(), stack.sizes(), stack.strides(), layout,
                                         weight.element_bytes());
    decline_if(!found);
    stride = found->stride, expert_stride = found->expert_stride, scales = weight.scales(layout);
    return found->is_transposed;
  };
  args.w_is_transposed = take(w, v ? args.n : 2 * args.n, args.k, args.layout, args.w, args.w_stride,
                              args.w_expert_stride, args.w_scales);
  decline_if(v && take(*v, args.n, args.k, Layout::kSplit, args.v, args.v_stride, args.v_expert_stride,
                       args.v_scales) != args.w_is_transposed);
  args.down_is_transposed = take(down, args.h, args.n, Layout::kSplit, args.down, args.down_stride,
                                 args.down_expert_stride, args.down_scales);
}

inline IndexType index_type_of(const Tensor& indices) {
  decline_if(indices.scalar_type() != ScalarType::Int && indices.scalar_type() != ScalarType::Long);
  return indices.scalar_type() == ScalarType::Int ? IndexType::kInt32 : IndexType::kInt64;
}

inline void take_routing(ExpertsArgs& args, const Tensor& x, const OptionalTensor& ids,
                         const OptionalTensor& weights, const OptionalTensor& offsets) {
  decline_if(ids.has_value() != weights.has_value() || ids.has_value() == offsets.has_value());
  if (offsets) {
    decline_if(x.dim() != 2 || !is_beside(*offsets, x) || !has_sizes(*offsets, {args.experts}) ||
               !offsets->is_contiguous());
    args.offsets = offsets->data_ptr(), args.index_type = index_type_of(*offsets);
    return;
  }
  const auto last = x.dim() - 1;
  for (const Tensor* choices : {&*ids, &*weights}) {
    decline_if(!is_beside(*choices, x) || choices->dim() != x.dim() || !choices->is_contiguous() ||
               !std::equal(x.sizes().begin(), x.sizes().begin() + last, choices->sizes().begin()) ||
               choices->size(last) != ids->size(last));
  }
  args.top_k = ids->size(last), args.index_type = index_type_of(*ids),
  args.expert_weights_type = FloatType(scalar_of(*weights));
  args.expert_ids = ids->data_ptr(), args.expert_weights = weights->data_ptr();
}

// Small, and seldom other than packed.
inline OptionalTensor packed_bias(const OptionalTensor& bias, const Tensor& x, int64_t experts,
                                  int64_t columns) {
  if (!bias) return bias;
  decline_if(!is_like(*bias, x) || !has_sizes(*bias, {experts, columns}));
  return bias->is_contiguous() ? *bias : copy_with_width(*bias, columns);
}

inline const void* data_of(const OptionalTensor& tensor) { return tensor ? tensor->data_ptr() : nullptr; }

struct ExpertTensors {
  Tensor x, w;
  OptionalTensor v, b, c;
  Tensor down;
  OptionalTensor down_bias, ids, weights, offsets;
  OptionalTensor w_scale = {}, v_scale = {}, down_scale = {};

  // It declines what the kernels cannot read in place. `out` has the output's shape, and is contiguous. The
  // layer points into biases that these tensors then hold.
  Experts layer(const Tensor& out, int64_t gate, Layout layout) {
    const auto tokens = loadable_rows(x.data_ptr(), x.sizes(), x.strides());
    decline_if(!tokens || tokens->count == 0 || (layout == Layout::kSplit) != v.has_value());
    ExpertsArgs args;
    args.dtype = *kernel_dtype(x), args.layout = layout;
    args.activation = gates().front().spellings[0];  // Any that the build has. The index is set below.
    args.m = tokens->count, args.k = x.size(x.dim() - 1), args.x = x.data_ptr(),
    args.x_stride = tokens->stride;
    args.experts = down.size(0), args.h = down.size(1), args.n = down.size(2);
    take_weights(args, x, {w, w_scale}, v ? std::optional<Weight>({*v, v_scale}) : std::nullopt,
                 {down, down_scale});
    take_routing(args, x, ids, weights, offsets);
    b = packed_bias(b, x, args.experts, w.size(1)), c = packed_bias(c, x, args.experts, args.n);
    down_bias = packed_bias(down_bias, x, args.experts, args.h);
    args.b = data_of(b), args.c = data_of(c), args.down_bias = data_of(down_bias), args.out = out.data_ptr();
    Experts found = validated(args);
    found.up.output.gate = gate, found.up.output.limits = limits_of(gate);
    return found;
  }

  bool have_kernels_ranks_and_dtype() const {
    return kernel_dtype(x) && x.dim() >= 1 && w.dim() == 3 && down.dim() == 3;
  }
};

}  // namespace cutlass_glu::detail
