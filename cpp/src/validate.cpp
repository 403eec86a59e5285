#include "validate.h"

#include <strings.h>

#include <algorithm>
#include <cstring>
#include <string>

#include "catalog.h"
#include "region.h"

namespace cutlass_glu::detail {
namespace {

constexpr Status kInvalid = Status::kInvalidArgument;

// Fields that were appended after the caller was compiled take their defaults.
template <class Args>
Args completed(const Args& given) {
  constexpr size_t kFirstSize =
      offsetof(Args, workspace_bytes) + sizeof(size_t);  // Of each struct, as released.
  if (given.struct_size < kFirstSize || given.struct_size > sizeof(Args)) {
    fail(kInvalid, "struct_size is ", given.struct_size, "; expected ", sizeof(Args),
         " (is the header newer than the library?)");
  }
  Args args;
  std::memcpy(static_cast<void*>(&args), &given, given.struct_size);
  if (args.dtype != DataType::kFloat16 && args.dtype != DataType::kBFloat16) {
    fail(kInvalid, "dtype is ", static_cast<int>(args.dtype), "; expected kFloat16 or kBFloat16");
  }
  return args;
}

void check_extent(const char* name, int64_t extent) {
  if (extent < 0) fail(kInvalid, name, " is ", extent, "; expected 0 or more");
  if (extent > kMaxExtent) {
    fail(Status::kUnsupportedProblem, name, " is ", extent, "; the limit is ", kMaxExtent);
  }
}

Operand checked_operand(const Region& matrix) {
  if (!is_loadable(matrix.data, matrix.rows, matrix.columns, matrix.stride)) {
    fail(Status::kUnsupportedProblem, matrix.name, " has address ", matrix.data, " and a stride of ",
         matrix.stride, " elements; every row must start on a 16-byte boundary");
  }
  // Nothing is read from an empty matrix, but cp.async still wants its address aligned.
  if (matrix.columns == 0) return {nullptr, 0};
  // A lone row's stride is never stepped, but a tensor map still wants it aligned.
  return {matrix.data, round_up<int64_t>(matrix.stride, kRowAlignment)};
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
  const Operand merged = problem.operands.w;
  problem.operands.w = {advance(merged.data, gate_row * merged.stride), merged.stride * step};
  problem.operands.v = {advance(merged.data, value_row * merged.stride), merged.stride * step};
  problem.output.c = advance(problem.output.b, value_row);
  problem.output.b = advance(problem.output.b, gate_row);
  problem.output.bias_stride = step;
}

struct Inputs {
  Region x, w, v, b, c;
};

Inputs checked_inputs(const ForwardArgs& args) {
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
  return {required_matrix("x", args.x, args.m, args.k, args.x_stride),
          required_matrix("w", args.w, w_rows, args.k, args.w_stride),
          required_matrix("v", args.v, merged ? 0 : args.n, args.k, args.v_stride),
          optional_matrix("b", args.b, 1, w_rows), optional_matrix("c", args.c, 1, args.n)};
}

Problem problem_of(const ForwardArgs& args, const Inputs& inputs) {
  Problem problem{args.dtype,
                  {args.m, args.n, args.k},
                  {checked_operand(inputs.x), checked_operand(inputs.w), checked_operand(inputs.v)},
                  {nullptr, 0, args.b, args.c, 1, find_gate(args.activation), static_cast<int>(args.m),
                   static_cast<int>(args.n)}};
  if (args.layout != Layout::kSplit) split_merged(args.layout, problem);
  return problem;
}

}  // namespace

Problem validate_inputs(const ForwardArgs& args) { return problem_of(args, checked_inputs(args)); }

Problem validate(const ForwardArgs& given) {
  const ForwardArgs args = completed(given);
  const Inputs inputs = checked_inputs(args);
  const bool saves = args.gate || args.value;
  const Region y = required_matrix("y", args.y, args.m, args.n, args.y_stride);
  const Region gate = required_matrix("gate", args.gate, saves ? args.m : 0, args.n, args.gate_stride);
  const Region value = required_matrix("value", args.value, saves ? args.m : 0, args.n, args.value_stride);
  check_apart({y, gate, value}, {inputs.x, inputs.w, inputs.v, inputs.b, inputs.c});

  Problem problem = problem_of(args, inputs);
  problem.output.y = args.y;
  problem.output.stride = y.stride;
  if (saves) {
    problem.pass = Pass::kSave;
    problem.traffic = {{}, {{args.gate, gate.stride}, {args.value, value.stride}, {args.y, y.stride}}};
  }
  return problem;
}

GateBackward validate(const GateBackwardArgs& given) {
  const GateBackwardArgs args = completed(given);
  const int64_t m = args.m, n = args.n;
  check_extent("m", m);
  check_extent("n", n);
  const Region dy = required_matrix("dy", args.dy, m, n, args.dy_stride);
  const Region gate = required_matrix("gate", args.gate, m, n, args.gate_stride);
  const Region value = required_matrix("value", args.value, m, n, args.value_stride);
  const Region d_gate = optional_matrix("d_gate", args.d_gate, m, n, args.d_gate_stride);
  const Region d_value = optional_matrix("d_value", args.d_value, m, n, args.d_value_stride);
  const Region y = optional_matrix("y", args.y, m, n, args.y_stride);

  GateBackward pass{scalar_of(args.dtype),
                    find_gate(args.activation),
                    m,
                    n,
                    {args.gate, gate.stride, 1},
                    {args.value, value.stride, 1},
                    {args.dy, dy.stride, 1},
                    {{args.d_gate, d_gate.stride}, {args.d_value, d_value.stride}, {args.y, y.stride}},
                    {args.db, args.dc},
                    args.workspace};
  pass.workspace_bytes = args.workspace ? std::min(args.workspace_bytes, workspace_bytes(pass)) : 0;
  const auto used = static_cast<int64_t>(pass.workspace_bytes);
  const Region workspace{"workspace", args.workspace, 1, used, used, 1};
  if (workspace.begin() % sizeof(float) != 0) fail(kInvalid, "workspace is not on a 4-byte boundary");
  check_apart({d_gate, d_value, y, optional_matrix("db", args.db, 1, n), optional_matrix("dc", args.dc, 1, n),
               workspace},
              {dy, gate, value});
  return pass;
}

}  // namespace cutlass_glu::detail
