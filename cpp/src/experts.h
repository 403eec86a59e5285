// A layer of experts: its routing, two grouped GEMMs, and the sum over each token's choices.
#pragma once

#include "arena.h"

namespace cutlass_glu::detail {

// The most blocks that sort the pairs.
constexpr int kSortBlocks = 32;
// Each GEMM of a forward or a backward counts its tiles, in a line of the cache of its own.
constexpr int kCounters = 5, kCounterSpacing = 32;

// The layer's result.
struct Outputs {
  Target rows;
  int64_t count, columns;
};

// Fills the tables of `routes`, and sets the counters to 0. For rows that come sorted, it reads `offsets`,
// and zeroes the outputs past the last.
struct Routing {
  Routes routes;
  Indices offsets;
  int* counters;
  int* block_counts;  // [kSortBlocks, experts]
  Outputs outputs;
};

// One for each pair.
struct ChoiceWeights {
  const void* data;  // Null if all are 1.
  Scalar scalar;
};

// Adds up each token's rows in float32, in the order of its choices.
struct ChoiceSum {
  DataType dtype;
  Operand rows;  // On 16-byte boundaries.
  const int* row_of_pair;
  ChoiceWeights weights;
  int top_k;
  Outputs outputs;
};

// Each step after the first starts early, and counts on following the one before.
struct Experts {
  Routing routing;
  Problem up, down;
  ChoiceSum sum;
};

// Each launches nothing if the layer has no need of it.
CUTLASS_GLU_API void launch(const Routing& routing, Stream stream);
CUTLASS_GLU_API void launch(const ChoiceSum& sum, Stream stream);

// `run` launches one GEMM, or returns false, which ends the layer.
template <class Run>
bool launch(const Experts& experts, Stream stream, Run run) {
  launch(experts.routing, stream);
  if (!run(experts.up) || !run(experts.down)) return false;
  launch(experts.sum, stream);
  return true;
}

// Gives `routing` all that its kernels write.
void add_tables(Routing& routing, Arena& arena);

// Points the steps into `workspace`, and returns its size. With null, it only measures.
CUTLASS_GLU_API size_t lay_out(Experts& experts, void* workspace);

}  // namespace cutlass_glu::detail
