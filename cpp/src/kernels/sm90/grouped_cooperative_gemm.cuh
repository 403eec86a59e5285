// The Hopper GEMM for float8 experts: the tiles and the loads of the grouped kernel, and the consumers of the
// cooperative one.
//
// So the tokens take wgmma's 64-row side. A thread then needs two of their scales in each stage, and holds a
// whole group of a row of y with three others.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/sm90/cooperative_finisher.cuh"
#include "kernels/sm90/cooperative_mainloop.cuh"
#include "kernels/sm90/expert_loads.cuh"

namespace cutlass_glu::detail::sm90 {

template <class Stored, class Element, class TileShape, class StageCount, class Instruction, class Gates,
          Pass kPass>
struct GroupedCooperativeGemm {
  static constexpr int kTokens = cute::size<0>(TileShape{}), kTileN = cute::size<1>(TileShape{});
  static constexpr int kColumns = kTileN * weight_count(kPass) / 2;  // Of each box.
  static constexpr bool kIsGated = weight_count(kPass) == 2;

  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static constexpr int kBlocksPerSm = 1;
  static constexpr int kSharedLimit = kSharedBytesPerBlock;
  static constexpr bool kStartsEarly = true;

  enum Warp { kScaleWarp = 2, kSchedulerWarp };  // After one for each box of weights. Those two also gather.
  static constexpr int kGatherThreads = 32 * kScaleWarp;

  using Stages = Pipeline<Stored, kTokens, kColumns, StageCount::value>;
  using Scheduler = TileScheduler<kTokens, kIsGated, 64>;
  using Loader = ExpertLoader<Stages, kTokens, false, kGatherThreads>;
  using Scales = ScaleProducer<Stages, kTokens>;
  using Product = CooperativeMainloop<Instruction, Stages, kTokens, kColumns>;
  using Finisher = CooperativeFinisher<Element, Gates, kColumns, kIsGated>;
  static_assert((kTokens == 64 || kTokens == 128) && cute::size<2>(TileShape{}) == Stages::kDepth);

  struct SharedStorage {
    Stages stages;
    StageScales<kTokens> scales[StageCount::value];
    typename Finisher::Storage warps[8];
    typename Scheduler::Storage table;
    TileQueue<kTokens> queue;
    typename Stages::Barriers barriers;
  };

  struct Params {
    WeightBoxes weights;
    CUtensorMap token_map;  // Unless it gathers.
    Output output;
    Groups groups;
    Float8 float8;
    int k_tiles, tile_columns;
  };

  static Params make_params(const Problem& problem, const Plan& plan) {
    return {make_weight_boxes(problem, plan),
            problem.groups.gathers ? CUtensorMap{} : make_token_map(problem, Loader::kTokenBox),
            problem.output,
            problem.groups,
            problem.float8,
            int(ceil_div<int64_t>(problem.extents.k, Stages::kDepth)),
            plan.tile_columns};
  }

  CUTLASS_DEVICE static void run(const Params& params, SharedStorage& shared) {
    const int warp = cutlass::canonical_warp_idx_sync();
    const bool gathers = kIsGated && params.groups.gathers;
    if (threadIdx.x == 0) {
      for (const CUtensorMap& map : params.weights.maps) cute::prefetch_tma_descriptor(&map);
      if (!gathers) cute::prefetch_tma_descriptor(&params.token_map);
    } else if (threadIdx.x == 32) {
      shared.queue.init((gathers ? kGatherThreads : 2) + 32 + 2 * kWarpgroupThreads);
      shared.barriers.init(2 * kWarpgroupThreads, 2 + (gathers ? kGatherThreads : 1) + Scales::kArrivals);
    }
    __syncthreads();

    const int warpgroup = cutlass::canonical_warp_group_idx();
    if (warpgroup == 0) {
      cutlass::arch::warpgroup_reg_dealloc<56>();
      produce(params, shared, warp, gathers);
    } else {
      cutlass::arch::warpgroup_reg_alloc<224>();
      consume(params, shared, warpgroup - 1, warp - 4);
    }
  }

  // It follows the kernel that rounds its tokens, so only those and their scales must wait.
  CUTLASS_DEVICE static void produce(const Params& params, SharedStorage& shared, int warp, bool gathers) {
    Loader loader(shared.stages, shared.barriers, shared.queue, params.weights,
                  params.k_tiles * Stages::kDepth);
    if (warp == kSchedulerWarp) {
      Scheduler scheduler(params.groups, kTileN, params.tile_columns, shared.table);
      for (int turn = 0; scheduler.claim(shared.queue, turn);) ++turn;
    } else if (warp == kScaleWarp) {
      produce_scales(params, shared, loader, gathers);
    } else if (gathers) {
      wait_for_previous_kernel();
      loader.gather({params.float8.x.data, params.float8.x.stride}, warp);
    } else if (cute::elect_one_sync()) {
      loader.load_weights(warp);
    }
  }

  // And the tokens too, if they are in order.
  CUTLASS_DEVICE static void produce_scales(const Params& params, SharedStorage& shared, const Loader& loader,
                                            bool gathers) {
    Scales scales(params.float8, shared.scales, shared.barriers);
    for (int turn = 0;; ++turn) {
      const ExpertTile tile = shared.queue.take(turn, [&](const int* tokens) {
        if (gathers) scales.take_rows(tokens);
      });
      if (tile.rows == 0) break;
      if (!gathers) scales.take_rows(tile.first_row, tile.first_row + tile.rows - 1);
      scales.feed(Finisher::places_of(params.output, tile.expert, tile.column), 0, 1, params.k_tiles,
                  [&](int stage, int k_tile) {
                    if (!gathers && cute::elect_one_sync())
                      loader.load_token_boxes(&params.token_map, tile, stage, k_tile * Stages::kDepth);
                  });
    }
    finish_copies();
  }

  CUTLASS_DEVICE static void consume(const Params& params, SharedStorage& shared, int consumer, int warp) {
    Product product(consumer, shared.stages, shared.scales, shared.barriers, params.k_tiles);
    wait_for_previous_kernel();

    for (int turn = 0;; ++turn) {
      const ExpertTile tile = shared.queue.take(turn);
      // The compiler must see that this is the same across the warp, or it serialises wgmma.
      const int rows = __shfl_sync(kAllLanes, int{tile.rows}, 0);
      if (rows == 0) return;
      if (rows <= 64 * consumer) {
        product.skip();
        continue;
      }
      const Finisher finisher(params.output, params.float8, shared.warps, warp, tile.expert, tile.column);
      float sums[kColumns] = {};
      product.run(sums);
      finisher.finish(sums, tile.first_row + 16 * warp, rows - 16 * warp, product.takes_turns(rows),
                      tile.expert * params.groups.bias_stride);
    }
  }
};

}  // namespace cutlass_glu::detail::sm90
