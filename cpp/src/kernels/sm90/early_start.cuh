#pragma once

#include <cutlass/cutlass.h>

namespace cutlass_glu::detail::sm90 {

// With programmatic dependent launch a kernel starts while the one before it still runs, and must touch no
// global memory until this returns. Prefetching to L2 is safe earlier: L2 is coherent, and no value is read.
//
// The next kernel can start only after this. So one that always follows a kernel of ours may at once read
// whatever was written before that one.
CUTLASS_DEVICE void wait_for_previous_kernel(bool lets_next_start = true) {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (lets_next_start) asm volatile("griddepcontrol.launch_dependents;");
}

}  // namespace cutlass_glu::detail::sm90
