// The Hopper dual GEMM: persistent and warp-specialised. Three threads feed two consumer warpgroups, which
// take alternate tiles, so that one's epilogue hides behind the other's mainloop.
//
// The tiles of w and v are stacked as one B operand, so a single wgmma of twice the tile's width reads x once
// and leaves the gate and the value of each output in the same thread. The backward of the down projection
// is the same GEMM with one weight.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/sm90/finishers.cuh"
#include "kernels/sm90/persistent_tiles.cuh"

namespace cutlass_glu::detail::sm90 {

// The tensor cores read Stored, and the epilogue reads and writes Element.
template <class Stored, class Element, class TileShape, class StageCount, class Instruction, class Gates,
          Pass kPass>
struct PersistentGemm {
  static constexpr int kTileM = cute::size<0>(TileShape{});
  static constexpr int kTileN = cute::size<1>(TileShape{});

  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static constexpr int kBlocksPerSm = 1;
  static constexpr int kSharedLimit = kSharedBytesPerBlock;
  static constexpr bool kStartsEarly = true;

  using Stages = Pipeline<Stored, kTileM, kTileN, StageCount::value, is_by_k(kPass)>;
  static_assert(cute::size<2>(TileShape{}) == Stages::kDepth);
  using Tiles = BlockTiles<Stages, kPass>;
  using Product = Mainloop<Instruction, kTileM, weight_count(kPass) * kTileN>;

  static constexpr int kConsumerWarps = 8;
  static constexpr int kRoom = (kSharedLimit - sizeof(Stages) - 1024) / kConsumerWarps;  // Less the barriers.
  using Finisher = FinisherFor<Stored, Element, Gates, kTileM, kTileN, kRoom, kPass>;

  struct SharedStorage {
    Stages stages;
    typename Finisher::Storage warps[kConsumerWarps];
    typename Stages::Barriers barriers;
    typename Finisher::Barriers warp_barriers[kConsumerWarps];
  };

  struct Params {
    Tiling tiling;
    typename Finisher::Params finisher;
    Output output;
  };

  static Params make_params(const Problem& problem, const Plan& plan) {
    return {Tiling::of(problem, plan), Finisher::make_params(problem, plan), problem.output};
  }

  CUTLASS_DEVICE static void run(const Params& params, SharedStorage& shared) {
    const Tiles tiles(params.tiling);
    const int warp = cutlass::canonical_warp_idx_sync();
    tiles.start(warp, [&] {
      for (auto& barriers : shared.warp_barriers) barriers.init();
      shared.barriers.init(4 * tiles.cluster_size);
      Finisher::prefetch_descriptors(params.finisher);
    });

    const int warpgroup = cutlass::canonical_warp_group_idx();
    if (warpgroup == 0) {
      cutlass::arch::warpgroup_reg_dealloc<40>();
      if (warp < Stages::kInputs && cute::elect_one_sync())
        tiles.produce(shared.stages, shared.barriers, warp);
    } else {
      cutlass::arch::warpgroup_reg_alloc<232>();
      consume(params, tiles, shared, warpgroup - 1);
    }
  }

  CUTLASS_DEVICE static void consume(const Params& params, const Tiles& tiles, SharedStorage& shared,
                                     int consumer) {
    using cutlass::arch::NamedBarrier;
    const Tiling& tiling = params.tiling;
    const int warp = cutlass::canonical_warp_idx_sync() % 4;
    const int k_tiles = tiling.k_tiles;
    auto& storage = shared.warps[4 * consumer + warp];
    auto& barriers = shared.warp_barriers[4 * consumer + warp];
    auto accumulators = Product::make_accumulators();

    typename Stages::State state;
    int tile = tiles.first_tile;
    if (consumer == 1) {
      tile += tiling.clusters;
      state.advance(k_tiles);
      NamedBarrier::arrive(2 * kWarpgroupThreads, 0u);  // The first turn is consumer 0's.
    }
    wait_for_previous_kernel();

    for (; tile < tiling.order.count(); tile += 2 * tiling.clusters) {
      const auto [row, column] = tiles.origin(tiling.order[tile]);
      Finisher finisher(params.finisher, params.output, storage, barriers, {row + 16 * warp, column});

      NamedBarrier::sync(2 * kWarpgroupThreads, uint32_t(consumer));
      const auto pass_turn = [&] {
        if (tile + tiling.clusters < tiling.order.count()) {
          NamedBarrier::arrive(2 * kWarpgroupThreads, uint32_t(1 - consumer));
        }
      };
      Product::run(shared.stages.x_tensor(), shared.stages.weight_tensor(), accumulators, shared.barriers,
                   state, k_tiles, 0, tiles.cluster_size, pass_turn);
      state.advance(k_tiles);  // Over the other consumer's tile.

      finisher.finish(accumulators, tiling.tile_m - 16 * warp, tiling.tile_n);
    }
    drain_stores();
  }
};

}  // namespace cutlass_glu::detail::sm90
