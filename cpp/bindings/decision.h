// Whether a problem takes a kernel, and which. The launch and `explain` both read this one answer.
#pragma once

#include <optional>

#include "cost_model.h"
#include "planner.h"

namespace cutlass_glu::detail {

// Tensor cores truncate each partial sum, so the error grows with K. At twice this it has passed eager's.
constexpr int64_t kMaxAccurateK = 1 << 16;
// How many times faster the kernel must look, on a kind of GPU that was not timed.
constexpr double kClearMargin = 1.1;

// What else than the sizes bears on the two times.
struct Circumstances {
  double copy_microseconds = 0;  // For operands that the kernels cannot read in place.
  bool slow_for_cublas = false;
  bool half_sums = false;  // Whether cuBLAS may add up this problem's products in float16.
};

enum class Verdict { kKernel, kNoPlan, kInaccurate, kSlower, kTooClose };

struct Decision {
  std::optional<Plan> plan;  // Nothing if no kernel can run the problem.
  Verdict verdict;
  bool takes_kernel() const { return verdict == Verdict::kKernel; }
};

inline Verdict weigh(const Plan& plan, const Extents& extents, const Device& device,
                     const Circumstances& circumstances) {
  // The fallback for float8 widens the weights on every call.
  if (is_float8(extents.format)) return Verdict::kKernel;
  // For a product with a vector cuBLAS does not use TF32, even where it may.
  if (extents.format == Format::kTf32 && (extents.m == 1 || extents.n == 1)) return Verdict::kInaccurate;
  if (extents.k + extents.rank > kMaxAccurateK) return Verdict::kInaccurate;
  // Experts' kernels win at any size, unless an operand must be copied for them.
  if (is_grouped(plan.kernel->pass) && circumstances.copy_microseconds == 0) return Verdict::kKernel;
  const double ours = plan.microseconds + circumstances.copy_microseconds;
  const double theirs = fallback_microseconds(plan.kernel->pass, extents, device,
                                              !circumstances.slow_for_cublas, circumstances.half_sums);
  if (ours > theirs) return Verdict::kSlower;
  return !device.is_timed && kClearMargin * ours > theirs ? Verdict::kTooClose : Verdict::kKernel;
}

// `kernel` indexes kernels(), or is -1 for the planner's choice, which `best` gives.
template <class Best>
Decision decide(Pass pass, const Extents& extents, const Device& device, int64_t kernel, bool only_if_faster,
                Best best, const Circumstances& circumstances = {}) {
  const Kernel* forced = forced_kernel(kernel, pass, extents.format);
  const std::optional<Plan> plan = forced ? plan_with(*forced, extents, device) : best();
  if (!plan) return {plan, Verdict::kNoPlan};
  return {plan, only_if_faster ? weigh(*plan, extents, device, circumstances) : Verdict::kKernel};
}

}  // namespace cutlass_glu::detail
