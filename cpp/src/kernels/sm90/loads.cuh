// From global memory to a stage.
#pragma once

#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/sm90/early_start.cuh"
#include "kernels/sm90/tensor_map.h"

namespace cutlass_glu::detail::sm90 {

CUTLASS_DEVICE void prefetch_descriptors(const Input& input) {
  cute::prefetch_tma_descriptor(&input.map);
  if (input.has_edge) cute::prefetch_tma_descriptor(&input.edge_map);
}

// Brings one row of a K tile into L2. TMA's own prefetch would delay the loads that queue behind it.
template <class Stages>
CUTLASS_DEVICE void prefetch_row(const Input& input, unsigned row, int k_tile) {
  if (row >= input.rows) return;
  const int64_t offset = (row * input.operand.stride + k_tile * Stages::kDepth) * Stages::kBytes;
  asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(input.operand.data) + offset));
}

// How many of `count` rows from `first` on exist.
CUTLASS_DEVICE int rows_inside(const Input& input, unsigned first, int count) {
  return first < input.rows ? min(input.rows - int(first), count) : 0;
}

// A block's part in loading one input's rows of a tile.
struct Share {
  int tile_rows;         // All of which arrive in this block.
  int offset = 0;        // Of the box that this block loads, within the tile.
  bool to_pair = false;  // Whether the box goes to both blocks of the cluster.
  bool loads = true;     // Or leaves that to the other block.
};

// One thread that feeds one input into the stages. Each input has its own, in its own warp: a load takes a
// thread over 100 cycles to issue, and three in turn would hold up all but the largest tiles.
template <class Stages>
class Producer {
 public:
  CUTLASS_DEVICE Producer(int index, Share share, Stages& stages, typename Stages::Barriers& barriers)
      : share_(share),
        barriers_(barriers),
        target_(reinterpret_cast<char*>(index == kX ? stages.x[0][share.offset]
                                                    : stages.weights[0][index - kW][0])),
        stage_bytes_(index == kX ? sizeof stages.x[0] : sizeof stages.weights[0]) {}

  // Fills `count` stages, from K tile `k_tile` on in steps of `k_step`. Rows past the input's edge are left
  // as they were.
  CUTLASS_DEVICE void feed(const Input& input, unsigned tile_row, int k_tile, int k_step, int count,
                           int first_column = 0) {
    const int bytes = rows_inside(input, tile_row, share_.tile_rows) * kRowBytes;
    const int row = tile_row + share_.offset;
    const int rows = share_.loads ? rows_inside(input, row, input.box_rows) : 0;
    const CUtensorMap* map = rows == input.box_rows ? &input.map : &input.edge_map;
    // What is read once should not push the model's activations out of L2.
    using Hint = cute::TMA::CacheHintSm90;
    const auto hint = static_cast<uint64_t>(input.read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);

    CUTE_NO_UNROLL
    for (; count > 0; --count, k_tile += k_step, ++state_) {
      uint64_t* full = barriers_.acquire(state_, bytes);
      char* target = target_ + state_.index() * stage_bytes_;
      if (rows == 0) continue;
      const int column = k_tile * Stages::kDepth - first_column;
      if (share_.to_pair) {
        cute::SM90_TMA_LOAD_MULTICAST_2D::copy(map, full, 0b11, hint, target, column, row);
      } else {
        cute::SM90_TMA_LOAD_2D::copy(map, full, hint, target, column, row);
      }
    }
  }

  // The same for a weight that is stored as [k, n], in the square boxes that start inside it.
  CUTLASS_DEVICE void feed_by_k(const Input& input, unsigned column, int k_tile, int k_step, int count) {
    constexpr int kBoxBytes = kTileK * kTileK * kElementBytes;
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    const int boxes = ceil_div(rows_inside(input, column, share_.tile_rows), kTileK);
    CUTE_NO_UNROLL
    for (; count > 0; --count, k_tile += k_step, ++state_) {
      uint64_t* full = barriers_.acquire(state_, boxes * kBoxBytes);
      char* target = target_ + state_.index() * stage_bytes_;
      CUTE_NO_UNROLL
      for (int box = 0; box < boxes; ++box) {
        cute::SM90_TMA_LOAD_2D::copy(&input.map, full, kHint, target + box * kBoxBytes, column + box * kTileK,
                                     k_tile * kTileK);
      }
    }
  }

  CUTLASS_DEVICE void set_tile_rows(int rows) { share_.tile_rows = rows; }

  // Returns once every stage has been released.
  CUTLASS_DEVICE void drain() {
    for (int stage = 0; stage < Stages::State::Stages; ++stage, ++state_) {
      barriers_.empty[state_.index()].wait(state_.phase());
    }
  }

 private:
  Share share_;
  typename Stages::Barriers& barriers_;
  char* const target_;
  const int stage_bytes_;
  typename Stages::State state_{0, 1, 0};  // Every stage starts free, so the first lap must not wait.
};

}  // namespace cutlass_glu::detail::sm90
