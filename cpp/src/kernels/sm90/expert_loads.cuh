// From global memory to the stages of a grouped pass. Each loader takes the block's tiles from its queue.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/sm90/expert_tiles.cuh"
#include "kernels/sm90/pipeline.cuh"
#include "kernels/sm90/unit_copy.cuh"

namespace cutlass_glu::detail::sm90 {

template <class Stages, int kTokens, bool kByK, int kGatherThreads = kWarpgroupThreads>
class ExpertLoader {
  static constexpr int kDepth = Stages::kDepth, kUnit = 16 / Stages::kBytes;

 public:
  // Large enough to be quick to issue, and small enough to load little beyond a tile's rows.
  static constexpr int kTokenBox = kTokens < kSpareRows ? kTokenStep : kSpareRows;

  CUTLASS_DEVICE ExpertLoader(Stages& stages, typename Stages::Barriers& barriers, TileQueue<kTokens>& queue,
                              const WeightBoxes& boxes, int k)
      : stages_(stages), barriers_(barriers), queue_(queue), boxes_(boxes), k_(k) {}

  // By one thread for each box.
  CUTLASS_DEVICE void load_weights(int box) {
    for (int turn = 0;; ++turn) {
      const ExpertTile tile = queue_.take(turn);
      if (tile.rows == 0) break;
      for_each_stage([&](int part, int k) {
        wait_for_stage();
        load_box(tile, box, k, boxes_.parts > 1 ? part : box, part == boxes_.parts - 1);
      });
    }
    if (box == 0) queue_.wanted.arrive();  // The other consumer must learn of the end too.
  }

  // By one thread, for rows that are in order. The last box may take in rows of the next expert, or rows that
  // nothing has written. Their results are never stored.
  CUTLASS_DEVICE void load_tokens(const CUtensorMap* maps) {
    for (int turn = 0;; ++turn) {
      const ExpertTile tile = queue_.take(turn);
      if (tile.rows == 0) return;
      for_each_stage([&](int part, int k) {
        wait_for_stage();
        load_token_boxes(maps + part, tile, state_.index(), k);
      });
    }
  }

  // Into a stage that is free.
  CUTLASS_DEVICE void load_token_boxes(const CUtensorMap* map, const ExpertTile& tile, int stage,
                                       int k) const {
    barriers_.full[stage].arrive_and_expect_tx(round_up<int>(tile.rows, kTokenBox) * kRowBytes);
    CUTE_UNROLL
    for (int row = 0; row < kTokens; row += kTokenBox) {
      if (row >= tile.rows) break;
      cute::SM90_TMA_LOAD_2D::copy(map, reinterpret_cast<uint64_t*>(&barriers_.full[stage]),
                                   uint64_t(Hint::EVICT_NORMAL), stages_.x[stage][row], k,
                                   tile.first_row + row);
    }
  }

  // In place of those, by the first kGatherThreads. Eight threads take each row of x, and swizzle it as TMA
  // would.
  CUTLASS_DEVICE void gather(const Operand& x, int warp) {
    constexpr int kRowStep = kGatherThreads / 8;
    const int own_row = threadIdx.x / 8, unit = threadIdx.x % 8;
    // Counted in 16-byte units, a place in x takes one register. The compiler would keep addresses, and
    // spill.
    const uint4* const units = static_cast<const uint4*>(x.data);
    const auto pitch = static_cast<uint32_t>(x.stride / kUnit);
    uint32_t row_starts[kTokens / kRowStep];

    for (int turn = 0;; ++turn) {
      const ExpertTile tile = queue_.take(turn, [&](const int* tokens) {
        CUTE_UNROLL
        for (int i = 0; i < kTokens / kRowStep; ++i) row_starts[i] = tokens[kRowStep * i + own_row] * pitch;
      });
      if (tile.rows == 0) break;

      int k = 0;
      const auto fill_stage = [&](auto width, uint32_t column, auto... bytes) {
        const uint32_t target =
            cute::cast_smem_ptr_to_uint(stages_.x[state_.index()]) + swizzled_offset(own_row, unit);
        wait_for_stage();
        if (warp < 2 && cute::elect_one_sync()) load_box(tile, warp, k, warp, true);
        CUTE_UNROLL
        for (int i = 0; i < width / kRowStep; ++i) {
          copy_unit(target + i * kRowStep * kRowBytes, units + uint32_t{row_starts[i] + column}, bytes...);
        }
        cutlass::arch::cpasync_barrier_arrive_noinc(full_barrier());
        ++state_, k += kDepth;
      };
      with_width<kTokens>(tile.rows, [&](auto width) {
        CUTE_NO_UNROLL
        while (k + kDepth <= k_) fill_stage(width, unsigned(k) / kUnit + unit);
      });
      if (Stages::kBytes > 1 && k < k_) {  // Rows in float8 are of whole tiles.
        const int bytes = min(max((k_ - k) * Stages::kBytes - 16 * unit, 0), 16);
        fill_stage(cute::Int<kTokens>{}, bytes > 0 ? unsigned(k) / kUnit + unit : 0, bytes);
      }
    }
    if (threadIdx.x == 0) queue_.wanted.arrive();
    finish_copies();
  }

 private:
  using Hint = cute::TMA::CacheHintSm90;
  static constexpr int kNotice = 384;  // About as long as it takes to claim a tile and find its tokens.

  template <class Fill>
  CUTLASS_DEVICE void for_each_stage(Fill fill) {
    CUTE_NO_UNROLL
    for (int part = 0; part < boxes_.parts; ++part) {
      CUTE_NO_UNROLL
      for (int k = 0; k < k_; k += kDepth, ++state_) fill(part, k);
    }
  }

  CUTLASS_DEVICE void wait_for_stage() const { barriers_.empty[state_.index()].wait(state_.phase()); }
  CUTLASS_DEVICE uint64_t* full_barrier() const {
    return reinterpret_cast<uint64_t*>(&barriers_.full[state_.index()]);
  }

  // The first box's thread also says when the next tile is wanted.
  CUTLASS_DEVICE void load_box(const ExpertTile& tile, int box, int k, int map, bool is_last_part) const {
    // Before the load, so that no consumer can finish this tile and wait for the phase after.
    if (box == 0 && is_last_part && k == notice_) queue_.wanted.arrive();
    // What is read once should not push the activations out of L2.
    const auto hint = static_cast<uint64_t>(tile.is_alone ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
    const int row = tile.column * boxes_.scale + box * boxes_.second;
    barriers_.full[state_.index()].arrive_and_expect_tx(boxes_.rows * kRowBytes);
    cute::SM90_TMA_LOAD_3D::copy(&boxes_.maps[map], full_barrier(), hint,
                                 stages_.weights[state_.index()][box], kByK ? row : k, kByK ? k : row,
                                 tile.expert);
  }

  Stages& stages_;
  typename Stages::Barriers& barriers_;
  TileQueue<kTokens>& queue_;
  const WeightBoxes& boxes_;
  const int k_, notice_ = max(k_ - kNotice, 0) / kDepth * kDepth;
  typename Stages::State state_{0, 1, 0};  // Every stage starts free, so the first lap must not wait.
};

}  // namespace cutlass_glu::detail::sm90
