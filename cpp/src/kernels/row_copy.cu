#include <algorithm>

#include "cuda_check.h"
#include "row_copy.h"

namespace cutlass_glu::detail {
namespace {

constexpr int kThreads = 256, kUnitBytes = 16;

template <class Bits>
struct alignas(kUnitBytes) Unit {
  static constexpr int kSize = kUnitBytes / sizeof(Bits);
  Bits items[kSize];
};

// The target is taken as one long row, so that its stores are aligned whatever its width.
template <class Bits>
__device__ void copy_unit(const RowCopy& copy, int64_t first) {
  const auto* source = static_cast<const Bits*>(copy.source.data);
  int64_t row = first / copy.width, column = first % copy.width;
  Unit<Bits> unit;
#pragma unroll
  for (Bits& item : unit.items) {
    const bool is_inside = row < copy.m && column < copy.n;
    item = is_inside ? source[row * copy.source.row_stride + column * copy.source.column_stride] : 0;
    if (++column == copy.width) ++row, column = 0;
  }
  Bits* target = static_cast<Bits*>(copy.target) + first;
  if (const int64_t left = copy.m * copy.width - first; left >= unit.kSize) {
    *reinterpret_cast<Unit<Bits>*>(target) = unit;
  } else {
#pragma unroll
    for (int i = 0; i < unit.kSize; ++i) {
      if (i < left) target[i] = unit.items[i];
    }
  }
}

template <class Bits>
__global__ void __launch_bounds__(kThreads) row_copy_kernel(const __grid_constant__ RowCopy copy) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x,
                threads = int64_t{gridDim.x} * kThreads;
  for (int64_t unit = thread; unit * Unit<Bits>::kSize < copy.m * copy.width; unit += threads) {
    copy_unit<Bits>(copy, unit * Unit<Bits>::kSize);
  }
  const int64_t gap = copy.width - copy.n;
  for (int64_t zero = thread; zero < copy.other_m * gap; zero += threads) {
    static_cast<Bits*>(copy.other)[zero / gap * copy.width + copy.n + zero % gap] = 0;
  }
}

}  // namespace

void launch(const RowCopy& copy, Stream stream) {
  const int64_t units = ceil_div<int64_t>(copy.m * copy.width * copy.element_bytes, kUnitBytes);
  const int64_t threads = std::max(units, copy.other_m * (copy.width - copy.n));
  if (threads == 0) return;
  const int64_t blocks = std::min<int64_t>(ceil_div<int64_t>(threads, kThreads), INT32_MAX);
  const cudaLaunchConfig_t config{dim3(blocks), dim3(kThreads), 0, stream, nullptr, 0};
  const auto kernel = copy.element_bytes == 2 ? row_copy_kernel<uint16_t> : row_copy_kernel<uint32_t>;
  check_cuda(cudaLaunchKernelEx(&config, kernel, copy), "the kernel that copies rows");
}

}  // namespace cutlass_glu::detail
