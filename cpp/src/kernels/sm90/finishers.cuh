// What a consumer warp of the persistent GEMM does with a tile. A finisher is made before the tile's
// mainloop, so that its loads arrive meanwhile. kRoom is the shared memory that each warp may take.
#pragma once

#include "kernels/sm90/box_mover.cuh"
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

}  // namespace cutlass_glu::detail::sm90
