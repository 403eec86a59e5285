#include "cuda_check.h"
#include "gates.cuh"
#include "kernels/elementwise.cuh"

namespace cutlass_glu::detail {
namespace {

constexpr int kThreads = 256;

// kVectorised threads take neighbouring columns in one access. The others take every blockDim.x-th column,
// which is coalesced at any alignment.
template <class Element, bool kVectorised>
__global__ void __launch_bounds__(kThreads) gate_kernel(const GatePass pass, const int64_t blocks_per_row) {
  using Math = MathFor<Element>;
  using Compute = typename Math::Scalar;
  using Vector = detail::Vector<Element>;
  const int64_t row = int64_t{blockIdx.x / unsigned(blocks_per_row)} * blockDim.y + threadIdx.y;
  const int64_t first = int64_t{blockIdx.x % unsigned(blocks_per_row)} * blockDim.x * kWidth<Element> +
                        threadIdx.x * (kVectorised ? kWidth<Element> : 1);
  if (row >= pass.m || first >= pass.n) return;

  const auto load = [&](const Branch& branch) {
    const Element* data = static_cast<const Element*>(branch.data) + row * branch.row_stride;
    Vector vector;
    if constexpr (kVectorised) {
      vector = *reinterpret_cast<const Vector*>(data + first);
    } else {
      for (int i = 0; i < kWidth<Element>; ++i) {
        vector[i] = data[min(first + i * blockDim.x, pass.n - 1) * branch.column_stride];
      }
    }
    return vector;
  };
  const Vector gates = load(pass.gate), values = load(pass.value);

  Vector results;
  Gates::select(pass.gate_index, [&](auto gate) {
    constexpr Compute kAdded = kNoBias;  // By the GEMMs.
#pragma unroll
    for (int i = 0; i < kWidth<Element>; ++i) {
      results[i] = Element(gate.template visit<Math>(Compute(gates[i]), Compute(values[i]), kAdded, kAdded));
    }
  });

  Element* y = static_cast<Element*>(pass.y.data) + row * pass.y.stride;
  if constexpr (kVectorised) {
    *reinterpret_cast<Vector*>(y + first) = results;
  } else {
    for (int i = 0; i < kWidth<Element>; ++i) {
      if (first + i * blockDim.x < pass.n) y[first + i * blockDim.x] = results[i];
    }
  }
}

template <class Element>
void launch_typed(const GatePass& pass, Stream stream) {
  const bool vectorised = pass.n % kWidth<Element> == 0 && is_vectorisable<Element>(pass.gate) &&
                          is_vectorisable<Element>(pass.value) &&
                          is_vectorisable<Element>({pass.y.data, pass.y.stride, 1});

  // A block covers several rows where rows are short, or would leave most of a wide block idle.
  const int64_t threads_per_row = ceil_div<int64_t>(pass.n, kWidth<Element>);
  unsigned width = 32;
  while (width / 2 >= threads_per_row) width /= 2;
  while (width < kThreads && threads_per_row >= 8 * width) width *= 2;
  const dim3 block(width, kThreads / width);
  const int64_t blocks_per_row = ceil_div<int64_t>(threads_per_row, width);
  const int64_t blocks = blocks_per_row * ceil_div<int64_t>(pass.m, block.y);
  if (blocks > INT32_MAX) fail(Status::kUnsupportedProblem, "y is too large for one launch");

  const cudaLaunchConfig_t config{dim3(blocks), block, 0, stream, nullptr, 0};
  const auto kernel = vectorised ? gate_kernel<Element, true> : gate_kernel<Element, false>;
  check_cuda(cudaLaunchKernelEx(&config, kernel, pass, blocks_per_row), "the gate kernel");
}

}  // namespace

void launch(const GatePass& pass, Stream stream) {
  if (pass.m == 0 || pass.n == 0) return;
  with_element(pass.scalar, [&](auto element) { launch_typed<decltype(element)>(pass, stream); });
}

}  // namespace cutlass_glu::detail
