// What a warp of a cooperative kernel does with its 16 rows of a tile: rows' scales, biases, the gate if
// there is one, and the stores, in 16 bits or in float8.
#pragma once

#include <cutlass/arch/barrier.h>

#include "kernels/sm90/e4m3.cuh"
#include "kernels/sm90/row_scales.cuh"
#include "kernels/sm90/tile_store.cuh"

namespace cutlass_glu::detail::sm90 {

// If it kHasBoxes, it has the shared memory to store by TMA.
template <class Element, class Gates, int kColumns, bool kIsGated, bool kHasBoxes = false>
class CooperativeFinisher {
  using Sums = WarpSums<1, kColumns>;
  using Store = WarpStore<Element, 1, 64, kColumns>;
  static constexpr bool kMayRound = kIsGated && kColumns == kBlockSide;

 public:
  using Boxes = TileStore<Store, 1>;

  union Storage {
    cute::conditional_t<kHasBoxes, typename Boxes::Storage, char> boxes;
    typename Store::Storage store;
    alignas(16) uint16_t rounded[kMayRound ? 16 : 1][kBlockSide / 2 + 8];  // Padded against bank conflicts.
  };

  CUTLASS_DEVICE static BoxPlaces places_of(const Output& output, int expert, unsigned column) {
    return {expert, column, kIsGated ? 0 : kColumns, output.n};
  }

  // Before the mainloop, so that the scales arrive meanwhile. `warp` counts those of both warpgroups.
  CUTLASS_DEVICE CooperativeFinisher(const Output& output, const Float8& float8, Storage (&storages)[8],
                                     int warp, int expert, unsigned column)
      : output_(output),
        float8_(float8),
        storage_(storages[warp]),
        warp_(warp),
        column_(column),
        scales_(float8, places_of(output, expert, column)) {}

  // Of the warp's rows from `first_row` on, only `rows` may be stored. The expert's biases start at
  // `first_bias`. If the two warpgroups `take_turns`, the first has the special-function units to itself, and
  // is back at its products while the second finishes. Both must then have rows, and neither be able to get a
  // whole tile ahead.
  CUTLASS_DEVICE void finish(float (&sums)[kColumns], int64_t first_row, int rows, bool take_turns,
                             int64_t first_bias, const CUtensorMap* y_map = nullptr) const {
    using cutlass::arch::NamedBarrier;
    const bool is_first = warp_ < 4;
    const uint32_t pair_of_warps = warp_ % 4;
    if (take_turns && !is_first) NamedBarrier::sync(64, pair_of_warps);
    if (rows <= 0) return;
    if (kHasBoxes) drain_stores();
    if (!has_blocks(float8_))
      scales_.template apply<Sums>(sums, storage_.store.columns, [](int) { return 1.0f; });
    if (has_bias(output_)) add_biases(sums, first_bias);
    if constexpr (kIsGated) Sums::template apply_gate<Gates, FastMath>(sums, output_);
    if (take_turns && is_first) NamedBarrier::arrive(64, pair_of_warps);
    if constexpr (kMayRound) {
      if (float8_.y.data) return store_rounded(sums, first_row, rows);
    }
    CUTE_UNROLL
    for (int box = 0; box < (kIsGated ? 1 : 2); ++box) {
      typename Store::Results results;
      CUTE_UNROLL
      for (int i = 0; i < 2 * Sums::kGroups; ++i) {
        const int index = Sums::index_of(i % 2, i / 2, box);
        cutlass::Array<float, 2> pair;
        pair[0] = sums[index], pair[1] = sums[index + 1];
        results.pairs[i % 2][i / 2] = round_pair<Element>(pair);
      }
      if constexpr (kHasBoxes) {
        if (y_map) {
          if (box > 0) drain_stores();
          Boxes::store(*y_map, storage_.boxes, results, first_row, column_ + box * kColumns, rows);
          __syncwarp();  // Or the compiler takes the warp to have diverged, which slows the next mainloop.
          continue;
        }
      }
      Store::store(results, storage_.store, output_, first_row, int64_t{column_} + box * kColumns, rows,
                   kColumns);
    }
  }

 private:
  // They are rare beside float8, so they take no registers during the mainloop.
  CUTLASS_DEVICE void add_biases(float (&sums)[kColumns], int64_t first_bias) const {
    const auto at = [&](const void* bias, int64_t offset) {
      const Element* own = bias ? static_cast<const Element*>(bias) + first_bias : nullptr;
      return float(load_bias<Element>(own, output_, column_ + offset));
    };
    const int lane = read_lane();
    CUTE_UNROLL
    for (int first = 0; first < kColumns; first += 32) {
      const int i = first + lane;
      storage_.store.columns[i] = {at(output_.b, i),
                                   kIsGated ? at(output_.c, i) : at(output_.b, kColumns + i)};
    }
    __syncwarp();
    Sums::add(sums, storage_.store.columns);
  }

  // The tile is one group of the next GEMM's x, and each of its rows lies in four neighbouring lanes.
  CUTLASS_DEVICE void store_rounded(float (&sums)[kColumns], int64_t first_row, int rows) const {
    const Rounded& y = float8_.y;
    const int lane = read_lane();
    if (column_ + kColumns > output_.n) {  // Columns past the edge must not set the scale.
      const int left = output_.n - int(column_) - lane % 4 * 2;
      CUTE_UNROLL
      for (int i = 0; i < kColumns / 2; ++i) sums[i] = i / 4 * 8 + i % 2 < left ? sums[i] : 0;
    }
    float* const scales = y.scales + int64_t{column_ / kBlockSide} * y.rows + first_row;
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto at = [&](int group, int i) { return sums[Sums::index_of(half, group) + i]; };
      float largest = 0;
      CUTE_UNROLL
      for (int i = 0; i < 2 * Sums::kGroups; ++i) largest = fmaxf(largest, fabsf(at(i / 2, i % 2)));
      for (int step = 1; step < 4; step *= 2) largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, step));
      const E4m3Unit unit(largest);
      const int row = 8 * half + lane / 4;
      cutlass::arch::global_store<float, 4>(unit.scale, scales + row, lane % 4 == 0 && row < rows);
      CUTE_UNROLL
      for (int group = 0; group < Sums::kGroups; ++group)
        storage_.rounded[row][4 * group + lane % 4] = unit.round(at(group, 0), at(group, 1));
    }
    __syncwarp();
    char* const corner = static_cast<char*>(y.data) + first_row * y.stride + column_ + lane % 8 * 16;
    CUTE_UNROLL
    for (int first = 0; first < 16; first += 4) {
      const int row = first + lane / 8;
      const uint4 unit = reinterpret_cast<const uint4*>(storage_.rounded[row])[lane % 8];
      cutlass::arch::global_store<uint4, 16>(unit, corner + row * y.stride, row < rows);
    }
    __syncwarp();
  }

  const Output& output_;
  const Float8& float8_;
  Storage& storage_;
  const int warp_;
  const unsigned column_;
  const RowScales<kColumns> scales_;
};

}  // namespace cutlass_glu::detail::sm90
