#include <cutlass/array.h>
#include <cutlass/numeric_types.h>

#include <algorithm>
#include <type_traits>

#include "cuda_check.h"
#include "gate_pass.h"
#include "gates.cuh"
#include "kernels/math.cuh"

namespace cutlass_glu::detail {
namespace {

constexpr int kThreads = 256;

// A thread's share of a row: 16 bytes of y.
template <class Element>
constexpr int kWidth = 16 / sizeof(Element);

// kVectorised threads take neighbouring columns in one access. The others take every blockDim.x-th column,
// which is coalesced at any alignment.
template <class Element, bool kVectorised>
__global__ void __launch_bounds__(kThreads) gate_kernel(const GatePass pass, const int64_t blocks_per_row) {
  using Math = std::conditional_t<sizeof(Element) == 2, FastMath, ExactMath<Element>>;
  using Compute = typename Math::Scalar;
  using Vector = cutlass::AlignedArray<Element, kWidth<Element>>;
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

  Element* y = static_cast<Element*>(pass.y) + row * pass.n;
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
  const auto aligned = [](const Branch& branch) {
    return reinterpret_cast<uintptr_t>(branch.data) % 16 == 0 && branch.row_stride % kWidth<Element> == 0 &&
           branch.column_stride == 1;
  };
  const bool vectorised = aligned(pass.gate) && aligned(pass.value) && aligned({pass.y, pass.n, 1});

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
  switch (pass.scalar) {
    case Scalar::kFloat16:
      return launch_typed<cutlass::half_t>(pass, stream);
    case Scalar::kBFloat16:
      return launch_typed<cutlass::bfloat16_t>(pass, stream);
    case Scalar::kFloat32:
      return launch_typed<float>(pass, stream);
    case Scalar::kFloat64:
      return launch_typed<double>(pass, stream);
  }
}

}  // namespace cutlass_glu::detail
