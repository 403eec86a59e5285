// What a problem with float8 weights has beside them.
#pragma once

#include <cutlass_glu/glu.h>

#include <cstdint>

namespace cutlass_glu::detail {

// The side of a block of weights, the length of a group of activations, and the depth of a tile.
constexpr int kBlockSide = 128;
// Hopper's float8 sums keep about 14 bits. Over a longer K that would show beside the rounding of x.
constexpr int kMaxWholeK = 8192;

constexpr int scale_bytes(FloatType type) {
  return type == FloatType::kE8M0 ? 1 : type == FloatType::kFloat32 ? 4 : 2;
}

// The scales of one branch, as they are stored. Strides count bytes.
struct ScaleTable {
  const char* data;
  FloatType type;
  int shift;  // Column c of the result takes row c >> shift of the table. 0 unless it is of blocks.
  int64_t row_stride, k_stride, expert_stride;
};

// Activations in e4m3. Each group of kBlockSide columns has a scale, or else each row has.
struct Rounded {
  void* data;
  int64_t stride;  // In whole groups.
  float* scales;   // [groups, rows]
  int rows;
};

struct Float8 {
  ScaleTable w, v;  // The same, for a pass with one weight.
  Rounded x;        // Made from the problem's x, unless that is null: then the pass before has made it.
  Rounded y;  // For a float8 weight. The epilogue writes it if it can, and else it is made from the output.
};

}  // namespace cutlass_glu::detail
