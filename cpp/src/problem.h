// A validated problem, in the one form that kernels see.
#pragma once

#include <cutlass_glu/glu.h>

#include <cstdint>

namespace cutlass_glu::detail {

constexpr int64_t kMaxExtent = INT32_MAX;
constexpr int kElementBytes = 2;
// TMA and cp.async both move 16-byte units.
constexpr int kRowAlignment = 16 / kElementBytes;
// A tensor map holds strides below 2^40 bytes.
constexpr int64_t kMaxStride = (int64_t{1} << 40) / kElementBytes - 1;

template <class T>
constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

struct Extents {
  int64_t m, n, k;
};

struct Operand {
  const void* data;
  int64_t stride;
};

// What an epilogue needs.
struct Output {
  void* y;
  int64_t stride;
  const void *b, *c;  // Either may be null.
  int bias_stride;
  int gate;  // Index into gates().
  int m, n;
};

// A merged weight appears here as two operands: the layouts differ only in base pointer and stride.
struct Problem {
  DataType dtype;
  Extents extents;
  Operand x, w, v;
  Output output;
};

// Whether the kernels can load `rows` rows of `k` elements in place.
inline bool is_loadable(const void* data, int64_t rows, int64_t k, int64_t stride) {
  if (rows == 0 || k == 0) return true;
  // Half the limit, since an interleaved weight doubles its stride.
  const bool stride_fits = stride >= k && stride <= kMaxStride / 2 && stride % kRowAlignment == 0;
  return reinterpret_cast<uintptr_t>(data) % 16 == 0 && (rows == 1 || stride_fits);
}

// Throws an Error that names the first unfit argument. Needs no device.
CUTLASS_GLU_API Problem validate(const ForwardArgs& args);

}  // namespace cutlass_glu::detail
