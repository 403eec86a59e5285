// Moves a training epilogue's boxes with TMA. Each warp runs its own ring of loads, and needs no other warp.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cstdlib>
#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/sm90/tensor_map.h"
#include "kernels/training_epilogue.cuh"

namespace cutlass_glu::detail::sm90 {

// kRoom is the shared memory that a warp may take.
template <class Grid, int kRoom>
class BoxMover {
  static constexpr int kReads = Grid::kReads;

  // A tile takes an even number of laps of the ring, so every tile starts in the same phase.
  static constexpr int count_slots() {
    int slots = Grid::kBoxes / 2;
    while (slots > 1 &&
           (Grid::kBoxes % (2 * slots) != 0 || (slots * kReads + Traffic::kWrites) * sizeof(Box) > kRoom))
      --slots;
    return slots > 0 ? slots : 1;
  }
  static constexpr int kSlots = count_slots();
  static_assert(kReads == 0 || Grid::kBoxes % (2 * kSlots) == 0);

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
    unsigned all_by_tma;  // The least of those, among the targets that are wanted.
    int prefetch;
    uint64_t read_hint, write_hint;
  };

  static int knob(const char* name, int value) {
    const char* text = getenv(name);
    return text ? atoi(text) : value;
  }

  static Params make_params(const Problem& problem) {
    const Output& output = problem.output;
    const unsigned whole = output.n % kRowAlignment == 0 ? UINT_MAX : output.n / kBoxColumns * kBoxColumns;
    Params params{{}, {}, problem.traffic, {}, UINT_MAX};
    for (int i = 0; i < kReads; ++i)
      params.read_maps[i] = make_box_map(problem.traffic.reads[i], output, kBoxColumns, knob("PROMO", 2));
    for (int i = 0; i < Traffic::kWrites; ++i) {
      const Target& target = problem.traffic.writes[i];
      if (!target.data) continue;
      if (has_aligned_rows(target)) {
        params.write_maps[i] = make_box_map({target.data, target.stride}, output, kBoxColumns);
        params.tma_columns[i] = whole;
      }
      params.all_by_tma = std::min(params.all_by_tma, params.tma_columns[i]);
    }
    using Hint = cute::TMA::CacheHintSm90;
    params.prefetch = knob("PREFETCH", 1);
    params.read_hint = uint64_t(knob("RH", 0) ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
    params.write_hint = uint64_t(knob("WH", 0) ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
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
    if (params.prefetch == 2) prefetch();
  }

  // The ring is too short to cover DRAM's latency, so the rest is sent ahead to L2.
  CUTLASS_DEVICE void prefetch() const {
    const int lane = read_lane();
    const unsigned row = Grid::corner(first_, lane / kBoxRows * Grid::kAcross).row + lane % kBoxRows;
    if (lane >= Grid::kBlocks * kBoxRows || row >= output_.m) return;
    CUTE_UNROLL
    for (int i = 0; i < kReads; ++i) {
      const Operand& source = params_.traffic.reads[i];
      const auto* start = static_cast<const uint16_t*>(source.data) + row * source.stride + first_.column;
      CUTE_UNROLL
      for (int column = 0; column < Grid::kColumns; column += 64) {
        if (first_.column + column < output_.n)
          asm volatile("prefetch.global.L2 [%0];" ::"l"(start + column));
      }
    }
  }

  CUTLASS_DEVICE void receive(int box, BoxFragment* fragments) const {
    if constexpr (kReads > 0) {
      if (box == 0 && params_.prefetch == 1) prefetch();
      barriers_.arrived[box % kSlots].wait(box / kSlots % 2);
      CUTE_UNROLL
      for (int i = 0; i < kReads; ++i) fragments[i] = slot(box)[i].read();
    }
  }

  // Also refills the slot that `box` came in, which has been read by now.
  CUTLASS_DEVICE void send(int box, const BoxFragment* fragments) {
    const Corner corner = Grid::corner(first_, box);
    drain();
    CUTE_UNROLL
    for (int i = 0; i < Traffic::kWrites; ++i) storage_.boxes[i].write(fragments[i]);
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync()) {
      CUTE_UNROLL
      for (int i = 0; i < Traffic::kWrites; ++i) {
        if (corner.column < params_.tma_columns[i]) store(i, corner);
      }
      cute::tma_store_arrive();
      if (kReads > 0 && box + kSlots < Grid::kBoxes) load(box + kSlots);
    }
    if (corner.column < params_.all_by_tma) return;
    CUTE_NO_UNROLL
    for (int i = 0; i < Traffic::kWrites; ++i) {
      const Target& target = params_.traffic.writes[i];
      if (target.data && corner.column >= params_.tma_columns[i]) {
        storage_.boxes[i].store_elements(target, corner, output_);
      }
    }
  }

  // Returns once the boxes to send may be written again, or the block may exit.
  CUTLASS_DEVICE static void drain() {
    cute::tma_store_wait<0>();
    __syncwarp();
  }

 private:
  CUTLASS_DEVICE Box* slot(int box) const {
    return storage_.boxes + Traffic::kWrites + box % kSlots * kReads;
  }

  CUTLASS_DEVICE void load(int box) const {
    const Corner corner = Grid::corner(first_, box);
    auto& arrived = barriers_.arrived[box % kSlots];
    arrived.arrive_and_expect_tx(kReads * sizeof(Box));
    CUTE_UNROLL
    for (int i = 0; i < kReads; ++i) {
      cute::SM90_TMA_LOAD_2D::copy(&params_.read_maps[i], reinterpret_cast<uint64_t*>(&arrived),
                                   params_.read_hint, slot(box) + i, corner.column, corner.row);
    }
  }

  // CuTe's store takes no cache hint.
  CUTLASS_DEVICE void store(int index, Corner corner) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%2, %3}], [%1], %4;" ::
            "l"(&params_.write_maps[index]),
        "r"(cute::cast_smem_ptr_to_uint(&storage_.boxes[index])), "r"(corner.column), "r"(corner.row),
        "l"(params_.write_hint)
        : "memory");
  }

  const Params& params_;
  const Output& output_;
  Storage& storage_;
  Barriers& barriers_;
  const Corner first_;
};

}  // namespace cutlass_glu::detail::sm90
