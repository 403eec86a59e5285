// Moves a training epilogue's boxes with TMA. Each warp runs its own ring of loads, and needs no other warp.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/sm90/stores.cuh"
#include "kernels/sm90/tensor_map.h"
#include "kernels/training_epilogue.cuh"

namespace cutlass_glu::detail::sm90 {

// kRoom is the shared memory that a warp may take.
template <class Grid, int kRoom>
class BoxMover {
  using Box = typename Grid::Box;
  static constexpr int kReads = Grid::kReads;

  // A tile takes an even number of laps of the ring, so every tile starts in the same phase.
  static constexpr bool fits(int slots) {
    return Grid::kBoxes % (2 * slots) == 0 && (Traffic::kWrites + slots * kReads) * sizeof(Box) <= kRoom;
  }
  static constexpr int kSlots = fits(4) ? 4 : fits(3) ? 3 : fits(2) ? 2 : 1;
  static_assert(kReads == 0 || fits(kSlots));

 public:
  struct Storage {
    Box boxes[Traffic::kWrites + kSlots * kReads];  // Those to send, then the ring.
  };

  struct Barriers {
    cutlass::arch::ClusterTransactionBarrier arrived[kSlots];

    CUTLASS_DEVICE void init() {
      CUTE_UNROLL
      for (int slot = 0; slot < (kReads ? kSlots : 0); ++slot) arrived[slot].init(1);
    }
  };

  struct Params {
    CUtensorMap read_maps[2], write_maps[Traffic::kWrites];
    Traffic traffic;
    // TMA stores whole 16-byte units of aligned rows. It takes each target's boxes that start before this.
    unsigned tma_columns[Traffic::kWrites];
    unsigned all_by_tma;  // The least of those.
  };

  static Params make_params(const Problem& problem) {
    const Output& output = problem.output;
    const auto map = [&](const Operand& matrix) {
      return make_box_map(matrix, output, Box::kRows, Box::kColumns);
    };
    Params params{{}, {}, problem.traffic, {}, UINT_MAX};
    for (int i = 0; i < kReads; ++i) params.read_maps[i] = map(problem.traffic.reads[i]);
    for (int i = 0; i < Traffic::kWrites; ++i) {
      const Target& target = problem.traffic.writes[i];
      if (target.data && has_aligned_rows(target)) {
        params.write_maps[i] = map({target.data, target.stride});
        params.tma_columns[i] =
            output.n % kRowAlignment == 0 ? UINT_MAX : output.n - output.n % Box::kColumns;
      }
      params.all_by_tma = std::min(params.all_by_tma, params.tma_columns[i]);
    }
    return params;
  }

  // Fills the ring, so that the first boxes arrive during the mainloop.
  CUTLASS_DEVICE BoxMover(const Params& params, const Output& output, Storage& storage, Barriers& barriers,
                          Corner first)
      : params_(params), output_(output), storage_(storage), barriers_(barriers), first_(first) {
    if (kReads > 0 && cute::elect_one_sync()) {
      CUTE_UNROLL
      for (int box = 0; box < kSlots; ++box) load(box);
    }
  }

  CUTLASS_DEVICE void receive(unsigned box, BoxFragment* fragments, int lane) const {
    if constexpr (kReads > 0) {
      barriers_.arrived[box % kSlots].wait(box / kSlots % 2);
      CUTE_UNROLL
      for (int i = 0; i < kReads; ++i) fragments[i] = slot(box)[i].read(lane);
    }
  }

  // Also refills the slot that `box` came in, which has been read by now.
  CUTLASS_DEVICE void send(unsigned box, const BoxFragment* fragments, int lane) {
    const Corner corner = Grid::corner(first_, box);
    const bool all_by_tma = corner.column < params_.all_by_tma;
    drain_stores();
    CUTE_UNROLL
    for (int i = 0; i < Traffic::kWrites; ++i) storage_.boxes[i].write(fragments[i], lane);
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync()) {
      if (kReads > 0 && box + kSlots < Grid::kBoxes) load(box + kSlots);
      if (all_by_tma) {
        CUTE_UNROLL
        for (int i = 0; i < Traffic::kWrites; ++i) store(i, corner);
        cute::tma_store_arrive();
      }
    }
    if (!all_by_tma) store_each_its_own_way(corner);
  }

 private:
  CUTLASS_DEVICE Box* slot(unsigned box) const {
    return storage_.boxes + Traffic::kWrites + box % kSlots * kReads;
  }

  // Volatile, or every map's address is kept in registers throughout, and something else spills.
  CUTLASS_DEVICE static const CUtensorMap* map(const CUtensorMap* maps, int index) {
    asm volatile("" : "+l"(maps));
    return maps + index;
  }

  CUTLASS_DEVICE void load(unsigned box) const {
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    const Corner corner = Grid::corner(first_, box);
    auto& arrived = barriers_.arrived[box % kSlots];
    arrived.arrive_and_expect_tx(kReads * sizeof(Box));
    CUTE_UNROLL
    for (int i = 0; i < kReads; ++i) {
      cute::SM90_TMA_LOAD_2D::copy(map(params_.read_maps, i), reinterpret_cast<uint64_t*>(&arrived), kHint,
                                   slot(box) + i, corner.column, corner.row);
    }
  }

  CUTLASS_DEVICE void store(int index, Corner corner) const {
    cute::SM90_TMA_STORE_2D::copy(map(params_.write_maps, index), &storage_.boxes[index], corner.column,
                                  corner.row);
  }

  CUTLASS_DEVICE void store_each_its_own_way(Corner corner) const {
    CUTE_NO_UNROLL
    for (int i = 0; i < Traffic::kWrites; ++i) {
      const Target& target = params_.traffic.writes[i];
      if (corner.column < params_.tma_columns[i]) {
        if (cute::elect_one_sync()) {
          store(i, corner);
          cute::tma_store_arrive();
        }
      } else if (target.data) {
        storage_.boxes[i].store_elements(target, corner, output_);
      }
      __syncwarp();
    }
  }

  const Params& params_;
  const Output& output_;
  Storage& storage_;
  Barriers& barriers_;
  const Corner first_;
};

}  // namespace cutlass_glu::detail::sm90
