// The ring of shared-memory stages between the TMA producers and the wgmma consumers.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/tensor.hpp>
#include <cutlass/pipeline/sm90_pipeline.hpp>

#include "kernels/sm90/tensor_map.h"

namespace cutlass_glu::detail::sm90 {

constexpr int kWarpgroupThreads = 128;
constexpr int kSharedBytesPerBlock = 227 * 1024;

// CuTe's has no memory clobber, so the compiler would be free to move plain loads and stores across it.
CUTLASS_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// A stage holds a tile of x and, stacked as one operand, a tile of w above the matching tile of v. With kByK
// there is one weight, stored as [k, n], and the stack is of its square boxes.
template <class Element, int kXRows, int kColumns, int kStages, bool kByK = false>
struct Pipeline {
  using State = cutlass::PipelineState<kStages>;
  static constexpr int kBytes = sizeof(Element), kDepth = kRowBytes / kBytes;
  static constexpr int kInputs = kByK ? kV : kInputCount;
  static constexpr int kPartRows = kByK ? kDepth : kColumns, kParts = kByK ? kColumns / kDepth : 2;

  alignas(1024) Element x[kStages][kXRows][kDepth];
  alignas(1024) Element weights[kStages][kParts][kPartRows][kDepth];

  struct Barriers {
    cutlass::arch::ClusterTransactionBarrier full[kStages];
    cutlass::arch::ClusterBarrier empty[kStages];

    // A stage is full once `writers` threads have arrived, and free again once `readers` warps have released
    // it.
    CUTLASS_DEVICE void init(int readers, int writers = kInputs) {
      CUTE_UNROLL
      for (int stage = 0; stage < kStages; ++stage) {
        full[stage].init(writers);
        empty[stage].init(readers);
      }
      cutlass::arch::fence_barrier_init();
    }

    // Waits for a free stage, and returns the barrier on which its `bytes` are to arrive.
    CUTLASS_DEVICE uint64_t* acquire(const State& state, int bytes) {
      empty[state.index()].wait(state.phase());
      full[state.index()].arrive_and_expect_tx(bytes);
      return reinterpret_cast<uint64_t*>(&full[state.index()]);
    }
  };

  // With kXByK, x is a stack of square boxes too.
  template <bool kXByK = false>
  CUTLASS_DEVICE auto x_tensor() {
    return view<kXRows, kXByK>(&x[0][0][0]);
  }
  CUTLASS_DEVICE auto weight_tensor() { return view<kParts * kPartRows, kByK>(&weights[0][0][0][0]); }

 private:
  template <int kRows, bool kRowsAreContiguous = false>
  CUTLASS_DEVICE static auto view(Element* data) {  // (row, k, stage)
    using namespace cute;
    constexpr Shape<Int<kRows>, Int<kDepth>, Int<kStages>> shape;
    if constexpr (kRowsAreContiguous) {
      return make_tensor(make_smem_ptr(data),
                         tile_to_shape(GMMA::Layout_MN_SW128_Atom<Element>{}, shape, Step<_2, _1, _3>{}));
    } else {
      return make_tensor(make_smem_ptr(data), tile_to_shape(GMMA::Layout_K_SW128_Atom<Element>{}, shape));
    }
  }
};

// One warpgroup's product of a kRows tile of `a` with a kColumns tile of `b`, over the stages of a pipeline.
template <class Instruction, int kRows, int kColumns>
struct Mainloop {
  using Mma = decltype(cute::make_tiled_mma(Instruction{}));
  static_assert(cute::size<1>(typename Mma::AtomShape_MNK{}) == kColumns);

  CUTLASS_DEVICE static auto make_accumulators() {
    return cute::partition_fragment_C(Mma{}, cute::Shape<cute::Int<kRows>, cute::Int<kColumns>>{});
  }

  // Sums k_tiles >= 1 stages. Each warp releases them to the first `sharers` blocks from `first_sharer` on.
  // `all_issued` runs as soon as the tensor cores need nothing more from this warpgroup.
  template <class A, class B, class Accumulators, class Barriers, class State, class Callback>
  CUTLASS_DEVICE static void run(const A& a, const B& b, Accumulators& accumulators, Barriers& barriers,
                                 State& state, int k_tiles, int first_sharer, int sharers,
                                 Callback all_issued) {
    using namespace cute;
    Mma mma;
    const auto thread = mma.get_slice(0);  // Descriptors are the same for every thread.
    const auto a_descriptors = thread.make_fragment_A(thread.partition_A(a));  // (1, row block, k, stage)
    const auto b_descriptors = thread.make_fragment_B(thread.partition_B(b));
    const int lane = threadIdx.x % 32;
    const auto release = [&](int stage) {
      barriers.empty[stage].arrive(first_sharer + lane, lane < sharers);
    };

    const auto issue_next = [&] {
      const int stage = state.index();
      barriers.full[stage].wait(state.phase());
      warpgroup_arrive();
      CUTE_UNROLL
      for (int k = 0; k < size<2>(a_descriptors); ++k) {
        gemm(mma, a_descriptors(_, _, k, stage), b_descriptors(_, _, k, stage), accumulators);
        mma.accumulate_ = GMMA::ScaleOut::One;
      }
      warpgroup_commit_batch();
      ++state;
      return stage;
    };

    // The first batch stands apart, so that the compiler sees the old accumulators die and reuses them.
    mma.accumulate_ = GMMA::ScaleOut::Zero;
    warpgroup_fence_operand(accumulators);
    int previous = issue_next();
    CUTE_NO_UNROLL
    for (int k_tile = 1; k_tile < k_tiles; ++k_tile) {
      const int stage = issue_next();
      // One batch stays in flight, so that the tensor cores have work while the next is issued.
      warpgroup_wait<1>();
      release(previous);
      previous = stage;
    }
    all_issued();
    warpgroup_wait<0>();
    warpgroup_fence_operand(accumulators);
    release(previous);
  }
};

}  // namespace cutlass_glu::detail::sm90
