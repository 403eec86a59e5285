// From tensors to a problem and its plan, for the ops of both passes.
#pragma once

#include <algorithm>
#include <array>

#include "context.h"
#include "decision.h"
#include "loaded_kernels.h"
#include "matrices.h"
#include "plan_cache.h"
#include "row_copy.h"
#include "rows.h"
#include "tensors.h"
#include "validate.h"

namespace cutlass_glu::detail {

inline std::optional<DataType> kernel_dtype(const Tensor& x) {
  const ScalarType dtype = x.scalar_type();
  if (!x.is_cuda() || (dtype != ScalarType::Half && dtype != ScalarType::BFloat16)) return std::nullopt;
  return dtype == ScalarType::Half ? DataType::kFloat16 : DataType::kBFloat16;
}

inline const Device* try_describe(int index) {
  try {
    return &describe_device(index);
  } catch (const Error&) {
    return nullptr;  // The driver may be too old for this library and yet serve torch, and so the fallback.
  }
}

inline bool has_kernels(int index) {
  const Device* device = try_describe(index);
  return device && device->capability >= min_capability();
}

// It declines on any error, whose cause Python then names.
template <class Args>
auto validated(const Args& args) {
  try {
    return validate_inputs(args);
  } catch (const Error&) {
    throw Declined{};
  }
}

// Chooses and launches a GEMM on torch's current stream of a device.
class GemmLauncher {
 public:
  GemmLauncher(int index, int64_t kernel, bool only_if_faster)
      : stream_(current_stream(index)),
        context_(has_kernels(index) ? &context_of(index, stream_) : nullptr),
        kernel_(kernel),
        only_if_faster_(only_if_faster) {}

  // Nothing if the problem is one for the fallback.
  std::optional<Plan> choose(const Problem& problem) const {
    if (!context_) return std::nullopt;
    const Device& device = context_->device();
    Circumstances circumstances;
    circumstances.half_sums = problem.dtype == DataType::kFloat16 && allows_half_sums();
    const auto best = [&] { return cached_plan(problem.pass, problem.extents, device); };
    const Decision decision =
        decide(problem.pass, problem.extents, device, kernel_, only_if_faster_, best, circumstances);
    // As when CUDA has refused the kernel for which y was laid out.
    if (decision.plan && problem.float8.y.data && !problem.output.y && !can_round_y(*decision.plan->kernel))
      return std::nullopt;
    return decision.takes_kernel() ? decision.plan : std::nullopt;
  }

  // Starts with `chosen`. False if a kernel must be loaded, or if CUDA refuses all that are worth running.
  bool run(const Problem& problem, const Plan& chosen) const {
    bool has_run = false;
    const auto launch_plan = [&](const Plan& plan) { launch(problem, plan, stream_); };
    const auto choose_again = [&] { return choose(problem); };
    launch_if_loaded([&] { has_run = context_->launch_first_accepted(chosen, choose_again, launch_plan); });
    return has_run;
  }

 private:
  const Stream stream_;
  Context* const context_;  // Null if the GPU has no kernels.
  const int64_t kernel_;
  const bool only_if_faster_;
};

// For an element-wise kernel. False if that must be loaded first, or if CUDA refuses it.
template <class Work>
bool try_launch(std::string_view kernel, const Work& work, int index) {
  bool has_run = false;
  const auto launch_work = [&] { launch(work, current_stream(index)); };
  launch_if_loaded([&] { has_run = context_of(index).try_launch(kernel, launch_work); });
  return has_run;
}

// Contiguous, with zeros past the matrix's own columns. `other` has that width, and gets the same zeros.
inline Tensor copy_with_width(const Matrix& matrix, int64_t width, const OptionalTensor& other = {}) {
  const Tensor copy = new_matrix(matrix.owner, matrix.m, width, width);
  const RowCopy work{bytes_of(scalar_of(copy)),
                     matrix.m,
                     matrix.n,
                     width,
                     {matrix.data(), matrix.row_stride, matrix.column_stride},
                     copy.data_ptr(),
                     other ? other->data_ptr() : nullptr,
                     other ? other->size(0) : 0};
  decline_if(!try_launch("row_copy", work, copy.get_device_index()));
  return copy;
}

inline std::optional<Operand> operand_of(const OptionalTensor& tensor, const Tensor& model, int64_t m,
                                         int64_t n) {
  if (!tensor || !is_matrix_like(*tensor, model, m, n) || std::max(m, n) > kMaxExtent) return std::nullopt;
  const auto rows = loadable_rows(tensor->data_ptr(), tensor->sizes(), tensor->strides());
  if (!rows) return std::nullopt;
  return Operand{tensor->data_ptr(), round_up<int64_t>(std::max(rows->stride, n), kRowAlignment)};
}

inline std::optional<Problem> down_problem(const Tensor& dout, const Tensor& down) {
  const auto dtype = kernel_dtype(dout);
  if (!dtype || dout.dim() != 2 || down.dim() != 2) return std::nullopt;
  const Extents extents{dout.size(0), down.size(1), dout.size(1)};
  const auto x = operand_of(dout, dout, extents.m, extents.k),
             w = operand_of(down, dout, extents.k, extents.n);
  if (!x || !w) return std::nullopt;
  return Problem{
      *dtype, extents, {*x, *w, {}}, {nullptr, 0, nullptr, nullptr, 1, 0, int(extents.m), int(extents.n)}};
}

using Reads = std::array<OptionalTensor, 2>;
using Writes = std::array<OptionalTensor, Traffic::kWrites>;

// Runs any pass into matrices that the caller has allocated; see Traffic for their order. False if it
// declines.
inline bool run_pass(Pass pass, Problem problem, const Tensor& x, const Reads& reads, const Writes& writes,
                     int64_t gate, int64_t kernel, bool only_if_faster) {
  const int64_t m = problem.extents.m, n = problem.extents.n;
  for (int i = 0; i < Traffic::kWrites; ++i) problem.traffic.writes[i] = target_of(writes[i], x, m, n);
  for (int i = 0; i < read_count(pass); ++i) {
    const auto operand = operand_of(reads[i], x, m, n);
    if (!operand) return false;
    problem.traffic.reads[i] = *operand;
  }
  const Target y = problem.traffic.writes[2];
  problem.pass = pass;
  problem.output.gate = gate, problem.output.limits = limits_of(gate);
  problem.output.y = y.data, problem.output.stride = y.stride;

  const int index = x.get_device_index();
  const DeviceGuard guard(index);
  const GemmLauncher launcher(index, kernel, only_if_faster);
  const auto plan = launcher.choose(problem);
  return plan && (pass != Pass::kForward || writes[2]) && launcher.run(problem, *plan);
}

}  // namespace cutlass_glu::detail
