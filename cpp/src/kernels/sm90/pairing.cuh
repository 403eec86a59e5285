// In the experts' kernels, two blocks of a cluster may work in step on neighbouring tiles. Each loads half of
// what they share, for both, which saves up to a third of their traffic from L2.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "kernels/sm90/pipeline.cuh"
#include "kernels/sorting.cuh"

namespace cutlass_glu::detail::sm90 {

// A block's place in its cluster of one or two.
class Pairing {
 public:
  static constexpr uint16_t kBoth = 0b11;

  explicit Pairing(const Cluster& cluster) : m_bits_(cluster.m - 1), n_bits_(cluster.n - 1) {}

  // Each is 1 if the blocks lie along that side of y, and otherwise 0.
  CUTLASS_DEVICE int m_bits() const { return m_bits_; }
  CUTLASS_DEVICE int n_bits() const { return n_bits_; }
  CUTLASS_DEVICE int size() const { return 1 + m_bits_ + n_bits_; }
  CUTLASS_DEVICE int rank() const { return blockIdx.x & (m_bits_ + n_bits_); }

  // The block's own, of the two that are its cluster's.
  CUTLASS_DEVICE unsigned own_m(unsigned index) const { return index << m_bits_ | (blockIdx.x & m_bits_); }
  CUTLASS_DEVICE unsigned own_n(unsigned index) const { return index << n_bits_ | (blockIdx.x & n_bits_); }

  CUTLASS_DEVICE int cluster() const { return blockIdx.x >> (m_bits_ + n_bits_); }
  CUTLASS_DEVICE int clusters() const { return gridDim.x >> (m_bits_ + n_bits_); }

  // By every thread, once the barriers are set up.
  CUTLASS_DEVICE void begin() const { size() > 1 ? sync_cluster() : __syncthreads(); }

  // By every thread. A block must outlive the other's signals to it.
  CUTLASS_DEVICE void end() const {
    __syncwarp();
    if (size() > 1) sync_cluster();
  }

 private:
  int m_bits_, n_bits_;
};

// In shared memory. The first block takes each tile from the grid's counter, and tells the second.
class TileClaims {
 public:
  CUTLASS_DEVICE void init() { sent_.init(1), read_.init(1); }

  // By one warp at a time, for each turn in order. Without a counter, the clusters take the tiles in turn.
  // Every lane waits: after a lone one has, the compiler builds wgmma's descriptors the slow way.
  CUTLASS_DEVICE int index(int turn, int* counter, const Pairing& pairing) {
    if (turn == 0 || !counter) return pairing.cluster() + turn * pairing.clusters();
    const bool is_first = threadIdx.x % 32 == 0;
    if (pairing.rank() == 1) {
      if (is_first) sent_.arrive_and_expect_tx(sizeof index_);
      sent_.wait((turn - 1) % 2);
      const int index = index_;
      read_.arrive(0, __all_sync(kAllLanes, index >= 0) && is_first);  // Once every lane has it.
      return index;
    }
    const int index = pairing.clusters() + __shfl_sync(kAllLanes, is_first ? atomicAdd(counter, 1) : 0, 0);
    if (pairing.size() == 1) return index;
    read_.wait(turn % 2);
    __syncwarp();
    if (is_first) {
      cute::store_shared_remote(index, cute::cast_smem_ptr_to_uint(const_cast<int*>(&index_)),
                                cute::cast_smem_ptr_to_uint(&sent_), 1);
    }
    return index;
  }

 private:
  cutlass::arch::ClusterTransactionBarrier sent_;
  cutlass::arch::ClusterBarrier read_;
  volatile int index_;
};

}  // namespace cutlass_glu::detail::sm90
