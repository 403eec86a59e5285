#pragma once

#include <array>

#include "planner.h"

namespace cutlass_glu::detail {

// best_plan() on a real device. Weighing every kernel takes as long as a launch, so each thread remembers.
inline std::optional<Plan> cached_plan(const Extents& extents, int device_index) {
  struct Entry {
    std::array<int64_t, 4> key = {-1};
    std::optional<Plan> plan;
  };
  thread_local std::array<Entry, 61> entries;
  const std::array<int64_t, 4> key = {extents.m, extents.n, extents.k, device_index};
  Entry& entry = entries[(extents.m + 3 * extents.n + 7 * extents.k + 11 * device_index) % entries.size()];
  if (entry.key != key) entry = {key, best_plan(extents, describe_device(device_index))};
  return entry.plan;
}

}  // namespace cutlass_glu::detail
