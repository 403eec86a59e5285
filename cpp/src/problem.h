// A validated problem, in the one form that kernels see.
#pragma once

#include <cutlass_glu/glu.h>

#include <cstdint>

#include "float8.h"
#include "gate_limits.h"
#include "routes.h"

namespace cutlass_glu::detail {

constexpr int64_t kMaxExtent = INT32_MAX;
// For a matrix that TMA moves in an epilogue: an idle block lies past it, and its coordinates must fit an
// int.
constexpr int kMaxBoxedExtent = kMaxExtent - 1024;
constexpr int kElementBytes = 2;
// TMA and cp.async both move 16-byte units.
constexpr int kRowAlignment = 16 / kElementBytes;
// A tensor map holds strides below 2^40 bytes, and an interleaved weight doubles its own.
constexpr int64_t kMaxStride = (int64_t{1} << 39) / kElementBytes - kRowAlignment;

template <class T>
constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

// The element-wise kernels take more types than the GEMMs.
enum class Scalar { kFloat16, kBFloat16, kFloat32, kFloat64 };

constexpr int bytes_of(Scalar scalar) {
  return scalar == Scalar::kFloat64 ? 8 : scalar == Scalar::kFloat32 ? 4 : 2;
}

constexpr Scalar scalar_of(DataType dtype) { return static_cast<Scalar>(dtype); }

// What the tensor cores read.
enum class Format {
  kHalf,  // float16 or bfloat16.
  kTf32,
  // A problem's scales are the same all along K. A kernel needs that, and lets the tensor cores sum all of K.
  kFloat8Rows,
  // A problem's scales change with each tile of K. A kernel adds those tiles up in float32, so it takes
  // either.
  kFloat8Blocks,
};

constexpr bool is_float8(Format format) { return format >= Format::kFloat8Rows; }
constexpr int bytes_of(Format format) { return is_float8(format) ? 1 : format == Format::kTf32 ? 4 : 2; }

struct Extents {
  int64_t m, n, k;
  int64_t rank = 0;     // Of the low-rank term, which is that much more of K, from operands of its own.
  int64_t experts = 0;  // Of a grouped pass, whose m counts the rows of them all.
  Format format = Format::kHalf;
  bool feeds_float8 = false;  // Whether y is to be rounded for a float8 weight.
};

// What a kernel computes.
enum class Pass {
  kForward,    // y.
  kSave,       // y, and the two branches that the backward needs.
  kRecompute,  // The branches again, and from them and dy, their gradients and y.
  kDown,       // dy = x w, for a w of [k, n] and no v, and from it and the saved branches, the same three.
  kLinear,     // x w^T + b, for a down projection. It always follows a dual GEMM of ours.
  // In the grouped passes each expert has its own weights, and its own run of rows.
  kExpertUp,  // y, or the two branches, or all three.
  kExpertUpByK,
  kExpertDown,  // x w^T + b. A v meets a second x, and its product is added.
  kExpertDownByK,
  kExpertBranches,  // As kDown, with each row's routing weight, and the parts of that weight's gradient.
  kExpertBranchesByK,
  // x^T w over each expert's rows, for an x of [m, k] and a w of [m, n]. A second x gives a second result.
  kExpertWeights,
};

constexpr bool is_grouped(Pass pass) { return pass >= Pass::kExpertUp; }

constexpr bool is_expert_down(Pass pass) { return pass == Pass::kExpertDown || pass == Pass::kExpertDownByK; }
constexpr bool is_expert_branches(Pass pass) {
  return pass == Pass::kExpertBranches || pass == Pass::kExpertBranchesByK;
}

// Whether the weights are stored as [k, n].
constexpr bool is_by_k(Pass pass) {
  return pass == Pass::kDown || pass == Pass::kExpertUpByK || pass == Pass::kExpertDownByK ||
         pass == Pass::kExpertBranchesByK;
}

// How many weights a pass multiplies by, and how many [m, n] matrices its epilogue reads.
constexpr int weight_count(Pass pass) {
  return pass == Pass::kDown || pass == Pass::kLinear || pass >= Pass::kExpertDown ? 1 : 2;
}
constexpr int read_count(Pass pass) { return pass == Pass::kDown ? 2 : pass == Pass::kRecompute ? 1 : 0; }

struct Operand {
  const void* data;
  int64_t stride;
};

// What an epilogue needs.
struct Output {
  void* y;
  int64_t stride;
  const void *b, *c;  // Either may be null.
  int bias_stride;
  // Index into gates(). Past its end, a gate whose kernels are loaded at run time; below 0, the limited
  // SwiGLU.
  int gate;
  int m, n;
  Limits limits = {};
};

struct Target {
  void* data;  // Null if the result is not wanted.
  int64_t stride;
};

// The [m, n] matrices of a training pass.
struct Traffic {
  static constexpr int kWrites = 3;
  Operand reads[2];        // dy, or the gate and the value. Their rows are aligned.
  Target writes[kWrites];  // The gate and the value, or their gradients; then y.
};

struct Operands {
  Operand x, w, v;
};

// A second x, w and v, whose products join the branches. w meets the first columns of x, and v the last.
struct LowRank {
  Operands operands;
  int w_columns, v_columns;
};

// The routing weights, as the backward needs them. All are null if the rows have none.
struct Weighting {
  float* of_rows;
  // For each expert, a power of two that no weight of its rows exceeds. y is weighted in these units, so that
  // it stays in float16's range.
  float* units;
  float* dots;  // [m, ceil(n / kDotColumns)]: the dot products of y and its gradient. Null if not wanted.
};

constexpr int kDotColumns = 64;

// What a grouped pass has beside the first expert's operands.
struct Groups {
  Routes routes;
  int* tiles_taken;  // Starts at 0. Without it, blocks take the tiles in turn.
  // From one expert to the next. In kExpertWeights they are the results'.
  int64_t w_stride, v_stride, bias_stride;
  bool gathers;  // Whether the routes must find the rows of x, or in kExpertWeights of w, among tokens.
  // Whether gates and values are in alternate columns: those of a w that is stored by K and has no v, or
  // those of the branches' gradients.
  bool interleaves;
  bool transposes = false;         // In kExpertWeights: whether the results are [n, k].
  const void* second_x = nullptr;  // With the stride of x.
  Weighting weighting = {};
};

// A merged weight appears here as two operands: the layouts differ only in base pointer and stride.
struct Problem {
  DataType dtype;
  Extents extents;
  Operands operands;
  Output output;
  Pass pass = Pass::kForward;
  Traffic traffic = {};
  LowRank low_rank = {};
  Groups groups = {};
  Float8 float8 = {};
};

// Whether the kernels can load `rows` rows of `k` elements in place.
inline bool is_loadable(const void* data, int64_t rows, int64_t k, int64_t stride, int element_bytes) {
  if (rows == 0 || k == 0) return true;
  const int64_t longest = element_bytes > kElementBytes ? kMaxStride / 2 : kMaxStride;
  const bool stride_fits = stride >= k && stride <= longest && stride * element_bytes % 16 == 0;
  return reinterpret_cast<uintptr_t>(data) % 16 == 0 && (rows == 1 || stride_fits);
}

}  // namespace cutlass_glu::detail
