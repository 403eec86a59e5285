// The memory that arguments occupy.
#pragma once

#include <initializer_list>

#include "error.h"
#include "problem.h"

namespace cutlass_glu::detail {

// Past any address space, and yet safe from overflow as a count of bytes.
constexpr int64_t kMaxSpan = int64_t{1} << 60;

struct Region {
  const char* name;
  const void* data;
  int64_t rows, columns, stride;
  int element_bytes = kElementBytes;

  bool empty() const { return data == nullptr || rows == 0 || columns == 0; }
  __int128 begin() const { return reinterpret_cast<uintptr_t>(data); }
  __int128 end() const { return begin() + (__int128{rows - 1} * stride + columns) * element_bytes; }
};

inline Region optional_matrix(const char* name, const void* data, int64_t rows, int64_t columns,
                              int64_t stride = 0, int element_bytes = kElementBytes) {
  if (stride == 0) stride = columns;
  if (stride < columns || stride > kMaxStride) {
    fail(Status::kInvalidArgument, name, "_stride is ", stride, "; expected 0, or from ", columns, " to ",
         kMaxStride);
  }
  const Region region{name, data, rows, columns, stride, element_bytes};
  if (region.begin() % element_bytes != 0)
    fail(Status::kInvalidArgument, name, " is not on a ", element_bytes, "-byte boundary");
  if (__int128{rows} * stride > kMaxSpan) {
    fail(Status::kInvalidArgument, name, " has ", rows, " rows at a stride of ", stride,
         ", which no memory holds");
  }
  return region;
}

inline Region required_matrix(const char* name, const void* data, int64_t rows, int64_t columns,
                              int64_t stride, int element_bytes = kElementBytes) {
  if (data == nullptr && rows > 0 && columns > 0) fail(Status::kInvalidArgument, name, " is null");
  return optional_matrix(name, data, rows, columns, stride, element_bytes);
}

inline bool overlap(const Region& a, const Region& b) {
  if (a.empty() || b.empty() || a.end() <= b.begin() || b.end() <= a.begin()) return false;
  if (a.stride != b.stride || a.element_bytes != b.element_bytes) return true;
  // Column blocks of one wider matrix interleave without touching.
  const __int128 pitch = a.stride * a.element_bytes;
  const __int128 offset = ((b.begin() - a.begin()) % pitch + pitch) % pitch;
  return offset < a.columns * a.element_bytes || offset + b.columns * a.element_bytes > pitch;
}

// No output may touch an input, or another output.
inline void check_apart(std::initializer_list<Region> outputs, std::initializer_list<Region> inputs) {
  const auto check = [](const Region& output, const Region& other) {
    if (overlap(output, other)) fail(Status::kInvalidArgument, output.name, " overlaps ", other.name);
  };
  for (const Region* output = outputs.begin(); output != outputs.end(); ++output) {
    for (const Region& input : inputs) check(*output, input);
    for (const Region* earlier = outputs.begin(); earlier != output; ++earlier) check(*output, *earlier);
  }
}

}  // namespace cutlass_glu::detail
