// Chooses how to run a problem. Pure functions of the problem and the device: no GPU is needed.
#pragma once

#include <optional>

#include "catalog.h"
#include "device.h"
#include "problem.h"

namespace cutlass_glu::detail {

struct Plan {
  const Kernel* kernel;
  // How much of the kernel's tile is used. Less than all of it spreads the loads evenly over the SMs.
  int tile_m, tile_n;
  int tile_rows = 0, tile_columns = 0;  // How many clusters' tiles cover y.
  int blocks = 0;                       // Thread blocks to launch.
  int group_m = 1;  // Rows of clusters that sweep the weights together, while their part of x stays in L2.
  bool streams_weights = false;  // Whether a weight, once read, is not needed again.
  double microseconds = 0;
};

// How `kernel` would run the problem; nothing if it cannot.
CUTLASS_GLU_API std::optional<Plan> plan_with(const Kernel& kernel, const Extents& extents,
                                              const Device& device);

// The plan with the lowest estimated time; nothing if no kernel of this build runs on the device.
CUTLASS_GLU_API std::optional<Plan> best_plan(Pass pass, const Extents& extents, const Device& device);

inline void launch(const Problem& problem, const Plan& plan, Stream stream) {
  if (plan.blocks > 0) plan.kernel->launchers[static_cast<int>(problem.dtype)](problem, plan, stream);
}

}  // namespace cutlass_glu::detail
