// The scales that go with each stage of a float8 pipeline, and the warp that loads them.
#pragma once

#include <cutlass/arch/barrier.h>

#include "kernels/sm90/early_start.cuh"
#include "kernels/sm90/unit_copy.cuh"
#include "kernels/sm90/weight_scales.cuh"

namespace cutlass_glu::detail::sm90 {

// So many columns of the result share a block's scale, even where a weight interleaves its branches.
constexpr int kSpan = kBlockSide / 2;

template <int kRows>
struct StageScales {
  alignas(
      16) float weights[2][2];  // By box: of the span in which it starts, and of the next. 1 without blocks.
  float x[kRows];
};

template <class Stages, int kRows>
class ScaleProducer {
 public:
  static constexpr int kPerLane = ceil_div(kRows, 32);
  static constexpr int kArrivals = 33;  // On each full barrier.

  CUTLASS_DEVICE ScaleProducer(const Float8& float8, StageScales<kRows>* scales,
                               typename Stages::Barriers& barriers)
      : float8_(float8), scales_(scales), barriers_(barriers) {}

  // For the rows of x from `first` on. Past `last`, that one stands in.
  CUTLASS_DEVICE void take_rows(unsigned first, unsigned last) {
    CUTE_UNROLL
    for (int i = 0; i < kPerLane; ++i) rows_[i] = min(first + 32 * i + lane_, last);
  }

  CUTLASS_DEVICE void take_rows(const int* rows) {
    CUTE_UNROLL
    for (int i = 0; i < kPerLane; ++i) rows_[i] = rows[32 * i + lane_];
  }

  // Fills `count` stages, as Producer does. `also` is called with each stage and its K tile once it is free.
  template <class Also>
  CUTLASS_DEVICE void feed(const BoxPlaces& places, int k_tile, int k_step, int count, Also also) {
    const int64_t x_step = int64_t{k_step} * float8_.x.rows;
    const float* sources[kPerLane];
    CUTE_UNROLL
    for (int i = 0; i < kPerLane; ++i)
      sources[i] = float8_.x.scales + int64_t{k_tile} * float8_.x.rows + rows_[i];

    CUTE_NO_UNROLL
    for (; count > 0; count -= 32) {
      // Each lane has those of one of the next 32 stages. The loop below must be short, since the consumers
      // leave this warp few turns to issue.
      const float4 own = of_weights(places, k_tile + k_step * min(lane_, count - 1));
      wait_for_previous_kernel();
      CUTE_NO_UNROLL
      for (int turn = 0; turn < min(count, 32); ++turn, k_tile += k_step, ++state_) {
        const int stage = state_.index();
        barriers_.empty[stage].wait(state_.phase());
        also(stage, k_tile);
        CUTE_UNROLL
        for (int i = 0; i < kPerLane; ++i) {
          if (kRows % 32 == 0 || lane_ < kRows) copy_word(&scales_[stage].x[32 * i + lane_], sources[i]);
          sources[i] += x_step;
        }
        cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&barriers_.full[stage]));
        if (lane_ == turn) {
          *reinterpret_cast<float4*>(scales_[stage].weights) = own;
          asm volatile("" ::: "memory");
          barriers_.full[stage].arrive();
        }
        __syncwarp();
      }
    }
  }

  CUTLASS_DEVICE void feed(const BoxPlaces& places, int k_tile, int k_step, int count) {
    feed(places, k_tile, k_step, count, [](int, int) {});
  }

 private:
  CUTLASS_DEVICE float4 of_weights(const BoxPlaces& places, int k_tile) const {
    if (!has_blocks(float8_)) return {1, 1, 1, 1};
    StoredScales<2> stored;
    stored.load(float8_, places, 0, kSpan, k_tile);
    float values[2][2];
    stored.get(float8_, values);
    return {values[0][0], values[0][1], values[1][0], values[1][1]};
  }

  const Float8& float8_;
  StageScales<kRows>* const scales_;
  typename Stages::Barriers& barriers_;
  const int lane_ = threadIdx.x % 32;
  int rows_[kPerLane];
  typename Stages::State state_{0, 1, 0};  // Every stage starts free, so the first lap must not wait.
};

}  // namespace cutlass_glu::detail::sm90
