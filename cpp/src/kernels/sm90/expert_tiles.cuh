// The tiles of a grouped pass. Each block lays them out from the routing, and claims them one by one.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/numeric/integral_constant.hpp>

#include "kernels/sorting.cuh"

namespace cutlass_glu::detail::sm90 {

// wgmma's width, and so an expert's padding, goes in steps of this many tokens.
constexpr int kTokenStep = 16;

// Calls `body` with the narrowest width that holds `rows`, as a constant.
template <int kTokens, int kStep = kTokenStep, int kWidth = kStep, class Body>
CUTLASS_DEVICE void with_width(int rows, Body body) {
  if constexpr (kWidth < kTokens) {
    if (rows > kWidth) return with_width<kTokens, kStep, kWidth + kStep>(rows, body);
  }
  body(cute::Int<kWidth>{});
}

struct alignas(16) ExpertTile {
  int expert, first_row, column;
  short rows;     // 0 once there are no more tiles.
  bool is_alone;  // Whether no other tile reads its weights.
};

// CUTLASS's has no memory clobber, so the compiler would be free to move plain loads and stores across it.
struct OrderingBarrier : cutlass::arch::ClusterBarrier {
  CUTLASS_DEVICE void wait(uint32_t phase) const {
    ClusterBarrier::wait(phase);
    asm volatile("" ::: "memory");
  }

  CUTLASS_DEVICE void arrive() const {
    asm volatile("" ::: "memory");
    ClusterBarrier::arrive();
  }
};

// By a warp, for each of its block's turns in order. Without a counter, the blocks take the tiles in turn.
CUTLASS_DEVICE int claim_index(int turn, int* counter) {
  if (turn == 0 || !counter) return blockIdx.x + turn * gridDim.x;
  return gridDim.x + __shfl_sync(kAllLanes, threadIdx.x % 32 == 0 ? atomicAdd(counter, 1) : 0, 0);
}

// Tiles alternate between two slots, and so between the two consumers.
template <int kTokens>
struct TileQueue {
  ExpertTile tiles[2];
  int tokens[2][kTokens];  // For each row of the tile, its row of x. The last is repeated.
  OrderingBarrier ready[2], released[2];
  // A block that claimed its tiles long before it began them would fall out of step with those that share
  // their weights, and fetch these again from DRAM.
  OrderingBarrier wanted;

  // Each tile is read by `readers` threads.
  CUTLASS_DEVICE void init(int readers) {
    for (int slot = 0; slot < 2; ++slot) ready[slot].init(32), released[slot].init(readers);
    wanted.init(1);
  }

  // `turn` counts this block's tiles. `read_tokens` is the last chance to read those.
  template <class Read>
  CUTLASS_DEVICE ExpertTile take(int turn, Read read_tokens) {
    ready[turn % 2].wait(turn / 2 % 2);
    const ExpertTile tile = tiles[turn % 2];
    read_tokens(tokens[turn % 2]);
    released[turn % 2].arrive();
    return tile;
  }

  CUTLASS_DEVICE ExpertTile take(int turn) {
    return take(turn, [](const int*) {});
  }
};

// Tiles are cut in steps of kStep rows.
template <int kTokens, bool kMayGather, int kStep = kTokenStep>
class TileScheduler {
 public:
  struct Storage {
    int starts[kMaxExperts + 1], tiles_before[kMaxExperts + 1];
    int token_of_row[kFewPairs];
  };

  CUTLASS_DEVICE TileScheduler(const Groups& groups, int tile_n, int tile_columns, Storage& storage)
      : groups_(groups), tile_n_(tile_n), tile_columns_(tile_columns), storage_(storage) {}

  // Queues the block's next tile once that is wanted. False if there is none. Each turn may have another
  // warp.
  CUTLASS_DEVICE bool claim(TileQueue<kTokens>& queue, int turn) {
    if (turn == 0) {
      lay_out_tiles();
    } else {
      queue.wanted.wait((turn - 1) % 2);
    }
    const int index = claim_index(turn, groups_.tiles_taken);
    const bool exists = index < storage_.tiles_before[groups_.routes.experts];
    publish(queue, turn, exists ? locate(index) : ExpertTile{});
    return exists;
  }

 private:
  // The rows of so many tiles stay in L2 while they sweep the weights.
  static constexpr unsigned kBandHeight = 2048 / kTokens;

  CUTLASS_DEVICE static int lane() { return threadIdx.x % 32; }

  CUTLASS_DEVICE int rows_of(int expert) const {
    return storage_.starts[expert + 1] - storage_.starts[expert];
  }

  CUTLASS_DEVICE void lay_out_tiles() {
    const Routes& routes = groups_.routes;
    if (routes.starts) {
#pragma unroll 8
      for (int i = lane(); i <= routes.experts; i += 32) storage_.starts[i] = __ldcg(routes.starts + i);
    } else {
      sort_few_pairs();
    }
    __syncwarp();
    running_sums(storage_.tiles_before, routes.experts,
                 [&](int expert) { return ceil_div<unsigned>(rows_of(expert), kTokens) * tile_columns_; });
  }

  CUTLASS_DEVICE void sort_few_pairs() {
    constexpr int kRounds = kFewPairs / 32;
    const Routes& routes = groups_.routes;
    int* counts = storage_.starts;
    int experts[kRounds], ranks[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) experts[i] = expert_of(routes, 32 * i + lane(), routes.pairs);
    for (int expert = lane(); expert < routes.experts; expert += 32) counts[expert] = 0;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kRounds; ++i)
      ranks[i] = 32 * i < routes.pairs ? take_next(counts, experts[i]) : kNoRow;
    running_sums(storage_.starts, routes.experts, [&](int expert) { return counts[expert]; });
    if constexpr (kMayGather) {
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        const int pair = 32 * i + lane();
        const int row = experts[i] == kNoExpert ? kNoRow : storage_.starts[experts[i]] + ranks[i];
        if (row != kNoRow) storage_.token_of_row[row] = pair / routes.top_k;
        if (blockIdx.x == 0 && pair < routes.pairs) routes.row_of_pair[pair] = row;
      }
    }
  }

  // An expert's rows are split evenly over its tiles, so that none gets a sliver.
  CUTLASS_DEVICE ExpertTile locate(int index) const {
    int expert = 0;
#pragma unroll
    for (int step = kMaxExperts / 2; step > 0; step /= 2) {
      const int other = expert + step;
      if (other < groups_.routes.experts && storage_.tiles_before[other] <= index) expert = other;
    }
    const unsigned rows = rows_of(expert), parts = ceil_div<unsigned>(rows, kTokens);
    const unsigned local = index - storage_.tiles_before[expert];
    const unsigned band = local / tile_columns_ / kBandHeight * kBandHeight;
    const unsigned within = local - band * tile_columns_, height = min(parts - band, unsigned{kBandHeight});
    const unsigned part = band + within % height, steps = ceil_div<unsigned>(rows, kStep);
    const auto start = [&](unsigned i) { return kStep * (steps / parts * i + min(i, steps % parts)); };
    return {expert, int(storage_.starts[expert] + start(part)), int(within / height * tile_n_),
            short(min(rows, start(part + 1)) - start(part)), parts == 1};
  }

  CUTLASS_DEVICE int token_of(int row) const {
    const Routes& routes = groups_.routes;
    return routes.starts ? __ldcg(routes.token_of_row + row) : storage_.token_of_row[row];
  }

  CUTLASS_DEVICE void publish(TileQueue<kTokens>& queue, int turn, ExpertTile tile) const {
    constexpr int kRounds = kMayGather ? kTokens / 32 : 0;
    int tokens[kTokens / 32] = {};
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      if (tile.rows > 0 && groups_.gathers)
        tokens[i] = token_of(tile.first_row + min(32 * i + lane(), tile.rows - 1));
    }
    queue.released[turn % 2].wait(turn / 2 % 2 ^ 1);
#pragma unroll
    for (int i = 0; i < kRounds; ++i) queue.tokens[turn % 2][32 * i + lane()] = tokens[i];
    if (lane() == 0) queue.tiles[turn % 2] = tile;
    queue.ready[turn % 2].arrive();
  }

  const Groups& groups_;
  const int tile_n_;
  const unsigned tile_columns_;
  Storage& storage_;
};

}  // namespace cutlass_glu::detail::sm90
