// The dual GEMM for Ampere and later: cp.async fills a ring of stages, and ldmatrix feeds mma.sync.
//
// A stage holds the rows of x and then, for each column of warps, its rows of w followed by its rows of v. So
// a warp multiplies by one plain B operand, and ends with the gate and the value of an output in one thread.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>
#include <cute/layout.hpp>
#include <cute/swizzle.hpp>

#include "kernels/sm80/finishers.cuh"
#include "kernels/tile_order.cuh"

namespace cutlass_glu::detail::sm80 {

template <class Element, class TileShape, class StageCount, class WarpCount, class Gates, Pass kPass>
struct MultistageGemm {
  static constexpr int kTileM = cute::size<0>(TileShape{});
  static constexpr int kTileN = cute::size<1>(TileShape{});
  static constexpr int kTileK = cute::size<2>(TileShape{});
  static_assert(kTileK == 32 || kTileK == 64);
  static constexpr int kStages = StageCount::value;
  static constexpr int kWarpsM = cute::size<0>(WarpCount{}), kWarpsN = cute::size<1>(WarpCount{});
  static constexpr int kWarpM = kTileM / kWarpsM, kWarpN = kTileN / kWarpsN;

  static constexpr int kThreads = 32 * kWarpsM * kWarpsN;
  static constexpr int kBlocksPerSm = 1;
  static constexpr int kSharedLimit = 163 * 1024;  // A100's. The planner skips tiles that a card cannot hold.
  static constexpr bool kStartsEarly = false;

  static constexpr int kStageRows = kTileM + 2 * kTileN;
  static constexpr int kUnitsPerRow = kTileK / kRowAlignment;  // Of 16 bytes.
  static constexpr int kRowsPerCopy = kThreads / kUnitsPerRow;
  static_assert(kTileM % kRowsPerCopy == 0 && 2 * kTileN % kRowsPerCopy == 0);
  static constexpr int kCopies = kStageRows / kRowsPerCopy;
  static constexpr int kSteps = kTileK / 16;  // mma.sync takes 16 of K at a time.
  static constexpr int kBlocksM = kWarpM / 16, kBlocksN = 2 * kWarpN / 16;

  using Mma = cute::conditional_t<cute::is_same_v<Element, cutlass::half_t>,
                                  cute::SM80_16x8x16_F32F16F16F32_TN, cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  using Finisher =
      cute::conditional_t<kPass == Pass::kForward, ForwardFinisher<Element, Gates, kBlocksM, kWarpN>,
                          TrainingFinisher<Element, Gates, kBlocksM, kWarpN, kPass>>;
  using Stage = cute::uint128_t[kStageRows * kUnitsPerRow];

  union SharedStorage {
    Stage stages[kStages];
    typename Finisher::Storage warps[kThreads / 32];
  };

  struct Params {
    Operand x, w, v;
    Output output;
    TileOrder order;
    int k;
    Traffic traffic;
  };

  static Params make_params(const Problem& problem, const Plan& plan) {
    return {problem.operands.x, problem.operands.w, problem.operands.v,
            problem.output,     TileOrder(plan),    static_cast<int>(problem.extents.k),
            problem.traffic};
  }

  // Where a 16-byte unit lies in a stage. The swizzle puts the eight rows of an ldmatrix in different banks,
  // and repeats every eight rows.
  CUTLASS_DEVICE static int position(int row, int unit) {
    return cute::Swizzle < kTileK == 32 ? 2 : 3, 0, 3 > ::apply(row * kUnitsPerRow + unit);
  }

  // One thread's share of the copies from global to shared memory.
  class Loader {
   public:
    CUTLASS_DEVICE Loader(const Params& params, int first_row, int first_column) {
      const int row = threadIdx.x / kUnitsPerRow, unit = threadIdx.x % kUnitsPerRow;
      position_ = position(row, unit);
      k_left_ = params.k - unit * kRowAlignment;
      x_rows_left_ = params.output.m - first_row - row;
      // Rows past an edge take the last one's address. Their results are never stored.
      const auto address = [&](const Operand& operand, int first, int offset, int rows) {
        const int clamped = first + min(offset, rows - 1 - first);
        return static_cast<const Element*>(operand.data) + clamped * operand.stride + unit * kRowAlignment;
      };
      CUTE_UNROLL
      for (int i = 0; i < kCopies; ++i) {
        if (i * kRowsPerCopy < kTileM) {
          sources_[i] = address(params.x, first_row, i * kRowsPerCopy + row, params.output.m);
        } else {
          const int stacked = i * kRowsPerCopy - kTileM + row;
          sources_[i] = address(stacked / kWarpN % 2 ? params.v : params.w, first_column,
                                stacked / (2 * kWarpN) * kWarpN + stacked % kWarpN, params.output.n);
        }
      }
    }

    // Issues part `part` of `parts` of the next K tile. cp.async fills what lies past K with zeros.
    CUTLASS_DEVICE void copy(Stage& stage, int part, int parts) {
      const int bytes = min(max(k_left_, 0), kRowAlignment) * kElementBytes;
      CUTE_UNROLL
      for (int i = 0; i < kCopies; ++i) {
        if (i * parts / kCopies != part) continue;
        // With few tokens, every block would otherwise fetch the last one again and again, from one L2 slice.
        const bool past_x = i * kRowsPerCopy < kTileM && i * kRowsPerCopy >= x_rows_left_;
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                         cute::cast_smem_ptr_to_uint(&stage[position_ + i * kThreads])),
                     "l"(sources_[i]), "r"(past_x ? 0 : bytes));
        sources_[i] += kTileK;
      }
      if (part == parts - 1) {
        k_left_ -= kTileK;
        cute::cp_async_fence();
      }
    }

   private:
    const Element* sources_[kCopies];
    int position_, k_left_, x_rows_left_;
  };

  // One warp's operands for one step, as 16 x 16 blocks.
  struct Fragments {
    uint32_t a[kBlocksM][4], b[kBlocksN][4];

    CUTLASS_DEVICE void load(const Stage& stage, int step, int warp_m, int warp_n) {
      const int lane = threadIdx.x % 32;
      const auto* x = &stage[position(warp_m * kWarpM + lane % 16, 2 * step + lane / 16)];
      const auto* weights =
          &stage[position(kTileM + warp_n * 2 * kWarpN + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2)];
      CUTE_UNROLL
      for (int i = 0; i < kBlocksM; ++i) {
        cute::SM75_U32x4_LDSM_N::copy(x[16 * i * kUnitsPerRow], a[i][0], a[i][1], a[i][2], a[i][3]);
      }
      CUTE_UNROLL
      for (int j = 0; j < kBlocksN; ++j) {
        cute::SM75_U32x4_LDSM_N::copy(weights[16 * j * kUnitsPerRow], b[j][0], b[j][1], b[j][2], b[j][3]);
      }
    }

    CUTLASS_DEVICE void multiply(float* accumulators) const {
      CUTE_UNROLL
      for (int i = 0; i < kBlocksM; ++i) {
        CUTE_UNROLL
        for (int visited = 0; visited < 2 * kBlocksN; ++visited) {
          // Back and forth, so that consecutive instructions always share an operand.
          const int group = i % 2 ? 2 * kBlocksN - 1 - visited : visited;
          float* d = accumulators + 4 * (i * 2 * kBlocksN + group);
          const uint32_t* columns = &b[group / 2][group % 2 * 2];
          Mma::fma(d[0], d[1], d[2], d[3], a[i][0], a[i][1], a[i][2], a[i][3], columns[0], columns[1], d[0],
                   d[1], d[2], d[3]);
        }
      }
    }
  };

  CUTLASS_DEVICE static void run(const Params& params, SharedStorage& shared) {
    const TileIndex index = params.order[blockIdx.x];
    const int first_row = index.m * kTileM, first_column = index.n * kTileN;
    const int warp = threadIdx.x / 32, warp_m = warp % kWarpsM, warp_n = warp / kWarpsM;

    Loader loader(params, first_row, first_column);
    CUTE_UNROLL
    for (int stage = 0; stage < kStages - 1; ++stage) loader.copy(shared.stages[stage], 0, 1);
    Finisher finisher(params.output, shared.warps[warp],
                      {unsigned(first_row) + warp_m * kWarpM, unsigned(first_column) + warp_n * kWarpN});

    float accumulators[kBlocksM * kBlocksN * 8] = {};
    Fragments fragments[2];  // The next step's operands load while this step's are multiplied.
    int reading = 0, writing = kStages - 1;
    cute::cp_async_wait<kStages - 2>();
    __syncthreads();
    fragments[0].load(shared.stages[reading], 0, warp_m, warp_n);

    CUTE_NO_UNROLL
    for (int k_left = params.k; k_left > 0; k_left -= kTileK) {
      CUTE_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        if (step == kSteps - 1) {
          cute::cp_async_wait<kStages - 2>();
          __syncthreads();
          writing = reading;
          reading = reading == kStages - 1 ? 0 : reading + 1;
        }
        fragments[(step + 1) % 2].load(shared.stages[reading], (step + 1) % kSteps, warp_m, warp_n);
        if (step < kSteps - 1) loader.copy(shared.stages[writing], step, kSteps - 1);
        fragments[step % 2].multiply(accumulators);
      }
    }

    // The epilogue reuses the stages' memory.
    cute::cp_async_wait<0>();
    __syncthreads();
    finisher.finish(accumulators, params.traffic);
  }
};

}  // namespace cutlass_glu::detail::sm80
