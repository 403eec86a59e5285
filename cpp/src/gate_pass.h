// The fallback's one element-wise kernel, for branches that ordinary GEMMs have computed.
#pragma once

#include "problem.h"

namespace cutlass_glu::detail {

enum class Scalar { kFloat16, kBFloat16, kFloat32, kFloat64 };

// An [m, n] matrix.
struct Branch {
  const void* data;
  int64_t row_stride, column_stride;
};

// y = act(gate) * value, with y packed.
struct GatePass {
  Scalar scalar;
  int gate_index;
  int64_t m, n;
  Branch gate, value;
  void* y;
};

CUTLASS_GLU_API void launch(const GatePass& pass, Stream stream);

}  // namespace cutlass_glu::detail
