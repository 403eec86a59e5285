// The backward of a layer of experts. It sorts the pairs again, and needs of the forward at most the
// branches.
#pragma once

#include <array>
#include <optional>

#include "experts.h"

namespace cutlass_glu::detail {

// Each is null if it is not wanted. They are packed, and a weight's is stored the same way round as the
// weight.
struct ExpertGradients {
  void *x, *w, *v, *b, *c, *down, *down_bias, *expert_weights;
};

// Fills `weighting` from the routing weights.
struct RowWeights {
  Routes routes;
  ChoiceWeights weights;
  Weighting weighting;
};

// A pair's is the sum of its row's dot products, and that of its token's dout with its expert's bias.
struct WeightGradients {
  DataType dtype;
  Routes routes;
  const float* dots;
  int dots_each;
  Operand dout;
  const void* down_bias;
  int h;
  void* results;
  Scalar scalar;
};

// For a bias: the sums of a matrix's columns over each expert's rows.
struct RowSums {
  DataType dtype;
  Operand matrix;
  int columns, experts;
  const int* starts;
  const int* token_of_row;  // Null if the matrix is in the order of the rows.
  const float* weights;     // Of the rows. It may be null.
  Target results;
};

// A step that is not needed is empty, or has nowhere to write.
struct ExpertsBackward {
  Routing routing;
  RowWeights row_weights;
  std::optional<Problem> up;  // If the branches were not kept.
  std::optional<Problem> branches, of_down, of_up, of_x;
  WeightGradients of_routing;
  RowSums of_biases[3];
  ChoiceSum sum;
};

CUTLASS_GLU_API void launch(const RowWeights& step, Stream stream);
CUTLASS_GLU_API void launch(const WeightGradients& step, Stream stream);
CUTLASS_GLU_API void launch(const RowSums& step, Stream stream);

// As for the forward. The rows of x's gradient come last, since they take the place of y and the branches.
template <class Run>
bool launch(const ExpertsBackward& backward, Stream stream, Run run) {
  const auto gemm = [&](const std::optional<Problem>& problem) { return !problem || run(*problem); };
  launch(backward.routing, stream), launch(backward.row_weights, stream);
  if (!gemm(backward.up) || !gemm(backward.branches) || !gemm(backward.of_down)) return false;
  launch(backward.of_routing, stream);
  for (const RowSums& sums : backward.of_biases) launch(sums, stream);
  if (!gemm(backward.of_up) || !gemm(backward.of_x)) return false;
  launch(backward.sum, stream);
  return true;
}

// What a backward starts from.
struct BackwardInputs {
  Experts layer;  // The forward's, with no workspace.
  Layout layout;
  Operand dout;
  std::array<Target, 2> branches;  // With aligned rows of whole units. Null if they were not kept.
};

// The steps, pointed into the arena.
CUTLASS_GLU_API ExpertsBackward lay_out(const BackwardInputs& inputs, const ExpertGradients& gradients,
                                        Arena& arena);

}  // namespace cutlass_glu::detail
