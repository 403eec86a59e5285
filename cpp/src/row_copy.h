// Packs a matrix's rows to a given width, with zeros after each. One launch then does what takes torch three,
// which matters to a small layer whose N is padded.
#pragma once

#include "gate_pass.h"

namespace cutlass_glu::detail {

struct RowCopy {
  int element_bytes;  // 2 or 4.
  int64_t m, n, width;
  Branch source;
  void* target;  // A contiguous [m, width] matrix, on a 16-byte boundary.
  // Another matrix of that width, which only gets its zeros. It may have no rows.
  void* other;
  int64_t other_m;
};

CUTLASS_GLU_API void launch(const RowCopy& copy, Stream stream);

}  // namespace cutlass_glu::detail
