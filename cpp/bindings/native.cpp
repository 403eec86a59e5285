// cutlass_glu._native: the planner, the contents of the build, and the loading of kernels.
#include <cuda.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <utility>

#include "cards.h"
#include "context.h"
#include "decision.h"
#include "loaded_kernels.h"
#include "rows.h"

namespace py = pybind11;
using namespace cutlass_glu::detail;

PYBIND11_MODULE(_native, module) {
  // Raise it, and its twin in _engine/library.py, with any change to this module or to the private ops.
  module.attr("INTERFACE") = 6;
  module.attr("BUILD") = CUTLASS_GLU_BUILD;
  module.attr("CUTLASS_VERSION") = CUTLASS_GLU_CUTLASS_VERSION;
  module.attr("TENSOR_MAP_ALIGNMENT") = alignof(CUtensorMap);
  module.attr("MAX_EXTENT") = kMaxExtent;
  module.attr("MAX_EXPERTS") = kMaxExperts;
  module.attr("MAX_EXPERT_EXTENT") = kMaxExpertExtent;
  module.attr("MAX_PAIRS") = kMaxBoxedExtent;
  module.attr("MAX_GATHERED_BYTES") = kMaxGatheredBytes;
  module.attr("MAX_ACCURATE_K") = kMaxAccurateK;
  module.attr("MIN_CAPABILITY") = min_capability();

  std::vector<const char*> gate_names, kernel_names;
  std::vector<int> kernel_passes, kernel_formats;
  for (const Gate& gate : gates()) gate_names.push_back(gate.spellings[0]);
  for (const Kernel& kernel : kernels()) {
    kernel_names.push_back(kernel.name);
    kernel_passes.push_back(static_cast<int>(kernel.pass));
    kernel_formats.push_back(static_cast<int>(kernel.format));
  }
  module.attr("GATES") = gate_names;
  module.attr("KERNELS") = kernel_names;
  module.attr("KERNEL_PASSES") = kernel_passes;
  module.attr("KERNEL_FORMATS") = kernel_formats;

  py::class_<Device>(module, "Device")
      .def(py::init([](int capability, int sm_count, int shared_bytes, int l2_bytes, double bytes_per_us,
                       const std::string& name, double gigahertz) {
             return identify({name, capability, sm_count, shared_bytes, l2_bytes, bytes_per_us, gigahertz});
           }),
           py::arg("capability"), py::arg("sm_count"), py::arg("shared_bytes_per_sm"), py::arg("l2_bytes"),
           py::arg("memory_bytes_per_us"), py::arg("name") = "", py::arg("sm_gigahertz") = 2.0)
      .def_readonly("capability", &Device::capability)
      .def_readonly("sm_count", &Device::sm_count)
      .def_readonly("is_timed", &Device::is_timed)
      .def_readonly("largest_cluster", &Device::largest_cluster)
      .def_readwrite("refusals", &Device::refusals);
  module.def("describe_device", &describe_device);
  // None where describe_device() says it all.
  module.def("describe_stream", [](int index, uintptr_t stream) -> std::optional<Device> {
    const Context& context = context_of(index, reinterpret_cast<cutlass_glu::Stream>(stream));
    if (&context == &context_of(index) && context.device().refusals.empty()) return std::nullopt;
    return context.device();
  });
  module.def("allow_half_sums",
             [](bool allows) { allows_half_sums().store(allows, std::memory_order_relaxed); });

  py::class_<Plan>(module, "Plan")
      .def_property_readonly("kernel", [](const Plan& plan) { return plan.kernel->name; })
      .def_readonly("microseconds", &Plan::microseconds);
  py::enum_<Verdict>(module, "Verdict")
      .value("KERNEL", Verdict::kKernel)
      .value("NO_PLAN", Verdict::kNoPlan)
      .value("INACCURATE", Verdict::kInaccurate)
      .value("SLOWER", Verdict::kSlower)
      .value("TOO_CLOSE", Verdict::kTooClose);
  py::class_<Decision>(module, "Decision")
      .def_readonly("plan", &Decision::plan)
      .def_readonly("verdict", &Decision::verdict)
      .def_property_readonly("takes_kernel", &Decision::takes_kernel);
  module.def(
      "decide",
      [](int pass, std::array<int64_t, 4> sizes, const Device& device, int kernel, bool only_if_faster,
         double copy_microseconds, bool slow_for_cublas, bool half_sums, int64_t experts, int format,
         bool feeds_float8) {
        const Extents extents{sizes[0], sizes[1], sizes[2], sizes[3], experts, Format(format), feeds_float8};
        return decide(Pass(pass), extents, device, kernel, only_if_faster,
                      [&] { return best_plan(Pass(pass), extents, device); },
                      {copy_microseconds, slow_for_cublas, half_sums});
      },
      py::arg("purpose"), py::arg("extents"), py::arg("device"), py::arg("kernel"),
      py::arg("only_if_faster") = false, py::arg("copy_microseconds") = 0.0,
      py::arg("slow_for_cublas") = false, py::arg("half_sums") = false, py::arg("experts") = 0,
      py::arg("format") = 0, py::arg("feeds_float8") = false);

  py::class_<MissingKernel>(module, "MissingKernel")
      .def_readonly("gate", &MissingKernel::gate)
      .def_readonly("device", &MissingKernel::device)
      .def_readonly("name", &MissingKernel::name)
      .def_property_readonly("scalar", [](const MissingKernel& kernel) { return int(kernel.scalar); })
      .def_readonly("params_bytes", &MissingKernel::params_bytes)
      .def_readonly("shared_bytes", &MissingKernel::shared_bytes);
  module.def("take_missing_kernel", [] { return std::exchange(last_missing_kernel(), std::nullopt); });
  module.def("load_kernel", [](const MissingKernel& kernel, const std::string& cubin) {
    load_kernel(kernel, cubin.data());
  });

  module.def("add_limits",
             [](const std::array<float, 6>& n) { return add_limits({n[0], n[1], n[2], n[3], n[4], n[5]}); });

  module.def("copy_microseconds", &copy_microseconds);
  module.def("is_loadable", [](uintptr_t address, const std::vector<int64_t>& sizes,
                               const std::vector<int64_t>& strides, int element_bytes) {
    if (sizes.empty() || sizes.size() != strides.size()) throw py::value_error("ranks are unfit");
    return loadable_rows(reinterpret_cast<const void*>(address), sizes, strides, element_bytes).has_value();
  });
  // Whether a weight of [experts, rows, columns] is stored by K; None if it takes a copy.
  using Three = std::array<int64_t, 3>;
  module.def(
      "expert_order",
      [](uintptr_t address, Three sizes, Three strides, int layout, int element_bytes) -> std::optional<int> {
        const auto found = loadable_matrices(reinterpret_cast<const void*>(address), sizes, strides,
                                             cutlass_glu::Layout(layout), element_bytes);
        return found ? std::optional<int>(found->is_transposed) : std::nullopt;
      });
}
