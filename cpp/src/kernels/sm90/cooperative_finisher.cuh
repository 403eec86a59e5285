// What a warp of a cooperative kernel does with its 16 rows of a tile: rows' scales, biases, the gate if
// there is one, and the stores, in 16 bits or in float8.
#pragma once

#include "kernels/sm90/e4m3.cuh"
#include "kernels/sm90/row_scales.cuh"
#include "kernels/sm90/scaled_mainloop.cuh"

namespace cutlass_glu::detail::sm90 {

// Where a tile lies.
struct TilePlace {
  int expert;
  unsigned row, column;
  int rows;            // That may be stored.
  int64_t first_bias;  // The expert's.
};

template <class Element, class Gates, int kSpans, bool kIsGated>
class CooperativeFinisher {
  using Layout = WarpSums<1, kSpan>;
  using Store = WarpStore<Element, 1, 64, kSpan>;
  using Sums = float[kSpans][kSpan];
  static constexpr bool kMayRound = kIsGated && kSpans * kSpan == kBlockSide;
  static constexpr int kSecond = kIsGated ? 0 : kSpans * kSpan;

  union WarpStorage {
    typename Store::Storage store;
    alignas(16) uint16_t rounded[kMayRound ? 16 : 1][kBlockSide / 2 + 8];  // Padded against bank conflicts.
  };

 public:
  struct Storage {
    WarpStorage warps[2][4];
    float2 largest[2][4][8];
  };

  CUTLASS_DEVICE static BoxPlaces places_of(const Output& output, int expert, unsigned column) {
    return {expert, column, kSecond, output.n};
  }

  // Before the mainloop, so that the scales arrive meanwhile. `warp` counts within the warpgroup.
  CUTLASS_DEVICE CooperativeFinisher(const Output& output, const Float8& float8, Storage& storage,
                                     const TilePlace& tile, TileShare<kSpans> share, int warp)
      : output_(output),
        float8_(float8),
        storage_(storage),
        share_(share),
        warp_(warp),
        row_(tile.row + share.first_row() + 16 * warp),
        column_(tile.column + kSpan * share.first_span()),
        rows_(tile.rows - share.first_row() - 16 * warp),
        first_bias_(tile.first_bias),
        first_scales_(float8, places_of(output, tile.expert, column_)),
        second_scales_(float8, places_of(output, tile.expert, column_ + (kSpans - 1) * kSpan)) {}

  // If the two warpgroups `take_turns`, the first has the special-function units to itself, and is back at
  // its products while the second finishes. It must then be unable to get a whole tile ahead.
  CUTLASS_DEVICE void finish(Sums& sums, int take_turns) const {
    using cutlass::arch::NamedBarrier;
    const bool is_in_turn = take_turns && !share_.is_narrow;
    if (is_in_turn && share_.consumer == 1) NamedBarrier::sync(64, uint32_t(warp_));
    if (rows_ <= 0) return;
    for_each_span([&](int span) {
      if (!has_blocks(float8_)) {
        (span == 0 ? first_scales_ : second_scales_)
            .template apply<Layout>(sums[span], own().store.columns, [](int) { return 1.0f; });
      }
      if (has_bias(output_)) add_biases(sums[span], column_of(span));
      if constexpr (kIsGated) Layout::template apply_gate<Gates, FastMath>(sums[span], output_);
    });
    if (is_in_turn && share_.consumer == 0 && take_turns == 1) NamedBarrier::arrive(64, uint32_t(warp_));
    if (kMayRound && float8_.y.data) {
      if constexpr (kMayRound) store_rounded(sums);
    } else {
      for_each_span([&](int span) { store(sums[span], column_of(span)); });
    }
    if (is_in_turn && share_.consumer == 0 && take_turns == 2) NamedBarrier::arrive(64, uint32_t(warp_));
  }

 private:
  CUTLASS_DEVICE WarpStorage& own() const { return storage_.warps[share_.consumer][warp_]; }
  CUTLASS_DEVICE int64_t column_of(int span) const { return int64_t{column_} + span * kSpan; }

  template <class Body>
  CUTLASS_DEVICE void for_each_span(Body body) const {
    body(0);
    if constexpr (kSpans == 2) {
      if (!share_.splits()) body(1);
    }
  }

  // They are rare beside float8, so they take no registers during the mainloop.
  CUTLASS_DEVICE void add_biases(float (&sums)[kSpan], int64_t column) const {
    const auto at = [&](const void* bias, int offset) {
      const Element* biases = bias ? static_cast<const Element*>(bias) + first_bias_ : nullptr;
      return float(load_bias<Element>(biases, output_, column + offset));
    };
    const int lane = read_lane();
    CUTE_UNROLL
    for (int first = 0; first < kSpan; first += 32) {
      const int i = first + lane;
      own().store.columns[i] = {at(output_.b, i), at(kIsGated ? output_.c : output_.b, kSecond + i)};
    }
    __syncwarp();
    Layout::add(sums, own().store.columns);
  }

  CUTLASS_DEVICE void store(const float (&sums)[kSpan], int64_t column) const {
    CUTE_UNROLL
    for (int box = 0; box < (kIsGated ? 1 : 2); ++box) {
      typename Store::Results results;
      CUTE_UNROLL
      for (int i = 0; i < 2 * Layout::kGroups; ++i) {
        const int index = Layout::index_of(i % 2, i / 2, box);
        cutlass::Array<float, 2> pair;
        pair[0] = sums[index], pair[1] = sums[index + 1];
        results.pairs[i % 2][i / 2] = round_pair<Element>(pair);
      }
      Store::store(results, own().store, output_, row_, column + box * kSecond, rows_, kSpan);
    }
  }

  // In each half of the rows. A row lies in four neighbouring lanes, and if the tile is split, in two warps.
  CUTLASS_DEVICE float2 largest_of(Sums& sums) const {
    using cutlass::arch::NamedBarrier;
    const int lane = read_lane();
    float largest[2] = {};
    for_each_span([&](int span) {
      if (column_of(span + 1) > output_.n) {  // Columns past the edge must not set the scale.
        const int left = output_.n - column_of(span) - lane % 4 * 2;
        CUTE_UNROLL
        for (int i = 0; i < kSpan / 2; ++i) sums[span][i] = i / 4 * 8 + i % 2 < left ? sums[span][i] : 0;
      }
      CUTE_UNROLL
      for (int i = 0; i < kSpan / 2; ++i)
        largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], fabsf(sums[span][i]));
    });
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i)
      largest[i % 2] = fmaxf(largest[i % 2], __shfl_xor_sync(~0u, largest[i % 2], 1 + i / 2));
    if (!share_.splits()) return {largest[0], largest[1]};

    const uint32_t barrier = 4 + warp_;
    if (lane % 4 == 0) storage_.largest[share_.consumer][warp_][lane / 4] = {largest[0], largest[1]};
    NamedBarrier::sync(64, barrier);
    const float2 other = storage_.largest[1 - share_.consumer][warp_][lane / 4];
    NamedBarrier::sync(64, barrier);
    return {fmaxf(largest[0], other.x), fmaxf(largest[1], other.y)};
  }

  // The tile is one group of the next GEMM's x.
  CUTLASS_DEVICE void store_rounded(Sums& sums) const {
    using cutlass::arch::global_store;
    const Rounded& y = float8_.y;
    const float2 largest = largest_of(sums);
    const E4m3Unit units[] = {E4m3Unit(largest.x), E4m3Unit(largest.y)};
    const int lane = read_lane();
    const int row = lane / 4 + 8 * (lane % 4);  // Of each four lanes, two store a scale.
    global_store<float, 4>(lane % 4 == 0 ? units[0].scale : units[1].scale,
                           y.scales + int64_t{column_ / kBlockSide} * y.rows + row_ + row,
                           row < min(rows_, 16) && share_.first_span() == 0);
    for_each_span([&](int span) {
      CUTE_UNROLL
      for (int i = 0; i < 2 * Layout::kGroups; ++i) {
        const int half = i % 2, group = i / 2, index = Layout::index_of(half, group);
        own().rounded[8 * half + lane / 4][span * kSpan / 2 + 4 * group + lane % 4] =
            units[half].round(sums[span][index], sums[span][index + 1]);
      }
    });
    __syncwarp();
    char* const corner = static_cast<char*>(y.data) + row_ * y.stride + column_ + lane % 8 * 16;
    const int rows = share_.splits() && lane % 8 * 16 >= kSpan ? 0 : rows_;
    CUTE_UNROLL
    for (int first = 0; first < 16; first += 4) {
      const int i = first + lane / 8;
      global_store<uint4, 16>(reinterpret_cast<const uint4*>(own().rounded[i])[lane % 8],
                              corner + i * y.stride, i < rows);
    }
    __syncwarp();
  }

  const Output& output_;
  const Float8& float8_;
  Storage& storage_;
  const TileShare<kSpans> share_;
  const int warp_;
  const unsigned row_, column_;
  const int rows_;
  const int64_t first_bias_;
  const RowScales<kSpan> first_scales_, second_scales_;
};

}  // namespace cutlass_glu::detail::sm90
