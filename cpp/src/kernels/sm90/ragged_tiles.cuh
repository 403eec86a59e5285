// The tiles of the weights' gradients. Every expert has the same ones, and they differ in their length of K.
#pragma once

#include "kernels/sm90/expert_tiles.cuh"
#include "kernels/sm90/pipeline.cuh"
#include "kernels/tile_order.cuh"

namespace cutlass_glu::detail::sm90 {

constexpr int kBoxSide = kTileK;

struct alignas(16) RaggedTile {
  int first_row, rows;  // The expert's, over which it sums.
  int origin[2];        // In the result: the row, which is a column of x, and the column, which is one of w.
  int extent[2];        // The first is 0 once there are no more tiles.
  int expert, part;

  CUTLASS_DEVICE bool exists() const { return extent[0] > 0; }
  CUTLASS_DEVICE int k_tiles() const { return ceil_div<unsigned>(rows, kTileK); }
};

class RaggedTiles {
 public:
  RaggedTiles(const Problem& problem, const Plan& plan, int parts)
      : order_(plan),
        per_part_(plan.tile_rows * plan.tile_columns),
        rows_(problem.extents.k),
        columns_(problem.extents.n),
        tile_n_(plan.tile_n),
        part_bits_(parts - 1),
        experts_(problem.extents.experts),
        boxes_each_(ceil_div(rows_, kBoxSide) / plan.tile_rows),
        spare_boxes_(ceil_div(rows_, kBoxSide) % plan.tile_rows) {}

  CUTLASS_DEVICE RaggedTile operator()(int index, const int* starts) const {
    int result, within;
    per_part_(result, within, index);
    const int expert = result >> part_bits_;
    if (expert >= experts_) return {};
    const TileIndex place = order_[within];
    const int row = first_row(place.m), column = place.n * tile_n_;
    return {starts[expert], starts[expert + 1] - starts[expert],
            {row, column},  {min(first_row(place.m + 1), rows_) - row, min(tile_n_, columns_ - column)},
            expert,         result & part_bits_};
  }

 private:
  // The result's rows are split evenly, in whole boxes.
  CUTLASS_DEVICE int first_row(int tile) const {
    return kBoxSide * (boxes_each_ * tile + min(tile, spare_boxes_));
  }

  TileOrder order_;
  cutlass::FastDivmod per_part_;
  int rows_, columns_, tile_n_, part_bits_, experts_, boxes_each_, spare_boxes_;
};

// Every thread of the block takes every tile. It is deep, since a tile may be a single stage long.
struct RaggedQueue {
  static constexpr int kSlots = 4;
  RaggedTile tiles[kSlots];
  OrderingBarrier ready[kSlots], released[kSlots];

  CUTLASS_DEVICE void init(int readers) {
    for (int slot = 0; slot < kSlots; ++slot) ready[slot].init(1), released[slot].init(readers);
  }

  CUTLASS_DEVICE void put(unsigned turn, const RaggedTile& tile) {
    released[turn % kSlots].wait(turn / kSlots % 2 ^ 1);
    tiles[turn % kSlots] = tile;
    ready[turn % kSlots].arrive();
  }

  CUTLASS_DEVICE const RaggedTile& peek(unsigned turn) const {
    ready[turn % kSlots].wait(turn / kSlots % 2);
    return tiles[turn % kSlots];
  }

  CUTLASS_DEVICE RaggedTile take(unsigned turn) {
    const RaggedTile tile = peek(turn);
    released[turn % kSlots].arrive();
    return tile;
  }
};

}  // namespace cutlass_glu::detail::sm90
