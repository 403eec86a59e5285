// Rounds activations to float8, in units that give the largest of a group the largest number.
#pragma once

#include <cutlass/cutlass.h>

#include <cstdint>

namespace cutlass_glu::detail::sm90 {

struct E4m3Unit {
  static constexpr float kLargest = 448;
  static constexpr float kSmallestScale = 0x1p-100f;  // Its reciprocal is finite, and so a group of zeros is.
  float scale, reciprocal;

  // An infinite value gives a reciprocal of 0, and so becomes NaN. NaN stays NaN.
  CUTLASS_DEVICE explicit E4m3Unit(float largest) : scale(fmaxf(largest * (1 / kLargest), kSmallestScale)) {
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(scale));
  }

  CUTLASS_DEVICE uint16_t round(float first, float second) const {
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
        : "=h"(pair)
        : "f"(second * reciprocal), "f"(first * reciprocal));
    return pair;
  }
};

}  // namespace cutlass_glu::detail::sm90
