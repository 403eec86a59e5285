// Rounds several float32 arrays to 16 bits in one launch. Under autocast, a small call is mostly such
// launches.
#pragma once

#include "problem.h"

namespace cutlass_glu::detail {

struct Casts {
  static constexpr int kMost = 10;
  struct Item {
    const float* source;  // Both are on 16-byte boundaries.
    void* target;
    int64_t count;
  };
  DataType dtype;
  int size;
  Item items[kMost];
};

CUTLASS_GLU_API void launch(const Casts& casts, Stream stream);

}  // namespace cutlass_glu::detail
