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

// These fill `problem.float8`. The second must follow the problem's GEMM.
CUTLASS_GLU_API void round_x(const Problem& problem, Stream stream);
CUTLASS_GLU_API void round_y(const Problem& problem, Stream stream);

// So a float8 kernel always follows one of ours.
inline void launch(const Problem& problem, const Plan& plan, Stream stream) {
  if (plan.blocks == 0) return;
  if (is_float8(problem.extents.format) && problem.operands.x.data) round_x(problem, stream);
  plan.kernel->launchers[static_cast<int>(problem.dtype)](problem, plan, stream);
  if (problem.extents.feeds_float8 && !can_round_y(*plan.kernel)) round_y(problem, stream);
}

}  // namespace cutlass_glu::detail
