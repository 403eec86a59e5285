// Describes matrices to TMA, which loads zeros for what lies outside one, and stores nothing there.
#pragma once

#ifdef __CUDACC_RTC__
#include <cute/arch/copy_sm90_desc.hpp>
// NVRTC cannot read cuda.h. The alignment differs between toolkits, and must be the library's.
struct alignas(CUTLASS_GLU_TENSOR_MAP_ALIGNMENT) CUtensorMap : cute::TmaDescriptor {};
#else
#include <cuda.h>
#endif

#include "plan.h"

namespace cutlass_glu::detail::sm90 {

// The K extent of a tile is one row of the 128-byte swizzle.
constexpr int kRowBytes = 128;
constexpr int kTileK = kRowBytes / kElementBytes;  // In 16 bits.

struct Input {
  CUtensorMap map;  // In boxes of one block's share of a tile.
  // For the last box, if it has fewer rows: TMA takes several times longer to zero a row than to load one.
  CUtensorMap edge_map;
  Operand operand;
  int rows, box_rows;
  bool has_edge, read_once;
  int first_column;  // The column of x that its own first meets. It is zero before that.
};

enum InputIndex { kX, kW, kV, kInputCount };

struct Inputs {
  Input each[kInputCount];
  int k_tiles;
};

// With one weight that is not stored by K, kW and kV both describe it, in boxes of half a tile.
Inputs make_inputs(const Problem& problem, const Plan& plan);

// With no K tiles if the problem has no low-rank term.
Inputs make_low_rank_inputs(const Problem& problem, const Plan& plan);

// A grouped pass's weights arrive in two boxes: the gate's and the value's, or two parts of one weight.
struct WeightBoxes {
  CUtensorMap maps[2];  // Their third coordinate is the expert.
  int rows;             // Of the weight, in each box.
  int scale, second;    // For a tile at column c of y, the boxes start at scale c, and `second` rows later.
  int parts;            // Of K. A down pass with a v has two, and each takes both boxes from its own map.
};

WeightBoxes make_weight_boxes(const Problem& problem, const Plan& plan);

// For the rows of x in a grouped pass, or of the second x. Those of a down pass have kSpareRows more, so that
// no box needs zeros.
CUtensorMap make_token_map(const Problem& problem, int box_rows, int part = 0);

// For runs of rows that end anywhere. With `count` rows from `first` on, the box at (column, kTileK -
// count, first + count) has those, and then zeros.
CUtensorMap make_ragged_map(const Operand& matrix, int64_t rows, int64_t columns);

// For a matrix with aligned rows and the shape of y. Swizzled if a box's row is 32, 64 or 128 bytes long.
CUtensorMap make_box_map(const Operand& matrix, const Output& output, int box_rows, int box_columns);

}  // namespace cutlass_glu::detail::sm90
