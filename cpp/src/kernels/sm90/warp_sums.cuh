// Steps of an epilogue that change a warp's sums in place.
#pragma once

#include "kernels/epilogue.cuh"

namespace cutlass_glu::detail::sm90 {

// Laid out as for WarpStore, in blocks that are 64 rows apart. Box 0 is the gate's, and box 1 the value's.
template <int kBlocks, int kColumns>
struct WarpSums {
  static constexpr int kHalves = 2 * kBlocks, kGroups = kColumns / 8;

  // Past the thread's first row.
  CUTLASS_DEVICE static constexpr int row_of(int half) { return half / 2 * 64 + half % 2 * 8; }

  // Of the first of the thread's two neighbours.
  CUTLASS_DEVICE static constexpr int index_of(int half, int group, int box = 0) {
    return (half / 2 * 2 + box) * 4 * kGroups + 4 * group + half % 2 * 2;
  }

  // Calls `change` with each sum, its column's number for its box, and its half. The numbers are in shared
  // memory, which is free again afterwards.
  template <class Sums, class Change>
  CUTLASS_DEVICE static void by_column(Sums& sums, const float2* columns, Change change) {
    const int lane = read_lane();
    CUTE_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      const float4 own = reinterpret_cast<const float4*>(columns)[4 * group + lane % 4];
      CUTE_UNROLL
      for (int half = 0; half < kHalves; ++half) {
        const int gate = index_of(half, group), value = index_of(half, group, 1);
        change(sums[gate], own.x, half), change(sums[value], own.y, half);
        change(sums[gate + 1], own.z, half), change(sums[value + 1], own.w, half);
      }
    }
    __syncwarp();
  }

  template <class Sums>
  CUTLASS_DEVICE static void add(Sums& sums, const float2* biases) {
    by_column(sums, biases, [](float& sum, float bias, int) { sum += bias; });
  }

  // y takes the place of the gate.
  template <class Gates, class Math, class Sums>
  CUTLASS_DEVICE static void apply_gate(Sums& sums, const Output& output) {
    Gates::select(output.gate, output.limits, [&](auto gate) {
      CUTE_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        CUTE_UNROLL
        for (int i = block * kColumns; i < block * kColumns + kColumns / 2; ++i) {
          sums[i] = gate.template visit<Math>(sums[i], sums[i + kColumns / 2], kNoBias, kNoBias);
        }
      }
    });
  }
};

}  // namespace cutlass_glu::detail::sm90
