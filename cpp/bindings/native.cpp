// cutlass_glu._native: the planner and the contents of the build, for explain, info and the tests.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cost_model.h"
#include "planner.h"
#include "rows.h"

namespace py = pybind11;
using namespace cutlass_glu::detail;

PYBIND11_MODULE(_native, module) {
  module.attr("BUILD") = CUTLASS_GLU_BUILD;
  module.attr("MAX_EXTENT") = kMaxExtent;
  module.attr("MIN_CAPABILITY") = min_capability();

  std::vector<const char*> gate_names, kernel_names;
  std::vector<int> kernel_passes;
  for (const Gate& gate : gates()) gate_names.push_back(gate.spellings[0]);
  for (const Kernel& kernel : kernels()) {
    kernel_names.push_back(kernel.name);
    kernel_passes.push_back(static_cast<int>(kernel.pass));
  }
  module.attr("GATES") = gate_names;
  module.attr("KERNELS") = kernel_names;
  module.attr("KERNEL_PASSES") = kernel_passes;

  py::class_<Device>(module, "Device")
      .def(py::init<int, int, int, int, double>(), py::arg("capability"), py::arg("sm_count"),
           py::arg("shared_bytes_per_sm"), py::arg("l2_bytes"), py::arg("memory_bytes_per_us"))
      .def_readonly("capability", &Device::capability);
  module.def("describe_device", &describe_device);

  py::class_<Plan>(module, "Plan")
      .def_property_readonly("kernel", [](const Plan& plan) { return plan.kernel->name; })
      .def_readonly("microseconds", &Plan::microseconds);
  module.def("plan",
             [](int pass, int64_t m, int64_t n, int64_t k, int64_t rank, const Device& device, int kernel) {
               const Kernel* forced = forced_kernel(kernel, Pass(pass));
               return forced ? plan_with(*forced, {m, n, k, rank}, device)
                             : best_plan(Pass(pass), {m, n, k, rank}, device);
             });

  module.def("fallback_microseconds",
             [](int pass, int64_t m, int64_t n, int64_t k, int64_t rank, const Device& device, bool aligned) {
               return fallback_microseconds(Pass(pass), {m, n, k, rank}, device, aligned);
             });
  module.def("copy_microseconds", &copy_microseconds);
  module.def("is_loadable",
             [](uintptr_t address, const std::vector<int64_t>& sizes, const std::vector<int64_t>& strides) {
               if (sizes.empty() || sizes.size() != strides.size()) throw py::value_error("ranks are unfit");
               return loadable_rows(reinterpret_cast<const void*>(address), sizes, strides).has_value();
             });
}
