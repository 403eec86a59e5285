// From global memory to the stages of the weights' gradients.
//
// A stage has 64 of an expert's rows, in square boxes of x and of w. The rows after its last are another
// expert's, and may hold NaN. So TMA gives zeros for them, and the gather repeats the last.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/sm90/ragged_tiles.cuh"

namespace cutlass_glu::detail::sm90 {

struct RaggedInputs {
  CUtensorMap x_maps[2];  // For each part.
  CUtensorMap w_map;      // Unless it gathers.
  Operand w;              // If it does.
  bool gathers;
};

// A column past a tile's edge may hold anything, since its results are not stored.
template <class Stages>
class RaggedLoader {
 public:
  CUTLASS_DEVICE RaggedLoader(const RaggedInputs& inputs, RaggedSchedule& schedule, Stages& stages,
                              typename Stages::Barriers& barriers)
      : inputs_(inputs), schedule_(schedule), stages_(stages), barriers_(barriers) {}

  // By one thread for each box of x.
  CUTLASS_DEVICE void load_boxes(int box) {
    for (unsigned turn = 0;; ++turn) {
      const RaggedTile tile = schedule_.tiles.take(turn);
      if (!tile.exists()) return;
      const int offset = box * kBoxSide, end = tile.first_row + tile.rows;
      const bool loads_x = offset < tile.of_x.count, loads_w = !inputs_.gathers && offset < tile.of_w.count;
      CUTE_NO_UNROLL
      for (int row = tile.first_row; row < end; row += kTileK, ++state_) {
        uint64_t* full = barriers_.acquire(state_, (loads_x + loads_w) * kBoxBytes);
        const int count = min(end - row, kTileK);
        const auto load = [&](const CUtensorMap& map, void* target, const Span& columns) {
          constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
          cute::SM90_TMA_LOAD_3D::copy(&map, full, kHint, target, columns.first + offset, kTileK - count,
                                       row + count);
        };
        if (loads_x) load(inputs_.x_maps[tile.part], stages_.x[state_.index()][offset], tile.of_x);
        if (loads_w) load(inputs_.w_map, stages_.weights[state_.index()][box], tile.of_w);
      }
    }
  }

  // By a warpgroup. Each warp takes the 16 rows of one instruction, and eight threads take four of those.
  CUTLASS_DEVICE void gather() {
    const int own_row = threadIdx.x / 8 * kRowsEach, unit = threadIdx.x % 8;
    const auto pitch = static_cast<uint32_t>(inputs_.w.stride / kRowAlignment);
    for (unsigned turn = 0, batch = 0;; ++turn) {
      const RaggedTile tile = schedule_.tiles.take(turn);
      if (!tile.exists()) return finish_copies();
      const uint32_t column = unsigned(tile.of_w.first) / kRowAlignment + unit;
      const int columns = inputs_.gathers ? tile.of_w.count - kRowAlignment * unit : 0;
      for (int left = tile.rows; left > 0; schedule_.batches.release(batch++)) {
        const int* tokens = schedule_.batches.peek(batch).tokens + own_row;
        CUTE_NO_UNROLL
        for (int row = 0; row < TokenBatch::kRows && left > 0; row += kTileK, left -= kTileK, ++state_) {
          const bool has_rows = columns > 0 && own_row / kTokenStep * kTokenStep < left;
          const int4 own = has_rows ? *reinterpret_cast<const int4*>(tokens + row) : int4{};
          const uint4* sources[] = {unit_at(own.x * pitch + column), unit_at(own.y * pitch + column),
                                    unit_at(own.z * pitch + column), unit_at(own.w * pitch + column)};
          const uint32_t target =
              cute::cast_smem_ptr_to_uint(stages_.weights[state_.index()]) + swizzled_offset(own_row, unit);
          barriers_.empty[state_.index()].wait(state_.phase());
          CUTE_UNROLL
          for (int box = 0; box < 2; ++box) {
            if (!has_rows || box * kBoxSide >= columns) break;
            CUTE_UNROLL
            for (int i = 0; i < kRowsEach; ++i) {
              copy_unit((target ^ 16 * i) + i * kRowBytes + box * kBoxBytes, sources[i] + 8 * box);
            }
          }
          cutlass::arch::cpasync_barrier_arrive_noinc(
              reinterpret_cast<uint64_t*>(&barriers_.full[state_.index()]));
        }
      }
    }
  }

 private:
  static constexpr int kBoxBytes = kBoxSide * kRowBytes, kRowsEach = 4;

  CUTLASS_DEVICE const uint4* unit_at(uint32_t index) const {
    return static_cast<const uint4*>(inputs_.w.data) + index;
  }

  const RaggedInputs& inputs_;
  RaggedSchedule& schedule_;
  Stages& stages_;
  typename Stages::Barriers& barriers_;
  typename Stages::State state_{0, 1, 0};  // Every stage starts free, so the first lap must not wait.
};

}  // namespace cutlass_glu::detail::sm90
