// What this build contains. The generator writes the definitions.
#pragma once

#include <vector>

#include "problem.h"

namespace cutlass_glu::detail {

struct Plan;

struct Gate {
  std::vector<const char*> spellings;  // The name, then its aliases.
};

enum class Schedule {
  kPingpong,    // Hopper: two consumer warpgroups take alternate tiles.
  kDecode,      // Hopper: few tokens, with K split across a cluster.
  kMultistage,  // Ampere and later.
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
  Schedule schedule;
  int tile_m, tile_n, tile_k, stages;
  Cluster cluster;
  int min_capability, max_capability;
  Launcher launchers[2];  // By DataType.
};

CUTLASS_GLU_API const std::vector<Gate>& gates();
CUTLASS_GLU_API const std::vector<Kernel>& kernels();

// Kernel `index`, if it is one for `pass`. Tests and benchmarks name one; -1 leaves the choice to the
// planner.
inline const Kernel* forced_kernel(int64_t index, Pass pass) {
  return index >= 0 && kernels().at(index).pass == pass ? &kernels()[index] : nullptr;
}

// The lowest compute capability that can run the code which is not specific to Hopper.
CUTLASS_GLU_API int min_capability();

}  // namespace cutlass_glu::detail
