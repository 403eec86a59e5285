// A kernel, and how it is laid over a problem.
#pragma once

#include "problem.h"

namespace cutlass_glu::detail {

struct Plan;

enum class Schedule {
  kPingpong,    // Hopper: two consumer warpgroups take alternate tiles.
  kDecode,      // Hopper: few tokens, with K split across a cluster.
  kFlexible,    // Hopper: batches that lie between multiples of 128 tokens.
  kMultistage,  // Ampere and later.
  kGrouped,     // Hopper: experts. The device lays out the tiles, since only it knows the routing.
  kRagged,      // Hopper: the gradients of experts' weights, where each expert has its own length of K.
  // Hopper, float8: two consumer warpgroups share a tile, and each scales its sums while the other
  // multiplies.
  kCooperative,
  kGroupedCooperative,  // The same for experts.
};

// Thread blocks of a cluster along each dimension of the problem.
struct Cluster {
  int m, n, k;
  int size() const { return m * n * k; }
};

using Launcher = void (*)(const Problem&, const Plan&, Stream);

// A row of the tile table, with one of its clusters. Tiles are measured in y: tile_n columns take tile_n
// rows of each weight.
struct Kernel {
  const char* name;
  Pass pass;
  Format format;
  Schedule schedule;
  int tile_m, tile_n, tile_k, stages;
  Cluster cluster;
  int min_capability, max_capability;
  Launcher launchers[3];  // By DataType.
};

constexpr bool cooperates(Schedule schedule) { return schedule >= Schedule::kCooperative; }

// Whether its epilogue can write y in float8, which takes a whole group of columns.
constexpr bool can_round_y(const Kernel& kernel) {
  return cooperates(kernel.schedule) && weight_count(kernel.pass) == 2 && kernel.tile_n == kBlockSide;
}

constexpr bool is_persistent(Schedule schedule) {
  return schedule != Schedule::kDecode && schedule != Schedule::kMultistage;
}

// The columns of y that a flexible kernel's whole waves leave over. They are cut into tiles of fewer tokens,
// at most one for each cluster, so that the last wave is short and still has work for most SMs.
struct Tail {
  int tile_m = 0, tile_rows = 0, tile_columns = 0;
  constexpr int tiles() const { return tile_rows * tile_columns; }
};

constexpr int kNarrowestFlexibleTile = 48;  // As in _codegen/tiles.py.

struct Plan {
  const Kernel* kernel;
  // How much of the kernel's tile is used. Less than all of it spreads the loads evenly over the SMs.
  int tile_m, tile_n;
  int tile_rows = 0, tile_columns = 0;  // How many clusters' tiles cover y; at most, if it is grouped.
  int blocks = 0;                       // Thread blocks to launch.
  int group_m = 1;  // Rows of clusters that sweep the weights together, while their part of x stays in L2.
  bool streams_weights = false;  // Whether a weight, once read, is not needed again.
  Tail tail = {};                // tile_columns leaves it out.
  double microseconds = 0;
};

// The tail's tiles as those of a plan.
inline Plan tail_of(Plan plan) {
  plan.tile_m = plan.tail.tile_m, plan.tile_rows = plan.tail.tile_rows,
  plan.tile_columns = plan.tail.tile_columns;
  return plan;
}

}  // namespace cutlass_glu::detail
