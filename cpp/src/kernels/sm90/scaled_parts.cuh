// Products of float8 tiles whose scales change along K. The tensor cores sum one stage at a time, and each
// such part is then scaled and added in float32. That also mends their short accumulator.
#pragma once

#include "kernels/sm90/pipeline.cuh"
#include "kernels/sm90/scale_loads.cuh"

namespace cutlass_glu::detail::sm90 {

// Starts `part` = one stage's product, from the descriptors that `a(k)` and `b(k)` give.
template <class Instruction, class A, class B, int... kIndices>
CUTLASS_DEVICE void start_part(A a, B b, float* part, cute::int_sequence<kIndices...>) {
  constexpr int kInstructionK = 32;
  CUTE_UNROLL
  for (int k = 0; k < kBlockSide / kInstructionK; ++k)
    Instruction::fma(a(k), b(k), part[kIndices]..., cute::GMMA::ScaleOut(k > 0));
}

// The latest kLater parts may still be on their way.
template <int kLater = 0, int kCount>
CUTLASS_DEVICE void wait_for_part(float (&part)[kCount]) {
  cute::warpgroup_wait<kLater>();
  CUTE_UNROLL
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(part[i]);
}

// sum += factor * part, unless the weight's scale is 0; see scaled(). A branch here would serialise wgmma.
CUTLASS_DEVICE void add_part(float& sum, float part, float factor, float scale) {
  asm("{ .reg .pred counts; setp.neu.f32 counts, %3, 0f00000000; @counts fma.rn.f32 %0, %1, %2, %0; }"
      : "+f"(sum)
      : "f"(part), "f"(factor), "f"(scale));
}

// By every thread, since each has read scales from the stage.
template <class Barriers>
CUTLASS_DEVICE void release_stage(Barriers& barriers, int stage) {
  asm volatile("" ::: "memory");
  barriers.empty[stage].arrive();
}

}  // namespace cutlass_glu::detail::sm90
