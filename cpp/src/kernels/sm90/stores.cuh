#pragma once

#include <cutlass/cutlass.h>

#include <cute/arch/copy_sm90_tma.hpp>

namespace cutlass_glu::detail::sm90 {

// Returns once what this warp's TMA stores read may be written again, or the block may exit.
CUTLASS_DEVICE void drain_stores() {
  cute::tma_store_wait<0>();
  __syncwarp();
}

}  // namespace cutlass_glu::detail::sm90
