// What the element-wise kernels share.
#pragma once

#include <cutlass/array.h>
#include <cutlass/numeric_conversion.h>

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
CUTLASS_DEVICE cutlass::Array<float, kWidth<Element>> widened(const uint4& unit) {
  return cutlass::NumericArrayConverter<float, Element, kWidth<Element>>{}(
      reinterpret_cast<const Vector<Element>&>(unit));
}

template <class Element>
CUTLASS_DEVICE uint4 narrowed(const cutlass::Array<float, kWidth<Element>>& floats) {
  const auto results = cutlass::NumericArrayConverter<Element, float, kWidth<Element>>{}(floats);
  return reinterpret_cast<const uint4&>(results);
}

template <class Element>
using MathFor = std::conditional_t<sizeof(Element) == 2, FastMath, ExactMath<Element>>;

template <class Element>
__host__ __device__ bool is_vectorisable(const Branch& matrix) {
  return reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 && matrix.row_stride % kWidth<Element> == 0 &&
         matrix.column_stride == 1;
}

// Past the end of the row, the last element repeats. Packed, since unpacking here would wait for the load.
template <class Element>
__device__ uint4 load(const Branch& matrix, int64_t row, int64_t first, int count) {
  const Element* data = static_cast<const Element*>(matrix.data) + row * matrix.row_stride;
  if (count == kWidth<Element> && is_vectorisable<Element>(matrix)) {
    return *reinterpret_cast<const uint4*>(data + first);
  }
  Vector<Element> vector;
  data += first * matrix.column_stride;
#pragma unroll
  for (int i = 0; i < kWidth<Element>; ++i) {
    vector[i] = *data;
    if (i + 1 < count) data += matrix.column_stride;
  }
  return reinterpret_cast<const uint4&>(vector);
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
