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

template <int kCount>
CUTLASS_DEVICE void wait_for_part(float (&part)[kCount]) {
  cute::warpgroup_wait<0>();
  CUTE_UNROLL
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(part[i]);
}

// sum += factor * part, unless the weight's scale is 0; see scaled(). A branch here would serialise wgmma.
CUTLASS_DEVICE void add_part(float& sum, float part, float factor, float scale) {
  asm volatile(
      "{ .reg .pred counts; setp.neu.f32 counts, %3, 0f00000000; @counts fma.rn.f32 %0, %1, %2, %0; }"
      : "+f"(sum)
      : "f"(part), "f"(factor), "f"(scale));
}

// A warp frees a stage in the first `sharers` blocks from `first_sharer` on.
template <class Barriers>
CUTLASS_DEVICE void release_stage(Barriers& barriers, int stage, int first_sharer, int sharers) {
  const int lane = threadIdx.x % 32;
  __syncwarp();  // Every lane has read its scales.
  barriers.empty[stage].arrive(first_sharer + lane, lane < sharers);
}

// Which part of a tile of 128 tokens one of its two warpgroups takes. Each takes 64 tokens. But if there are
// no more than that, it is *narrow*: then each takes one span of both boxes, if there are two.
template <int kSpans>
struct TileShare {
  int consumer;
  bool is_narrow;

  // `rows` must be known to be the same across the warp, or the compiler serialises wgmma.
  CUTLASS_DEVICE TileShare(int consumer, int rows) : consumer(consumer), is_narrow(rows <= 64) {}

  CUTLASS_DEVICE bool is_idle() const { return kSpans == 1 && is_narrow && consumer == 1; }
  CUTLASS_DEVICE bool splits() const { return kSpans == 2 && is_narrow; }
  CUTLASS_DEVICE int first_row() const { return is_narrow ? 0 : 64 * consumer; }
  CUTLASS_DEVICE int first_span() const { return splits() ? consumer : 0; }
};

// Instructions is a tuple of the wgmmas that are one span and two spans wide. A span's sums are those of its
// first box and then of its second.
template <class Instructions, class Stages, int kSpans>
class CooperativeMainloop {
 public:
  static constexpr int kRows = 128;
  using Sums = float[kSpans][kSpan];

  CUTLASS_DEVICE CooperativeMainloop(Stages& stages, const StageScales<kRows>* scales,
                                     typename Stages::Barriers& barriers, int k_tiles, int sharers)
      : stages_(stages), scales_(scales), barriers_(barriers), k_tiles_(k_tiles), sharers_(sharers) {}

  // Adds up the next tile. A warpgroup that splits it gets its span in the place of the first.
  CUTLASS_DEVICE void run(TileShare<kSpans> share, Sums& sums) {
    const auto a = fragment_of_x();
    const auto x_at = [&](int block, int stage) {
      return [&, block, stage](int k) { return a(0, block, k, stage); };
    };
    if (share.splits()) {
      const auto b = fragment_of_weights<Narrow>();
      const auto start = [&](int stage, int, float* part) {
        CUTE_UNROLL
        for (int box = 0; box < 2; ++box) {
          start_part<Narrow>(
              x_at(0, stage), [&](int k) { return b(0, kSpans * box + share.consumer, k, stage); },
              part + box * kPiece, cute::make_int_sequence<kPiece>{});
        }
      };
      sweep<1>(0, share.consumer, start, sums);
    } else {
      const auto b = fragment_of_weights<Wide>();
      const auto start = [&](int stage, int chunk, float* part) {
        start_part<Wide>(
            x_at(share.consumer, stage), [&](int k) { return b(0, chunk, k, stage); }, part,
            cute::make_int_sequence<2 * kPiece>{});
      };
      sweep<kSpans>(64 * share.consumer, 0, start, sums);
    }
  }

  // For a warpgroup that has no part in the next tile.
  CUTLASS_DEVICE void skip() {
    CUTE_NO_UNROLL
    for (int left = k_tiles_; left > 0; --left, ++state_) {
      wait_for_stage();
      release_stage(barriers_, state_.index(), 0, sharers_);
    }
  }

 private:
  using Narrow = cute::tuple_element_t<0, Instructions>;
  using Wide = cute::tuple_element_t<1, Instructions>;
  static constexpr int kPiece = kSpan / 2;  // A thread's sums in one span of one box.

  CUTLASS_DEVICE auto fragment_of_x() const {  // (1, 64 rows, k, stage)
    const auto thread = cute::make_tiled_mma(Wide{}).get_slice(0);
    return thread.make_fragment_A(thread.partition_A(stages_.x_tensor()));
  }

  template <class Instruction>
  CUTLASS_DEVICE auto fragment_of_weights() const {
    const auto thread = cute::make_tiled_mma(Instruction{}).get_slice(0);
    return thread.make_fragment_B(thread.partition_B(stages_.weight_tensor()));
  }

  CUTLASS_DEVICE void wait_for_stage() const { barriers_.full[state_.index()].wait(state_.phase()); }

  // The registers hold one part, of two pieces, so a stage takes kChunks of those in turn. Between one part's
  // end and the next one's start this warpgroup does nothing but add, or the tensor cores would run dry.
  template <int kChunks, class Start>
  CUTLASS_DEVICE void sweep(int first_row, int first_span, Start start, Sums& sums) {
    const int row = first_row + threadIdx.x % kRows / 32 * 16 + threadIdx.x % 32 / 4;
    float part[2 * kPiece] = {};  // Left unset, it makes the compiler serialise wgmma.
    float of_weights[2 * kChunks], of_x[2];
    const auto begin = [&](int stage, int chunk) {
      cute::warpgroup_arrive(), start(stage, chunk, part), cute::warpgroup_commit_batch();
    };
    const auto add = [&](int chunk) {
      CUTE_UNROLL
      for (int i = 0; i < 2 * kPiece; ++i) {
        const int piece = 2 * chunk + i / kPiece, box = piece / kChunks, span = piece % kChunks;
        add_part(sums[span][box * kPiece + i % kPiece], part[i], of_weights[piece] * of_x[i / 2 % 2],
                 of_weights[piece]);
      }
    };

    int stage = state_.index();
    wait_for_stage(), begin(stage, 0);
    CUTE_UNROLL
    for (int i = 0; i < kChunks * kSpan; ++i) cute::warpgroup_fence_operand(sums[i / kSpan][i % kSpan]);
    CUTE_NO_UNROLL
    for (int left = k_tiles_;;) {
      const StageScales<kRows>& scales = scales_[stage];
      CUTE_UNROLL
      for (int piece = 0; piece < 2 * kChunks; ++piece)
        of_weights[piece] = scales.weights[piece / kChunks][first_span + piece % kChunks];
      of_x[0] = scales.x[row], of_x[1] = scales.x[row + 8];
      if constexpr (kChunks == 2) wait_for_part(part), add(0), begin(stage, 1);
      ++state_;
      if (--left > 0) wait_for_stage();
      wait_for_part(part), release_stage(barriers_, stage, 0, sharers_), add(kChunks - 1);
      if (left == 0) break;
      begin(stage = state_.index(), 0);
    }
  }

  Stages& stages_;
  const StageScales<kRows>* const scales_;
  typename Stages::Barriers& barriers_;
  const int k_tiles_, sharers_;
  typename Stages::State state_;
};

// One warpgroup, with two boxes of weights on the 64-row side. They may start anywhere in a span.
template <class Instruction, class Stages, int kTokens>
struct ScaledDecodeMainloop {
  static constexpr int kHalf = kTokens / 2;

  template <class Sums>
  CUTLASS_DEVICE static void run(Stages& stages, const StageScales<kTokens>* scales,
                                 typename Stages::Barriers& barriers, const BoxPlaces& places, int k_tiles,
                                 int rank, Sums& sums) {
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
      release_stage(barriers, stage, rank, 1);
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
