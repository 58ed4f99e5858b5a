// `_native.Library`, and the registry.
#include <pybind11/stl.h>

#include "binding/python.h"
#include "core/registry.h"

namespace oarlock::binding {
namespace {

std::shared_ptr<Library> open_library(std::string name, std::string unit, std::string fingerprint,
                                      const std::vector<std::string>& all, py::object locate,
                                      std::string declarer, std::string device_fingerprint,
                                      const std::string& macros,
                                      std::optional<std::vector<std::string>> held) {
  // It is opened under the GIL, as Python's own modules are, so that no fork finds it half loaded.
  const auto opening = [locate = shared_with_core(std::move(locate))](auto open) {
    return [locate, open](const std::string& key) -> decltype(auto) {
      const WithGil gil;
      return open(py::cast<std::string>((*locate)(key)), target_of(key));
    };
  };
  const auto source = opening(open_shared_object);
  const auto records = opening(
      [](const std::string& path, const std::string&) -> auto& { return open_records(path); });
  std::vector<std::string> targets;
  Library::DevicePart device{{}, std::move(declarer), std::move(device_fingerprint), records};
  for (const std::string& target : all) {
    (kind_of_target(target) == DeviceKind::kCpu ? targets : device.targets).push_back(target);
  }
  if (targets.empty() && device.declarer.empty() && !all.empty()) device.declarer = all[0];
  return std::make_shared<Library>(
      Library::Identity{std::move(name), std::move(unit), std::move(fingerprint)},
      std::move(targets), source, std::move(device), Macros{parse_macros(macros), std::move(held)});
}

py::tuple macros_of(const Library& library) {
  py::list knobs;
  for (const Macro& macro : library.macros().knobs) {
    knobs.append(py::make_tuple(macro.name, py::tuple(py::cast(macro.values))));
  }
  return knobs;
}

}  // namespace

void bind_libraries(py::module_& module) {
  py::class_<Library, std::shared_ptr<Library>>(module, "Library")
      .def_property_readonly("name", [](const Library& self) { return self.identity().name; })
      .def_property_readonly("unit", [](const Library& self) { return self.identity().unit; })
      .def_property_readonly("fingerprint",
                             [](const Library& self) { return self.identity().fingerprint; })
      .def_property_readonly("targets", &Library::targets)
      .def_property_readonly("device_targets",
                             [](const Library& self) { return self.device_part().targets; })
      .def_property_readonly("device_fingerprint",
                             [](const Library& self) { return self.device_part().fingerprint; })
      .def_property_readonly("macros", macros_of)
      .def_property_readonly("held", [](const Library& self) { return self.macros().held; })
      .def("ops", [](const std::shared_ptr<Library>& self) {
        std::vector<Handle> ops;
        for (size_t i = 0; i < self->ops().size(); ++i) ops.emplace_back(Op{self, i});
        return ops;
      });
  module.def("open_library", open_library);
  module.def("register_library",
             [](const std::shared_ptr<Library>& library) { register_library(library); });
  module.def("find_op", [](const std::string& name) {
    const std::optional<Op> op = find_op(name);
    return op ? std::optional(Handle(*op)) : std::nullopt;
  });
  module.def("registered_names", registered_names);
}

}  // namespace oarlock::binding
