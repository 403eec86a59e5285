// The Hopper GEMM for the gradients of experts' weights: for each expert, x^T w over its own rows.
//
// One block makes the whole sum of a tile, so there are no atomics, and an expert with no rows gets zeros.
// The mainloop and the stores are those of the grouped passes, with x on wgmma's flexible side.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/sm90/early_start.cuh"
#include "kernels/sm90/flexible_mainloop.cuh"
#include "kernels/sm90/ragged_loads.cuh"
#include "kernels/sm90/transposer.cuh"

namespace cutlass_glu::detail::sm90 {

// Instructions is a tuple, with one for each count of boxes. There is no gate.
template <class Element, class TileShape, class StageCount, class Instructions, class Gates>
struct RaggedGemm {
  static constexpr int kRows = cute::size<0>(TileShape{});
  static_assert(kRows % kBoxSide == 0 && cute::size<1>(TileShape{}) == 2 * kBoxSide &&
                cute::size<2>(TileShape{}) == kTileK);

  // A tile can be over in two microseconds, so the gather cannot stop to find the next. A fourth warpgroup
  // has a warp for each box of x, and then one that schedules.
  enum Warpgroup { kGather, kFirstConsumer, kOthers = 3 };
  static constexpr int kBoxes = kRows / kBoxSide;
  static_assert(kBoxes == 3);

  static constexpr int kThreads = 4 * kWarpgroupThreads;
  static constexpr int kBlocksPerSm = 1;
  static constexpr int kSharedLimit = kSharedBytesPerBlock;
  static constexpr bool kStartsEarly = true;

  using Stages = Pipeline<Element, kRows, 2 * kBoxSide, StageCount::value, true>;
  using Product = FlexibleMainloop<Instructions, kRows, true>;
  using Rows = Transposer<Element, kRows>;

  struct SharedStorage {
    Stages stages;
    typename Rows::Storage chunks[2];
    RaggedSchedule schedule;
    typename Stages::Barriers barriers;
    Turns turns;
  };

  struct Params {
    RaggedInputs inputs;
    RaggedTiles tiles;
    Groups groups;
    Target results[2];
  };

  static Params make_params(const Problem& problem, const Plan& plan) {
    const Groups& groups = problem.groups;
    const Operand &x = problem.operands.x, &w = problem.operands.w;
    const Extents& extents = problem.extents;
    const auto x_map = [&](const void* data) {
      return data ? make_ragged_map({data, x.stride}, extents.m, extents.k) : CUtensorMap{};
    };
    const auto w_map = groups.gathers ? CUtensorMap{} : make_ragged_map(w, extents.m, extents.n);
    return {{{x_map(x.data), x_map(groups.second_x)}, w_map, w, groups.gathers},
            RaggedTiles(problem, plan),
            groups,
            {problem.traffic.writes[0], problem.traffic.writes[1]}};
  }

  // It follows a kernel of ours that came after the sort, so the starts can be read at once.
  CUTLASS_DEVICE static void run(const Params& params, SharedStorage& shared) {
    RaggedSchedule& schedule = shared.schedule;
    const Routes& routes = params.groups.routes;
    for (int i = threadIdx.x; i <= routes.experts; i += kThreads)
      schedule.starts[i] = __ldcg(routes.starts + i);
    if (threadIdx.x == kThreads - 1) {
      schedule.tiles.init(32, 3 * kWarpgroupThreads + kBoxes);
      schedule.batches.init(32, kWarpgroupThreads);
      shared.turns.init();
      shared.barriers.init(4, kWarpgroupThreads + kBoxes);
    }
    __syncthreads();
    wait_for_previous_kernel();

    const int warpgroup = cutlass::canonical_warp_group_idx();
    if (warpgroup == kGather || warpgroup == kOthers) {
      cutlass::arch::warpgroup_reg_dealloc<32>();
      produce(params, shared, warpgroup);
    } else {
      cutlass::arch::warpgroup_reg_alloc<224>();
      consume(params, shared, warpgroup - kFirstConsumer);
    }
  }

  CUTLASS_DEVICE static void produce(const Params& params, SharedStorage& shared, int warpgroup) {
    RaggedLoader<Stages> loader(params.inputs, shared.schedule, shared.stages, shared.barriers);
    const int warp = cutlass::canonical_warp_idx_sync() % 4;
    if (warpgroup == kGather) {
      loader.gather();
    } else if (warp == kBoxes) {
      shared.schedule.run(params.tiles, params.groups.routes.token_of_row, params.groups.tiles_taken);
    } else if (cute::elect_one_sync()) {
      loader.load_boxes(warp);
    }
  }

  CUTLASS_DEVICE static void consume(const Params& params, SharedStorage& shared, int consumer) {
    auto& tiles = shared.schedule.tiles;
    typename Stages::State state;
    for (int turn = 0;; ++turn) {
      // It is taken only after the mainloop, which has no registers to spare.
      const RaggedTile& tile = tiles.peek(turn);
      // The compiler must see that these are the same across the warp, or it serialises wgmma.
      const int width = __shfl_sync(kAllLanes, tile.of_x.count, 0),
                rows = __shfl_sync(kAllLanes, tile.rows, 0);
      if (width == 0) return;
      if (turn % 2 != consumer) {
        tiles.release(turn);
        state.advance(ceil_div<unsigned>(rows, kTileK));
        continue;
      }
      const float* units = params.groups.weighting.units;
      const float unit = units ? __ldcg(units + tile.expert) : 1;
      float accumulators[kRows] = {};
      const auto pass_turn = [&] { shared.turns.pass(consumer); };
      shared.turns.wait(consumer, turn);
      if (rows > 0) {
        Product::run(width, shared.stages, accumulators, shared.barriers, state, rows, pass_turn);
      } else {
        pass_turn();
      }
      RoundedHalf<Element, kRows> halves[2];
      CUTE_UNROLL
      for (int half = 0; half < 2; ++half)
        halves[half].fill([&](int i) { return unit * accumulators[half * kRows / 2 + i]; });
      store(params, tiles.take(turn), halves, Rows(shared.chunks[consumer], consumer));
    }
  }

  CUTLASS_DEVICE static void store(const Params& params, const RaggedTile& tile,
                                   const RoundedHalf<Element, kRows> (&halves)[2], const Rows& rows) {
    const Target& all = params.results[tile.part];
    const Target own{static_cast<Element*>(all.data) + tile.expert * params.groups.w_stride, all.stride};
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Span of_x = tile.of_x, of_w{tile.of_w.first + half * kBoxSide, tile.of_w.count - half * kBoxSide};
      if (params.groups.transposes) {
        rows.template store<false>(halves[half], own, of_w.first, of_x.first, of_w.count, of_x.count);
      } else {
        rows.store(halves[half], own, of_x.first, of_w.first, of_x.count, of_w.count);
      }
    }
  }
};

}  // namespace cutlass_glu::detail::sm90
