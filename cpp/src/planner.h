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

// With a scale for each group, or `by_row` for rows of up to kMaxWholeK.
CUTLASS_GLU_API void round_to_float8(DataType dtype, Operand from, int columns, const Rounded& to,
                                     bool by_row, Stream stream);

// So a float8 kernel always follows one of ours.
inline void launch(const Problem& problem, const Plan& plan, Stream stream) {
  if (plan.blocks == 0) return;
  const Extents& extents = problem.extents;
  if (is_float8(extents.format) && problem.operands.x.data) {
    const bool by_row = extents.format == Format::kFloat8Rows && extents.k <= kMaxWholeK;
    round_to_float8(problem.dtype, problem.operands.x, extents.k, problem.float8.x, by_row, stream);
  }
  plan.kernel->launchers[static_cast<int>(problem.dtype)](problem, plan, stream);
  if (extents.feeds_float8 && !can_round_y(*plan.kernel))
    round_to_float8(problem.dtype, {problem.output.y, problem.output.stride}, extents.n, problem.float8.y,
                    false, stream);
}

}  // namespace cutlass_glu::detail
