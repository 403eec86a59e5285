// From a warp's accumulators to y: bias, activation, product, one rounding, and coalesced stores.
// wgmma and mma.sync lay out accumulators alike, so Hopper and Ampere share this.
#pragma once

#include <cutlass/arch/memory.h>
#include <cutlass/array.h>
#include <cutlass/numeric_conversion.h>

#include <cute/config.hpp>

#include "kernels/fast_math.cuh"
#include "problem.h"

namespace cutlass_glu::detail {

template <class Element>
CUTLASS_DEVICE Element load_bias(const void* bias, const Output& output, int64_t column) {
  if (bias == nullptr || column >= output.n) return Element(0);
  return static_cast<const Element*>(bias)[column * output.bias_stride];
}

// Volatile, or all that derives from it is hoisted out of a persistent loop, and then spills.
CUTLASS_DEVICE int read_lane() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < 32);
  return lane;
}

template <class Element>
CUTLASS_DEVICE uint32_t round_pair(const cutlass::Array<float, 2>& pair) {
  const auto rounded = cutlass::NumericArrayConverter<Element, float, 2>{}(pair);
  return reinterpret_cast<const uint32_t&>(rounded);
}

CUTLASS_DEVICE bool has_bias(const Output& output) { return output.b || output.c; }

// The biases of a warp's columns, spread over its lanes.
template <class Element, int kColumns>
class WarpBiases {
 public:
  // Starts loading them, so that they arrive during the mainloop.
  CUTLASS_DEVICE WarpBiases(const Output& output, int64_t first_column) {
    if (!has_bias(output)) return;
    const int lane = read_lane();
    CUTE_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      b_[i] = load_bias<Element>(output.b, output, first_column + 32 * i + lane);
      c_[i] = load_bias<Element>(output.c, output, first_column + 32 * i + lane);
    }
  }

  // Leaves (b, c) of each column in shared memory, for every lane to read.
  CUTLASS_DEVICE void share(float2* shared) const {
    const int lane = read_lane();
    CUTE_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      const int column = 32 * i + lane;
      if (column < kColumns) shared[column] = {float(b_[i]), float(c_[i])};
    }
    __syncwarp();
  }

 private:
  static constexpr int kPerLane = ceil_div(kColumns, 32);
  Element b_[kPerLane] = {}, c_[kPerLane] = {};
};

// The warp owns blocks of 16 rows, some rows apart, each kColumns wide. For each block its accumulators hold
// the gate's columns and then the value's, in groups of 8 columns. Of a group, a thread has columns
// 2 (lane % 4) + {0, 1} in row lane / 4 of each half of the block.
template <class Element, int kBlockCount, int kRowsApart, int kColumns>
class WarpStore {
 public:
  static constexpr int kBlocks = kBlockCount, kBlockPitch = kRowsApart, kGroups = kColumns / 8;

  // The thread's two rounded results in each group of each half block.
  struct Results {
    uint32_t pairs[2 * kBlocks][kGroups];
  };

  union Storage {
    alignas(16) float2 columns[kColumns];  // Something of the gate's and of the value's, such as (b, c).
    // An odd count of 16-byte units in a row keeps the eight rows in different banks.
    alignas(16) uint32_t rows[8][4 * (kGroups | 1)];
  };

  // Stores at most `rows` rows and `columns` columns, counted from the first, at any alignment.
  CUTLASS_DEVICE static void store(const Results& results, Storage& storage, const Output& output,
                                   int64_t first_row, int64_t first_column, int rows, int columns) {
    const Window window{static_cast<Element*>(output.y) + first_row * output.stride + first_column,
                        output.stride, static_cast<int>(min(output.m - first_row, int64_t{rows})),
                        static_cast<int>(min(output.n - first_column, int64_t{columns}))};
    // The widest stores that y's alignment allows.
    const auto misalignment =
        reinterpret_cast<uintptr_t>(window.y) / sizeof(Element) | output.stride | window.columns;
    if (misalignment % 8 == 0) {
      write<uint4>(results, storage, window);
    } else if (misalignment % 2 == 0) {
      write<uint32_t>(results, storage, window);
    } else {
      write<uint16_t>(results, storage, window);
    }
  }

 private:
  // The warp's corner of y, and how much of y lies beyond it.
  struct Window {
    Element* y;
    int64_t stride;
    int rows, columns;
  };

  // Regroups the results through shared memory, eight rows at a time, so that neighbouring lanes store
  // neighbouring units. The stores are predicated, not branched around, which lets them overlap.
  template <class Unit>
  CUTLASS_DEVICE static void write(const Results& results, Storage& storage, const Window& window) {
    constexpr int kWidth = sizeof(Unit) / sizeof(Element);
    constexpr int kLanesPerRow = kWidth == 8 ? 4 : 32;  // One instruction covers 64 bytes of a row, or more.
    constexpr int kRowStep = 32 / kLanesPerRow, kColumnStep = kLanesPerRow * kWidth;
    constexpr int kRowPasses = 8 / kRowStep, kColumnPasses = ceil_div(kColumns, kColumnStep);
    const int lane = read_lane();
    const int row = lane / kLanesPerRow, column = lane % kLanesPerRow * kWidth;

    CUTE_UNROLL
    for (int half = 0; half < 2 * kBlocks; ++half) {
      CUTE_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        storage.rows[lane / 4][4 * group + lane % 4] = results.pairs[half][group];
      }
      __syncwarp();
      const int top = half / 2 * kBlockPitch + half % 2 * 8 + row;
      Element* y = window.y + top * window.stride + column;
      CUTE_UNROLL
      for (int i = 0; i < kRowPasses; ++i, y += kRowStep * window.stride) {
        const Unit* staged = reinterpret_cast<const Unit*>(storage.rows[row + i * kRowStep]);
        Unit units[kColumnPasses];
        CUTE_UNROLL
        for (int j = 0; j < kColumnPasses; ++j) {
          units[j] = staged[min(lane % kLanesPerRow + j * kLanesPerRow, kColumns / kWidth - 1)];
        }
        CUTE_UNROLL
        for (int j = 0; j < kColumnPasses; ++j) {
          const bool inside = top + i * kRowStep < window.rows && column + j * kColumnStep < window.columns;
          cutlass::arch::global_store<Unit, sizeof(Unit)>(units[j], y + j * kColumnStep, inside);
        }
      }
      __syncwarp();
    }
  }
};

// Of a warp that is laid out as for WarpStore.
template <class Element, class Gates, int kBlockCount, int kRowsApart, int kColumns>
class WarpEpilogue {
  using Store = WarpStore<Element, kBlockCount, kRowsApart, kColumns>;

 public:
  static constexpr int kBlocks = kBlockCount, kBlockPitch = kRowsApart, kGroups = Store::kGroups;
  using Results = typename Store::Results;
  using Storage = typename Store::Storage;

  CUTLASS_DEVICE WarpEpilogue(const Output& output, Storage& storage, int64_t first_column)
      : output_(output), storage_(storage), first_column_(first_column), biases_(output, first_column) {}

  template <class Accumulators>
  CUTLASS_DEVICE Results apply_gate(const Accumulators& accumulators) {
    Results results;
    if (has_bias(output_)) {
      biases_.share(storage_.columns);
      Gates::select(output_.gate, output_.limits,
                    [&](auto gate) { visit<true>(gate, accumulators, results); });
      __syncwarp();  // The storage is about to hold results.
    } else {
      Gates::select(output_.gate, output_.limits,
                    [&](auto gate) { visit<false>(gate, accumulators, results); });
    }
    return results;
  }

  CUTLASS_DEVICE void store(const Results& results, int64_t first_row, int rows, int columns) {
    Store::store(results, storage_, output_, first_row, first_column_, rows, columns);
  }

 private:
  template <bool kBiased, class Gate, class Accumulators>
  CUTLASS_DEVICE void visit(Gate visitor, const Accumulators& accumulators, Results& results) const {
    const int lane = read_lane();
    CUTE_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      float4 bias = {kNoBias, kNoBias, kNoBias, kNoBias};
      if (kBiased) bias = reinterpret_cast<const float4*>(storage_.columns)[4 * group + lane % 4];
      CUTE_UNROLL
      for (int half = 0; half < 2 * kBlocks; ++half) {
        const int gate = half / 2 * 8 * kGroups + 4 * group + half % 2 * 2, value = gate + 4 * kGroups;
        cutlass::Array<float, 2> y;
        y[0] = visitor.template visit<FastMath>(accumulators[gate], accumulators[value], bias.x, bias.y);
        y[1] =
            visitor.template visit<FastMath>(accumulators[gate + 1], accumulators[value + 1], bias.z, bias.w);
        results.pairs[half][group] = round_pair<Element>(y);
      }
    }
  }

  const Output& output_;
  Storage& storage_;
  const int64_t first_column_;
  const WarpBiases<Element, kColumns> biases_;
};

}  // namespace cutlass_glu::detail
