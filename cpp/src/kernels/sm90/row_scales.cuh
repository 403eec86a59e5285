#pragma once

#include "kernels/sm90/warp_sums.cuh"
#include "kernels/sm90/weight_scales.cuh"

namespace cutlass_glu::detail::sm90 {

// The scales of the weights' rows in a warp's columns, spread over its lanes.
template <int kColumns>
class RowScales {
 public:
  // Starts loading them, so that they arrive during the mainloop. Blocks have none.
  CUTLASS_DEVICE RowScales(const Float8& float8, const BoxPlaces& places) : float8_(float8) {
    if (!has_blocks(float8)) scales_.load(float8, places, read_lane(), 32);
  }

  // Multiplies each sum by its column's scale, and by `of_row(half)`.
  template <class Layout, class Sums, class OfRow>
  CUTLASS_DEVICE void apply(Sums& sums, float2* shared, OfRow of_row) const {
    const int lane = read_lane();
    float values[2][kPerLane];
    scales_.get(float8_, values);
    bool has_zero = false;
    CUTE_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      const float2 pair{values[0][i], values[1][i]};
      if (32 * i + lane < kColumns) shared[32 * i + lane] = pair;
      has_zero = has_zero || pair.x == 0 || pair.y == 0;
    }
    __syncwarp();
    if (__any_sync(~0u, has_zero)) {
      Layout::by_column(sums, shared, [](float& sum, float scale, int) { sum = scale == 0 ? 0 : sum; });
    }
    Layout::by_column(sums, shared,
                      [&](float& sum, float scale, int half) { sum = sum * scale * of_row(half); });
  }

 private:
  static constexpr int kPerLane = ceil_div(kColumns, 32);
  const Float8& float8_;
  StoredScales<kPerLane> scales_;
};

}  // namespace cutlass_glu::detail::sm90
