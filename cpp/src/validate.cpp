#include <strings.h>

#include <string>

#include "catalog.h"
#include "error.h"
#include "problem.h"

namespace cutlass_glu::detail {
namespace {

constexpr Status kInvalid = Status::kInvalidArgument;

// The size of ForwardArgs in the first release. Fields appended later take their defaults for such callers.
constexpr size_t kFirstStructSize = offsetof(ForwardArgs, workspace_bytes) + sizeof(size_t);

// One argument's memory.
struct Region {
  const char* name;
  const void* data;
  int64_t rows, columns, stride;

  bool empty() const { return data == nullptr || rows == 0 || columns == 0; }
  __int128 begin() const { return reinterpret_cast<uintptr_t>(data); }
  __int128 end() const { return begin() + (__int128{rows - 1} * stride + columns) * kElementBytes; }
};

void check_extent(const char* name, int64_t extent) {
  if (extent < 0) fail(kInvalid, name, " is ", extent, "; expected 0 or more");
  if (extent > kMaxExtent) {
    fail(Status::kUnsupportedProblem, name, " is ", extent, "; the limit is ", kMaxExtent);
  }
}

Region checked_matrix(const char* name, const void* data, int64_t rows, int64_t columns, int64_t stride) {
  if (stride == 0) stride = columns;
  if (stride < columns || stride > kMaxStride) {
    fail(kInvalid, name, "_stride is ", stride, "; expected 0, or from ", columns, " to ", kMaxStride);
  }
  if (data == nullptr && rows > 0 && columns > 0) fail(kInvalid, name, " is null");
  return {name, data, rows, columns, stride};
}

Operand checked_operand(const Region& matrix) {
  if (!is_loadable(matrix.data, matrix.rows, matrix.columns, matrix.stride)) {
    fail(Status::kUnsupportedProblem, matrix.name, " has address ", matrix.data, " and a stride of ",
         matrix.stride, " elements; every row must start on a 16-byte boundary");
  }
  // A lone row's stride is never stepped, but a tensor map still wants it aligned.
  return {matrix.data, round_up<int64_t>(matrix.stride, kRowAlignment)};
}

bool overlap(const Region& a, const Region& b) {
  if (a.empty() || b.empty() || a.end() <= b.begin() || b.end() <= a.begin()) return false;
  if (a.stride != b.stride) return true;
  // Column blocks of one wider matrix interleave without touching.
  const __int128 pitch = a.stride * kElementBytes;
  const __int128 offset = ((b.begin() - a.begin()) % pitch + pitch) % pitch;
  return offset < a.columns * kElementBytes || offset + b.columns * kElementBytes > pitch;
}

int find_gate(const char* activation) {
  if (activation == nullptr) fail(kInvalid, "activation is null");
  for (size_t index = 0; index < gates().size(); ++index) {
    for (const char* spelling : gates()[index].spellings) {
      if (strcasecmp(spelling, activation) == 0) return static_cast<int>(index);
    }
  }
  std::string known;
  for (const Gate& gate : gates()) known += (known.empty() ? "" : ", ") + std::string(gate.spellings[0]);
  fail(kInvalid, "activation is '", activation, "'; expected one of ", known);
}

const void* advance(const void* data, int64_t elements) {
  return data ? static_cast<const char*>(data) + elements * kElementBytes : nullptr;
}

// Points the gate and the value at their rows of the merged weight and bias.
void split_merged(Layout layout, Problem& problem) {
  const bool interleaved = layout == Layout::kInterleaved;
  const int64_t second_row = interleaved ? 1 : problem.extents.n;
  const int64_t gate_row = layout == Layout::kGateLast ? second_row : 0;
  const int64_t value_row = second_row - gate_row;
  const int step = interleaved ? 2 : 1;
  const Operand merged = problem.w;
  problem.w = {advance(merged.data, gate_row * merged.stride), merged.stride * step};
  problem.v = {advance(merged.data, value_row * merged.stride), merged.stride * step};
  problem.output.c = advance(problem.output.b, value_row);
  problem.output.b = advance(problem.output.b, gate_row);
  problem.output.bias_stride = step;
}

}  // namespace

Problem validate(const ForwardArgs& args) {
  if (args.struct_size < kFirstStructSize || args.struct_size > sizeof(ForwardArgs)) {
    fail(kInvalid, "struct_size is ", args.struct_size, "; expected ", sizeof(ForwardArgs),
         " (is the header newer than the library?)");
  }
  if (args.dtype != DataType::kFloat16 && args.dtype != DataType::kBFloat16) {
    fail(kInvalid, "dtype is ", static_cast<int>(args.dtype), "; expected kFloat16 or kBFloat16");
  }
  if (args.layout < Layout::kSplit || args.layout > Layout::kInterleaved) {
    fail(kInvalid, "layout is ", static_cast<int>(args.layout), ", which is no Layout");
  }
  check_extent("m", args.m);
  check_extent("n", args.n);
  check_extent("k", args.k);
  const bool merged = args.layout != Layout::kSplit;
  if (merged && args.v) fail(kInvalid, "v is set; expected null with a merged layout");
  if (merged && args.c)
    fail(kInvalid, "c is set; expected null with a merged layout, where b holds both biases");

  const int64_t w_rows = merged ? 2 * args.n : args.n;
  const Region x = checked_matrix("x", args.x, args.m, args.k, args.x_stride);
  const Region w = checked_matrix("w", args.w, w_rows, args.k, args.w_stride);
  const Region v = checked_matrix("v", args.v, merged ? 0 : args.n, args.k, args.v_stride);
  const Region y = checked_matrix("y", args.y, args.m, args.n, args.y_stride);
  const Region b{"b", args.b, 1, w_rows, w_rows};
  const Region c{"c", args.c, 1, args.n, args.n};
  for (const Region* region : {&x, &w, &v, &b, &c, &y}) {
    if (region->begin() % kElementBytes != 0) fail(kInvalid, region->name, " has an odd address");
    if (region != &y && overlap(*region, y)) fail(kInvalid, "y overlaps ", region->name);
  }

  Problem problem{args.dtype,
                  {args.m, args.n, args.k},
                  checked_operand(x),
                  checked_operand(w),
                  checked_operand(v),
                  {args.y, y.stride, args.b, args.c, 1, find_gate(args.activation), static_cast<int>(args.m),
                   static_cast<int>(args.n)}};
  if (merged) split_merged(args.layout, problem);
  return problem;
}

}  // namespace cutlass_glu::detail
