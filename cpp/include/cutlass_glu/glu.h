// The fused gated linear unit:  y = act(x w^T + b) * (x v^T + c).
//
// Every function is thread-safe. None throws, exits, synchronises or allocates device memory. CUDA itself may
// do the last two when it loads a kernel at its first launch, unless CUDA_MODULE_LOADING=EAGER is set.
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

// Of x, the biases and the result, and of any weight that has no scales.
enum class DataType : int32_t {
  kFloat16 = 0,
  kBFloat16 = 1,
  kTFloat32 = 2,  // float32, with x and the weights rounded to TF32. Only for forward(), on Hopper.
};

// kFloat64 is only for routing weights. kE8M0, a byte that stands for 2^(byte - 127), is only for scales.
enum class FloatType : int32_t { kFloat16 = 0, kBFloat16 = 1, kFloat32 = 2, kFloat64 = 3, kE8M0 = 4 };

// What each scale of a float8 weight is for, and so the shape of the scales.
enum class Scaling : int32_t {
  kTensor = 0,  // [1, 1]
  kBranch = 1,  // [2, 1], in the order of the rows of a merged weight
  kRow = 2,     // [rows, 1]
  kBlock = 3,   // [ceil(rows / 128), ceil(columns / 128)]. A merged weight's n must be a multiple of 128.
};

// A weight whose scales have data is of float8 e4m3, and stands for itself times those. Hopper only.
// The matrix that it multiplies is rounded to e4m3 too, by the largest value in each row or in each 128
// columns of one.
struct Scales {
  static constexpr int64_t kPacked = -1;

  const void* data = nullptr;
  FloatType type = FloatType::kFloat32;
  Scaling scaling = Scaling::kRow;
  // These count scales. Here 0 means that a scale is repeated.
  int64_t row_stride = kPacked;
  int64_t column_stride = kPacked;
  int64_t expert_stride = kPacked;
};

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
  // none, sigmoid, relu, gelu, fast_gelu, silu or an alias, in any letter case; or a gate from
  // CUTLASS_GLU_GATES.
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

  // Scratch memory, which only float8 weights need; see workspace_size(). It may hold anything.
  void* workspace = nullptr;
  size_t workspace_bytes = 0;

  // For training: the same launch also stores the two branches, which gate_backward() needs. Set both or
  // neither.
  void* gate = nullptr;   // [m, n]: x w^T + b
  void* value = nullptr;  // [m, n]: x v^T + c
  int64_t gate_stride = 0;
  int64_t value_stride = 0;

  // For float8 weights, without gate and value. Set both, or only w_scales if w is merged. Both or neither
  // must be by block.
  Scales w_scales;
  Scales v_scales;
};

// From the gradient of y to those of the branches and the biases. The rest of the backward is plain GEMMs:
// dx = d_gate w + d_value v,  dw = d_gate^T x,  dv = d_value^T x.
struct GateBackwardArgs {
  size_t struct_size = sizeof(GateBackwardArgs);

  DataType dtype = DataType::kBFloat16;
  const char* activation = "silu";

  int64_t m = 0;
  int64_t n = 0;

  const void* dy = nullptr;     // [m, n]
  const void* gate = nullptr;   // [m, n], from forward()
  const void* value = nullptr;  // [m, n], from forward()

  // Each result is optional, and must overlap neither an input nor another result.
  void* d_gate = nullptr;   // [m, n]
  void* d_value = nullptr;  // [m, n]
  void* y = nullptr;        // [m, n], rebuilt from the branches, so that it need not be kept
  void* db = nullptr;       // [n]: the column sums of d_gate
  void* dc = nullptr;       // [n]: the column sums of d_value

  int64_t dy_stride = 0;
  int64_t gate_stride = 0;
  int64_t value_stride = 0;
  int64_t d_gate_stride = 0;
  int64_t d_value_stride = 0;
  int64_t y_stride = 0;

  // Optional scratch memory on a 4-byte boundary; see gate_backward_workspace_size().
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
};

enum class IndexType : int32_t { kInt32 = 0, kInt64 = 1 };

// A layer of experts, each a gated MLP with its own weights:  y down^T + down_bias.  Hopper only.
//
// With expert_ids, a token's output is the sum over its choices of the weight times that expert's MLP of it.
// An id outside [0, experts) adds nothing. With offsets instead, the rows of x are already sorted by expert.
struct ExpertsArgs {
  size_t struct_size = sizeof(ExpertsArgs);

  DataType dtype = DataType::kBFloat16;
  Layout layout = Layout::kSplit;
  const char* activation = "silu";

  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t h = 0;        // Columns of out.
  int64_t experts = 0;  // At most 1024.
  int64_t top_k = 0;    // Choices of each token; unused with offsets.

  const void* x = nullptr;          // [m, k]
  const void* w = nullptr;          // [experts, n, k], or [experts, 2n, k] if merged
  const void* v = nullptr;          // [experts, n, k]; null if merged
  const void* down = nullptr;       // [experts, h, n]
  const void* b = nullptr;          // [experts, n], or [experts, 2n] if merged; optional, packed
  const void* c = nullptr;          // [experts, n]; optional, packed, null if merged
  const void* down_bias = nullptr;  // [experts, h]; optional, packed
  void* out = nullptr;              // [m, h]; must not overlap an input

  // Whether each expert's matrices are stored transposed: w and v as [k, n], or down as [n, h]. The strides
  // below are then of those rows.
  bool w_is_transposed = false;
  bool down_is_transposed = false;

  const void* expert_ids = nullptr;      // [m, top_k], packed
  const void* expert_weights = nullptr;  // [m, top_k], packed
  // [experts]: where each expert's rows end. Each is read as at least the one before, and at most m. Rows
  // past the last give zeros.
  const void* offsets = nullptr;
  IndexType index_type = IndexType::kInt32;  // Of expert_ids or offsets.
  FloatType expert_weights_type = FloatType::kFloat32;

  int64_t x_stride = 0;
  int64_t w_stride = 0;
  int64_t v_stride = 0;
  int64_t down_stride = 0;
  int64_t out_stride = 0;
  // From one expert's matrix to the next; 0 means that each follows the last row of the one before.
  int64_t w_expert_stride = 0;
  int64_t v_expert_stride = 0;
  int64_t down_expert_stride = 0;

  // Scratch memory, which this call needs; see experts_workspace_size(). It may hold anything.
  void* workspace = nullptr;
  size_t workspace_bytes = 0;

  // For float8 weights, which may not be transposed. Those of w and v are as in ForwardArgs.
  Scales w_scales;
  Scales v_scales;
  Scales down_scales;
};

// Enqueues one kernel on `stream`, which belongs to the current device, and for float8 weights another that
// rounds x. Can be captured in a CUDA graph.
CUTLASS_GLU_API Status forward(const ForwardArgs& args, Stream stream) noexcept;

// Whether forward() would accept `args` on the current device. Launches nothing.
CUTLASS_GLU_API Status check_support(const ForwardArgs& args) noexcept;

// The scratch memory that forward() needs. It is 0 unless the weights are float8.
CUTLASS_GLU_API Status workspace_size(const ForwardArgs& args, size_t* bytes) noexcept;

// Enqueues one kernel, and a small second one if db or dc is summed in a workspace. Can be captured.
CUTLASS_GLU_API Status gate_backward(const GateBackwardArgs& args, Stream stream) noexcept;

// The scratch memory with which db and dc are summed at full speed. With less, the sums run on fewer SMs and
// in another order. The same arguments always give the same bits.
CUTLASS_GLU_API Status gate_backward_workspace_size(const GateBackwardArgs& args, size_t* bytes) noexcept;

// Enqueues up to eight kernels. The host never reads the routing, so a captured graph follows a new one.
// The same arguments always give the same bits.
CUTLASS_GLU_API Status experts(const ExpertsArgs& args, Stream stream) noexcept;

// The scratch memory that experts() needs. It depends on the sizes, and not on the routing.
CUTLASS_GLU_API Status experts_workspace_size(const ExpertsArgs& args, size_t* bytes) noexcept;

// A fixed description of `status`.
CUTLASS_GLU_API const char* status_message(Status status) noexcept;

// The cause of this thread's latest failure, naming the argument. Valid until the thread's next failure.
CUTLASS_GLU_API const char* last_error_message() noexcept;

}  // namespace cutlass_glu
