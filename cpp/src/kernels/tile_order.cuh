#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/fast_math.h>

#include <algorithm>

#include "plan.h"

namespace cutlass_glu::detail {

struct TileIndex {
  int m, n;
};

// Numbers the tiles of y (whole clusters' worth, where there are clusters) for reuse in L2. A group of tile
// rows sweeps all of the weights before the next group starts, and that one sweeps them backwards, to
// begin with those that are still cached.
class TileOrder {
 public:
  explicit TileOrder(const Plan& plan) {
    const int rows = plan.tile_rows;
    columns_ = plan.tile_columns;
    count_ = rows * columns_;
    const int height = plan.group_m;
    full_groups_ = rows / height;
    group_tiles_ = cutlass::FastDivmod(height * columns_);
    height_ = cutlass::FastDivmod(height);
    last_height_ = cutlass::FastDivmod(std::max(rows % height, 1));
  }

  CUTLASS_DEVICE int group_height() const { return height_.divisor; }
  CUTLASS_DEVICE int count() const { return count_; }

  CUTLASS_DEVICE TileIndex operator[](int tile) const {
    int group, within, column, row;
    group_tiles_(group, within, tile);
    (group < full_groups_ ? height_ : last_height_)(column, row, within);
    return {group * height_.divisor + row, group % 2 ? columns_ - 1 - column : column};
  }

 private:
  int count_, columns_, full_groups_;
  cutlass::FastDivmod group_tiles_, height_, last_height_;
};

}  // namespace cutlass_glu::detail
