// The routing weights, and their gradients, may have any float type.
#pragma once

#include <cutlass/numeric_types.h>

#include "experts.h"

namespace cutlass_glu::detail {

// 1 if there are no weights.
CUTLASS_DEVICE float weight_at(const ChoiceWeights& weights, int pair) {
  if (!weights.data) return 1;
  switch (weights.scalar) {
    case Scalar::kFloat16:
      return float(cutlass::half_t::bitcast(__ldcg(static_cast<const uint16_t*>(weights.data) + pair)));
    case Scalar::kBFloat16:
      return float(cutlass::bfloat16_t::bitcast(__ldcg(static_cast<const uint16_t*>(weights.data) + pair)));
    case Scalar::kFloat32:
      return __ldcg(static_cast<const float*>(weights.data) + pair);
    default:
      return float(__ldcg(static_cast<const double*>(weights.data) + pair));
  }
}

CUTLASS_DEVICE void set_weight(void* weights, Scalar scalar, int pair, float value) {
  const auto set = [&](auto rounded) { static_cast<decltype(rounded)*>(weights)[pair] = rounded; };
  switch (scalar) {
    case Scalar::kFloat16:
      return set(cutlass::half_t(value));
    case Scalar::kBFloat16:
      return set(cutlass::bfloat16_t(value));
    case Scalar::kFloat32:
      return set(value);
    default:
      return set(double{value});
  }
}

}  // namespace cutlass_glu::detail
