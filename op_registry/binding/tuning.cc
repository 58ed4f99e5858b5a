// What the tuner needs of the core: a call's arguments, its key, and the tuning file's format.
#include <pybind11/stl.h>

#include "binding/arrays.h"
#include "binding/attributes.h"
#include "binding/eager.h"
#include "core/layout.h"
#include "core/tuning_file.h"
#include "core/tuning_key.h"

namespace oarlock::binding {
namespace {

std::optional<int> card_of(const Handle& handle, const py::tuple& args, const py::dict& kwargs) {
  EagerCall eager(handle, kwargs, args);
  const Device& device = eager.call().device;
  return device.kind == DeviceKind::kCuda ? std::optional(device.id) : std::nullopt;
}

py::dict copy_arguments(const Handle& handle, const py::tuple& args, const py::dict& kwargs) {
  EagerCall eager(handle, kwargs, args);
  const Call& call = eager.call();
  py::dict copies;
  for (size_t i = 0; i < call.schema.input_count; ++i) {
    const Param& param = call.schema.params[i];
    py::list items;
    for (Tensor* tensor : call.tensors(i)) {
      items.append(param.kind == Kind::kShape ? to_tuple(tensor->dims())
                                              : eager.host_copy(i, *tensor));
    }
    copies[handle.names[i]] = !call.slots[i] || !param.shaped()
                                  ? attribute_to_python(param, call.slots[i])
                              : param.is_list ? py::object(items)
                                              : py::object(items[0]);
  }
  return copies;
}

// By label, the address and the strides of each tensor that the kernel would get as it is.
py::dict layouts_of(const Handle& handle, const py::tuple& args, const py::dict& kwargs) {
  EagerCall eager(handle, kwargs, args);
  const Call& call = eager.call();
  py::dict layouts;
  for (size_t i = 0; i < call.schema.input_count; ++i) {
    const Param& param = call.schema.params[i];
    for (int64_t item = 0; param.kind == Kind::kTensor && item < call.tensors(i).count; ++item) {
      const Tensor& tensor = *call.tensors(i)[item];
      if (!tensor.data || !fits(param, tensor)) continue;
      int64_t strides[OARLOCK_MAX_RANK];
      kernel_strides(param, tensor, strides);
      layouts[py::str(call.name_of(i, item))] = py::make_tuple(
          reinterpret_cast<uintptr_t>(tensor.data), to_tuple({strides, tensor.rank}));
    }
  }
  return layouts;
}

std::string record_key(const Handle& handle, const py::dict& arguments, int threads) {
  EagerCall eager(handle, arguments);
  const Call& call = eager.call();
  return tuning_key(handle.op, call, untuned_variant(*call.form, call), threads);
}

std::string format_record(const std::string& key, const std::string& variant,
                          const std::map<std::string, int64_t>& knobs, int threads,
                          const std::string& gain) {
  Record record{escape(variant), {}, threads, gain};
  for (const auto& [knob, value] : knobs) record.knobs.emplace_back(escape(knob), value);
  return concat(key, kFieldSeparator, record.text());
}

Records parse_lines(const std::vector<std::string>& lines) {
  std::string text(kTuningHeader);
  for (const std::string& line : lines) text += "\n" + line;
  TuningFile file = parse_tuning(text);
  if (!file.problem.empty()) fail(Fault::kValue, "a new tuning record ", file.problem);
  return std::move(file.records);
}

py::tuple merge(const py::bytes& path, const std::vector<std::string>& lines) {
  TuningFile file = read_tuning(path);
  if (!file.problem.empty() && !file.damaged) fail(Fault::kValue, "it ", file.problem);
  for (auto& [key, record] : parse_lines(lines)) file.records[key] = std::move(record);
  return py::make_tuple(py::bytes(format_tuning(file)), file.damaged);
}

// The knobs of the records for one source, whatever their op and device.
py::list recorded_choices(const std::string& fingerprint) {
  follow_tuning_file();
  const std::shared_ptr<const Tuning> tuning = current_tuning();
  const std::string source = concat(kFieldSeparator, escape(fingerprint), kFieldSeparator);
  py::list choices;
  for (const auto& [key, record] : tuning->records) {
    if (key.compare(key.find(kFieldSeparator), source.size(), source)) continue;
    choices.append(record.knobs);
  }
  return choices;
}

}  // namespace

void follow_tuning_file() {
  const std::string warning = refresh_tuning();
  if (warning.empty()) return;
  const py::object text = checked(PyUnicode_DecodeFSDefault(warning.c_str()));
  if (PyErr_WarnFormat(PyExc_UserWarning, 1, "%U", text.ptr())) throw py::error_already_set();
}

void bind_tuning(py::module_& module) {
  module.def("tuning_path", [] { return py::bytes(tuning_path()); });
  module.def(
      "tuning_device",
      [](const Library& library, std::optional<int> card) {
        return tuning_device(library, card ? Device{DeviceKind::kCuda, *card} : Device{});
      },
      py::arg("library"), py::arg("card") = py::none());
  module.def("card_of", card_of);
  module.def("copy_arguments", copy_arguments);
  module.def("layouts_of", layouts_of);
  module.def("tuning_key", record_key);
  module.def("format_record", format_record);
  module.def("recorded_choices", recorded_choices);
  module.def("merge_records", merge);
  module.def("remember_records",
             [](const std::vector<std::string>& lines) { remember_tuning(parse_lines(lines)); });
  module.def("follow_tuning_file", follow_tuning_file);
}

}  // namespace oarlock::binding
