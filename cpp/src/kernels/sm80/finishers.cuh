// What a warp of the multistage GEMM does with its blocks of 16 rows. A finisher is made before the mainloop,
// so that its biases arrive meanwhile, but its storage is free only afterwards.
#pragma once

#include "kernels/sm80/box_mover.cuh"

namespace cutlass_glu::detail::sm80 {

template <class Element, class Gates, int kBlocks, int kColumns>
class ForwardFinisher {
  using Epilogue = WarpEpilogue<Element, Gates, kBlocks, 16, kColumns>;

 public:
  using Storage = typename Epilogue::Storage;

  CUTLASS_DEVICE ForwardFinisher(const Output& output, Storage& storage, Corner first)
      : first_(first), epilogue_(output, storage, first.column) {}

  template <class Accumulators>
  CUTLASS_DEVICE void finish(const Accumulators& accumulators, const Traffic&) {
    epilogue_.store(epilogue_.apply_gate(accumulators), first_.row, 16 * kBlocks, kColumns);
  }

 private:
  const Corner first_;
  Epilogue epilogue_;
};

template <class Element, class Gates, int kBlocks, int kColumns, Pass kPass>
class TrainingFinisher {
  using Grid = BoxGrid<kPass, kBlocks, 16, kColumns>;

 public:
  using Storage = typename BoxMover<Grid>::Storage;

  CUTLASS_DEVICE TrainingFinisher(const Output& output, Storage& storage, Corner first)
      : output_(output), storage_(storage), first_(first), epilogue_(output, first.column) {}

  template <class Accumulators>
  CUTLASS_DEVICE void finish(Accumulators& accumulators, const Traffic& traffic) {
    BoxMover<Grid> mover(traffic, output_, storage_, first_);
    epilogue_.run(accumulators, mover, &storage_.sending);
  }

 private:
  const Output& output_;
  Storage& storage_;
  const Corner first_;
  TrainingEpilogue<Element, Gates, Grid> epilogue_;
};

}  // namespace cutlass_glu::detail::sm80
