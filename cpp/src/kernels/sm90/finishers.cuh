// What a consumer warp of the persistent GEMM does with a tile. A finisher is made before the tile's
// mainloop, so that its loads arrive meanwhile. kRoom is the shared memory that each warp may take.
#pragma once

#include "kernels/sm90/box_mover.cuh"
#include "kernels/sm90/row_scales.cuh"
#include "kernels/sm90/tile_store.cuh"

namespace cutlass_glu::detail::sm90 {

template <class Element, class Gates, int kTileM, int kTileN, int kRoom>
class ForwardFinisher {
  using Epilogue = WarpEpilogue<Element, Gates, kTileM / 64, 64, kTileN>;
  using Store = TileStore<Epilogue, kTileM / 4 * kTileN * sizeof(Element) <= kRoom ? Epilogue::kBlocks : 1>;

 public:
  union Storage {
    typename Epilogue::Storage epilogue;
    typename Store::Storage store;
  };

  struct Barriers {
    CUTLASS_DEVICE void init() {}
  };

  struct Params {
    CUtensorMap y_map;
    bool stores_by_tma;
  };

  static Params make_params(const Problem& problem, const Plan& plan) {
    const bool stores_by_tma = plan.tile_n == kTileN && Store::can_store(problem.output);
    return {stores_by_tma ? Store::make_map(problem.output) : CUtensorMap{}, stores_by_tma};
  }

  CUTLASS_DEVICE static void prefetch_descriptors(const Params& params) {
    if (params.stores_by_tma) cute::prefetch_tma_descriptor(&params.y_map);
  }

  CUTLASS_DEVICE ForwardFinisher(const Params& params, const Output& output, Storage& storage, Barriers&,
                                 Corner first)
      : params_(params),
        storage_(storage),
        first_(first),
        epilogue_(output, storage.epilogue, first.column) {}

  // The plan may use only `rows` rows from the warp's first on, and `columns` columns.
  template <class Accumulators>
  CUTLASS_DEVICE void finish(const Accumulators& accumulators, int rows, int columns) {
    drain_stores();
    const auto results = epilogue_.apply_gate(accumulators);
    if (params_.stores_by_tma) {
      Store::store(params_.y_map, storage_.store, results, first_.row, first_.column, rows);
    } else {
      epilogue_.store(results, first_.row, rows, columns);
    }
  }

 private:
  const Params& params_;
  Storage& storage_;
  const Corner first_;
  Epilogue epilogue_;
};

// For float8 with a scale for each row of x and of the weights.
template <class Element, class Gates, int kTileM, int kTileN, int kRoom>
class RowScaledFinisher {
  using Rest = ForwardFinisher<Element, Gates, kTileM, kTileN, kRoom>;
  using Sums = WarpSums<kTileM / 64, kTileN>;

 public:
  using Storage = typename Rest::Storage;
  using Barriers = typename Rest::Barriers;

  struct Params {
    typename Rest::Params rest;
    Float8 float8;
  };

  static Params make_params(const Problem& problem, const Plan& plan) {
    return {Rest::make_params(problem, plan), problem.float8};
  }

  CUTLASS_DEVICE static void prefetch_descriptors(const Params& params) {
    Rest::prefetch_descriptors(params.rest);
  }

  CUTLASS_DEVICE RowScaledFinisher(const Params& params, const Output& output, Storage& storage,
                                   Barriers& barriers, Corner first)
      : storage_(storage),
        rest_(params.rest, output, storage, barriers, first),
        of_weights_(params.float8, {0, unsigned(first.column), 0, output.n}) {
    const unsigned row = first.row + read_lane() / 4;
    CUTE_UNROLL
    for (int half = 0; half < Sums::kHalves; ++half)
      of_x_[half] = __ldcg(params.float8.x.scales + min(row + Sums::row_of(half), output.m - 1u));
  }

  template <class Accumulators>
  CUTLASS_DEVICE void finish(Accumulators& accumulators, int rows, int columns) {
    drain_stores();
    of_weights_.template apply<Sums>(accumulators, storage_.epilogue.columns,
                                     [&](int half) { return of_x_[half]; });
    rest_.finish(accumulators, rows, columns);
  }

 private:
  Storage& storage_;
  Rest rest_;
  const RowScales<kTileN> of_weights_;
  float of_x_[Sums::kHalves];
};

// Each thread stores its own results, since those of four threads fill a sector. kSave adds the branches.
template <class Gates, int kTileM, int kTileN, Pass kPass>
class Float32Finisher {
  using Sums = WarpSums<kTileM / 64, kTileN>;

 public:
  struct Storage {
    alignas(16) float2 columns[kTileN];
  };

  struct Barriers {
    CUTLASS_DEVICE void init() {}
  };

  using Params = Traffic;

  static Params make_params(const Problem& problem, const Plan&) { return problem.traffic; }

  CUTLASS_DEVICE static void prefetch_descriptors(const Params&) {}

  CUTLASS_DEVICE Float32Finisher(const Params& traffic, const Output& output, Storage& storage, Barriers&,
                                 Corner first)
      : traffic_(traffic), output_(output), storage_(storage), first_(first), biases_(output, first.column) {}

  template <class Accumulators>
  CUTLASS_DEVICE void finish(Accumulators& accumulators, int rows, int columns) {
    if (has_bias(output_)) {
      biases_.share(storage_.columns);
      Sums::add(accumulators, storage_.columns);
    }
    if constexpr (kPass == Pass::kSave) {
      store(accumulators, 0, traffic_.writes[0], rows, columns);
      store(accumulators, 1, traffic_.writes[1], rows, columns);
    }
    Sums::template apply_gate<Gates, Tf32Math>(accumulators, output_);
    store(accumulators, 0, {output_.y, output_.stride}, rows, columns);
  }

 private:
  template <class Accumulators>
  CUTLASS_DEVICE void store(const Accumulators& accumulators, int box, const Target& target, int rows,
                            int columns) const {
    if (!target.data) return;
    const int lane = read_lane();
    const int64_t row = int64_t{first_.row} + lane / 4, column = int64_t{first_.column} + lane % 4 * 2;
    const int own_rows = min(output_.m - row, int64_t{rows - lane / 4});
    const int own_columns = min(output_.n - column, int64_t{columns - lane % 4 * 2});
    float* const corner = static_cast<float*>(target.data) + row * target.stride + column;
    const auto for_each_pair = [&](auto put) {
      CUTE_UNROLL
      for (int half = 0; half < Sums::kHalves; ++half) {
        float* const y = corner + Sums::row_of(half) * target.stride;
        const int left = Sums::row_of(half) < own_rows ? own_columns : 0;
        CUTE_UNROLL
        for (int group = 0; group < Sums::kGroups; ++group) {
          const int i = Sums::index_of(half, group, box);
          put(y + 8 * group, float2{accumulators[i], accumulators[i + 1]}, left - 8 * group);
        }
      }
    };
    using cutlass::arch::global_store;
    if ((reinterpret_cast<uintptr_t>(target.data) / sizeof(float) | target.stride | output_.n) % 2 == 0) {
      for_each_pair([](float* y, float2 pair, int left) { global_store<float2, 8>(pair, y, left > 0); });
    } else {
      for_each_pair([](float* y, float2 pair, int left) {
        global_store<float, 4>(pair.x, y, left > 0), global_store<float, 4>(pair.y, y + 1, left > 1);
      });
    }
  }

  const Traffic& traffic_;
  const Output& output_;
  Storage& storage_;
  const Corner first_;
  const WarpBiases<float, kTileN> biases_;
};

template <class Element, class Gates, int kTileM, int kTileN, int kRoom, Pass kPass>
class TrainingFinisher {
  using Grid = BoxGrid<kPass, kTileM / 64, 64, kTileN>;
  using Mover = BoxMover<Grid, kRoom>;

 public:
  using Storage = typename Mover::Storage;
  using Barriers = typename Mover::Barriers;
  using Params = typename Mover::Params;

  static Params make_params(const Problem& problem, const Plan&) { return Mover::make_params(problem); }

  CUTLASS_DEVICE static void prefetch_descriptors(const Params&) {}

  CUTLASS_DEVICE TrainingFinisher(const Params& params, const Output& output, Storage& storage,
                                  Barriers& barriers, Corner first)
      : storage_(storage),
        epilogue_(output, first.column),
        mover_(params, output, storage, barriers, first) {}

  // Training plans use the whole tile.
  template <class Accumulators>
  CUTLASS_DEVICE void finish(Accumulators& accumulators, int, int) {
    drain_stores();
    epilogue_.run(accumulators, mover_, storage_.boxes);
  }

 private:
  Storage& storage_;
  TrainingEpilogue<Element, Gates, Grid> epilogue_;
  Mover mover_;
};

template <class Stored, class Element, class Gates, int kTileM, int kTileN, int kRoom, Pass kPass>
using FinisherFor = cute::conditional_t<
    sizeof(Stored) == 1, RowScaledFinisher<Element, Gates, kTileM, kTileN, kRoom>,
    cute::conditional_t<
        sizeof(Stored) == 4, Float32Finisher<Gates, kTileM, kTileN, kPass>,
        cute::conditional_t<kPass == Pass::kForward, ForwardFinisher<Element, Gates, kTileM, kTileN, kRoom>,
                            TrainingFinisher<Element, Gates, kTileM, kTileN, kRoom, kPass>>>>;

}  // namespace cutlass_glu::detail::sm90
