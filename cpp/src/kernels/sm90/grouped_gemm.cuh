// The Hopper GEMM for experts: persistent, with two consumer warpgroups that take alternate tiles.
//
// As in the decode kernel, weights take wgmma's 64-row side and tokens its flexible one. Each tile picks the
// narrowest instruction that holds its tokens, so an expert is padded to 16 rows. The up pass gathers its
// tokens and ends in the gate. The down pass is the same GEMM with one weight, and also gives the gradient
// of x. The branches' pass gathers too, has one weight, and ends in the gate's derivative.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/sm90/branch_epilogue.cuh"
#include "kernels/sm90/early_start.cuh"
#include "kernels/sm90/expert_loads.cuh"
#include "kernels/sm90/flexible_mainloop.cuh"

namespace cutlass_glu::detail::sm90 {

// Instructions is a tuple, with one for each multiple of kTokenStep.
template <class Element, class TileShape, class StageCount, class Instructions, class Gates, Pass kPass>
struct GroupedGemm {
  static constexpr int kTokens = cute::size<0>(TileShape{});
  static constexpr int kWeightRows = weight_count(kPass) * cute::size<1>(TileShape{});
  static_assert(kWeightRows == 128 && cute::size<2>(TileShape{}) == kTileK);
  static_assert(kTokens == 32 || kTokens % 64 == 0, "boxes and chunks must fill the tile");
  static constexpr bool kMayGather = !is_expert_down(kPass), kByK = is_by_k(kPass);

  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static constexpr int kBlocksPerSm = 1;
  static constexpr int kSharedLimit = kSharedBytesPerBlock;
  static constexpr bool kStartsEarly = true;

  using Stages = Pipeline<Element, kTokens, kByK ? kWeightRows : kWeightRows / 2, StageCount::value, kByK>;
  using Product = FlexibleMainloop<Instructions, kTokens>;
  using Scheduler = TileScheduler<kTokens, kMayGather>;
  using Loader = ExpertLoader<Stages, kTokens, kByK>;
  using Epilogue = cute::conditional_t<is_expert_branches(kPass), BranchEpilogue<Element, Gates, kTokens>,
                                       ExpertEpilogue<Element, Gates, kTokens, kPass>>;

  enum Warp { kTokenWarp = 2, kSchedulerWarp };  // After one for each box of weights.

  struct SharedStorage {
    Stages stages;
    typename Epilogue::Storage chunks[2];
    typename Scheduler::Storage table;
    TileQueue<kTokens> queue;
    typename Stages::Barriers barriers;
    Turns turns;
  };

  struct Params {
    WeightBoxes weights;
    CUtensorMap token_maps[2];  // For each part of K, unless it gathers.
    Operand x;                  // If it does.
    ExpertResults results;
    int k, tile_n, tile_columns;
  };

  static Params make_params(const Problem& problem, const Plan& plan) {
    const WeightBoxes weights = make_weight_boxes(problem, plan);
    const auto token_map = [&](int part) {
      const bool is_used = !problem.groups.gathers && part < weights.parts;
      return is_used ? make_token_map(problem, Loader::kTokenBox, part) : CUtensorMap{};
    };
    return {weights,
            {token_map(0), token_map(1)},
            problem.operands.x,
            {problem.output, problem.traffic, problem.groups, weights.rows},
            int(problem.extents.k),
            plan.tile_n,
            plan.tile_columns};
  }

  CUTLASS_DEVICE static void run(const Params& params, SharedStorage& shared) {
    const int warp = cutlass::canonical_warp_idx_sync();
    const bool gathers = kMayGather && params.results.groups.gathers;
    // After a chain of elections the compiler would take each warp to have diverged, and build every wgmma's
    // descriptors in the threads' own registers.
    if (threadIdx.x == 0) {
      for (const CUtensorMap& map : params.weights.maps) cute::prefetch_tma_descriptor(&map);
      if (!gathers) cute::prefetch_tma_descriptor(params.token_maps);
    } else if (threadIdx.x == 32) {
      shared.queue.init((gathers ? kWarpgroupThreads : kInputCount) + kWarpgroupThreads);
      shared.turns.init();
      shared.barriers.init(4, 2 + (gathers ? kWarpgroupThreads : 1));
    }
    __syncthreads();

    const int warpgroup = cutlass::canonical_warp_group_idx();
    if (warpgroup == 0) {
      if constexpr (kTokens > 64) cutlass::arch::warpgroup_reg_dealloc<56>();
      produce(params, shared, warp, gathers);
    } else {
      if constexpr (kTokens > 64) cutlass::arch::warpgroup_reg_alloc<224>();
      consume(params, shared, warpgroup - 1, warp % 4 == 0);
    }
  }

  CUTLASS_DEVICE static bool claim(const Params& params, SharedStorage& shared, int turn) {
    return Scheduler(params.results.groups, params.tile_n, params.tile_columns, shared.table)
        .claim(shared.queue, turn);
  }

  // A down pass always follows a kernel of ours, and needs at most its tokens from that. So its weights start
  // loading on each SM that has room.
  CUTLASS_DEVICE static void produce(const Params& params, SharedStorage& shared, int warp, bool gathers) {
    if (kMayGather || warp == kTokenWarp) wait_for_previous_kernel();
    Loader loader(shared.stages, shared.barriers, shared.queue, params.weights, params.k);
    if (gathers) {
      loader.gather(params.x, warp);
    } else if (warp == kSchedulerWarp) {
      for (int turn = 0, ends = 0; !kMayGather && ends < 2; ++turn) ends += !claim(params, shared, turn);
    } else if (cute::elect_one_sync()) {
      warp == kTokenWarp ? loader.load_tokens(params.token_maps) : loader.load_weights(warp);
    }
  }

  CUTLASS_DEVICE static void consume(const Params& params, SharedStorage& shared, int consumer,
                                     bool is_first_warp) {
    const int k_tiles = (kMayGather ? 1 : params.weights.parts) * ceil_div(params.k, kTileK);
    const auto pass_turn = [&] { shared.turns.pass(consumer); };
    typename Stages::State state;
    if (consumer == 1) state.advance(k_tiles);
    wait_for_previous_kernel();

    for (int turn = consumer;; turn += 2) {
      // The gather needs all four producer warps to keep up, and a consumer is idle until its turn.
      if (kMayGather && is_first_warp) claim(params, shared, turn);
      const ExpertTile tile = shared.queue.take(turn);
      // The compiler must see that the width is the same across the warp, or it serialises wgmma.
      const int rows = __shfl_sync(kAllLanes, int{tile.rows}, 0);
      if (rows == 0) return;
      float accumulators[kTokens] = {};
      shared.turns.wait(consumer, turn);
      Product::run(rows, shared.stages, accumulators, shared.barriers, state, k_tiles * kTileK, pass_turn);
      state.advance(k_tiles);  // Over the other consumer's tile.
      Epilogue(params.results, tile, shared.chunks[consumer], consumer).finish(accumulators);
    }
  }
};

}  // namespace cutlass_glu::detail::sm90
