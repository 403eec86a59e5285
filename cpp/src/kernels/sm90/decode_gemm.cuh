// The Hopper dual GEMM for few tokens, where the job is to stream the weights once, on every SM.
//
// The operands are swapped: weights take wgmma's 64-row side and tokens its flexible one, so x is not padded
// to 64 rows. A block loads only as many of the 64 rows as spreads the weights evenly over the GPU; the other
// rows hold stale data, and their results are never read. The blocks of a cluster split K, and add their
// partial sums in rank order before the activation, so every run gives the same bits.
//
// In float8, one more warp loads the scales. With one weight, the two boxes are neighbouring columns.
#pragma once

#include "kernels/epilogue.cuh"
#include "kernels/sm90/loads.cuh"
#include "kernels/sm90/scaled_decode_mainloop.cuh"
#include "kernels/tile_order.cuh"

namespace cutlass_glu::detail::sm90 {

template <class Stored, class Element, class TileShape, class StageCount, class Instruction, class Gates,
          Pass kPass>
struct DecodeGemm {
  static constexpr bool kIsScaled = sizeof(Stored) == 1, kIsGated = weight_count(kPass) == 2;
  static constexpr int kTokens = cute::size<0>(TileShape{});
  static constexpr int kTileN = cute::size<1>(TileShape{}) * weight_count(kPass) / 2;  // Of each box.
  static constexpr int kStages = StageCount::value;
  static constexpr int kMaxSplit = 8;

  // The consumers, then the producers.
  static constexpr int kThreads = kWarpgroupThreads + 32 * (kInputCount + kIsScaled);
  static constexpr int kBlocksPerSm = kTokens <= 32 ? 2 : 1;
  static constexpr int kSharedLimit = kSharedBytesPerBlock;
  static constexpr bool kStartsEarly = true;

  using Stages = Pipeline<Stored, kTokens, kTileN, kStages>;
  static_assert(kTileN == 64 && cute::size<2>(TileShape{}) == Stages::kDepth);
  using Scales = ScaleProducer<Stages, kTokens>;
  using Product = Mainloop<Instruction, 2 * kTileN, kTokens>;

  // In the last step each thread finishes four neighbouring columns of some tokens.
  static constexpr int kQuads = kTileN / 4;
  static constexpr int kTokensPerPass = kThreads / kQuads;

  struct SharedStorage {
    union {
      Stages stages;
      float sums[kTokens][2 * kTileN + 4];  // Gates, then values; padded against bank conflicts.
    };
    typename Stages::Barriers barriers;
    StageScales<kTokens> scales[kIsScaled ? kStages : 1];
  };

  struct Params {
    Inputs inputs;
    Output output;
    TileOrder order;
    int tile_m, tile_n;  // tile_n is of each box, and a multiple of 4.
    int split_log2;
    Float8 float8;
  };

  static Params make_params(const Problem& problem, const Plan& plan) {
    return {make_inputs(problem, plan),
            problem.output,
            TileOrder(plan),
            plan.tile_m,
            plan.tile_n * weight_count(kPass) / 2,
            __builtin_ctz(plan.kernel->cluster.k),
            problem.float8};
  }

  // This block's tile, and its share of K.
  struct Work {
    int split, rank, first_token, first_column, second, k_begin, k_end;

    CUTLASS_DEVICE explicit Work(const Params& params) {
      split = 1 << params.split_log2;
      rank = cute::block_rank_in_cluster();
      const TileIndex index = params.order[blockIdx.x >> params.split_log2];
      first_token = index.m * params.tile_m;
      second = kIsGated ? 0 : params.tile_n;
      first_column = index.n * (params.tile_n + second);
      k_begin = params.inputs.k_tiles * rank >> params.split_log2;
      k_end = params.inputs.k_tiles * (rank + 1) >> params.split_log2;
    }

    CUTLASS_DEVICE BoxPlaces places(const Params& params) const {
      return {0, unsigned(first_column), second, params.output.n};
    }
  };

  // Of the columns that a thread finishes, by box.
  struct Columns {
    Element biases[2][4];
    StoredScales<4> scales;

    CUTLASS_DEVICE Columns(const Params& params, const Work& work) {
      const Output& output = params.output;
      const int offset = threadIdx.x % kQuads * 4;
      const int64_t column = int64_t{work.first_column} + offset;
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        biases[0][i] = load_bias<Element>(output.b, output, column + i);
        biases[1][i] = load_bias<Element>(kIsGated ? output.c : output.b, output, column + work.second + i);
      }
      if (kIsScaled && !has_blocks(params.float8)) scales.load(params.float8, work.places(params), offset, 1);
    }
  };

  CUTLASS_DEVICE static void run(const Params& params, SharedStorage& shared) {
    const Work work(params);
    const int input = cutlass::canonical_warp_idx_sync() - 4;
    const bool is_producer = input >= 0;
    if (threadIdx.x == 0)
      shared.barriers.init(kIsScaled ? kWarpgroupThreads : 4, kInputCount + kIsScaled * Scales::kArrivals);
    if (is_producer && !(kIsScaled && input == kInputCount) && cute::elect_one_sync())
      prefetch_descriptors(params.inputs.each[input]);
    // DRAM can start on the first K tile while the previous kernel finishes.
    if (const int offset = threadIdx.x % kTileN; threadIdx.x < 2 * kTileN && offset < params.tile_n) {
      const int box = threadIdx.x / kTileN;
      prefetch_row<Stages>(params.inputs.each[kW + box],
                           unsigned(work.first_column) + box * work.second + offset, work.k_begin);
    }
    __syncthreads();

    // Where it follows the kernel of ours that writes x, only x and its scales must wait.
    // A down projection leaves some SMs idle, onto which an early start would crowd the next kernel's blocks.
    if ((kIsGated && !kIsScaled) || input == kX) wait_for_previous_kernel(kIsGated);

    const Columns columns(params, work);
    auto accumulators = Product::make_accumulators();
    if (kIsScaled && input == kInputCount) {
      produce_scales(params, work, shared);
    } else if (is_producer) {
      if (cute::elect_one_sync()) produce(params, work, shared, input);
      __syncwarp();
    } else {
      consume(params, work, shared, accumulators);
    }
    // The sums overwrite the stages, which every warp must have finished reading. A barrier for the consumers
    // alone would do, but racecheck then loses sight of the producers, which wait at the next one.
    __syncthreads();
    if (!is_producer) store_sums(accumulators, shared);

    if (work.split > 1) {
      sync_cluster();
    } else {
      __syncthreads();
    }
    if constexpr (kIsGated) {
      Gates::select(params.output.gate, params.output.limits, [&](auto gate) {
        finish(params, work, shared, columns, 0, [&](const auto& sums, int i) {
          return gate.template visit<FastMath>(sums[0][i], sums[1][i], float(columns.biases[0][i]),
                                               float(columns.biases[1][i]));
        });
      });
    } else {
      CUTE_UNROLL
      for (int box = 0; box < 2; ++box) {
        finish(params, work, shared, columns, box,
               [&](const auto& sums, int i) { return sums[box][i] + float(columns.biases[box][i]); });
      }
    }
    // No block may exit while another still reads its sums.
    if (work.split > 1) sync_cluster();
  }

  CUTLASS_DEVICE static void produce(const Params& params, const Work& work, SharedStorage& shared,
                                     int input) {
    const Share whole{input == kX ? params.tile_m : params.tile_n};
    const unsigned first =
        input == kX ? work.first_token : unsigned(work.first_column) + (input == kV) * work.second;
    Producer(input, whole, shared.stages, shared.barriers)
        .feed(params.inputs.each[input], first, work.k_begin, 1, work.k_end - work.k_begin);
  }

  CUTLASS_DEVICE static void produce_scales(const Params& params, const Work& work, SharedStorage& shared) {
    Scales scales(params.float8, shared.scales, shared.barriers);
    scales.take_rows(work.first_token, params.output.m - 1);
    scales.feed(work.places(params), work.k_begin, 1, work.k_end - work.k_begin);
    finish_copies();
  }

  template <class Accumulators>
  CUTLASS_DEVICE static void consume(const Params& params, const Work& work, SharedStorage& shared,
                                     Accumulators& accumulators) {
    const int k_tiles = work.k_end - work.k_begin;
    if constexpr (kIsScaled) {
      ScaledDecodeMainloop<Instruction, Stages, kTokens>::run(shared.stages, shared.scales, shared.barriers,
                                                              work.places(params), k_tiles, accumulators);
    } else {
      typename Stages::State state;
      Product::run(shared.stages.weight_tensor(), shared.stages.x_tensor(), accumulators, shared.barriers,
                   state, k_tiles, work.rank, 1, [] {});
    }
  }

  template <class Accumulators>
  CUTLASS_DEVICE static void store_sums(const Accumulators& accumulators, SharedStorage& shared) {
    const auto coordinates = typename Product::Mma{}
                                 .get_slice(threadIdx.x)
                                 .partition_C(cute::make_identity_tensor(
                                     cute::Shape<cute::Int<2 * kTileN>, cute::Int<kTokens>>{}));
    CUTE_UNROLL
    for (int i = 0; i < cute::size(accumulators); ++i) {
      shared.sums[cute::get<1>(coordinates(i))][cute::get<0>(coordinates(i))] = accumulators(i);
    }
  }

  // Four neighbouring sums, over the whole of K.
  CUTLASS_DEVICE static cutlass::Array<float, 4> total(float* partial, int split) {
    using Quad = cutlass::AlignedArray<float, 4>;
    if (split == 1) return *reinterpret_cast<const Quad*>(partial);
    Quad parts[kMaxSplit] = {};
    CUTE_UNROLL
    for (int rank = 0; rank < kMaxSplit; ++rank) {
      if (rank < split) parts[rank] = *static_cast<const Quad*>(__cluster_map_shared_rank(partial, rank));
    }
    cutlass::Array<float, 4> sum = parts[0];
    CUTE_UNROLL
    for (int rank = 1; rank < kMaxSplit; ++rank) sum = sum + parts[rank];
    return sum;
  }

  // Stores `compute(sums, i)` for each of the thread's four columns, in the place of `box`.
  template <class Compute>
  CUTLASS_DEVICE static void finish(const Params& params, const Work& work, SharedStorage& shared,
                                    const Columns& own, int box, Compute compute) {
    const Output& output = params.output;
    const int offset = threadIdx.x % kQuads * 4;
    const int columns = min(params.tile_n, output.n - work.first_column - box * work.second) - offset;
    if (columns <= 0) return;
    float scales[2][4];
    own.scales.get(params.float8, scales);
    const int tokens = min(params.tile_m, output.m - work.first_token);
    CUTE_NO_UNROLL
    for (int token = threadIdx.x / kQuads * work.split + work.rank; token < tokens;
         token += kTokensPerPass * work.split) {
      cutlass::Array<float, 4> sums[] = {total(&shared.sums[token][offset], work.split),
                                         total(&shared.sums[token][kTileN + offset], work.split)};
      cutlass::Array<float, 4> exact;
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (kIsScaled && !has_blocks(params.float8)) {
          for (int j = 0; j < 2; ++j) sums[j][i] = scaled(sums[j][i], scales[j][i]);
        }
        exact[i] = compute(sums, i);
      }
      const auto results = cutlass::NumericArrayConverter<Element, float, 4>{}(exact);

      Element* y = static_cast<Element*>(output.y) + (work.first_token + token) * output.stride +
                   work.first_column + box * work.second + offset;
      if (columns >= 4 && reinterpret_cast<uintptr_t>(y) % sizeof(uint2) == 0) {
        *reinterpret_cast<uint2*>(y) = reinterpret_cast<const uint2&>(results);
      } else {
        CUTE_UNROLL
        for (int i = 0; i < 4; ++i) {
          if (i < columns) y[i] = results[i];
        }
      }
    }
  }
};

}  // namespace cutlass_glu::detail::sm90
