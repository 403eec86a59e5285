// Which rows belong to which expert. A *pair* is a token with one of its choices. Sorted by expert, the pairs
// are the *rows* of the grouped passes.
#pragma once

#include <cstdint>

namespace cutlass_glu::detail {

constexpr int kMaxExperts = 1024;
// Up to this many, every block of a GEMM sorts the pairs for itself, which is quicker than another launch.
constexpr int kFewPairs = 128;
// After the last row of the matrix that a down pass reads.
constexpr int kSpareRows = 64;

// Of N, K and the output's width, which keeps every coordinate and grid within its limit.
constexpr int64_t kMaxExpertExtent = 1 << 24;
// The gather counts 16-byte units of x in 32 bits.
constexpr int64_t kMaxGatheredBytes = int64_t{1} << 36;

// Of 32 or 64 bits.
struct Indices {
  const void* data;
  bool are_wide;
};

struct Routes {
  Indices ids;  // An expert for each pair. Null if the rows come sorted.
  int pairs, top_k, experts;
  int* starts;        // [experts + 1]: each expert's first row. Null if the GEMMs sort for themselves.
  int* token_of_row;  // Null if the rows come sorted.
  int* row_of_pair;   // -1 for an id that is no expert's.
  int* pair_of_row = nullptr;  // Only the backward has it.
};

}  // namespace cutlass_glu::detail
