// The tiles of the weights' gradients. Every expert has the same ones, and they differ in their length of K.
#pragma once

#include "kernels/sm90/expert_tiles.cuh"
#include "kernels/sm90/unit_copy.cuh"
#include "kernels/tile_order.cuh"

namespace cutlass_glu::detail::sm90 {

constexpr int kBoxSide = kTileK;

// Some columns of x or of w.
struct Span {
  int first, count;
};

struct alignas(16) RaggedTile {
  int first_row, rows;  // The expert's, over which it sums.
  Span of_x, of_w;      // Empty once there are no more tiles.
  int expert, part;

  CUTLASS_DEVICE bool exists() const { return of_x.count > 0; }
};

class RaggedTiles {
 public:
  RaggedTiles(const Problem& problem, const Plan& plan)
      : order_(plan),
        per_part_(plan.tile_rows * plan.tile_columns),
        x_columns_(problem.extents.k),
        w_columns_(problem.extents.n),
        tile_n_(plan.tile_n),
        part_bits_(problem.groups.second_x != nullptr),
        experts_(problem.extents.experts),
        boxes_each_(ceil_div(x_columns_, kBoxSide) / plan.tile_rows),
        spare_boxes_(ceil_div(x_columns_, kBoxSide) % plan.tile_rows) {}

  CUTLASS_DEVICE RaggedTile locate(int index, const int* starts) const {
    int result, within;
    per_part_(result, within, index);
    const int expert = result >> part_bits_;
    if (expert >= experts_) return {};
    const TileIndex place = order_[within];
    const int of_x = first_of_x(place.m), of_w = place.n * tile_n_;
    return {starts[expert],
            starts[expert + 1] - starts[expert],
            {of_x, min(first_of_x(place.m + 1), x_columns_) - of_x},
            {of_w, min(tile_n_, w_columns_ - of_w)},
            expert,
            result & part_bits_};
  }

 private:
  // The columns of x are split evenly, in whole boxes.
  CUTLASS_DEVICE int first_of_x(int tile) const {
    return kBoxSide * (boxes_each_ * tile + min(tile, spare_boxes_));
  }

  TileOrder order_;
  cutlass::FastDivmod per_part_;
  int x_columns_, w_columns_, tile_n_, part_bits_, experts_, boxes_each_, spare_boxes_;
};

// It is deep, since a tile may be a single stage long.
template <class Item>
struct Ring {
  static constexpr unsigned kSlots = 4;
  Item items[kSlots];
  OrderingBarrier ready[kSlots], released[kSlots];

  CUTLASS_DEVICE void init(int writers, int readers) {
    for (unsigned slot = 0; slot < kSlots; ++slot) ready[slot].init(writers), released[slot].init(readers);
  }

  // `write` is given the item, and the barrier on which to arrive.
  template <class Write>
  CUTLASS_DEVICE void put(unsigned turn, Write write) {
    released[turn % kSlots].wait(turn / kSlots % 2 ^ 1);
    write(items[turn % kSlots], ready[turn % kSlots]);
  }

  CUTLASS_DEVICE const Item& peek(unsigned turn) const {
    ready[turn % kSlots].wait(turn / kSlots % 2);
    return items[turn % kSlots];
  }

  CUTLASS_DEVICE void release(unsigned turn) { released[turn % kSlots].arrive(); }

  CUTLASS_DEVICE Item take(unsigned turn) {
    const Item item = peek(turn);
    release(turn);
    return item;
  }
};

// The tokens of some of a tile's rows. Past its last, that is repeated.
struct alignas(16) TokenBatch {
  static constexpr int kRows = 4 * kTileK;
  int tokens[kRows];
};

struct RaggedSchedule {
  int starts[kMaxExperts + 1];
  Ring<RaggedTile> tiles;
  Ring<TokenBatch> batches;  // Even if nothing is gathered, since they keep the claims close to the loads.

  // By one warp. `token_of_row` may be null.
  CUTLASS_DEVICE void run(const RaggedTiles& all, const int* token_of_row, int* counter) {
    const int lane = threadIdx.x % 32;
    for (unsigned turn = 0, batch = 0;; ++turn) {
      const RaggedTile tile = all.locate(claim_index(turn, counter), starts);
      tiles.put(turn, [&](RaggedTile& item, OrderingBarrier& ready) {
        if (lane == 0) item = tile;
        ready.arrive();
      });
      if (!tile.exists()) return finish_copies();
      for (int row = tile.first_row, end = row + tile.rows; row < end; row += TokenBatch::kRows) {
        batches.put(batch++, [&](TokenBatch& item, OrderingBarrier& ready) {
          CUTE_NO_UNROLL
          for (int i = lane; token_of_row && i < min(end - row + kTokenStep, TokenBatch::kRows); i += 32) {
            copy_word(item.tokens + i, token_of_row + min(row + i, end - 1));
          }
          cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&ready));
        });
      }
    }
  }
};

}  // namespace cutlass_glu::detail::sm90
