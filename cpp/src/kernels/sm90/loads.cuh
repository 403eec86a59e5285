// From global memory to a stage.
#pragma once

#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/sm90/tensor_map.h"

namespace cutlass_glu::detail::sm90 {

// With programmatic dependent launch a kernel starts while the one before it still runs, and must touch no
// global memory until this returns. Prefetching to L2 is safe earlier: L2 is coherent, and no value is read.
CUTLASS_DEVICE void wait_for_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
}

CUTLASS_DEVICE void prefetch_descriptors(const Inputs& inputs) {
  const auto prefetch = [](const Input& input) {
    cute::prefetch_tma_descriptor(&input.map);
    if (input.has_edge) cute::prefetch_tma_descriptor(&input.edge_map);
  };
  prefetch(inputs.x);
  prefetch(inputs.w);
  prefetch(inputs.v);
}

// Brings one row of a K tile into L2. TMA's own prefetch would delay the loads that queue behind it.
CUTLASS_DEVICE void prefetch_row(const Input& input, unsigned row, int k_tile) {
  if (row >= input.rows) return;
  const int64_t offset = (row * input.operand.stride + k_tile * kTileK) * kElementBytes;
  asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(input.operand.data) + offset));
}

// How many of `count` rows from `first` on exist.
CUTLASS_DEVICE int rows_inside(const Input& input, unsigned first, int count) {
  return first < input.rows ? min(input.rows - int(first), count) : 0;
}

// What arrives in each stage of a tile.
CUTLASS_DEVICE int stage_bytes(const Inputs& inputs, unsigned row, int tile_m, unsigned column) {
  const int rows = rows_inside(inputs.x, row, tile_m) + 2 * rows_inside(inputs.w, column, inputs.w.box_rows);
  return rows * kTileK * kElementBytes;
}

// Some rows of an input, to be loaded one K tile at a time. Rows past the input's edge are left as they were.
class Box {
 public:
  // With `to_pair`, each load goes to both blocks of the cluster.
  CUTLASS_DEVICE Box(const Input& input, unsigned row, bool to_pair = false) : row_(row), to_pair_(to_pair) {
    const int rows = rows_inside(input, row, input.box_rows);
    map_ = rows == input.box_rows ? &input.map : &input.edge_map;
    empty_ = rows == 0;
    read_once_ = input.read_once;
  }

  CUTLASS_DEVICE void load(int k_tile, void* destination, uint64_t* barrier) const {
    // What is read once should not push the model's activations out of L2.
    using Hint = cute::TMA::CacheHintSm90;
    const auto hint = static_cast<uint64_t>(read_once_ ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
    if (empty_) return;
    if (to_pair_) {
      cute::SM90_TMA_LOAD_MULTICAST_2D::copy(map_, barrier, 0b11, hint, destination, k_tile * kTileK, row_);
    } else {
      cute::SM90_TMA_LOAD_2D::copy(map_, barrier, hint, destination, k_tile * kTileK, row_);
    }
  }

 private:
  const CUtensorMap* map_;
  int row_;
  bool to_pair_, empty_, read_once_;
};

}  // namespace cutlass_glu::detail::sm90
