// The arguments, the workspace and the plans of a layer of experts. No GPU is needed.
#include <cutlass_glu/glu.h>

#include <cmath>
#include <cstring>
#include <random>

#include "decision.h"
#include "expect.h"
#include "experts_backward.h"
#include "made_up_cards.h"
#include "validate.h"

namespace {

using namespace cutlass_glu;
using namespace cutlass_glu::detail;

constexpr Pass kPasses[] = {Pass::kExpertUp,      Pass::kExpertUpByK,    Pass::kExpertDown,
                            Pass::kExpertDownByK, Pass::kExpertBranches, Pass::kExpertBranchesByK,
                            Pass::kExpertWeights};

// Validation reads no memory, so any address will do.
char* address(uintptr_t megabytes) { return reinterpret_cast<char*>(megabytes << 20); }

template <class Change>
ExpertsArgs changed(Change change) {
  ExpertsArgs args;
  args.layout = Layout::kGateFirst;
  args.m = 100, args.n = 24, args.k = 64, args.h = 40, args.experts = 4, args.top_k = 2;
  args.x = address(1), args.w = address(2), args.down = address(3), args.out = address(4);
  args.expert_ids = address(5), args.expert_weights = address(6);
  args.workspace = address(7), args.workspace_bytes = 1 << 20;
  change(args);
  return args;
}

// Before it looks for a GPU.
template <class Change>
bool refused(Change change, const char* cause, Status status = Status::kInvalidArgument) {
  return experts(changed(change), nullptr) == status && std::strstr(last_error_message(), cause);
}

void test_bad_arguments() {
  constexpr Status kUnsupported = Status::kUnsupportedProblem;
  EXPECT(refused([](auto& args) { args.down = nullptr; }, "down is null"));
  EXPECT(refused([](auto& args) { args.layout = Layout::kSplit; }, "v is null"));
  EXPECT(refused([](auto& args) { args.c = address(9); }, "c is set"));
  EXPECT(refused([](auto& args) { args.expert_ids = nullptr; }, "expert_ids is null"));
  EXPECT(refused([](auto& args) { args.expert_weights = address(6) + 2; }, "4-byte boundary"));
  EXPECT(refused([](auto& args) { args.offsets = address(9); }, "offsets is set"));
  EXPECT(refused([](auto& args) { args.index_type = IndexType(2); }, "no IndexType"));
  EXPECT(refused([](auto& args) { args.expert_weights_type = FloatType::kE8M0; }, "to kFloat64"));
  EXPECT(refused([](auto& args) { args.top_k = -1; }, "top_k is -1"));
  EXPECT(refused([](auto& args) { args.w_expert_stride = -8; }, "w_expert_stride is -8"));
  EXPECT(refused([](auto& args) { args.workspace = nullptr; }, "workspace has 0 bytes"));
  EXPECT(refused([](auto& args) { args.workspace_bytes = 4096; }, "workspace has 4096 bytes"));
  EXPECT(refused([](auto& args) { args.workspace = address(5); }, "workspace overlaps expert_ids"));
  EXPECT(refused([](auto& args) { args.out = address(2) + 3 * 48 * 64 * 2; }, "out overlaps w"));
  EXPECT(refused([](auto& args) { args.experts = 1025; }, "the limit is 1024", kUnsupported));
  EXPECT(refused([](auto& args) { args.k = 0; }, "k is 0", kUnsupported));
  EXPECT(refused([](auto& args) { args.m = 1 << 30; }, "pairs", kUnsupported));
  EXPECT(refused([](auto& args) { args.x_stride = 1 << 30; }, "64 GiB", kUnsupported));
  EXPECT(refused([](auto& args) { args.n = 20; }, "down has address", kUnsupported));
  EXPECT(refused([](auto& args) { args.down_expert_stride = 964; }, "down_expert_stride", kUnsupported));
  EXPECT(refused([](auto& args) { args.n = 20, args.down_stride = 24, args.w_is_transposed = true; },
                 "both halves", kUnsupported));
}

void test_transposed_halves() {
  const Problem up =
      validate(changed([](auto& args) { args.w_is_transposed = true, args.layout = Layout::kGateLast; })).up;
  EXPECT(up.pass == Pass::kExpertUpByK && up.operands.w.data == address(2) + 2 * 24 &&
         up.operands.v.data == address(2));
  EXPECT(up.operands.w.stride == 48 && up.groups.w_stride == 48 * 64 && !up.groups.interleaves);
}

// Wherever it starts.
void test_the_workspace_holds_its_parts() {
  for (const int64_t m : {1, 64, 65, 1000}) {
    for (const int shift : {0, 1, 127}) {
      ExpertsArgs args = changed([&](auto& given) { given.m = m, given.workspace = address(7) + shift; });
      EXPECT(experts_workspace_size(args, &args.workspace_bytes) == Status::kSuccess);
      const Experts layer = validate(args);
      const char *begin = address(7) + shift, *y = static_cast<const char*>(layer.up.output.y);
      const char* rows = static_cast<const char*>(layer.sum.rows.data);
      EXPECT(reinterpret_cast<const char*>(layer.sum.row_of_pair) >= begin &&
             reinterpret_cast<uintptr_t>(y) % 16 == 0);
      EXPECT(y + (2 * m + kSpareRows) * layer.up.output.stride * kElementBytes <= rows);
      EXPECT(rows + 2 * m * layer.sum.rows.stride * kElementBytes <= begin + args.workspace_bytes);
      EXPECT((layer.routing.routes.starts != nullptr) == (2 * m > kFewPairs));
    }
  }
}

ExpertsBackward backward_of(const ExpertGradients& wanted, bool has_branches, Arena& arena) {
  const ExpertsArgs args = changed([](auto& given) { given.layout = Layout::kGateLast; });
  BackwardInputs inputs{validate_inputs(args), args.layout, {address(4), 40}, {}};
  if (has_branches) inputs.branches = {Target{address(8) + 48, 48}, Target{address(8), 48}};
  return lay_out(inputs, wanted, arena);
}

void test_the_backward_has_only_the_steps_that_are_needed() {
  Arena arena(address(16));
  ExpertGradients wanted{};
  wanted.down_bias = address(9);
  ExpertsBackward steps = backward_of(wanted, false, arena);
  EXPECT(!steps.up && !steps.branches && !steps.of_down && !steps.of_up && !steps.of_x);
  wanted.w = address(10);
  steps = backward_of(wanted, true, arena);
  EXPECT(!steps.up && steps.branches && !steps.of_down && steps.of_up && !steps.of_x);
  const Target* halves = steps.of_up->traffic.writes;  // The gate's rows are the last.
  EXPECT(halves[0].data == address(10) + 2 * 24 * 64 && halves[1].data == address(10));
  EXPECT(backward_of(wanted, false, arena).up);
}

void test_the_rows_of_xs_gradient_take_the_place_of_y() {
  ExpertGradients wanted{};
  wanted.x = address(9), wanted.down = address(10);
  Arena measure(nullptr), arena(address(16) + 1);
  backward_of(wanted, false, measure);
  const ExpertsBackward steps = backward_of(wanted, false, arena);
  const auto end_of = [](const Target& matrix, int rows) {
    return static_cast<char*>(matrix.data) + rows * matrix.stride * kElementBytes;
  };
  const Traffic& traffic = steps.branches->traffic;
  EXPECT(steps.of_x->output.y == traffic.writes[2].data);
  EXPECT(end_of(traffic.writes[0], 200 + kSpareRows) <= steps.of_x->output.y);
  EXPECT(end_of(steps.up->traffic.writes[1], 200) <= address(16) + 1 + measure.bytes());
}

void test_random_plans() {
  std::mt19937 generator(0);
  const auto extent = [&](double bits) {
    return int64_t(std::exp2(std::uniform_real_distribution<>(0, bits)(generator)));
  };
  for (const Device& device : {kH200, kH100Slice, kH20}) {
    for (int trial = 0; trial < 1000; ++trial) {
      const Extents extents{extent(24), extent(16), extent(16), 0, extent(10)};
      for (const Pass pass : kPasses) {
        const Plan plan = best_plan(pass, extents, device).value();
        const int box_rows = plan.tile_n * weight_count(pass) / 2;
        EXPECT(plan.kernel->pass == pass && box_rows % 8 == 0 &&
               (box_rows == 64 || (box_rows < 64 && !is_by_k(pass) && pass < Pass::kExpertBranches)));
        EXPECT(plan.blocks > 0 && plan.blocks <= device.sm_count);
        EXPECT(int64_t{plan.tile_columns} * plan.tile_n >= extents.n);
        EXPECT(std::isfinite(plan.microseconds) && plan.microseconds > 0);
      }
    }
  }
}

void test_choices() {
  const auto plan = [](int64_t pairs, Pass pass = Pass::kExpertUp) {
    return *best_plan(pass, {pairs, 2048, 2048, 0, 64}, kH200);
  };
  EXPECT(plan(64).kernel->tile_m <= 32 && plan(65536).kernel->tile_m == 192);
  EXPECT(plan(4, Pass::kExpertDown).blocks > 100);  // Whole tiles would reach only 64 SMs.
  EXPECT(!best_plan(Pass::kExpertUp, {64, 64, 64, 0, kMaxExperts + 1}, kH200));
  for (const Device& device : {kA100, kL4, kB200})
    EXPECT(!best_plan(Pass::kExpertUp, {64, 64, 64, 0, 8}, device));
}

}  // namespace

int main() {
  test_bad_arguments();
  test_transposed_halves();
  test_the_workspace_holds_its_parts();
  test_the_backward_has_only_the_steps_that_are_needed();
  test_the_rows_of_xs_gradient_take_the_place_of_y();
  if (kernels().front().schedule == Schedule::kPingpong)
    test_random_plans(), test_choices();  // Built for Hopper.
  return failures > 0;
}
