#include "validate.h"

#include <strings.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <type_traits>
#include <utility>

#include "catalog.h"
#include "scales.h"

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
  constexpr bool kTakesTf32 = std::is_same_v<Args, ForwardArgs>;
  const bool is_half = args.dtype == DataType::kFloat16 || args.dtype == DataType::kBFloat16;
  if (!is_half && !(kTakesTf32 && args.dtype == DataType::kTFloat32)) {
    fail(kInvalid, "dtype is ", static_cast<int>(args.dtype), "; expected kFloat16 or kBFloat16",
         kTakesTf32 ? ", or kTFloat32" : "");
  }
  return args;
}

void check_extent(const char* name, int64_t extent, int64_t limit = kMaxExtent) {
  if (extent < 0) fail(kInvalid, name, " is ", extent, "; expected 0 or more");
  if (extent > limit) fail(Status::kUnsupportedProblem, name, " is ", extent, "; the limit is ", limit);
}

Operand checked_operand(const Region& matrix) {
  if (!is_loadable(matrix.data, matrix.rows, matrix.columns, matrix.stride, matrix.element_bytes)) {
    fail(Status::kUnsupportedProblem, matrix.name, " has address ", matrix.data, " and a stride of ",
         matrix.stride, " elements; every row must start on a 16-byte boundary");
  }
  // Nothing is read from an empty matrix, but cp.async still wants its address aligned.
  if (matrix.columns == 0) return {nullptr, 0};
  // A lone row's stride is never stepped, but a tensor map still wants it aligned.
  return {matrix.data, round_up<int64_t>(matrix.stride, 16 / matrix.element_bytes)};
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

// Points the gate and the value at their rows of the merged weight and bias.
void split_merged(Layout layout, Problem& problem) {
  const bool interleaved = layout == Layout::kInterleaved;
  const int64_t second_row = interleaved ? 1 : problem.extents.n;
  const int64_t gate_row = layout == Layout::kGateLast ? second_row : 0;
  const int64_t value_row = second_row - gate_row;
  const int step = interleaved ? 2 : 1;
  const Operand merged = problem.operands.w;
  const auto advance = [](const void* data, int64_t bytes) {
    return data ? static_cast<const char*>(data) + bytes : nullptr;
  };
  const int bytes = bytes_of(problem.extents.format), bias_bytes = bytes_of(scalar_of(problem.dtype));
  const auto from = [&](int64_t row) {
    return is_by_k(problem.pass)
               ? Operand{advance(merged.data, row * bytes), merged.stride}
               : Operand{advance(merged.data, row * merged.stride * bytes), merged.stride * step};
  };
  problem.operands.w = from(gate_row), problem.operands.v = from(value_row);
  problem.output.c = advance(problem.output.b, value_row * bias_bytes);
  problem.output.b = advance(problem.output.b, gate_row * bias_bytes);
  problem.output.bias_stride = step;
}

Format format_of(DataType dtype, const Scales& scales) {
  if (!scales.data) return dtype == DataType::kTFloat32 ? Format::kTf32 : Format::kHalf;
  if (dtype == DataType::kTFloat32)
    fail(kInvalid, "dtype is kTFloat32; expected kFloat16 or kBFloat16 beside float8");
  return scales.scaling == Scaling::kBlock ? Format::kFloat8Blocks : Format::kFloat8Rows;
}

// Of w and v, if they are float8.
struct UpScales {
  Format format;
  Float8 float8;
  Region w, v;
};

template <class Args>
UpScales checked_up_scales(const Args& args, int64_t experts) {
  const bool merged = args.layout != Layout::kSplit;
  const Format format = format_of(args.dtype, args.w_scales);
  if (merged && args.v_scales.data) fail(kInvalid, "v_scales has data; expected none with a merged layout");
  if (!merged && format_of(args.dtype, args.v_scales) != format)
    fail(kInvalid,
         "v_scales differs in kind from w_scales; expected data in both or neither, and blocks in both or "
         "neither");
  const auto w = checked_scales("w_scales", args.w_scales, experts, args.n << merged, args.k, args.layout);
  const auto v = checked_scales("v_scales", args.v_scales, experts, args.n, args.k, args.layout);
  Float8 float8{w.first, merged ? w.second : v.first, {}, {}};
  if (args.layout == Layout::kGateLast) std::swap(float8.w, float8.v);
  return {format, float8, w.whole, v.whole};
}

struct Inputs {
  Region x, w, v, b, c;
  UpScales scales;
};

template <class Args>
Region workspace_of(const Args& args) {
  const auto bytes =
      static_cast<int64_t>(args.workspace ? std::min<size_t>(args.workspace_bytes, kMaxSpan) : 0);
  return {"workspace", args.workspace, 1, bytes, bytes, 1};
}

void require_size(const Region& workspace, size_t needed) {
  if (size_t(workspace.columns) < needed)
    fail(kInvalid, "workspace has ", workspace.columns, " bytes; expected at least ", needed);
}

template <class Args>
bool is_merged(const Args& args) {
  if (args.layout < Layout::kSplit || args.layout > Layout::kInterleaved) {
    fail(kInvalid, "layout is ", static_cast<int>(args.layout), ", which is no Layout");
  }
  const bool merged = args.layout != Layout::kSplit;
  if (merged && args.v) fail(kInvalid, "v is set; expected null with a merged layout");
  if (merged && args.c)
    fail(kInvalid, "c is set; expected null with a merged layout, where b holds both biases");
  return merged;
}

Inputs checked_inputs(const ForwardArgs& args) {
  const bool merged = is_merged(args);
  check_extent("m", args.m);
  check_extent("n", args.n);
  check_extent("k", args.k);
  const int64_t w_rows = merged ? 2 * args.n : args.n;
  const UpScales scales = checked_up_scales(args, 1);
  const int bytes = bytes_of(scalar_of(args.dtype)), weight_bytes = bytes_of(scales.format);
  return {required_matrix("x", args.x, args.m, args.k, args.x_stride, bytes),
          required_matrix("w", args.w, w_rows, args.k, args.w_stride, weight_bytes),
          required_matrix("v", args.v, merged ? 0 : args.n, args.k, args.v_stride, weight_bytes),
          optional_matrix("b", args.b, 1, w_rows, 0, bytes),
          optional_matrix("c", args.c, 1, args.n, 0, bytes),
          scales};
}

Problem problem_of(const ForwardArgs& args, const Inputs& inputs) {
  Problem problem{args.dtype,
                  {args.m, args.n, args.k, 0, 0, inputs.scales.format},
                  {checked_operand(inputs.x), checked_operand(inputs.w), checked_operand(inputs.v)},
                  {nullptr, 0, args.b, args.c, 1, find_gate(args.activation), static_cast<int>(args.m),
                   static_cast<int>(args.n)}};
  problem.float8 = inputs.scales.float8;
  if (args.layout != Layout::kSplit) split_merged(args.layout, problem);
  return problem;
}

// One matrix for each expert.
struct Stack {
  Operand first;
  int64_t expert_stride;
  Region whole;
};

Stack checked_stack(const char* name, const void* data, int64_t count, int64_t rows, int64_t columns,
                    bool is_transposed, int64_t stride, int64_t expert_stride, Format format) {
  if (is_transposed && is_float8(format))
    fail(Status::kUnsupportedProblem, name, " is transposed, and the tensor cores cannot read float8 so");
  if (is_transposed) std::swap(rows, columns);
  const int bytes = bytes_of(format);
  const Region matrix = required_matrix(name, data, rows, columns, stride, bytes);
  const Operand first = checked_operand(matrix);
  if (expert_stride == 0) expert_stride = rows * matrix.stride;
  if (count == 1) expert_stride = 16;  // It is never stepped.
  if (expert_stride < 0 || expert_stride > kMaxStride) {
    fail(kInvalid, name, "_expert_stride is ", expert_stride, "; expected from 0 to ", kMaxStride);
  }
  if (expert_stride * bytes % 16 != 0) {
    fail(Status::kUnsupportedProblem, name, "_expert_stride is ", expert_stride,
         "; every row must start on a 16-byte boundary");
  }
  const int64_t span = (count - 1) * expert_stride + (rows - 1) * matrix.stride + columns;
  return {first, expert_stride, {name, data, 1, span, span, bytes}};
}

Region checked_array(const char* name, const void* data, int64_t count, int element_bytes) {
  if (data == nullptr && count > 0) fail(kInvalid, name, " is null");
  const Region array{name, data, 1, count, count, element_bytes};
  if (array.begin() % element_bytes != 0)
    fail(kInvalid, name, " is not on a ", element_bytes, "-byte boundary");
  return array;
}

int64_t checked_pairs(const ExpertsArgs& args) {
  const auto check_size = [](const char* name, int64_t size, int64_t limit) {
    check_extent(name, size, limit);
    if (size == 0) fail(Status::kUnsupportedProblem, name, " is 0; expected 1 or more");
  };
  check_extent("m", args.m);
  check_size("n", args.n, kMaxExpertExtent), check_size("k", args.k, kMaxExpertExtent);
  check_size("h", args.h, kMaxExpertExtent), check_size("experts", args.experts, kMaxExperts);
  if (args.offsets && (args.expert_ids || args.expert_weights)) {
    fail(kInvalid, "offsets is set; expected null with expert_ids or expert_weights");
  }
  if (!args.offsets) check_size("top_k", args.top_k, kMaxExtent);
  const int64_t pairs = args.offsets ? args.m : args.m * args.top_k;
  check_extent("the number of (token, choice) pairs", pairs, kMaxBoxedExtent);
  if (args.index_type != IndexType::kInt32 && args.index_type != IndexType::kInt64) {
    fail(kInvalid, "index_type is ", static_cast<int>(args.index_type), ", which is no IndexType");
  }
  if (args.expert_weights_type < FloatType::kFloat16 || args.expert_weights_type > FloatType::kFloat64) {
    fail(kInvalid, "expert_weights_type is ", static_cast<int>(args.expert_weights_type),
         "; expected a FloatType from kFloat16 to kFloat64");
  }
  return pairs;
}

// `check_memory` is given out, and a list of the inputs.
template <class CheckMemory>
Experts experts_of(const ExpertsArgs& args, CheckMemory check_memory) {
  const bool merged = is_merged(args), are_wide = args.index_type == IndexType::kInt64;
  const int pairs = checked_pairs(args), n = args.n, h = args.h, count = args.experts;
  const int w_rows = merged ? 2 * n : n, choices = args.offsets ? 0 : pairs;
  const auto scalar = static_cast<Scalar>(args.expert_weights_type);

  const Region x = required_matrix("x", args.x, args.m, args.k, args.x_stride);
  if (x.end() - x.begin() > kMaxGatheredBytes) fail(Status::kUnsupportedProblem, "x spans more than 64 GiB");
  const UpScales scales = checked_up_scales(args, count);
  const Format down_format = format_of(args.dtype, args.down_scales);
  const auto down_scales = checked_scales("down_scales", args.down_scales, count, h, n, Layout::kSplit);
  const Stack w = checked_stack("w", args.w, count, w_rows, args.k, args.w_is_transposed, args.w_stride,
                                args.w_expert_stride, scales.format);
  const Stack v = merged ? w
                         : checked_stack("v", args.v, count, n, args.k, args.w_is_transposed, args.v_stride,
                                         args.v_expert_stride, scales.format);
  const Stack down = checked_stack("down", args.down, count, h, n, args.down_is_transposed, args.down_stride,
                                   args.down_expert_stride, down_format);
  const bool interleaves = args.w_is_transposed && args.layout == Layout::kInterleaved;
  if (merged && args.w_is_transposed && !interleaves && n % kRowAlignment != 0) {
    fail(Status::kUnsupportedProblem, "n is ", n,
         "; both halves of a transposed w must start on 16-byte boundaries");
  }
  const Region out = required_matrix("out", args.out, args.m, h, args.out_stride);
  check_memory(out, {x, w.whole, v.whole, down.whole, scales.w, scales.v, down_scales.whole,
                     optional_matrix("b", args.b, count, w_rows), optional_matrix("c", args.c, count, n),
                     optional_matrix("down_bias", args.down_bias, count, h),
                     checked_array("expert_ids", args.expert_ids, choices, 4 << are_wide),
                     checked_array("expert_weights", args.expert_weights, choices, bytes_of(scalar)),
                     checked_array("offsets", args.offsets, args.offsets ? count : 0, 4 << are_wide)});

  const Outputs outputs{{args.out, out.stride}, args.m, h};
  Experts layer{};
  layer.routing.routes = {
      {args.expert_ids, are_wide}, pairs, int(args.top_k), count, nullptr, nullptr, nullptr};
  layer.routing.offsets = {args.offsets, are_wide}, layer.routing.outputs = outputs;

  layer.up = {args.dtype,
              {pairs, n, args.k, 0, count, scales.format, is_float8(down_format)},
              {checked_operand(x), w.first, v.first},
              {nullptr, 0, args.b, args.c, 1, find_gate(args.activation), pairs, n},
              args.w_is_transposed ? Pass::kExpertUpByK : Pass::kExpertUp};
  layer.up.groups = {{}, nullptr, w.expert_stride, v.expert_stride, w_rows, !args.offsets, interleaves};
  if (merged) split_merged(args.layout, layer.up);
  layer.down = {args.dtype,
                {pairs, h, n, 0, count, down_format},
                {{}, down.first, {}},
                {nullptr, 0, args.down_bias, nullptr, 1, 0, pairs, h},
                args.down_is_transposed ? Pass::kExpertDownByK : Pass::kExpertDown};
  layer.down.groups = {{}, nullptr, down.expert_stride, 0, h, false, false};
  layer.up.float8 = scales.float8, layer.down.float8 = {down_scales.first, down_scales.first, {}, {}};
  layer.sum = {args.dtype, {}, nullptr, {args.expert_weights, scalar}, int(args.top_k), outputs};
  return layer;
}

}  // namespace

Experts validate_inputs(const ExpertsArgs& given) {
  return experts_of(completed(given), [](const Region&, std::initializer_list<Region>) {});
}

Experts validate(const ExpertsArgs& given) {
  const ExpertsArgs args = completed(given);
  Experts layer = experts_of(args, [&](const Region& out, std::initializer_list<Region> inputs) {
    check_apart({out, workspace_of(args)}, inputs);
  });
  const size_t needed = lay_out(layer, args.workspace);
  if (args.m > 0) require_size(workspace_of(args), needed);
  return layer;
}

Problem validate_inputs(const ForwardArgs& args) { return problem_of(args, checked_inputs(args)); }

size_t lay_out(Problem& problem, void* workspace) {
  if (!is_float8(problem.extents.format) || problem.extents.m == 0) return 0;
  Arena arena(workspace);
  problem.float8.x = arena.rounded(problem.extents.m, problem.extents.k);
  return arena.bytes();
}

Problem validate(const ForwardArgs& given, bool has_workspace) {
  const ForwardArgs args = completed(given);
  const int bytes = bytes_of(scalar_of(args.dtype));
  const Inputs inputs = checked_inputs(args);
  const bool saves = args.gate || args.value;
  const Region y = required_matrix("y", args.y, args.m, args.n, args.y_stride, bytes);
  const Region gate = required_matrix("gate", args.gate, saves ? args.m : 0, args.n, args.gate_stride, bytes);
  const Region value =
      required_matrix("value", args.value, saves ? args.m : 0, args.n, args.value_stride, bytes);
  const bool in_float8 = is_float8(inputs.scales.format);
  if (saves && in_float8)
    fail(Status::kUnsupportedProblem, "gate and value are set; expected null with float8 weights");
  const Region workspace = in_float8 && has_workspace ? workspace_of(args) : Region{};
  check_apart({y, gate, value, workspace},
              {inputs.x, inputs.w, inputs.v, inputs.b, inputs.c, inputs.scales.w, inputs.scales.v});

  Problem problem = problem_of(args, inputs);
  if (has_workspace) require_size(workspace, lay_out(problem, args.workspace));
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
