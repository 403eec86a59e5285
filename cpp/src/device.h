#pragma once

#include <cutlass_glu/glu.h>

namespace cutlass_glu::detail {

// All that the planner knows of a GPU.
struct Device {
  int capability;  // 90 for compute capability 9.0.
  int sm_count;
  int shared_bytes_per_sm;
  int l2_bytes;
  double memory_bytes_per_us;  // Nominal.
};

constexpr int kMaxDevices = 256;

CUTLASS_GLU_API int current_device_index();

// Asks the driver once for each device.
CUTLASS_GLU_API const Device& describe_device(int index);

}  // namespace cutlass_glu::detail
