// Reads the scales of float8 weights, in the type and the order in which they are stored.
#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/half.h>

#include <cute/config.hpp>

#include "problem.h"

namespace cutlass_glu::detail::sm90 {

// Which rows of the weights a tile's two boxes hold, counted as columns of the result.
struct BoxPlaces {
  int expert;
  unsigned column;
  int second;  // How much later the second box starts.
  int n;

  // Past the edge, the last column stands in.
  CUTLASS_DEVICE int column_at(int box, int offset) const {
    return min(column + box * second + offset, n - 1u);
  }
};

// Some scales of each box, on their way from memory. Nothing waits for them until a value is asked for.
template <int kCount>
class StoredScales {
 public:
  // For the columns that are `first` + i `step` into the box.
  CUTLASS_DEVICE void load(const Float8& float8, const BoxPlaces& places, int first, int step,
                           int k_tile = 0) {
    CUTE_UNROLL
    for (int box = 0; box < 2; ++box) {
      const ScaleTable& table = box == 0 ? float8.w : float8.v;
      const char* const start = table.data + places.expert * table.expert_stride + k_tile * table.k_stride;
      const auto load_as = [&](auto word) {
        CUTE_UNROLL
        for (int i = 0; i < kCount; ++i) {
          const int row = places.column_at(box, first + i * step) >> table.shift;
          bits_[box][i] = __ldg(reinterpret_cast<const decltype(word)*>(start + row * table.row_stride));
        }
      };
      if (table.type == FloatType::kFloat32) {
        load_as(0u);
      } else if (table.type == FloatType::kE8M0) {
        load_as(uint8_t{});
      } else {
        load_as(uint16_t{});
      }
    }
  }

  CUTLASS_DEVICE void get(const Float8& float8, float (&values)[2][kCount]) const {
    CUTE_UNROLL
    for (int box = 0; box < 2; ++box) {
      const auto get_by = [&](auto convert) {
        CUTE_UNROLL
        for (int i = 0; i < kCount; ++i) values[box][i] = convert(bits_[box][i]);
      };
      const FloatType type = box == 0 ? float8.w.type : float8.v.type;
      if (type == FloatType::kE8M0) {  // Its 0 is 2^-127, and its 255 NaN.
        get_by([](uint32_t bits) { return __uint_as_float(bits << 23 | (bits == 0 || bits == 255) << 22); });
      } else if (type == FloatType::kFloat16) {
        get_by([](uint32_t bits) { return float(cutlass::half_t::bitcast(bits)); });
      } else {
        get_by(
            [&](uint32_t bits) { return __uint_as_float(bits << (type == FloatType::kBFloat16 ? 16 : 0)); });
      }
    }
  }

 private:
  uint32_t bits_[2][kCount] = {};
};

CUTLASS_DEVICE bool has_blocks(const Float8& float8) { return float8.w.shift != 0; }

// Where a scale is 0, so is the weight. torchao stores NaN there.
CUTLASS_DEVICE float scaled(float sum, float scale) { return scale == 0 ? 0 : sum * scale; }

}  // namespace cutlass_glu::detail::sm90
