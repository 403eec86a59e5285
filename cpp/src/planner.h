// Chooses how to run a problem. Pure functions of the problem and the device: no GPU is needed.
#pragma once

#include <optional>

#include "catalog.h"
#include "device.h"
#include "problem.h"

namespace cutlass_glu::detail {

// How `kernel` would run the problem; nothing if it cannot.
CUTLASS_GLU_API std::optional<Plan> plan_with(const Kernel& kernel, const Extents& extents,
                                              const Device& device);

// The plan with the lowest estimated time; nothing if no kernel of this build can run the problem there.
CUTLASS_GLU_API std::optional<Plan> best_plan(Pass pass, const Extents& extents, const Device& device);

inline void launch(const Problem& problem, const Plan& plan, Stream stream) {
  if (plan.blocks > 0) plan.kernel->launchers[static_cast<int>(problem.dtype)](problem, plan, stream);
}

}  // namespace cutlass_glu::detail
