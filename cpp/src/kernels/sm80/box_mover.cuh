// Moves a training epilogue's boxes with cp.async and ordinary stores.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "kernels/training_epilogue.cuh"

namespace cutlass_glu::detail::sm80 {

// Has room for all that the warp reads, since the mainloop's stages are free by then.
template <class Grid>
class BoxMover {
  using Box = typename Grid::Box;

 public:
  struct Storage {
    Box sending;
    Box received[Grid::kReads ? Grid::kBoxes * Grid::kReads : 1];
  };

  CUTLASS_DEVICE BoxMover(const Traffic& traffic, const Output& output, Storage& storage, Corner first)
      : traffic_(traffic), output_(output), storage_(storage), first_(first) {
    CUTE_UNROLL
    for (int i = 0; i < Grid::kBoxes * Grid::kReads; ++i) {
      storage.received[i].fetch(traffic.reads[i / Grid::kBoxes], Grid::corner(first, i % Grid::kBoxes),
                                output);
    }
    cute::cp_async_fence();
  }

  CUTLASS_DEVICE void receive(int box, BoxFragment* fragments, int lane) const {
    if (box == 0) {
      cute::cp_async_wait<0>();
      __syncwarp();
    }
    CUTE_UNROLL
    for (int i = 0; i < Grid::kReads; ++i)
      fragments[i] = storage_.received[i * Grid::kBoxes + box].read(lane);
  }

  CUTLASS_DEVICE void send(int box, const BoxFragment* fragments, int lane) {
    CUTE_UNROLL
    for (int i = 0; i < Traffic::kWrites; ++i) {
      if (!traffic_.writes[i].data) continue;
      storage_.sending.write(fragments[i], lane);
      __syncwarp();
      storage_.sending.store(traffic_.writes[i], Grid::corner(first_, box), output_);
      __syncwarp();
    }
  }

 private:
  const Traffic& traffic_;
  const Output& output_;
  Storage& storage_;
  const Corner first_;
};

}  // namespace cutlass_glu::detail::sm80
