#pragma once

#include "kernels/sm90/scaled_parts.cuh"

namespace cutlass_glu::detail::sm90 {

// One of two warpgroups, each of which takes 64 of a tile's kRows tokens, and both boxes of kColumns weights.
template <class Instruction, class Stages, int kRows, int kColumns>
class CooperativeMainloop {
 public:
  CUTLASS_DEVICE CooperativeMainloop(int consumer, Stages& stages, const StageScales<kRows>* scales,
                                     typename Stages::Barriers& barriers, int k_tiles)
      : consumer_(consumer), stages_(stages), scales_(scales), barriers_(barriers), k_tiles_(k_tiles) {}

  // Adds up the next tile.
  CUTLASS_DEVICE void run(float (&sums)[kColumns]) {
    if constexpr (kColumns == kPart) {
      run_with_two_parts(sums);
    } else {
      run_with_one_part(sums);
    }
  }

  // Whether the two may take turns to finish a tile of `rows` tokens. After a long K that gains nothing.
  CUTLASS_DEVICE bool takes_turns(int rows) const {
    constexpr int kMostTiles = 24;
    return rows > 64 && k_tiles_ > Stages::State::Stages && k_tiles_ <= kMostTiles;
  }

  // For a warpgroup that has no tokens in the next tile.
  CUTLASS_DEVICE void skip() {
    CUTE_NO_UNROLL
    for (int left = k_tiles_; left > 0; --left, ++state_) wait_for_stage(), release(state_.index());
  }

 private:
  static constexpr int kPart = 64;  // A thread's sums of one wgmma, which is two spans wide.

  struct Scales {
    float4 weights;
    float x[2];
  };

  CUTLASS_DEVICE void wait_for_stage() const { barriers_.full[state_.index()].wait(state_.phase()); }
  CUTLASS_DEVICE void release(int stage) const { release_stage(barriers_, stage); }

  // From sum `first` on.
  CUTLASS_DEVICE void start(int stage, int first, float (&part)[kPart]) const {
    const auto thread = cute::make_tiled_mma(Instruction{}).get_slice(0);
    const auto a = thread.make_fragment_A(thread.partition_A(stages_.x_tensor()));  // (1, consumer, k, stage)
    const auto b = thread.make_fragment_B(thread.partition_B(stages_.weight_tensor()));
    cute::warpgroup_arrive();
    start_part<Instruction>([&](int k) { return a(0, consumer_, k, stage); },
                            [&](int k) { return b(0, first / kPart, k, stage); }, part,
                            cute::make_int_sequence<kPart>{});
    cute::warpgroup_commit_batch();
  }

  CUTLASS_DEVICE Scales scales_of(int stage) const {
    const int row = 64 * consumer_ + threadIdx.x % kWarpgroupThreads / 32 * 16 + threadIdx.x % 32 / 4;
    const StageScales<kRows>& own = scales_[stage];
    return {*reinterpret_cast<const float4*>(own.weights), {own.x[row], own.x[row + 8]}};
  }

  CUTLASS_DEVICE static void add(float (&sums)[kColumns], int first, const float (&part)[kPart],
                                 const Scales& scales) {
    const float of_weights[2][2] = {{scales.weights.x, scales.weights.y},
                                    {scales.weights.z, scales.weights.w}};
    CUTE_UNROLL
    for (int i = 0; i < kPart; ++i) {
      const float scale =
          of_weights[(first + i) / (kColumns / 2)][(first + i) % (kColumns / 2) / (kSpan / 2)];
      add_part(sums[first + i], part[i], scale * scales.x[i / 2 % 2], scale);
    }
  }

  // The registers hold no more. While this warpgroup adds, the tensor cores work for the other.
  CUTLASS_DEVICE void run_with_one_part(float (&sums)[kColumns]) {
    int left = k_tiles_;
    CUTE_NO_UNROLL
    do {
      wait_for_stage();
      CUTE_NO_UNROLL
      while (add_stage(sums) & (--left > 0)) {
      }
    } while (left > 0);
  }

  // Returns whether the next has arrived, which it asks while it has to wait anyway.
  CUTLASS_DEVICE bool add_stage(float (&sums)[kColumns]) {
    const int stage = state_.index();
    bool has_arrived;
    ++state_;
    Scales scales;
    CUTE_UNROLL
    for (int first = 0; first < kColumns; first += kPart) {
      float part[kPart];
      start(stage, first, part);
      if (first == 0) scales = scales_of(stage);
      if (first > 0) has_arrived = __all_sync(~0u, barriers_.full[state_.index()].test_wait(state_.phase()));
      wait_for_part(part);
      if (first > 0) release(stage);
      add(sums, first, part, scales);
    }
    return has_arrived;
  }

  CUTLASS_DEVICE void run_with_two_parts(float (&sums)[kColumns]) {
    constexpr int kRun = 4;
    int left = k_tiles_;
    CUTE_NO_UNROLL
    for (; left >= kRun; left -= kRun) add_stages<kRun>(sums);
    CUTE_NO_UNROLL
    for (; left > 0; --left) add_stages<1>(sums);
  }

  // Each is added while the next is on its way. The compiler cannot follow that from one turn of a loop to
  // the next, and would serialise wgmma.
  template <int kCount>
  CUTLASS_DEVICE void add_stages(float (&sums)[kColumns]) {
    float parts[2][kPart];
    wait_for_stage(), start(state_.index(), 0, parts[0]);
    CUTE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int stage = state_.index();
      const Scales scales = scales_of(stage);
      ++state_;
      if (i + 1 < kCount) {
        wait_for_stage(), start(state_.index(), 0, parts[1 - i % 2]), wait_for_part<1>(parts[i % 2]);
      } else {
        wait_for_part(parts[i % 2]);
      }
      release(stage), add(sums, 0, parts[i % 2], scales);
      CUTE_UNROLL
      for (float& sum : sums) cute::warpgroup_fence_operand(sum);  // Before the part is used again.
    }
  }

  const int consumer_;
  Stages& stages_;
  const StageScales<kRows>* const scales_;
  typename Stages::Barriers& barriers_;
  const int k_tiles_;
  typename Stages::State state_;
};

}  // namespace cutlass_glu::detail::sm90
