#pragma once

#include <array>

#include "planner.h"

namespace cutlass_glu::detail {

// best_plan() on a Context's device, which is known by its address. Weighing every kernel takes as long as a
// launch, so each thread remembers.
inline std::optional<Plan> cached_plan(Pass pass, const Extents& extents, const Device& device) {
  struct Entry {
    std::array<int64_t, 8> key = {-1};
    std::optional<Plan> plan;
  };
  thread_local std::array<Entry, 61> entries;
  const std::array<int64_t, 8> key = {
      extents.m,     extents.n,    extents.k,       reinterpret_cast<intptr_t>(&device),
      int64_t(pass), extents.rank, extents.experts, 2 * int64_t(extents.format) + extents.feeds_float8};
  Entry& entry = entries[(key[0] + 3 * key[1] + 7 * key[2] + 11 * key[3] + 13 * key[4] + key[5] + key[7]) %
                         entries.size()];
  if (entry.key != key) entry = {key, best_plan(pass, extents, device)};
  return entry.plan;
}

}  // namespace cutlass_glu::detail
