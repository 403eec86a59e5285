// How the blocks of a persistent dense GEMM share out the tiles, and load them.
#pragma once

#include "kernels/sm90/loads.cuh"
#include "kernels/sm90/pipeline.cuh"
#include "kernels/tile_order.cuh"

namespace cutlass_glu::detail::sm90 {

struct Tiling {
  Inputs inputs;
  TileOrder order;
  int tile_m, tile_n;        // A stage's rows past these hold stale data, whose results are not stored.
  int cluster_m, cluster_n;  // One may be 2. Run-time values, so that one binary serves every cluster.
  int clusters;
  int k_tiles;  // Of both sets of inputs.
  Inputs low_rank;

  static Tiling of(const Problem& problem, const Plan& plan) {
    const Cluster cluster = plan.kernel->cluster;
    const Inputs inputs = make_inputs(problem, plan), low_rank = make_low_rank_inputs(problem, plan);
    return {inputs,
            TileOrder(plan),
            plan.tile_m,
            plan.tile_n,
            cluster.m,
            cluster.n,
            plan.blocks / cluster.size(),
            inputs.k_tiles + low_rank.k_tiles,
            low_rank};
  }
};

// This block's place in its cluster, and the cluster's among the tiles.
template <class Stages, Pass kPass>
class BlockTiles {
 public:
  int cluster_size, first_tile;

  CUTLASS_DEVICE explicit BlockTiles(const Tiling& tiling) : tiling_(tiling) {
    const int rank = cute::block_rank_in_cluster();
    cluster_size = tiling.cluster_m * tiling.cluster_n;
    rank_m_ = rank & (tiling.cluster_m - 1);
    rank_n_ = rank & (tiling.cluster_n - 1);
    first_tile = blockIdx.x >> (cluster_size - 1);
  }

  // The first row and column. Unsigned, since an idle block of an edge cluster may lie past 2^31.
  CUTLASS_DEVICE uint2 origin(TileIndex index) const { return origin(index, tiling_.tile_m); }
  CUTLASS_DEVICE uint2 origin(TileIndex index, int tile_m) const {
    return {unsigned(index.m * tiling_.cluster_m + rank_m_) * tile_m,
            unsigned(index.n * tiling_.cluster_n + rank_n_) * tiling_.tile_n};
  }

  // By the whole block. One thread calls `set_up`, for the barriers, while the consumers start on DRAM.
  template <class SetUp>
  CUTLASS_DEVICE void start(int warp, SetUp set_up) const {
    if (warp <= Stages::kInputs && cute::elect_one_sync()) {
      warp < Stages::kInputs ? prefetch_descriptors(tiling_.inputs.each[warp]) : set_up();
    }
    if (threadIdx.x >= kWarpgroupThreads) prefetch_first_tile();
    if (cluster_size > 1) {
      sync_cluster();
    } else {
      __syncthreads();
    }
  }

  // Calls `load` with each tile's first row and column, its first K tile, and the step to the next.
  template <class Load>
  CUTLASS_DEVICE void for_each(Load load) const {
    for (int tile = first_tile; tile < tiling_.order.count(); tile += tiling_.clusters) {
      const TileIndex index = tiling_.order[tile];
      const auto [row, column] = origin(index);
      // Every other wave walks K backwards, to begin with the part of x that is still in L2. The column alone
      // decides, so that a token's result does not depend on its place in the batch.
      const bool backwards = index.n * tiling_.order.group_height() / tiling_.clusters % 2;
      load(row, column, backwards ? tiling_.inputs.k_tiles - 1 : 0, backwards ? -1 : 1, tile == first_tile);
    }
  }

  // By one thread for each input.
  CUTLASS_DEVICE void produce(Stages& stages, typename Stages::Barriers& barriers, int input) const {
    produce(stages, barriers, input, [](Producer<Stages>&) {});
  }

  // `then` may go on to feed more.
  template <class Then>
  CUTLASS_DEVICE void produce(Stages& stages, typename Stages::Barriers& barriers, int input,
                              Then then) const {
    Producer producer(input, share_of(input), stages, barriers);
    const int k_tiles = tiling_.inputs.k_tiles;
    for_each([&](unsigned row, unsigned column, int k_tile, int k_step, bool is_first) {
      // A float8 kernel follows the one that rounds its x, so its weights need not wait.
      if (is_first && (Stages::kBytes > 1 || input == kX)) wait_for_previous_kernel();
      if (kByK && input == kW) {
        producer.feed_by_k(tiling_.inputs.each[input], column, k_tile, k_step, k_tiles);
      } else {
        const unsigned first = input == kX ? row : input == kV ? column + second_offset() : column;
        producer.feed(tiling_.inputs.each[input], first, k_tile, k_step, k_tiles);
        if (!kByK && Stages::kBytes == kElementBytes && tiling_.k_tiles > k_tiles) {
          const Input& term = tiling_.low_rank.each[input];
          producer.feed(term, first, 0, 1, tiling_.k_tiles - k_tiles, term.first_column);
        }
      }
    });
    then(producer);
    // The other block's consumers still signal this block's barriers, so it must outlive them.
    producer.drain();
  }

 private:
  static constexpr bool kByK = is_by_k(kPass), kHalves = kPass == Pass::kLinear;

  CUTLASS_DEVICE int box_rows() const { return kHalves ? tiling_.tile_n / 2 : tiling_.tile_n; }
  CUTLASS_DEVICE int second_offset() const { return kHalves ? box_rows() : 0; }

  // The blocks that share an operand's rows share out the first few K tiles of those.
  CUTLASS_DEVICE void prefetch_first_tile() const {
    const TileIndex index = tiling_.order[first_tile];
    const auto [row, column] = origin(index);
    const int offset = threadIdx.x - kWarpgroupThreads;
    const Inputs& inputs = tiling_.inputs;
    const int depth = min(inputs.k_tiles, 4);
    CUTE_NO_UNROLL
    for (int k_tile = index.m; !kByK && k_tile < depth && offset < box_rows();
         k_tile += tiling_.order.group_height()) {
      prefetch_row<Stages>(inputs.each[kW], column + offset, k_tile);
      prefetch_row<Stages>(inputs.each[kV], column + second_offset() + offset, k_tile);
      if (Stages::kBytes != kElementBytes) break;  // Only 16 bits have been timed with more.
    }
    if (Stages::kBytes > 1 && index.n < depth && offset < tiling_.tile_m)
      prefetch_row<Stages>(inputs.each[kX], row + offset, index.n);
  }

  // A cluster along M shares its weights: one block multicasts w and the other v. A cluster along N shares
  // x: each block multicasts half of its rows.
  CUTLASS_DEVICE Share share_of(int input) const {
    if (input == kX) return {tiling_.tile_m, rank_n_ * (tiling_.tile_m / 2), tiling_.cluster_n > 1};
    const bool shared = tiling_.cluster_m > 1;
    return {box_rows(), 0, shared, !shared || rank_m_ == input - kW};
  }

  const Tiling& tiling_;
  int rank_m_, rank_n_;
};

}  // namespace cutlass_glu::detail::sm90
