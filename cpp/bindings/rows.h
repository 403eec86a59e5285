// Whether the kernels can read a strided tensor in place. The op and `explain` share this one answer.
#pragma once

#include <optional>

#include "problem.h"

namespace cutlass_glu::detail {

struct Rows {
  int64_t count;
  int64_t stride;  // 0 if there is no second row to step to.
};

// A tensor of rank 1 or more as evenly spaced rows of its last dimension; nothing if it takes a copy.
template <class Sizes>
std::optional<Rows> loadable_rows(const void* data, const Sizes& sizes, const Sizes& strides,
                                  int element_bytes = kElementBytes) {
  const size_t last = sizes.size() - 1;
  Rows rows{1, 0};
  bool even = sizes[last] == 1 || strides[last] == 1;
  for (size_t dim = last; dim-- > 0;) {
    if (sizes[dim] == 1) continue;
    if (rows.count == 1) rows.stride = strides[dim];
    even = even && strides[dim] == __int128{rows.stride} * rows.count;
    if (__builtin_mul_overflow(rows.count, sizes[dim], &rows.count)) return std::nullopt;
  }
  if (rows.count == 0 || sizes[last] == 0) return Rows{rows.count, 0};
  if (!even || !is_loadable(data, rows.count, sizes[last], rows.stride, element_bytes)) return std::nullopt;
  return rows;
}

struct Matrices {
  bool is_transposed;
  int64_t stride, expert_stride;  // Each is 0 if it is never stepped.
};

// A weight of [experts, rows, columns] as ExpertsArgs describes one; nothing if it takes a copy.
template <class Sizes>
std::optional<Matrices> loadable_matrices(const void* data, const Sizes& sizes, const Sizes& strides,
                                          Layout layout, int element_bytes) {
  const int64_t expert_stride = sizes[0] > 1 ? strides[0] : 0;
  if (sizes[0] > 1 && !(expert_stride > 0 && is_loadable(data, 2, 1, expert_stride, element_bytes)))
    return std::nullopt;
  const bool has_halves = layout == Layout::kGateFirst || layout == Layout::kGateLast;
  for (const bool is_transposed : {false, true}) {
    const int outer = 1 + is_transposed, inner = 2 - is_transposed;
    if (is_transposed &&
        (element_bytes != kElementBytes || (has_halves && sizes[1] / 2 % kRowAlignment != 0)))
      break;
    if ((sizes[inner] == 1 || strides[inner] == 1) &&
        is_loadable(data, sizes[outer], sizes[inner], strides[outer], element_bytes)) {
      return Matrices{is_transposed, sizes[outer] > 1 ? strides[outer] : 0, expert_stride};
    }
  }
  return std::nullopt;
}

}  // namespace cutlass_glu::detail
