// From the public argument structs to what kernels see. Each throws an Error that names the first unfit
// argument, and none needs a device.
#pragma once

#include "experts.h"
#include "gate_pass.h"
#include "problem.h"

namespace cutlass_glu::detail {

// Unless it `has_workspace`, it ignores that, and lay_out() must add it.
CUTLASS_GLU_API Problem validate(const ForwardArgs& args, bool has_workspace = true);
CUTLASS_GLU_API GateBackward validate(const GateBackwardArgs& args);
CUTLASS_GLU_API Experts validate(const ExpertsArgs& args);

// Ignores the outputs, for a pass that has others.
CUTLASS_GLU_API Problem validate_inputs(const ForwardArgs& args);

// Points a dense problem into `workspace`, and returns its size. With null, it only measures.
CUTLASS_GLU_API size_t lay_out(Problem& problem, void* workspace);

// Ignores the workspace, which lay_out() must then add, and does not look for overlaps.
CUTLASS_GLU_API Experts validate_inputs(const ExpertsArgs& args);

}  // namespace cutlass_glu::detail
