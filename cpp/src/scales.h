// From the public description of a float8 weight's scales to what kernels see.
#pragma once

#include "region.h"

namespace cutlass_glu::detail {

struct CheckedScales {
  ScaleTable first, second;  // Of a merged weight's two branches, in the order of its rows. Else the same.
  Region whole;
};

// For `experts` weights of [rows, columns]. It throws an Error if they are unfit.
CheckedScales checked_scales(const char* name, const Scales& scales, int64_t experts, int64_t rows,
                             int64_t columns, Layout layout);

}  // namespace cutlass_glu::detail
