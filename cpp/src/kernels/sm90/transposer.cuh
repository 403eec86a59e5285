// With the tokens on wgmma's flexible side, accumulators hold their tile transposed. This turns them into
// rows, through shared memory.
//
// They are two halves, one for each box of 64 columns. Of a half, a thread has in turn for every eight rows:
// two neighbouring rows in its warp's column lane / 4, and the same two in the column 8 further on.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90.hpp>

#include "kernels/epilogue.cuh"
#include "kernels/sm90/pipeline.cuh"

namespace cutlass_glu::detail::sm90 {

// `compute(i)` gives the result of a half's accumulator i. This rounds those of one pair.
template <class Element, class Compute>
CUTLASS_DEVICE uint32_t rounded(int pair, Compute compute) {
  cutlass::Array<float, 2> exact;
  exact[0] = compute(2 * pair), exact[1] = compute(2 * pair + 1);
  return round_pair<Element>(exact);
}

// A half's results, in half the registers.
template <class Element, int kRows>
struct RoundedHalf {
  uint32_t pairs[kRows / 4];

  // Past the tile's rows too: a result that might be left unset would hold a register through the mainloop.
  template <class Compute>
  CUTLASS_DEVICE void fill(Compute compute) {
    CUTE_UNROLL
    for (int pair = 0; pair < kRows / 4; ++pair) pairs[pair] = rounded<Element>(pair, compute);
  }

  CUTLASS_DEVICE uint32_t operator()(int pair) const { return pairs[pair]; }
};

// The gate of the two halves. The biases are by half, and by the thread's two columns.
template <class Element, class Gates, int kRows, class Bias>
CUTLASS_DEVICE RoundedHalf<Element, kRows> gated(const float (&sums)[kRows], const Bias (&biases)[2][2],
                                                 const Output& output) {
  RoundedHalf<Element, kRows> y;
  Gates::select(output.gate, output.limits, [&](auto gate) {
    y.fill([&](int i) {
      return gate.template visit<FastMath>(sums[i], sums[kRows / 2 + i], float(biases[0][i / 2 % 2]),
                                           float(biases[1][i / 2 % 2]));
    });
  });
  return y;
}

// For one warpgroup. Afterwards a thread has one *unit* of eight columns in every 16th row.
template <class Element, int kRows>
class Transposer {
 public:
  static constexpr int kChunkRows = kRows < 64 ? kRows : 64;

  // Swizzled.
  struct Storage {
    cute::uint128_t units[kChunkRows][8];
  };

  // If it `interleaves`, a warp's two sets of columns are 32 apart.
  CUTLASS_DEVICE Transposer(Storage& storage, uint32_t barrier, bool interleaves = false)
      : storage_(storage), barrier_(barrier), interleaves_(interleaves) {}

  // The same, but the compiler cannot keep what it derived from this one in registers.
  CUTLASS_DEVICE Transposer renewed() const { return {storage_, barrier_, interleaves_}; }

  CUTLASS_DEVICE int lane() const { return lane_; }
  CUTLASS_DEVICE int own_row() const { return (32 * warp_ + lane_) / 8; }
  CUTLASS_DEVICE int own_unit() const { return lane_ % 8; }

  // Which unit one of this warp's two sets of columns is.
  CUTLASS_DEVICE int unit_of(int set) const { return interleaves_ ? warp_ + 4 * set : 2 * warp_ + set; }

  // Both before and after `put`.
  CUTLASS_DEVICE void sync() const { cutlass::arch::NamedBarrier::sync(kWarpgroupThreads, barrier_); }

  // The chunk from row `first` on. `pairs(i)` gives the half's rounded pair i.
  template <class Pairs>
  CUTLASS_DEVICE void put(const Pairs& pairs, int first) const {
    CUTE_UNROLL
    for (int row = 0; row < kChunkRows; row += 16) {
      const int i = (first + row) / 4;
      cute::SM90_U16x8_STSM_T::copy(
          pairs(i), pairs(i + 1), pairs(i + 2), pairs(i + 3),
          storage_.units[row + lane_ / 16 * 8 + lane_ % 8][unit_of(lane_ / 8 % 2) ^ lane_ % 8]);
    }
  }

  // `row` is a multiple of 16.
  CUTLASS_DEVICE const uint4& get(int row) const {
    return reinterpret_cast<const uint4&>(storage_.units[row + own_row()][own_unit() ^ own_row() % 8]);
  }

  // Up to so many rows and columns of a half, from a place in `target` on, at any alignment. Unless it
  // kTransposes, the half's columns become the rows.
  template <bool kTransposes = true, class Pairs>
  CUTLASS_DEVICE void store(const Pairs& pairs, const Target& target, int64_t first_row, int first_column,
                            int rows, int columns) const {
    Element* const corner = static_cast<Element*>(target.data) + (first_row + own_row()) * target.stride +
                            first_column + 8 * own_unit();
    const bool is_aligned = (reinterpret_cast<uintptr_t>(corner) | target.stride * kElementBytes) % 16 == 0;

    CUTE_UNROLL
    for (int first = 0; first < kRows; first += kChunkRows) {
      if (first > 0 && first >= (kTransposes ? rows : columns)) break;
      sync(), kTransposes ? put(pairs, first) : put_as_it_is(pairs, first), sync();
      const int down = kTransposes ? first : 0, across = first - down;
      const int own_rows = rows - down - own_row(), own_columns = columns - across - 8 * own_unit();
      const bool is_whole = is_aligned && own_columns >= 8;
      Element* const y = corner + down * target.stride + across;
      CUTE_UNROLL
      for (int row = 0; row < kChunkRows; row += 16) {
        cutlass::arch::global_store<uint4, sizeof(uint4)>(get(row), y + row * target.stride,
                                                          is_whole && row < own_rows);
      }
      if (!is_whole) store_elements(y, target.stride, min(own_rows, kChunkRows), min(own_columns, 8));
    }
  }

 private:
  template <class Pairs>
  CUTLASS_DEVICE void put_as_it_is(const Pairs& pairs, int first) const {
    CUTE_UNROLL
    for (int unit = 0; unit < kChunkRows / 8; unit += 2) {
      const int i = first / 4 + 2 * unit;
      cute::SM90_U32x4_STSM_N::copy(pairs(i), pairs(i + 1), pairs(i + 2), pairs(i + 3),
                                    storage_.units[16 * warp_ + lane_ % 16][(unit + lane_ / 16) ^ lane_ % 8]);
    }
  }

  CUTLASS_DEVICE void store_elements(Element* y, int64_t stride, int rows, int columns) const {
    CUTE_NO_UNROLL
    for (int row = 0; row < rows; row += 16) {
      CUTE_NO_UNROLL
      for (int i = 0; i < columns; ++i) y[row * stride + i] = reinterpret_cast<const Element*>(&get(row))[i];
    }
  }

  Storage& storage_;
  const uint32_t barrier_;
  const bool interleaves_;
  const int lane_ = read_lane(), warp_ = threadIdx.x / 32 % 4;
};

}  // namespace cutlass_glu::detail::sm90
