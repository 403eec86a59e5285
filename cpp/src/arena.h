#pragma once

#include <algorithm>

#include "problem.h"

namespace cutlass_glu::detail {

// Hands out pieces of a workspace, each on whole lines of the cache. With null memory, it only measures.
class Arena {
 public:
  static constexpr int64_t kLineBytes = 128, kLineElements = kLineBytes / kElementBytes;

  explicit Arena(void* memory)
      : base_(round_up<uintptr_t>(reinterpret_cast<uintptr_t>(memory) | !memory, kLineBytes)) {}

  template <class T>
  T* array(int64_t count) {
    const uintptr_t address = base_ + used_;
    used_ += round_up<size_t>(count * sizeof(T), kLineBytes);
    most_ = std::max(most_, used_);
    return reinterpret_cast<T*>(address);
  }

  Target matrix(int64_t rows, int64_t columns) {
    const int64_t stride = round_up(columns, kLineElements);
    return {array<uint16_t>(rows * stride), stride};
  }

  Rounded rounded(int64_t rows, int64_t columns, int64_t spare_rows = 0) {
    const int64_t groups = ceil_div<int64_t>(columns, kBlockSide), stride = groups * kBlockSide;
    return {array<char>((rows + spare_rows) * stride), stride, array<float>(groups * rows), int(rows)};
  }

  // Whatever was handed out after a mark is handed out again once the arena has returned to it.
  size_t mark() const { return used_; }
  void return_to(size_t mark) { used_ = mark; }

  // Enough for any address of the workspace.
  size_t bytes() const { return most_ + kLineBytes; }

 private:
  const uintptr_t base_;  // Never null, since a null piece would stand for one that is not wanted.
  size_t used_ = 0, most_ = 0;
};

}  // namespace cutlass_glu::detail
