// Whether a problem takes a kernel, and which. The launch and `explain` both read this one answer.
#pragma once

#include <optional>

#include "cost_model.h"
#include "planner.h"

namespace cutlass_glu::detail {

// What it costs to have operands that the kernels cannot read in place.
struct Misfits {
  double copy_microseconds = 0;
  bool slow_for_cublas = false;
};

struct Decision {
  std::optional<Plan> plan;  // Nothing if no kernel can run the problem.
  bool takes_kernel;
};

// `kernel` indexes kernels(), or is -1 for the planner's choice, which `best` gives.
template <class Best>
Decision decide(Pass pass, const Extents& extents, const Device& device, int64_t kernel, bool only_if_faster,
                Best best, Misfits misfits = {}) {
  const Kernel* forced = forced_kernel(kernel, pass);
  const std::optional<Plan> plan = forced ? plan_with(*forced, extents, device) : best();
  const bool loses = plan && only_if_faster &&
                     plan->microseconds + misfits.copy_microseconds >
                         fallback_microseconds(pass, extents, device, !misfits.slow_for_cublas);
  return {plan, plan && !loses};
}

}  // namespace cutlass_glu::detail
