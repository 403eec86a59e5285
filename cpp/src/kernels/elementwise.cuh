// What the element-wise kernels share.
#pragma once

#include <cutlass/array.h>
#include <cutlass/numeric_types.h>

#include <type_traits>

#include "gate_pass.h"
#include "kernels/fast_math.cuh"

namespace cutlass_glu::detail {

// A thread's share of a row: 16 bytes.
template <class Element>
constexpr int kWidth = 16 / sizeof(Element);

template <class Element>
using Vector = cutlass::AlignedArray<Element, kWidth<Element>>;

template <class Element>
using MathFor = std::conditional_t<sizeof(Element) == 2, FastMath, ExactMath<Element>>;

template <class Element>
__host__ __device__ bool is_vectorisable(const Branch& matrix) {
  return reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 && matrix.row_stride % kWidth<Element> == 0 &&
         matrix.column_stride == 1;
}

// Calls `body` with a value of the type that `scalar` names.
template <class Body>
void with_element(Scalar scalar, Body body) {
  switch (scalar) {
    case Scalar::kFloat16:
      return body(cutlass::half_t{});
    case Scalar::kBFloat16:
      return body(cutlass::bfloat16_t{});
    case Scalar::kFloat32:
      return body(float{});
    case Scalar::kFloat64:
      return body(double{});
  }
}

}  // namespace cutlass_glu::detail
