// A kilobyte of an [m, n] matrix, on its way between a warp's registers and global memory.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/swizzle.hpp>

#include "kernels/epilogue.cuh"

namespace cutlass_glu::detail {

// A thread's share of a box: two neighbouring columns of each 8 x 8 square.
struct BoxFragment {
  static constexpr int kPairs = 8;
  uint32_t pairs[kPairs];
};

// Where a box lies. Unsigned, since an idle block of an edge cluster may lie past 2^31.
struct Corner {
  unsigned row, column;
};

inline __host__ __device__ bool has_aligned_rows(const Target& target) {
  return reinterpret_cast<uintptr_t>(target.data) % 16 == 0 && target.stride % kRowAlignment == 0;
}

// 16 x 32 or 8 x 64, in shared memory, swizzled as by TMA. Every member is called by the whole warp.
template <int kColumnCount>
class Box {
 public:
  static constexpr int kColumns = kColumnCount, kGroups = kColumns / 8;
  static constexpr int kHalves = BoxFragment::kPairs / kGroups, kRows = 8 * kHalves;

  // Which square a fragment's pair belongs to.
  CUTLASS_DEVICE static constexpr int half_of(int pair) { return pair % kHalves; }
  CUTLASS_DEVICE static constexpr int group_of(int pair) { return pair / kHalves; }

  CUTLASS_DEVICE BoxFragment read(unsigned lane) const {
    BoxFragment fragment;
    CUTE_UNROLL
    for (int i = 0; i < BoxFragment::kPairs; i += 4) {
      uint32_t* pairs = fragment.pairs + i;
      cute::SM75_U32x4_LDSM_N::copy(units_[square_row(i, lane)], pairs[0], pairs[1], pairs[2], pairs[3]);
    }
    return fragment;
  }

  CUTLASS_DEVICE void write(const BoxFragment& fragment, unsigned lane) {
#if __CUDA_ARCH__ >= 900
    CUTE_UNROLL
    for (int i = 0; i < BoxFragment::kPairs; i += 4) {
      const uint32_t* pairs = fragment.pairs + i;
      cute::SM90_U32x4_STSM_N::copy(pairs[0], pairs[1], pairs[2], pairs[3], units_[square_row(i, lane)]);
    }
#else
    CUTE_UNROLL
    for (int i = 0; i < BoxFragment::kPairs; ++i) {
      auto& unit = units_[position(8 * half_of(i) + lane / 4, group_of(i))];
      reinterpret_cast<uint32_t*>(&unit)[lane % 4] = fragment.pairs[i];
    }
#endif
  }

  // Starts an asynchronous copy of what lies inside the matrix.
  CUTLASS_DEVICE void fetch(const Operand& source, Corner corner, const Output& output) {
    for_each_unit(corner, output, [&](int unit, unsigned row, unsigned column) {
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                       cute::cast_smem_ptr_to_uint(&units_[unit])),
                   "l"(static_cast<const uint16_t*>(source.data) + row * source.stride + column),
                   "r"(min(output.n - int(column), kRowAlignment) * kElementBytes)
                   : "memory");
    });
  }

  // Stores what lies inside the matrix, 16 bytes at a time if it can.
  CUTLASS_DEVICE void store(const Target& target, Corner corner, const Output& output) const {
    if (!has_aligned_rows(target) || corner.column + kColumns > output.n) {
      return store_elements(target, corner, output);
    }
    for_each_unit(corner, output, [&](int unit, unsigned row, unsigned column) {
      *reinterpret_cast<uint4*>(static_cast<uint16_t*>(target.data) + row * target.stride + column) =
          reinterpret_cast<const uint4&>(units_[unit]);
    });
  }

  // The same at any alignment, a row at a time.
  CUTLASS_DEVICE void store_elements(const Target& target, Corner corner, const Output& output) const {
    if (corner.row >= output.m) return;
    const int rows = min(output.m - int(corner.row), kRows);
    CUTE_NO_UNROLL
    for (int column = read_lane(); column < kColumns && corner.column + column < output.n; column += 32) {
      auto* element =
          static_cast<uint16_t*>(target.data) + corner.row * target.stride + corner.column + column;
      CUTE_NO_UNROLL
      for (int row = 0; row < rows; ++row, element += target.stride) {
        *element = reinterpret_cast<const uint16_t*>(&units_[position(row, column / 8)])[column % 8];
      }
    }
  }

 private:
  CUTLASS_DEVICE static int position(unsigned row, unsigned group) {
    return cute::Swizzle < kGroups == 8 ? 3 : 2, 0, 3 > ::apply(row * kGroups + group);
  }

  // The row that `lane` addresses, in an ldmatrix or stmatrix of four squares from `first` on.
  CUTLASS_DEVICE static int square_row(int first, unsigned lane) {
    return position(8 * half_of(lane / 8) + lane % 8, group_of(lane / 8)) ^ group_of(first);
  }

  // Shares out the 16-byte units that start inside the matrix.
  template <class Body>
  CUTLASS_DEVICE static void for_each_unit(Corner corner, const Output& output, Body body) {
    const int lane = read_lane();
    CUTE_UNROLL
    for (int first = 0; first < kRows; first += 32 / kGroups) {
      const int row = first + lane / kGroups, group = lane % kGroups;
      const Corner unit{corner.row + row, corner.column + 8 * group};
      if (unit.row < output.m && unit.column < output.n) body(position(row, group), unit.row, unit.column);
    }
  }

  alignas(8 * kColumns * kElementBytes) cute::uint128_t units_[kRows * kGroups];
};

}  // namespace cutlass_glu::detail
