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

  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static constexpr int kBlocksPerSm = 1;
  static constexpr int kSharedLimit = kSharedBytesPerBlock;
  static constexpr bool kStartsEarly = true;

  using Stages = Pipeline<Element, kRows, 2 * kBoxSide, StageCount::value, true>;
  using Product = FlexibleMainloop<Instructions, kRows, true>;
  using Rows = Transposer<Element, kRows>;

  struct SharedStorage {
    Stages stages;
    typename Rows::Storage chunks[2];
    int starts[kMaxExperts + 1];
    RaggedQueue queue;
    typename Stages::Barriers barriers;
    Turns turns;
  };

  struct Params {
    RaggedInputs inputs;
    Target results[2];
    int64_t expert_stride;
    const int* starts;
    const float* units;  // Null, or what each expert's result is multiplied by.
    int experts;
  };

  static Params make_params(const Problem& problem, const Plan& plan) {
    const Groups& groups = problem.groups;
    const auto side = [&](const Operand& first, const void* second, int64_t columns, bool gathers) {
      const int64_t bytes = first.stride * kElementBytes;
      const bool is_plain = bytes == uint32_t(bytes) && columns % kRowAlignment == 0;
      RaggedSide made{{},
                      {first.data, second ? second : first.data},
                      bytes / 16,
                      is_plain ? uint32_t(bytes) : 0,
                      gathers};
      if (gathers) return made;
      made.maps[0] = make_square_map(first, problem.extents.m, columns);
      made.maps[1] =
          second ? make_square_map({second, first.stride}, problem.extents.m, columns) : made.maps[0];
      return made;
    };
    const auto& [x, w, v] = problem.operands;
    return {{{side(x, groups.second_x, problem.extents.k, groups.gathers),
              side(w, v.data, problem.extents.n, groups.gathers_w)},
             RaggedTiles(problem, plan, groups.second_x || v.data ? 2 : 1),
             groups.routes.token_of_row,
             groups.tiles_taken},
            {problem.traffic.writes[0], problem.traffic.writes[1]},
            groups.w_stride,
            groups.routes.starts,
            groups.weighting.units,
            groups.routes.experts};
  }

  // It follows a kernel of ours that came after the sort, so the starts can be read at once.
  CUTLASS_DEVICE static void run(const Params& params, SharedStorage& shared) {
    const int warp = cutlass::canonical_warp_idx_sync();
    for (int i = threadIdx.x; i <= params.experts; i += kThreads)
      shared.starts[i] = __ldcg(params.starts + i);
    if (warp == kThreads / 32 - 1 && cute::elect_one_sync()) {
      shared.queue.init(kThreads);
      shared.turns.init();
      shared.barriers.init(4, kWarpgroupThreads);
    }
    __syncthreads();
    wait_for_previous_kernel();

    const int warpgroup = cutlass::canonical_warp_group_idx();
    if (warpgroup == 0) {
      cutlass::arch::warpgroup_reg_dealloc<56>();
      RaggedLoader<Stages>(params.inputs, shared.starts, shared.stages, shared.barriers, shared.queue, warp)
          .run();
    } else {
      cutlass::arch::warpgroup_reg_alloc<224>();
      consume(params, shared, warpgroup - 1);
    }
  }

  CUTLASS_DEVICE static void consume(const Params& params, SharedStorage& shared, int consumer) {
    typename Stages::State state;
    for (int turn = 0;; ++turn) {
      // It is taken only after the mainloop, which has no registers to spare.
      const RaggedTile& tile = shared.queue.peek(turn);
      // The compiler must see that these are the same across the warp, or it serialises wgmma.
      const int height = __shfl_sync(kAllLanes, tile.extent[0], 0),
                rows = __shfl_sync(kAllLanes, tile.rows, 0);
      if (height == 0) return;
      if (turn % 2 != consumer) {
        state.advance(shared.queue.take(turn).k_tiles());
        continue;
      }
      const float unit = params.units ? __ldcg(params.units + tile.expert) : 1;
      float accumulators[kRows] = {};
      const auto pass_turn = [&] { shared.turns.pass(consumer); };
      shared.turns.wait(consumer, turn);
      if (rows > 0) {
        Product::run(height, shared.stages, accumulators, shared.barriers, state, rows, pass_turn);
      } else {
        pass_turn();
      }
      store(params, shared.queue.take(turn), accumulators, unit, Rows(shared.chunks[consumer], consumer));
    }
  }

  CUTLASS_DEVICE static void store(const Params& params, const RaggedTile& tile, const float (&sums)[kRows],
                                   float unit, const Rows& rows) {
    RoundedHalf<Element, kRows> halves[2];
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half)
      halves[half].fill([&](int i) { return unit * sums[half * kRows / 2 + i]; });
    const Target& all = params.results[tile.part];
    const Target own{static_cast<Element*>(all.data) + tile.expert * params.expert_stride, all.stride};
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      rows.store(halves[half], own, tile.origin[0], tile.origin[1] + half * kBoxSide, tile.extent[0],
                 tile.extent[1] - half * kBoxSide);
    }
  }
};

}  // namespace cutlass_glu::detail::sm90
