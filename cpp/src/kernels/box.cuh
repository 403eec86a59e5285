// A warp's 16 x 32 piece of an [m, n] matrix, on its way between registers and global memory.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/swizzle.hpp>

#include "kernels/epilogue.cuh"

namespace cutlass_glu::detail {

constexpr int kBoxRows = 16, kBoxColumns = 32;

// A thread's pairs of neighbouring columns, in the order of its accumulators.
struct BoxFragment {
  static constexpr int kPairs = kBoxRows * kBoxColumns / 64;
  uint32_t pairs[kPairs];
};

// Where a box lies. Unsigned, since an idle block of an edge cluster may lie past 2^31.
struct Corner {
  unsigned row, column;
};

inline __host__ __device__ bool has_aligned_rows(const Target& target) {
  return reinterpret_cast<uintptr_t>(target.data) % 16 == 0 && target.stride % kRowAlignment == 0;
}

// In shared memory, laid out as TMA's 64-byte swizzle would. Every member is called by the whole warp.
class Box {
 public:
  CUTLASS_DEVICE BoxFragment read() const {
    const int lane = read_lane();
    BoxFragment fragment;
    CUTE_UNROLL
    for (int group = 0; group < kGroups; group += 2) {
      uint32_t* pairs = fragment.pairs + 2 * group;
      cute::SM75_U32x4_LDSM_N::copy(units_[position(lane % 16, group + lane / 16)], pairs[0], pairs[1],
                                    pairs[2], pairs[3]);
    }
    return fragment;
  }

  CUTLASS_DEVICE void write(const BoxFragment& fragment) {
    const int lane = read_lane();
#if __CUDA_ARCH__ >= 900
    CUTE_UNROLL
    for (int group = 0; group < kGroups; group += 2) {
      const uint32_t* pairs = fragment.pairs + 2 * group;
      cute::SM90_U32x4_STSM_N::copy(pairs[0], pairs[1], pairs[2], pairs[3],
                                    units_[position(lane % 16, group + lane / 16)]);
    }
#else
    CUTE_UNROLL
    for (int i = 0; i < BoxFragment::kPairs; ++i) {
      reinterpret_cast<uint32_t*>(&units_[position(i % 2 * 8 + lane / 4, i / 2)])[lane % 4] =
          fragment.pairs[i];
    }
#endif
  }

  // Starts an asynchronous copy of what lies inside the matrix.
  CUTLASS_DEVICE void fetch(const Operand& source, Corner corner, const Output& output) {
    const int lane = read_lane();
    const unsigned column = corner.column + lane % kGroups * kRowAlignment;
    CUTE_UNROLL
    for (int row = lane / kGroups, i = 0; i < kPasses; ++i, row += kRowsPerPass) {
      if (corner.row + row >= output.m || column >= output.n) continue;
      asm volatile(
          "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
              cute::cast_smem_ptr_to_uint(&units_[position(row, lane % kGroups)])),
          "l"(static_cast<const uint16_t*>(source.data) + (corner.row + row) * source.stride + column),
          "r"(min(output.n - int(column), kRowAlignment) * kElementBytes)
          : "memory");
    }
  }

  // Stores what lies inside the matrix, 16 bytes at a time if it can.
  CUTLASS_DEVICE void store(const Target& target, Corner corner, const Output& output) const {
    if (!has_aligned_rows(target) || corner.column + kBoxColumns > output.n) {
      return store_elements(target, corner, output);
    }
    const int lane = read_lane();
    CUTE_UNROLL
    for (int row = lane / kGroups, i = 0; i < kPasses; ++i, row += kRowsPerPass) {
      uint16_t* start =
          static_cast<uint16_t*>(target.data) + (corner.row + row) * target.stride + corner.column;
      cutlass::arch::global_store<uint4, 16>(
          reinterpret_cast<const uint4&>(units_[position(row, lane % kGroups)]),
          start + lane % kGroups * kRowAlignment, corner.row + row < output.m);
    }
  }

  // The same at any alignment, a row at a time.
  CUTLASS_DEVICE void store_elements(const Target& target, Corner corner, const Output& output) const {
    const int lane = read_lane();
    if (corner.row >= output.m || corner.column + lane >= output.n) return;
    const int rows = min(output.m - int(corner.row), kBoxRows);
    uint16_t* element =
        static_cast<uint16_t*>(target.data) + corner.row * target.stride + corner.column + lane;
    CUTE_NO_UNROLL
    for (int row = 0; row < rows; ++row, element += target.stride) {
      *element = reinterpret_cast<const uint16_t*>(
          &units_[position(row, lane / kRowAlignment)])[lane % kRowAlignment];
    }
  }

 private:
  static constexpr int kGroups = kBoxColumns / kRowAlignment;
  static constexpr int kRowsPerPass = 32 / kGroups, kPasses = kBoxRows / kRowsPerPass;

  CUTLASS_DEVICE static int position(int row, int group) {
    return cute::Swizzle<2, 0, 3>::apply(row * kGroups + group);
  }

  alignas(512) cute::uint128_t units_[kBoxRows * kGroups];
};

}  // namespace cutlass_glu::detail
