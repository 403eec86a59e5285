// The Hopper dual GEMM for batches that lie between multiples of 128 tokens. It loads as the ping-pong kernel
// does, and its two consumers take alternate tiles too. But it multiplies as the experts' kernel does, with
// the tokens on wgmma's flexible side, so it pads them only to 8.
//
// That also lets it cut a last, partial wave into tiles of fewer tokens, one for each block; see Tail.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/sm90/flexible_mainloop.cuh"
#include "kernels/sm90/persistent_tiles.cuh"
#include "kernels/sm90/transposer.cuh"

namespace cutlass_glu::detail::sm90 {

template <class Element, class TileShape, class StageCount, class Instructions, class Gates, Pass kPass>
struct FlexibleGemm {
  static constexpr int kTokens = cute::size<0>(TileShape{}), kTileN = cute::size<1>(TileShape{});
  static_assert(kTileN == 64 && cute::size<2>(TileShape{}) == kTileK);

  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static constexpr int kBlocksPerSm = 1;
  static constexpr int kSharedLimit = kSharedBytesPerBlock;
  static constexpr bool kStartsEarly = true;

  using Stages = Pipeline<Element, kTokens, kTileN, StageCount::value>;
  using Tiles = BlockTiles<Stages, kPass>;
  using Product = FlexibleMainloop<Instructions, kTokens>;
  static_assert(Product::kNarrowest == kNarrowestFlexibleTile);
  using Rows = Transposer<Element, kTokens>;

  struct SharedStorage {
    Stages stages;
    typename Rows::Storage chunks[2];
    typename Stages::Barriers barriers;
    Turns turns;
  };

  struct Params {
    Tiling tiling;
    Input tail_x;  // In boxes of the tail's height.
    Output output;
    Tail tail;
    int tail_column;  // The first, in tiles.
  };

  static Params make_params(const Problem& problem, const Plan& plan) {
    const Input tail_x = plan.tail.tiles() > 0 ? make_inputs(problem, tail_of(plan)).each[kX] : Input{};
    return {Tiling::of(problem, plan), tail_x, problem.output, plan.tail, plan.tile_columns};
  }

  CUTLASS_DEVICE static void run(const Params& params, SharedStorage& shared) {
    const Tiles tiles(params.tiling);
    const int warp = cutlass::canonical_warp_idx_sync();
    tiles.start(warp, [&] {
      shared.turns.init();
      shared.barriers.init(4 * tiles.cluster_size);
    });

    const int warpgroup = cutlass::canonical_warp_group_idx();
    if (warpgroup == 0) {
      cutlass::arch::warpgroup_reg_dealloc<40>();
      if (warp < kInputCount && cute::elect_one_sync()) produce(params, tiles, shared, warp);
    } else {
      cutlass::arch::warpgroup_reg_alloc<232>();
      consume(params, tiles, shared, warpgroup - 1);
    }
  }

  CUTLASS_DEVICE static bool has_tail(const Params& params, const Tiles& tiles) {
    return tiles.first_tile < params.tail.tiles();
  }

  CUTLASS_DEVICE static uint2 tail_origin(const Params& params, const Tiles& tiles) {
    const int rows = params.tail.tile_rows;
    return tiles.origin({tiles.first_tile % rows, params.tail_column + tiles.first_tile / rows},
                        params.tail.tile_m);
  }

  CUTLASS_DEVICE static void produce(const Params& params, const Tiles& tiles, SharedStorage& shared,
                                     int input) {
    tiles.produce(shared.stages, shared.barriers, input, [&](Producer<Stages>& producer) {
      if (!has_tail(params, tiles)) return;
      const auto [row, column] = tail_origin(params, tiles);
      if (input == kX) producer.set_tile_rows(params.tail.tile_m);
      const Input& source = input == kX ? params.tail_x : params.tiling.inputs.each[input];
      producer.feed(source, input == kX ? row : column, 0, 1, params.tiling.k_tiles);
    });
  }

  CUTLASS_DEVICE static void consume(const Params& params, const Tiles& tiles, SharedStorage& shared,
                                     int consumer) {
    const Tiling& tiling = params.tiling;
    const Output& output = params.output;
    const auto pass_turn = [&] { shared.turns.pass(consumer); };
    const int end = tiling.order.count() + (has_tail(params, tiles) ? tiling.clusters : 0);
    typename Stages::State state;
    if (consumer == 1) state.advance(tiling.k_tiles);
    wait_for_previous_kernel();
    __builtin_assume(tiles.cluster_size > 0);

    for (int turn = consumer;; turn += 2) {
      const int tile = tiles.first_tile + turn * tiling.clusters;
      if (tile >= end) return;
      const bool is_tail = tile >= tiling.order.count();
      const auto [row, column] = is_tail ? tail_origin(params, tiles) : tiles.origin(tiling.order[tile]);
      const int rows = min(is_tail ? params.tail.tile_m : tiling.tile_m, output.m - int(row));
      const int64_t own_column = int64_t{column} + threadIdx.x / 32 % 4 * 16 + read_lane() / 4;
      const auto bias_at = [&](const void* bias, int set) {
        return load_bias<Element>(bias, output, own_column + 8 * set);
      };
      const Element biases[2][2] = {{bias_at(output.b, 0), bias_at(output.b, 1)},
                                    {bias_at(output.c, 0), bias_at(output.c, 1)}};

      float accumulators[kTokens] = {};
      shared.turns.wait(consumer, turn);
      Product::run(rows, shared.stages, accumulators, shared.barriers, state, tiling.k_tiles * kTileK,
                   pass_turn, tiles.cluster_size);
      state.advance(tiling.k_tiles);  // Over the other consumer's tile.

      const auto y = gated<Element, Gates>(accumulators, biases, output);
      const int columns = min(tiling.tile_n, output.n - int(column));
      Rows(shared.chunks[consumer], consumer).store(y, {output.y, output.stride}, row, column, rows, columns);
    }
  }
};

}  // namespace cutlass_glu::detail::sm90
