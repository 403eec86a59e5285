// cp.async, for the rows that TMA cannot bring.
#pragma once

#include <cutlass/cutlass.h>

#include "kernels/sm90/tensor_map.h"

namespace cutlass_glu::detail::sm90 {

// Where TMA would put that unit of that row.
CUTLASS_DEVICE uint32_t swizzled_offset(int row, int unit) { return row * kRowBytes + 16 * (unit ^ row % 8); }

// The rest of the row is wanted soon, so L2 fetches some of it too.
CUTLASS_DEVICE void copy_unit(uint32_t target, const uint4* source) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

// The rest of the unit is zeroed. This form takes several times the instructions.
CUTLASS_DEVICE void copy_unit(uint32_t target, const uint4* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes)
               : "memory");
}

CUTLASS_DEVICE void copy_word(void* target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(uint32_t(__cvta_generic_to_shared(target))),
               "l"(source)
               : "memory");
}

// Before a thread exits.
CUTLASS_DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace cutlass_glu::detail::sm90
