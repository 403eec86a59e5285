// What this build contains. The generator writes the definitions.
#pragma once

#include <vector>

#include "plan.h"

namespace cutlass_glu::detail {

struct Gate {
  std::vector<const char*> spellings;  // The name, then its aliases.
};

CUTLASS_GLU_API const std::vector<Gate>& gates();
CUTLASS_GLU_API const std::vector<Kernel>& kernels();

// Kernel `index`, if it is one for `pass` and for weights of that width. Tests and benchmarks name one; -1
// leaves the choice to the planner.
inline const Kernel* forced_kernel(int64_t index, Pass pass, Format format) {
  const Kernel* kernel = index >= 0 ? &kernels().at(index) : nullptr;
  return kernel && kernel->pass == pass && bytes_of(kernel->format) == bytes_of(format) ? kernel : nullptr;
}

// The lowest compute capability that can run the code which is not specific to Hopper.
CUTLASS_GLU_API int min_capability();

}  // namespace cutlass_glu::detail
