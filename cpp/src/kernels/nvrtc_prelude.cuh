// NVRTC has no standard library. This stands in for what the kernels' headers take from it.
#pragma once

#include <cuda/std/climits>
#include <cuda/std/cstddef>
#include <cuda/std/cstdint>
#include <cuda/std/type_traits>

using cuda::std::int32_t, cuda::std::int64_t, cuda::std::uintptr_t;
using cuda::std::uint16_t, cuda::std::uint32_t, cuda::std::uint64_t;

namespace std {

using cuda::std::conditional_t;

// Only host code calls these.
template <class T>
T min(T, T);
template <class T>
T max(T, T);

}  // namespace std
