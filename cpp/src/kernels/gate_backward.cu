#include <algorithm>

#include "cuda_check.h"
#include "gates.cuh"
#include "kernels/gate_backward.cuh"
#include "loaded_kernels.h"

namespace cutlass_glu::detail {
namespace {

bool has_sums(const GateBackward& pass) { return pass.sums[0] || pass.sums[1]; }

// Of the shape alone, so that the order of the sums is too.
struct Bands {
  int64_t strips, count, band_bytes;

  explicit Bands(const GateBackward& pass) {
    with_element(pass.scalar, [&](auto element) {
      strips = ceil_div<int64_t>(pass.n, kLanes * kWidth<decltype(element)>);
      band_bytes = 2 * pass.n * sizeof(Sum<decltype(element)>);
    });
    // Sums take enough blocks for a few waves, and no more, since each leaves its own.
    constexpr int64_t kSummingBlocks = 2048, kMaxSummed = 256, kMaxGridY = 65535;
    const int64_t limit = has_sums(pass)
                              ? std::min(ceil_div(kSummingBlocks, std::max<int64_t>(strips, 1)), kMaxSummed)
                              : kMaxGridY;
    count = std::clamp<int64_t>(ceil_div<int64_t>(pass.m, 2 * kRowsAtOnce), 1, limit);
  }
};

}  // namespace

size_t workspace_bytes(const GateBackward& pass) {
  const Bands bands(pass);
  return has_sums(pass) && bands.count > 1 ? bands.count * bands.band_bytes : 0;
}

void launch(const GateBackward& pass, Stream stream) {
  if (pass.n == 0) return;
  Bands bands(pass);
  if (has_sums(pass))
    bands.count = std::clamp<int64_t>(pass.workspace_bytes / bands.band_bytes, 1, bands.count);
  if (bands.strips > INT32_MAX / 8) fail(Status::kUnsupportedProblem, "n is too large for one launch");
  const int64_t band_rows = round_up<int64_t>(ceil_div(pass.m, bands.count), kRowsAtOnce);

  with_element(pass.scalar, [&](auto element) {
    using Element = decltype(element);
    cudaLaunchConfig_t config{
        dim3(bands.strips, bands.count), dim3(kLanes, kRowsAtOnce), 0, stream, nullptr, 0};
    const auto kernel =
        kernel_for(gate_backward_kernel<Element, Gates>, pass.gate_index, "gate_backward", pass.scalar);
    check_cuda(cudaLaunchKernelEx(&config, kernel, pass, band_rows), "the gate's backward");
    if (!has_sums(pass) || bands.count == 1) return;
    config.gridDim = dim3(ceil_div<int64_t>(pass.n, kLanes), 2);
    check_cuda(cudaLaunchKernelEx(&config, add_bands_kernel<Element>, pass, int(bands.count)),
               "the bias sums");
  });
}

}  // namespace cutlass_glu::detail
