// The Hopper GEMM for float8 with scales that change along K. It is persistent, and loads as the ping-pong
// kernel does. But scaled sums take more registers, so the two consumer warpgroups share each tile, and one
// scales its part while the tensor cores work for the other. It takes no cluster.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/sm90/cooperative_finisher.cuh"
#include "kernels/sm90/cooperative_mainloop.cuh"
#include "kernels/sm90/persistent_tiles.cuh"

namespace cutlass_glu::detail::sm90 {

template <class Stored, class Element, class TileShape, class StageCount, class Instruction, class Gates,
          Pass kPass>
struct CooperativeGemm {
  static constexpr int kTileM = cute::size<0>(TileShape{});
  static constexpr int kColumns = cute::size<1>(TileShape{}) * weight_count(kPass) / 2;  // Of each box.

  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static constexpr int kBlocksPerSm = 1;
  static constexpr int kSharedLimit = kSharedBytesPerBlock;
  static constexpr bool kStartsEarly = true;

  using Stages = Pipeline<Stored, kTileM, kColumns, StageCount::value>;
  using Tiles = BlockTiles<Stages, kPass>;
  using Scales = ScaleProducer<Stages, kTileM>;
  using Product = CooperativeMainloop<Instruction, Stages, kTileM, kColumns>;
  using Finisher = CooperativeFinisher<Element, Gates, kColumns, weight_count(kPass) == 2, true>;
  static_assert(kTileM == 128 && cute::size<2>(TileShape{}) == Stages::kDepth);

  struct SharedStorage {
    Stages stages;
    typename Finisher::Storage warps[8];
    StageScales<kTileM> scales[StageCount::value];
    typename Stages::Barriers barriers;
  };

  struct Params {
    Tiling tiling;
    Output output;
    Float8 float8;
    bool stores_by_tma;
    CUtensorMap y_map;
  };

  static Params make_params(const Problem& problem, const Plan& plan) {
    using Boxes = typename Finisher::Boxes;
    const bool stores_by_tma = problem.output.y && Boxes::can_store(problem.output);
    return {Tiling::of(problem, plan), problem.output, problem.float8, stores_by_tma,
            stores_by_tma ? Boxes::make_map(problem.output) : CUtensorMap{}};
  }

  CUTLASS_DEVICE static void run(const Params& params, SharedStorage& shared) {
    const Tiles tiles(params.tiling);
    const int warp = cutlass::canonical_warp_idx_sync();
    tiles.start(warp, [&] {
      shared.barriers.init(2 * kWarpgroupThreads, kInputCount + Scales::kArrivals);
      if (params.stores_by_tma) cute::prefetch_tma_descriptor(&params.y_map);
    });

    const int warpgroup = cutlass::canonical_warp_group_idx();
    if (warpgroup == 0) {
      cutlass::arch::warpgroup_reg_dealloc<40>();
      if (warp == kInputCount) {
        produce_scales(params, tiles, shared);
      } else if (cute::elect_one_sync()) {
        tiles.produce(shared.stages, shared.barriers, warp);
      }
    } else {
      cutlass::arch::warpgroup_reg_alloc<232>();
      consume(params, tiles, shared, warpgroup - 1, warp - 4);
    }
  }

  CUTLASS_DEVICE static void produce_scales(const Params& params, const Tiles& tiles, SharedStorage& shared) {
    Scales scales(params.float8, shared.scales, shared.barriers);
    tiles.for_each([&](unsigned row, unsigned column, int k_tile, int k_step, bool) {
      scales.take_rows(row, params.output.m - 1);
      scales.feed(Finisher::places_of(params.output, 0, column), k_tile, k_step, params.tiling.k_tiles);
    });
    finish_copies();
  }

  CUTLASS_DEVICE static void consume(const Params& params, const Tiles& tiles, SharedStorage& shared,
                                     int consumer, int warp) {
    const Tiling& tiling = params.tiling;
    Product product(consumer, shared.stages, shared.scales, shared.barriers, tiling.k_tiles);
    wait_for_previous_kernel();

    for (int tile = tiles.first_tile; tile < tiling.order.count(); tile += tiling.clusters) {
      const auto [row, column] = tiles.origin(tiling.order[tile]);
      const int rows = params.output.m - int(row);
      if (rows <= 64 * consumer) {
        product.skip();
        continue;
      }
      const Finisher finisher(params.output, params.float8, shared.warps, warp, 0, column);
      float sums[kColumns] = {};
      product.run(sums);
      finisher.finish(sums, row + 16 * warp, rows - 16 * warp, product.takes_turns(rows), 0,
                      params.stores_by_tma ? &params.y_map : nullptr);
    }
    drain_stores();
  }
};

}  // namespace cutlass_glu::detail::sm90
