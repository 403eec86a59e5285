// Stores a warp's results with stmatrix and TMA. That takes a third of the shared-memory cycles of ordinary
// stores, and at small K those cycles are taken from wgmma.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/swizzle.hpp>

#include "kernels/box.cuh"
#include "kernels/sm90/stores.cuh"
#include "kernels/sm90/tensor_map.h"

namespace cutlass_glu::detail::sm90 {

// Of the warp's blocks of 16 rows, kBuffers can be on their way at once.
template <class Epilogue, int kBuffers>
struct TileStore {
  static constexpr int kGroups = Epilogue::kGroups;  // Of 16 bytes.
  // Boxes as wide as a swizzle are free of bank conflicts, and so are rows of an odd number of groups.
  static constexpr int kSwizzleBits = kGroups % 8 == 0 ? 3 : kGroups % 4 == 0 ? 2 : kGroups % 2 == 0 ? 1 : 0;
  static constexpr int kBoxGroups = kSwizzleBits ? 1 << kSwizzleBits : kGroups;

  struct Storage {
    // A swizzle's pattern repeats every eight rows, and must start there.
    alignas(128 << kSwizzleBits) cute::uint128_t boxes[kBuffers][kGroups / kBoxGroups][16 * kBoxGroups];
  };

  static bool can_store(const Output& output) {
    return has_aligned_rows({output.y, output.stride}) && output.n % kRowAlignment == 0 &&
           std::max(output.m, output.n) <= kMaxBoxedExtent;
  }

  static CUtensorMap make_map(const Output& output) {
    return make_box_map({output.y, output.stride}, output, 16, 8 * kBoxGroups);
  }

  // Stores the blocks that start within `rows` rows. TMA drops whatever lies outside y.
  CUTLASS_DEVICE static void store(const CUtensorMap& map, Storage& storage,
                                   const typename Epilogue::Results& results, int first_row, int first_column,
                                   int rows) {
    const int lane = read_lane();
    CUTE_UNROLL
    for (int block = 0; block < Epilogue::kBlocks; ++block) {
      if (block >= kBuffers) drain_stores();
      auto& boxes = storage.boxes[block % kBuffers];
      CUTE_UNROLL
      for (int group = 0; group < kGroups; group += 2) {
        const auto pair = [&](int i) { return results.pairs[2 * block + i % 2][group + i / 2]; };
        const int unit = lane % 16 * kBoxGroups + group % kBoxGroups + lane / 16;
        auto& target = boxes[group / kBoxGroups][cute::Swizzle<kSwizzleBits, 0, 3>::apply(unit)];
        if (group + 1 < kGroups) {
          cute::SM90_U32x4_STSM_N::copy(pair(0), pair(1), pair(2), pair(3), target);
        } else {
          cute::SM90_U32x2_STSM_N::copy(pair(0), pair(1), target);
        }
      }
      cute::tma_store_fence();
      __syncwarp();
      if (block * Epilogue::kBlockPitch < rows && cute::elect_one_sync()) {
        CUTE_UNROLL
        for (int box = 0; box < kGroups / kBoxGroups; ++box) {
          cute::SM90_TMA_STORE_2D::copy(&map, boxes[box], first_column + 8 * kBoxGroups * box,
                                        first_row + block * Epilogue::kBlockPitch);
        }
        cute::tma_store_arrive();
      }
    }
  }
};

}  // namespace cutlass_glu::detail::sm90
