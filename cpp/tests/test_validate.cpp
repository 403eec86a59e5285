#include <cutlass_glu/glu.h>

#include <cstring>
#include <initializer_list>
#include <type_traits>

#include "expect.h"
#include "validate.h"

namespace {

using namespace cutlass_glu;

// Validation reads no memory, so any address will do.
char* address(uintptr_t megabytes) { return reinterpret_cast<char*>(megabytes << 20); }

ForwardArgs split() {
  ForwardArgs args;
  args.m = 10, args.n = 24, args.k = 64;
  args.x = address(1), args.w = address(2), args.v = address(3);
  args.b = address(4), args.c = address(5), args.y = address(6);
  return args;
}

ForwardArgs merged(Layout layout) {
  ForwardArgs args = split();
  args.layout = layout;
  args.v = args.c = nullptr;
  return args;
}

GateBackwardArgs backward() {
  GateBackwardArgs args;
  args.m = 100, args.n = 24;
  args.dy = address(1), args.gate = address(2), args.value = address(3);
  args.d_gate = address(4), args.d_value = address(5), args.db = address(6);
  return args;
}

template <class Args>
Args valid() {
  if constexpr (std::is_same_v<Args, ForwardArgs>) {
    return split();
  } else {
    return backward();
  }
}

template <class Args, class Field, class Value>
Args with(Field Args::* field, Value value, Args args = valid<Args>()) {
  args.*field = value;
  return args;
}

bool accepted(const ForwardArgs& args) {
  size_t bytes = 1;
  return workspace_size(args, &bytes) == Status::kSuccess && bytes == 0;
}

// By every entry, and before it looks for a GPU.
bool refused(const ForwardArgs& args, const char* cause, Status status = Status::kInvalidArgument) {
  size_t bytes;
  return workspace_size(args, &bytes) == status && check_support(args) == status &&
         forward(args, nullptr) == status && std::strstr(last_error_message(), cause);
}

bool refused(const GateBackwardArgs& args, const char* cause) {
  size_t bytes;
  return gate_backward_workspace_size(args, &bytes) == Status::kInvalidArgument &&
         gate_backward(args, nullptr) == Status::kInvalidArgument && std::strstr(last_error_message(), cause);
}

void test_bad_arguments() {
  using A = ForwardArgs;
  EXPECT(accepted(split()));
  EXPECT(refused(with(&A::struct_size, 8), "struct_size is 8"));
  EXPECT(refused(with(&A::struct_size, sizeof(A) + 8), "newer than the library"));
  EXPECT(refused(with(&A::dtype, DataType{7}), "dtype is 7"));
  EXPECT(refused(with(&A::layout, Layout{-1}), "layout is -1"));
  EXPECT(refused(with(&A::activation, nullptr), "activation is null"));
  EXPECT(refused(with(&A::activation, "mish"), "'mish'; expected one of none, sigmoid"));
  EXPECT(refused(with(&A::n, -1), "n is -1"));
  EXPECT(refused(with(&A::x, nullptr), "x is null"));
  EXPECT(refused(with(&A::v, nullptr), "v is null"));
  EXPECT(refused(with(&A::y, nullptr), "y is null"));
  EXPECT(refused(with(&A::w_stride, 56), "w_stride is 56"));
  EXPECT(refused(with(&A::y_stride, -24), "y_stride is -24"));
  EXPECT(refused(with(&A::x_stride, INT64_MAX), "x_stride is"));
  EXPECT(refused(with(&A::x_stride, int64_t{1} << 38), "x_stride is"));
  EXPECT(refused(with(&A::x_stride, (int64_t{1} << 39) - 1, with(&A::m, 1)), "x_stride is"));
  EXPECT(refused(with(&A::y_stride, int64_t{1} << 36, with(&A::m, 1 << 28)), "y has 268435456 rows"));
  for (const int k : {0, 64}) {
    const A tall = with(&A::n, 1 << 26, with(&A::k, k, merged(Layout::kGateFirst)));
    EXPECT(refused(with(&A::w_stride, int64_t{1} << 37, tall), "w has 134217728 rows"));
  }
  EXPECT(refused(with(&A::b, address(4) + 1), "b is not on a 2-byte boundary"));
  EXPECT(refused(with(&A::layout, Layout::kGateLast), "v is set"));
  EXPECT(refused(with(&A::c, address(5), merged(Layout::kGateLast)), "c is set"));
  EXPECT(workspace_size(split(), nullptr) == Status::kInvalidArgument);
}

void test_limits() {
  using A = ForwardArgs;
  constexpr Status kUnsupported = Status::kUnsupportedProblem;
  EXPECT(refused(with(&A::m, int64_t{1} << 31), "m is 2147483648", kUnsupported));
  EXPECT(refused(with(&A::x, address(1) + 2), "16-byte boundary", kUnsupported));
  EXPECT(refused(with(&A::k, 60), "stride of 60", kUnsupported));
  EXPECT(accepted(with(&A::k, 60, with(&A::x_stride, 64, with(&A::w_stride, 64, with(&A::v_stride, 72))))));
  EXPECT(accepted(with(&A::n, 23, with(&A::y, address(6) + 2))));
  EXPECT(accepted(with(&A::activation, "Gelu_New", with(&A::b, nullptr))));
  EXPECT(accepted(ForwardArgs{}));
}

void test_overlap() {
  using A = ForwardArgs;
  EXPECT(refused(with(&A::y, address(2) + 24 * 128 - 2), "y overlaps w"));
  EXPECT(accepted(with(&A::y, address(2) + 24 * 128)));
  EXPECT(refused(with(&A::y, address(5) - 2), "y overlaps c"));

  const ForwardArgs one_matrix = with(&A::x_stride, 88, with(&A::y_stride, 88));
  EXPECT(accepted(with(&A::y, address(1) + 128, one_matrix)));
  EXPECT(refused(with(&A::y, address(1) + 126, one_matrix), "y overlaps x"));
  EXPECT(refused(with(&A::y, address(1) + 130, one_matrix), "y overlaps x"));
}

void test_layouts_are_only_pointers_and_strides() {
  const auto is = [](Layout layout, int gate_row, int value_row, int step) {
    const detail::Problem p = detail::validate(merged(layout));
    return p.operands.w.data == address(2) + 128 * gate_row &&
           p.operands.v.data == address(2) + 128 * value_row && p.output.b == address(4) + 2 * gate_row &&
           p.output.c == address(4) + 2 * value_row && p.operands.w.stride == 64 * step &&
           p.operands.v.stride == 64 * step && p.output.bias_stride == step;
  };
  EXPECT(is(Layout::kGateFirst, 0, 24, 1));
  EXPECT(is(Layout::kGateLast, 24, 0, 1));
  EXPECT(is(Layout::kInterleaved, 0, 1, 2));
}

void test_saved_branches() {
  using A = ForwardArgs;
  const A saving = with(&A::gate, address(7), with(&A::value, address(8)));
  EXPECT(accepted(saving) && detail::validate(saving).pass == detail::Pass::kSave);
  EXPECT(refused(with(&A::gate, address(7)), "value is null"));
  EXPECT(refused(with(&A::gate_stride, 8, saving), "gate_stride is 8"));
  EXPECT(refused(with(&A::value, address(1), saving), "value overlaps x"));
  EXPECT(refused(with(&A::value, address(7) + 2, saving), "value overlaps gate"));

  // A program built against the first header has other data where the later fields would be.
  const A first =
      with(&A::struct_size, offsetof(A, gate), with(&A::gate, address(1), with(&A::gate_stride, -1)));
  EXPECT(first.struct_size == 144 && accepted(first) &&
         detail::validate(first).pass == detail::Pass::kForward);
}

void test_gate_backward() {
  using A = GateBackwardArgs;
  const auto workspace = [](const A& args) {
    size_t bytes = 1;
    EXPECT(gate_backward_workspace_size(args, &bytes) == Status::kSuccess);
    return bytes;
  };
  EXPECT(workspace(backward()) > 0 && workspace(with(&A::db, nullptr)) == 0 && workspace(A{}) == 0);
  EXPECT(refused(with(&A::struct_size, 8), "struct_size is 8"));
  EXPECT(refused(with(&A::activation, "mish"), "'mish'"));
  EXPECT(refused(with(&A::m, -1), "m is -1"));
  EXPECT(refused(with(&A::dy, nullptr), "dy is null"));
  EXPECT(refused(with(&A::d_value_stride, 8), "d_value_stride is 8"));
  EXPECT(refused(with(&A::d_gate, address(2)), "d_gate overlaps gate"));
  EXPECT(refused(with(&A::dc, address(6) + 46), "dc overlaps db"));
  const A roomy = with(&A::workspace_bytes, size_t{1} << 20);
  EXPECT(refused(with(&A::workspace, address(3), roomy), "workspace overlaps value"));
  EXPECT(refused(with(&A::workspace, address(9) + 2, roomy), "4-byte boundary"));
}

ForwardArgs in_float8(Layout layout, Scaling scaling) {
  ForwardArgs args = layout == Layout::kSplit ? split() : merged(layout);
  args.n = 256, args.k = 320;
  args.w_scales.data = address(7), args.w_scales.scaling = scaling;
  if (layout == Layout::kSplit) args.v_scales = args.w_scales, args.v_scales.data = address(8);
  args.workspace = address(9), args.workspace_bytes = 1 << 20;
  return args;
}

// Which of the merged weight's scales the gate and the value of column 200 take, in the third tile of K.
bool takes_scales(Layout layout, Scaling scaling, int of_gate, int of_value) {
  const detail::Float8 found = detail::validate(in_float8(layout, scaling)).float8;
  const auto index = [](const detail::ScaleTable& table) {
    return (table.data - address(7) + (200 >> table.shift) * table.row_stride +
            (table.shift ? 2 * table.k_stride : 0)) /
           4;
  };
  return index(found.w) == of_gate && index(found.v) == of_value;
}

void test_scales_follow_their_rows() {
  EXPECT(takes_scales(Layout::kGateLast, Scaling::kTensor, 0, 0));
  EXPECT(takes_scales(Layout::kGateLast, Scaling::kBranch, 1, 0));
  EXPECT(takes_scales(Layout::kInterleaved, Scaling::kBranch, 0, 1));
  EXPECT(takes_scales(Layout::kGateFirst, Scaling::kRow, 200, 456));
  EXPECT(takes_scales(Layout::kInterleaved, Scaling::kRow, 400, 401));
  EXPECT(takes_scales(Layout::kGateLast, Scaling::kBlock, 3 * 3 + 2, 1 * 3 + 2));
  EXPECT(takes_scales(Layout::kInterleaved, Scaling::kBlock, 3 * 3 + 2, 3 * 3 + 2));
}

void test_bad_float8() {
  using A = ForwardArgs;
  const A rows = in_float8(Layout::kSplit, Scaling::kRow);
  const auto with_scales = [&](auto field, auto value) {
    return with(&A::w_scales, with(field, value, rows.w_scales), rows);
  };
  EXPECT(refused(with(&A::v_scales, Scales{}, rows), "v_scales differs in kind"));
  EXPECT(refused(with_scales(&Scales::scaling, Scaling::kBlock), "v_scales differs in kind"));
  EXPECT(refused(with_scales(&Scales::scaling, Scaling::kBranch), "not merged"));
  EXPECT(refused(with_scales(&Scales::type, FloatType::kFloat64), "w_scales.type is 3"));
  EXPECT(refused(with_scales(&Scales::row_stride, -2), "w_scales.row_stride is -2"));
  EXPECT(refused(with_scales(&Scales::data, address(7) + 2), "w_scales is not on a 4-byte boundary"));
  EXPECT(refused(with_scales(&Scales::data, address(6)), "y overlaps w_scales"));
  EXPECT(refused(with(&A::n, 192, in_float8(Layout::kGateFirst, Scaling::kBlock)), "pass w and v apart"));
  EXPECT(refused(with(&A::dtype, DataType::kTFloat32, rows), "beside float8"));
  EXPECT(refused(with(&A::w_stride, 328, rows), "16-byte boundary", Status::kUnsupportedProblem));

  size_t bytes = 0;
  EXPECT(workspace_size(with(&A::workspace, nullptr, rows), &bytes) == Status::kSuccess && bytes > 10 * 320);
  EXPECT(forward(with(&A::workspace_bytes, bytes - 1, rows), nullptr) == Status::kInvalidArgument);
  EXPECT(std::strstr(last_error_message(), "expected at least"));
}

void test_tf32_counts_in_float32() {
  const ForwardArgs args = with(&ForwardArgs::dtype, DataType::kTFloat32, merged(Layout::kGateFirst));
  const detail::Problem problem = detail::validate(args);
  EXPECT(problem.operands.v.data == address(2) + 24 * 64 * 4 && problem.output.c == address(4) + 24 * 4);
  EXPECT(accepted(with(&ForwardArgs::x_stride, 68, args)));
  EXPECT(refused(with(&ForwardArgs::y, address(6) + 2, args), "y is not on a 4-byte boundary"));
}

}  // namespace

// The arguments name users' gates that the library must have.
int main(int count, char** arguments) {
  for (int i = 1; i < count; ++i) EXPECT(accepted(with(&ForwardArgs::activation, arguments[i])));
  test_bad_arguments();
  test_limits();
  test_overlap();
  test_saved_branches();
  test_gate_backward();
  test_scales_follow_their_rows();
  test_bad_float8();
  test_tf32_counts_in_float32();
  test_layouts_are_only_pointers_and_strides();
  EXPECT(std::strcmp(status_message(Status::kInvalidArgument), "invalid argument") == 0);
  return failures > 0;
}
