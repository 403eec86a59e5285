#pragma once

#include "kernels/sm90/scaled_parts.cuh"

namespace cutlass_glu::detail::sm90 {

// One warpgroup, with two boxes of weights on the 64-row side. They may start anywhere in a span.
template <class Instruction, class Stages, int kTokens>
struct ScaledDecodeMainloop {
  static constexpr int kHalf = kTokens / 2;

  template <class Sums>
  CUTLASS_DEVICE static void run(Stages& stages, const StageScales<kTokens>* scales,
                                 typename Stages::Barriers& barriers, const BoxPlaces& places, int k_tiles,
                                 Sums& sums) {
    const auto thread = cute::make_tiled_mma(Instruction{}).get_slice(0);
    const auto a = thread.make_fragment_A(thread.partition_A(stages.weight_tensor()));  // (1, box, k, stage)
    const auto b = thread.make_fragment_B(thread.partition_B(stages.x_tensor()));
    const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane / 4;
    cute::clear(sums);

    CUTE_NO_UNROLL
    for (typename Stages::State state; k_tiles > 0; --k_tiles, ++state) {
      const int stage = state.index();
      barriers.full[stage].wait(state.phase());
      float part[kTokens], of_weights[2][2];
      float2 of_x[kTokens / 8];
      cute::warpgroup_arrive();
      CUTE_UNROLL
      for (int box = 0; box < 2; ++box) {
        start_part<Instruction>([&](int k) { return a(0, box, k, stage); },
                                [&](int k) { return b(0, 0, k, stage); }, part + box * kHalf,
                                cute::make_int_sequence<kHalf>{});
      }
      cute::warpgroup_commit_batch();
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int box = i / 2, start = (places.column + box * places.second) % kSpan;
        of_weights[box][i % 2] = scales[stage].weights[box][(start + row + i % 2 * 8) / kSpan];
      }
      CUTE_UNROLL
      for (int i = 0; i < kTokens / 8; ++i)
        of_x[i] = reinterpret_cast<const float2*>(scales[stage].x)[4 * i + lane % 4];
      wait_for_part(part);
      release_stage(barriers, stage);
      CUTE_UNROLL
      for (int i = 0; i < kTokens; ++i) {
        const float scale = of_weights[i / kHalf][i / 2 % 2];
        const float2 pair = of_x[i % kHalf / 4];
        add_part(sums[i], part[i], scale * (i % 2 ? pair.y : pair.x), scale);
      }
    }
  }
};

}  // namespace cutlass_glu::detail::sm90
