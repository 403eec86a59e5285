// One warpgroup's product of two boxes of weights with as many tokens as a tile has.
#pragma once

#include "kernels/epilogue.cuh"
#include "kernels/sm90/expert_tiles.cuh"
#include "kernels/sm90/pipeline.cuh"

namespace cutlass_glu::detail::sm90 {

// The two consumers take the tensor cores in turn.
struct Turns {
  cutlass::arch::ClusterBarrier barriers[2];

  CUTLASS_DEVICE void init() {
    for (auto& barrier : barriers) barrier.init(4);
  }

  // `turn` counts the block's tiles.
  CUTLASS_DEVICE void wait(int consumer, int turn) const {
    if (turn > 0) barriers[consumer].wait((turn - 1) / 2 % 2);
  }

  CUTLASS_DEVICE void pass(int consumer) const {
    if (read_lane() == 0) barriers[1 - consumer].arrive();
  }
};

// Instructions is a tuple of wgmmas, whose widths rise in equal steps to kTokens. If it kIsRagged, x is
// stored by K, and the last stage is filled only as far as the instructions that K reaches.
template <class Instructions, int kTokens, bool kIsRagged = false>
struct FlexibleMainloop {
  static constexpr int kHalf = kTokens / 2;  // Of the accumulators, for each box.
  static constexpr int kNarrowest =
      cute::size<1>(typename cute::MMA_Traits<cute::tuple_element_t<0, Instructions>>::Shape_MNK{});
  static constexpr int kStep = (kTokens - kNarrowest) / (cute::tuple_size_v<Instructions> - 1);

  // Adds the stages of a K of `depth` >= 1 to the first `rows` tokens of each half. Both must be known to be
  // the same across the warp. `all_issued` runs once the tensor cores need nothing more from this warpgroup.
  // It releases each stage to the `sharers` blocks of a cluster, or with 0 to its own.
  template <class Stages, class Callback>
  CUTLASS_DEVICE static void run(int rows, Stages& stages, float (&accumulators)[kTokens],
                                 typename Stages::Barriers& barriers, typename Stages::State& state,
                                 int depth, Callback all_issued, int sharers = 0) {
    // Descriptors do not depend on the width, and CuTe is slow to compile for each.
    const auto thread = cute::make_tiled_mma(InstructionFor<kTokens>{}).get_slice(0);
    const auto a = thread.make_fragment_A(thread.partition_A(stages.weight_tensor()));  // (1, box, k, stage)
    const auto b = thread.make_fragment_B(thread.partition_B(stages.template x_tensor<kIsRagged>()));
    const auto release = [&](int stage) {
      const int lane = threadIdx.x % 32;
      if (sharers > 0) {
        barriers.empty[stage].arrive(lane, lane < sharers);
      } else if (lane == 0) {
        barriers.empty[stage].arrive();
      }
    };

    with_width<kTokens, kStep, kNarrowest>(rows, [&](auto width) {
      constexpr int kWidth = decltype(width)::value;
      int previous = -1;
      const auto add_stage = [&](auto issue_all) {
        const int stage = state.index();
        barriers.full[stage].wait(state.phase());
        issue_all([&](int k) {
          CUTE_UNROLL
          for (int box = 0; box < 2; ++box) {
            multiply<kWidth>(a(0, box, k, stage), b(0, 0, k, stage), accumulators + box * kHalf,
                             cute::make_int_sequence<kWidth / 2>{});
          }
        });
        // One batch stays in flight, so that the tensor cores have work while the next is issued.
        cute::warpgroup_wait<1>();
        if (previous >= 0) release(previous);
        previous = stage;
        ++state;
      };
      const auto whole = [&](auto issue) {
        cute::warpgroup_arrive();
        CUTE_UNROLL
        for (int k = 0; k < cute::size<2>(a); ++k) issue(k);
        cute::warpgroup_commit_batch();
      };
      if constexpr (kIsRagged) {
        CUTE_NO_UNROLL
        for (; depth > kTileK; depth -= kTileK) add_stage(whole);
        add_stage([&](auto issue) {
          int k = 0;
          CUTE_NO_UNROLL
          do {
            cute::warpgroup_arrive(), issue(k), cute::warpgroup_commit_batch();
          } while (++k * kInstructionK < depth);
        });
      } else {
        CUTE_NO_UNROLL
        do add_stage(whole);
        while ((depth -= kTileK) > 0);
      }
      all_issued();
      cute::warpgroup_wait<0>();
      CUTE_UNROLL
      for (int i = 0; i < kWidth / 2; ++i) {
        cute::warpgroup_fence_operand(accumulators[i]);
        cute::warpgroup_fence_operand(accumulators[kHalf + i]);
      }
      release(previous);
    });
  }

 private:
  static constexpr int kInstructionK = 16;

  template <int kWidth>
  using InstructionFor = cute::tuple_element_t<(kWidth - kNarrowest) / kStep, Instructions>;

  template <int kWidth, int... kIndices>
  CUTLASS_DEVICE static void multiply(uint64_t a, uint64_t b, float* sums, cute::int_sequence<kIndices...>) {
    InstructionFor<kWidth>::fma(a, b, sums[kIndices]...);
  }
};

}  // namespace cutlass_glu::detail::sm90
