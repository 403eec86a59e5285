// The public functions: validate, plan, launch, and report failures as statuses.
#include <cutlass_glu/glu.h>

#include <cstdio>
#include <utility>

#include "context.h"
#include "error.h"
#include "plan_cache.h"
#include "validate.h"

namespace cutlass_glu {
namespace {

// Of fixed size, so that recording a failure cannot itself fail.
thread_local char last_error[512] = "";

Status record(Status status, const char* message) noexcept {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

template <class Body>
Status guarded(Body body) noexcept {
  try {
    body();
    return Status::kSuccess;
  } catch (const detail::Error& error) {
    return record(error.status, error.what());
  } catch (const std::exception& error) {
    return record(Status::kInternalError, error.what());
  }
}

void check_device(int index) {
  const int capability = detail::describe_device(index).capability;
  if (capability >= detail::min_capability()) return;
  detail::fail(Status::kUnsupportedDevice, "this build has no kernel for compute capability ",
               capability / 10, ".", capability % 10);
}

detail::Context& context_on_current_device(Stream stream) {
  const int index = detail::current_device_index();
  check_device(index);
  return detail::context_of(index, stream);
}

[[noreturn]] void fail_without_plan(const detail::Problem& problem, detail::Device device) {
  const auto refusals = std::exchange(device.refusals, {});
  const auto refused = detail::best_plan(problem.pass, problem.extents, device);
  if (!refused && is_grouped(problem.pass) && !detail::best_plan(problem.pass, {1, 8, 8, 0, 1}, device)) {
    detail::fail(Status::kUnsupportedDevice,
                 "the kernels for experts need compute capability 9.0, and a build for it");
  }
  if (const auto format = problem.extents.format; !refused && format != detail::Format::kHalf) {
    if (!detail::best_plan(detail::Pass::kForward, {1, 8, 8, 0, 0, format}, device))
      detail::fail(Status::kUnsupportedDevice,
                   "float8 and TF32 need compute capability 9.0, and a build for it");
    if (problem.extents.k == 0)
      detail::fail(Status::kUnsupportedProblem, "k is 0; expected 1 or more in float8 and TF32");
  }
  if (!refused) detail::fail(Status::kUnsupportedProblem, "y has too many tiles for one launch");
  detail::fail(Status::kCudaError, "CUDA refused every kernel: ", refusals.at(refused->kernel->name));
}

void require_plan(const detail::Problem& problem, const detail::Device& device) {
  if (!cached_plan(problem.pass, problem.extents, device)) fail_without_plan(problem, device);
}

void run_gemm(const detail::Problem& problem, detail::Context& context, Stream stream) {
  const auto choose = [&] { return cached_plan(problem.pass, problem.extents, context.device()); };
  const auto run = [&](const detail::Plan& plan) { launch(problem, plan, stream); };
  if (!context.launch_first_accepted(choose(), choose, run)) fail_without_plan(problem, context.device());
}

}  // namespace

Status forward(const ForwardArgs& args, Stream stream) noexcept {
  return guarded([&] {
    const detail::Problem problem = detail::validate(args);
    run_gemm(problem, context_on_current_device(stream), stream);
  });
}

Status check_support(const ForwardArgs& args) noexcept {
  return guarded([&] {
    const detail::Problem problem = detail::validate(args);
    require_plan(problem, context_on_current_device(nullptr).device());
  });
}

Status workspace_size(const ForwardArgs& args, size_t* bytes) noexcept {
  return guarded([&] {
    if (bytes == nullptr) detail::fail(Status::kInvalidArgument, "bytes is null");
    detail::Problem problem = detail::validate(args, false);
    *bytes = lay_out(problem, nullptr);
  });
}

Status gate_backward(const GateBackwardArgs& args, Stream stream) noexcept {
  return guarded([&] {
    const detail::GateBackward pass = detail::validate(args);
    check_device(detail::current_device_index());
    detail::launch(pass, stream);
  });
}

Status gate_backward_workspace_size(const GateBackwardArgs& args, size_t* bytes) noexcept {
  return guarded([&] {
    if (bytes == nullptr) detail::fail(Status::kInvalidArgument, "bytes is null");
    *bytes = detail::workspace_bytes(detail::validate(args));
  });
}

Status experts(const ExpertsArgs& args, Stream stream) noexcept {
  return guarded([&] {
    const detail::Experts layer = detail::validate(args);
    detail::Context& context = context_on_current_device(stream);
    require_plan(layer.up, context.device()), require_plan(layer.down, context.device());
    if (layer.up.extents.m == 0) return;
    launch(layer, stream, [&](const detail::Problem& problem) {
      run_gemm(problem, context, stream);
      return true;
    });
  });
}

Status experts_workspace_size(const ExpertsArgs& args, size_t* bytes) noexcept {
  return guarded([&] {
    if (bytes == nullptr) detail::fail(Status::kInvalidArgument, "bytes is null");
    detail::Experts layer = detail::validate_inputs(args);
    *bytes = lay_out(layer, nullptr);
  });
}

const char* status_message(Status status) noexcept {
  switch (status) {
    case Status::kSuccess:
      return "success";
    case Status::kInvalidArgument:
      return "invalid argument";
    case Status::kUnsupportedProblem:
      return "the kernels do not support this size or alignment";
    case Status::kUnsupportedDevice:
      return "no kernel for this device";
    case Status::kCudaError:
      return "CUDA error";
    case Status::kInternalError:
      return "internal error";
  }
  return "unknown status";
}

const char* last_error_message() noexcept { return last_error; }

}  // namespace cutlass_glu
