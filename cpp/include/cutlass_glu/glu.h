// The fused gated linear unit:  y = act(x w^T + b) * (x v^T + c).
//
// Every function is thread-safe. None throws, exits, synchronises or allocates device memory.
#pragma once

#include <cstddef>
#include <cstdint>

#define CUTLASS_GLU_API __attribute__((visibility("default")))

struct CUstream_st;

namespace cutlass_glu {

// The same type as cudaStream_t.
using Stream = CUstream_st*;

enum class Status : int32_t {
  kSuccess = 0,
  kInvalidArgument = 1,     // The arguments describe no valid problem.
  kUnsupportedProblem = 2,  // Valid, but past a limit of the kernels (size or alignment).
  kUnsupportedDevice = 3,   // This build has no kernel for the current device.
  kCudaError = 4,
  kInternalError = 5,
};

enum class DataType : int32_t { kFloat16 = 0, kBFloat16 = 1 };

// Where the gate (the activated branch) and the value are stored.
enum class Layout : int32_t {
  kSplit = 0,        // w and b are the gate, v and c the value.
  kGateFirst = 1,    // w is [2n, k] and b is [2n]; rows [0, n) are the gate.
  kGateLast = 2,     // Rows [n, 2n) are the gate.
  kInterleaved = 3,  // Even rows are the gate.
};

// Pointers are to memory of the current device. Matrices are row-major, and a stride counts the elements
// from one row to the next; 0 means packed rows. The rows of x, w and v must start on 16-byte boundaries.
struct ForwardArgs {
  // Lets a later library tell which fields the caller was compiled with. Leave it as it is.
  size_t struct_size = sizeof(ForwardArgs);

  DataType dtype = DataType::kBFloat16;
  Layout layout = Layout::kSplit;
  // none, sigmoid, relu, gelu, fast_gelu, silu or an alias, in any letter case.
  const char* activation = "silu";

  int64_t m = 0;
  int64_t n = 0;  // Columns of y, also with a merged weight.
  int64_t k = 0;

  const void* x = nullptr;  // [m, k]
  const void* w = nullptr;  // [n, k], or [2n, k] if merged
  const void* v = nullptr;  // [n, k]; null if merged
  const void* b = nullptr;  // [n], or [2n] if merged; optional
  const void* c = nullptr;  // [n]; optional, null if merged
  void* y = nullptr;        // [m, n]; must not overlap an input

  int64_t x_stride = 0;
  int64_t w_stride = 0;
  int64_t v_stride = 0;
  int64_t y_stride = 0;

  // Optional scratch memory; see workspace_size().
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
};

// Enqueues one kernel on `stream`, which belongs to the current device. Can be captured in a CUDA graph.
CUTLASS_GLU_API Status forward(const ForwardArgs& args, Stream stream) noexcept;

// Whether forward() would accept `args` on the current device. Launches nothing.
CUTLASS_GLU_API Status check_support(const ForwardArgs& args) noexcept;

// The scratch memory that forward() can make use of. It runs without any, and today's kernels use none.
CUTLASS_GLU_API Status workspace_size(const ForwardArgs& args, size_t* bytes) noexcept;

// A fixed description of `status`.
CUTLASS_GLU_API const char* status_message(Status status) noexcept;

// The cause of this thread's latest failure, naming the argument. Valid until the thread's next failure.
CUTLASS_GLU_API const char* last_error_message() noexcept;

}  // namespace cutlass_glu
