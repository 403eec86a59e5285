// From NVIDIA's figures, as each card's driver would report them.
#pragma once

#include "cards.h"

namespace cutlass_glu::detail {

constexpr int kKb = 1024, kMb = 1024 * 1024;

inline const Device kH200 = identify({"NVIDIA H200", 90, 132, 228 * kKb, 60 * kMb, 4.8e6, 1.98});
inline const Device kH100 = identify({"NVIDIA H100 80GB HBM3", 90, 132, 228 * kKb, 50 * kMb, 3.35e6, 1.98});
inline const Device kH100Pcie = identify({"NVIDIA H100 PCIe", 90, 114, 228 * kKb, 50 * kMb, 2.0e6, 1.755});
inline const Device kH100Slice =
    identify({"NVIDIA H100 MIG 1g.10gb", 90, 16, 228 * kKb, 5 * kMb, 0.25e6, 1.98});
inline const Device kH20 = identify({"NVIDIA H20", 90, 78, 228 * kKb, 60 * kMb, 4.0e6, 1.98});
inline const Device kA100 = identify({"NVIDIA A100-SXM4-80GB", 80, 108, 164 * kKb, 40 * kMb, 2.0e6, 1.41});
inline const Device kL4 = identify({"NVIDIA L4", 89, 58, 100 * kKb, 48 * kMb, 0.3e6, 2.04});
inline const Device kRtx5090 =
    identify({"NVIDIA GeForce RTX 5090", 120, 170, 100 * kKb, 96 * kMb, 1.8e6, 2.41});
inline const Device kRtxPro6000 =
    identify({"NVIDIA RTX PRO 6000", 120, 188, 100 * kKb, 128 * kMb, 1.8e6, 2.62});
inline const Device kGb10 = identify({"NVIDIA GB10", 121, 48, 100 * kKb, 24 * kMb, 0.546e6, 2.42});
inline const Device kB200 = identify({"NVIDIA B200", 100, 148, 228 * kKb, 126 * kMb, 8.0e6, 1.965});
inline const Device kT4 = identify({"Tesla T4", 75, 40, 64 * kKb, 4 * kMb, 0.3e6, 1.59});

}  // namespace cutlass_glu::detail
