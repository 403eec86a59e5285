// From dy and the saved branches to their gradients, the biases' gradients and y, in one pass.
//
// A block takes a strip of columns over a band of rows. Bands leave their column sums in the workspace, and a
// small second kernel adds those in a fixed order: atomics would give other bits on each run.
#pragma once

#include "kernels/elementwise.cuh"

namespace cutlass_glu::detail {

constexpr int kLanes = 32, kRowsAtOnce = 8;

template <class Element>
using Sum = typename MathFor<Element>::Scalar;

template <class Element>
__device__ void store(const Vector<Element>& vector, const Target& target, int64_t row, int64_t first,
                      int count) {
  if (!target.data) return;
  Element* data = static_cast<Element*>(target.data) + row * target.stride + first;
  if (count == kWidth<Element> && reinterpret_cast<uintptr_t>(data) % 16 == 0) {
    *reinterpret_cast<Vector<Element>*>(data) = vector;
    return;
  }
#pragma unroll
  for (int i = 0; i < kWidth<Element>; ++i) {
    if (i < count) data[i] = vector[i];
  }
}

template <class T, int kColumns>
__device__ T add_rows(const T (&rows)[kRowsAtOnce][kColumns], int column) {
  T sum = rows[0][column];
#pragma unroll
  for (int row = 1; row < kRowsAtOnce; ++row) sum += rows[row][column];
  return sum;
}

template <class Element, class Gates>
__global__ void __launch_bounds__(kLanes* kRowsAtOnce, sizeof(Element) == 8 ? 2 : 3)
    gate_backward_kernel(const __grid_constant__ GateBackward pass, const int64_t band_rows) {
  using T = Sum<Element>;
  constexpr int kStrip = kLanes * kWidth<Element>;
  const int64_t strip = int64_t{blockIdx.x} * kStrip, first = strip + threadIdx.x * kWidth<Element>;
  const int count = min(pass.n - first, int64_t{kWidth<Element>});
  const int64_t end = count > 0 ? min(pass.m, (blockIdx.y + 1) * band_rows) : 0;

  T sums[2][kWidth<Element>] = {};
  for (int64_t row = blockIdx.y * band_rows + threadIdx.y; row < end; row += kRowsAtOnce) {
    const uint4 loaded[] = {load<Element>(pass.gate, row, first, count),
                            load<Element>(pass.value, row, first, count),
                            load<Element>(pass.dy, row, first, count)};
    Vector<Element> results[Traffic::kWrites];
    Gates::select(pass.gate_index, pass.limits, [&](auto gate) {
      const auto& [gates, values, dy] = reinterpret_cast<const Vector<Element>(&)[3]>(loaded);
#pragma unroll
      for (int i = 0; i < kWidth<Element>; ++i) {
        const auto slopes =
            gate.template differentiate<MathFor<Element>>(T(gates[i]), T(values[i]), T(kNoBias), T(kNoBias));
        const T d_gate = T(dy[i]) * slopes.gate, d_value = T(dy[i]) * slopes.value;
        sums[0][i] += d_gate, sums[1][i] += d_value;
        results[0][i] = Element(d_gate), results[1][i] = Element(d_value), results[2][i] = Element(slopes.y);
      }
    });
#pragma unroll
    for (int i = 0; i < Traffic::kWrites; ++i) store(results[i], pass.writes[i], row, first, count);
  }

  __shared__ T shared[2][kRowsAtOnce][kStrip];
  const int column = threadIdx.y * kLanes + threadIdx.x;
#pragma unroll
  for (int branch = 0; branch < 2; ++branch) {
    if (!pass.sums[branch]) continue;
#pragma unroll
    for (int i = 0; i < kWidth<Element>; ++i) {
      shared[branch][threadIdx.y][threadIdx.x * kWidth<Element> + i] = sums[branch][i];
    }
    __syncthreads();
    if (column >= kStrip || strip + column >= pass.n) continue;
    const T sum = add_rows(shared[branch], column);
    if (gridDim.y == 1) {
      static_cast<Element*>(pass.sums[branch])[strip + column] = Element(sum);
    } else {
      static_cast<T*>(pass.workspace)[(2 * blockIdx.y + branch) * pass.n + strip + column] = sum;
    }
  }
}

template <class Element>
__global__ void add_bands_kernel(const __grid_constant__ GateBackward pass, const int bands) {
  using T = Sum<Element>;
  const int branch = blockIdx.y;
  const int64_t column = int64_t{blockIdx.x} * kLanes + threadIdx.x;
  if (!pass.sums[branch]) return;
  T sum = 0;
#pragma unroll 8
  for (int band = threadIdx.y; band < (column < pass.n ? bands : 0); band += kRowsAtOnce) {
    sum += static_cast<const T*>(pass.workspace)[(2 * band + branch) * pass.n + column];
  }
  __shared__ T shared[kRowsAtOnce][kLanes];
  shared[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y == 0 && column < pass.n) {
    static_cast<Element*>(pass.sums[branch])[column] = Element(add_rows(shared, threadIdx.x));
  }
}

}  // namespace cutlass_glu::detail
