// From global memory to the stages of the weights' gradients, by a whole warpgroup.
//
// A stage has 64 of an expert's rows, in square boxes of x and of w. TMA brings a side whose rows are in
// order. cp.async brings one that is gathered, and both sides of a last stage that is not full: the rows
// after it are another expert's, and may hold NaN.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/epilogue.cuh"
#include "kernels/sm90/ragged_tiles.cuh"
#include "kernels/sm90/unit_copy.cuh"

namespace cutlass_glu::detail::sm90 {

// x or w, for each part of the result.
struct RaggedSide {
  CUtensorMap maps[2];  // Unless it gathers.
  const void* data[2];
  int64_t pitch;         // In units.
  uint32_t plain_pitch;  // In bytes, if that fits and the rows are of whole units. Otherwise 0.
  bool gathers;
};

struct RaggedInputs {
  RaggedSide sides[2];
  RaggedTiles tiles;
  const int* token_of_row;  // Null if neither side gathers.
  int* tiles_taken;
};

template <class Stages>
class RaggedLoader {
 public:
  CUTLASS_DEVICE RaggedLoader(const RaggedInputs& inputs, const int* starts, Stages& stages,
                              typename Stages::Barriers& barriers, RaggedQueue& queue, int warp)
      : inputs_(inputs), starts_(starts), stages_(stages), barriers_(barriers), queue_(queue), warp_(warp) {}

  // A tile can be over in a microsecond. So the next one is claimed, and the next batch's tokens are asked
  // for, well before either is needed.
  CUTLASS_DEVICE void run() {
    Tokens coming = tokens_of(next_tile());
    while (true) {
      const RaggedTile tile = queue_.take(turn_ - 1);
      if (!tile.exists()) break;
      const Share shares[] = {share_of(tile, 0), share_of(tile, 1)};
      int first = tile.first_row, left = tile.rows;
      do {
        const Tokens tokens = coming;
        coming =
            left > kBatchRows ? tokens_of(first + kBatchRows, left - kBatchRows) : tokens_of(next_tile());
        CUTE_NO_UNROLL
        for (int stage = 0; stage < kBatchRows / kTileK && left > 0;
             ++stage, first += kTileK, left -= kTileK) {
          const Rows rows{first, left, stage < 2 ? tokens.early : tokens.late, stage * kTileK / kRowsAtOnce};
          barriers_.empty[state_.index()].wait(state_.phase());
          fill(inputs_.sides[0], shares[0], rows, stages_.x[state_.index()]);
          fill(inputs_.sides[1], shares[1], rows, stages_.weights[state_.index()]);
          cutlass::arch::cpasync_barrier_arrive_noinc(full_barrier());
          ++state_;
        }
      } while (left > 0);
    }
    finish_copies();
  }

 private:
  static constexpr int kBatchRows = 4 * kTileK, kRowsAtOnce = kWarpgroupThreads / 8;
  static constexpr int kBoxBytes = kBoxSide * kRowBytes;

  // The eight threads that take one row of every 16 each hold two of those rows' tokens.
  struct Tokens {
    int early, late;
  };

  // The expert's rows from a stage on.
  struct Rows {
    int first, count;
    int token, first_holder;  // This thread's, and which of the eight has the stage's first.
  };

  // A thread's part in one side of a tile.
  struct Share {
    const uint4* units;  // Its own of the first box, in row 0.
    int columns;         // From there to the tile's edge.
    int box_column;      // Where its warp's box starts; -1 if there is none.
    int part;
  };

  CUTLASS_DEVICE static int own_row() { return threadIdx.x / 8; }
  CUTLASS_DEVICE static int own_unit() { return threadIdx.x % 8; }

  CUTLASS_DEVICE const RaggedTile& next_tile() {
    if (threadIdx.x == kClaimingThread) {
      queue_.put(turn_, inputs_.tiles(gridDim.x + claimed_, starts_));
      // Not atomicAdd, which the compiler would share across the warp, and so wait for.
      asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], -1;"
                   : "=r"(claimed_)
                   : "l"(inputs_.tiles_taken));
    }
    __syncwarp();
    return queue_.peek(turn_++);
  }

  CUTLASS_DEVICE Tokens tokens_of(int first_row, int rows) const {
    const int lane = read_lane();
    const auto token = [&](int first) {
      const int row = first + kRowsAtOnce * (lane % 8) + 4 * warp_ + lane / 8;
      return inputs_.token_of_row && row < rows ? __ldcg(inputs_.token_of_row + first_row + row) : 0;
    };
    return {token(0), token(kBatchRows / 2)};
  }

  CUTLASS_DEVICE Tokens tokens_of(const RaggedTile& tile) const {
    return tokens_of(tile.first_row, tile.rows);
  }

  CUTLASS_DEVICE Share share_of(const RaggedTile& tile, int side) const {
    const unsigned origin = tile.origin[side];
    const int unit = read_lane() % 8;
    return {static_cast<const uint4*>(inputs_.sides[side].data[tile.part]) + (origin / kRowAlignment + unit),
            tile.extent[side] - kRowAlignment * unit,
            warp_ * kBoxSide < tile.extent[side] ? int(origin) + warp_ * kBoxSide : -1, tile.part};
  }

  // A column past the tile's edge is left as it was, since its results are not stored.
  template <class Boxes>
  CUTLASS_DEVICE void fill(const RaggedSide& side, const Share& share, const Rows& rows, Boxes& boxes) const {
    if (!side.gathers && rows.count >= kTileK) {
      if (share.box_column >= 0 && cute::elect_one_sync()) {
        barriers_.full[state_.index()].expect_transaction(kBoxBytes);
        cute::SM90_TMA_LOAD_2D::copy(
            &side.maps[share.part], full_barrier(), uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
            reinterpret_cast<char*>(boxes) + warp_ * kBoxBytes, share.box_column, rows.first);
      }
      return;
    }
    const uint32_t target = cute::cast_smem_ptr_to_uint(boxes) + swizzled_offset(own_row(), own_unit());
    const auto token = [&](int i) { return __shfl_sync(kAllLanes, rows.token, rows.first_holder + i, 8); };
    constexpr int kBoxes = sizeof(Boxes) / kBoxBytes, kPasses = kTileK / kRowsAtOnce;
    const auto place = [&](int box, int i) { return target + box * kBoxBytes + i * kRowsAtOnce * kRowBytes; };
    if (rows.count >= kTileK && side.plain_pitch) {
      const uint4* sources[kPasses];
      CUTE_UNROLL
      for (int i = 0; i < kPasses; ++i) sources[i] = row_at(share.units, token(i), side.plain_pitch);
      CUTE_UNROLL
      for (int box = 0; box < kBoxes; ++box) {
        CUTE_UNROLL
        for (int i = 0; i < kPasses; ++i) {
          if (box * kBoxSide < share.columns) copy_unit(place(box, i), sources[i] + 8 * box);
        }
      }
      return;
    }
    CUTE_NO_UNROLL
    for (int i = 0; i * kRowsAtOnce < min(rows.count, kTileK); ++i) {
      const int row = kRowsAtOnce * i + own_row(), gathered = token(i);
      const unsigned source = row >= rows.count ? 0 : side.gathers ? gathered : rows.first + row;
      const uint4* units = share.units + source * side.pitch;
      CUTE_UNROLL
      for (int box = 0; box < kBoxes; ++box) {
        const int columns = min(share.columns - box * kBoxSide, kRowAlignment);
        if (columns > 0)
          copy_unit(place(box, i), units + 8 * box, row < rows.count ? kElementBytes * columns : 0);
      }
    }
  }

  // In one instruction. The compiler would work it out again for each box.
  CUTLASS_DEVICE static const uint4* row_at(const uint4* first, unsigned row, unsigned pitch) {
    const uint4* found;
    asm volatile("mad.wide.u32 %0, %1, %2, %3;" : "=l"(found) : "r"(row), "r"(pitch), "l"(first));
    return found;
  }

  CUTLASS_DEVICE uint64_t* full_barrier() const {
    return reinterpret_cast<uint64_t*>(&barriers_.full[state_.index()]);
  }

  static constexpr int kClaimingThread = 96;  // In a warp that issues no TMA.

  const RaggedInputs& inputs_;
  const int* const starts_;
  Stages& stages_;
  typename Stages::Barriers& barriers_;
  RaggedQueue& queue_;
  const int warp_;
  unsigned turn_ = 0;
  int claimed_ = blockIdx.x - gridDim.x;   // The counter starts after the first tile of every block.
  typename Stages::State state_{0, 1, 0};  // Every stage starts free, so the first lap must not wait.
};

}  // namespace cutlass_glu::detail::sm90
