// `_native.Op`: everything that can be asked of an op, but a plain call.
#include <pybind11/stl.h>

#include "binding/arrays.h"
#include "binding/describe.h"
#include "binding/eager.h"

namespace oarlock::binding {
namespace {

py::list variants(const Handle& self, const std::optional<std::string>& only) {
  const Library& library = *self.op.library;
  if (only && library.find_target(*only) < 0) {
    fail(Fault::kValue, "the target ", *only, " is not one of ", join(library.all_targets()));
  }
  py::list all;
  for (size_t target = 0; target < library.all_targets().size(); ++target) {
    if (only ? *only != library.all_targets()[target] : target >= library.targets().size())
      continue;
    const Definition* op = library.on_target(self.op.index, target);
    if (!op) continue;
    for (const Variant& variant : op->variants) {
      const py::object described = describe(variant, op->schema);
      for (const Macro& macro : library.macros().knobs) {
        described.attr("knobs")[py::str(macro.name)] = py::tuple(py::cast(macro.values));
      }
      all.append(described);
    }
  }
  return all;
}

std::string pinned_label(const Pin& pin) {
  if (pin.variant) return pin.variant->label();
  return pin.target ? "@" + pin.target->variants[0].target : "";
}

// Adds to what is pinned already, unless it names a variant. Another target alone keeps the macros.
Handle pin(const Handle& self, const py::object& variant, const py::dict& knobs) {
  const std::string& name = self.op.definition().name;
  if (!variant.is_none() && !py::isinstance<py::str>(variant)) {
    fail(Fault::kType, name, ": a variant is a str, such as \"default@baseline\"");
  }
  std::map<std::string, int64_t> values;
  if (variant.is_none()) values.insert(self.pin.knobs.begin(), self.pin.knobs.end());
  if (!variant.is_none() && variant.cast<std::string>().rfind('@', 0) == 0) {
    const Knobs combination = self.op.library->macros().combination(self.pin.knobs);
    values.insert(combination.begin(), combination.end());
  }
  for (const auto& [knob, value] : knobs) {
    const int64_t number = PyLong_AsLongLong(value.ptr());
    if (number == -1 && PyErr_Occurred()) {
      PyErr_Clear();
      fail(Fault::kType, name, ": the knob ", knob.cast<std::string>(), " is ",
           std::string(py::repr(value)), ", expected a 64-bit int");
    }
    values[knob.cast<std::string>()] = number;
  }
  const std::string label = !variant.is_none()      ? variant.cast<std::string>()
                            : self.pin.names_target ? pinned_label(self.pin)
                            : self.pin.variant      ? self.pin.variant->name
                                                    : "";
  Handle pinned(self.op, make_pin(self.op, label, {values.begin(), values.end()}));
  pinned.card = self.card;
  return pinned;
}

// The arguments of `using` that take the gradient from the op's own combination, if it has one.
py::object gradient_pin(const Handle& self, const Handle& gradient) {
  if (!self.pin.combined) return py::none();
  const Library& library = *self.op.library;
  const std::string& target = self.pin.target->variants[0].target;
  if (!library.on_target(gradient.op.index, library.find_target(target))) return py::none();
  const Knobs combination = library.macros().combination(self.pin.knobs);
  return py::make_tuple(self.pin.names_target ? py::cast("@" + target) : py::none(),
                        std::map<std::string, int64_t>(combination.begin(), combination.end()));
}

Handle on_card(Handle self, int card) {
  self.card = card;
  return self;
}

std::string describe_pin(const Handle& self) {
  std::string text = pinned_label(self.pin);
  for (const auto& [knob, value] : self.pin.knobs) text += concat(" ", knob, "=", value);
  return text;
}

py::tuple explain_call(const Handle& self, const py::tuple& args, const py::dict& kwargs) {
  EagerCall eager(self, kwargs, args);
  follow_tuning_file();
  const Choice choice = eager.choose(num_threads());
  py::dict knobs;
  for (size_t i = 0; i < choice.variant->knob_names.size(); ++i) {
    knobs[choice.variant->knob_names[i]] = choice.knobs[i];
  }
  return py::make_tuple(choice.variant->label(), knobs, choice.threads,
                        explain(self.op, eager.call(), eager.pin(), num_threads()));
}

py::dict infer(const Handle& self, const py::dict& arguments) {
  EagerCall eager(self, arguments);
  const Call& call = eager.call();
  py::dict outputs;
  for (size_t i = call.schema.input_count; i < call.schema.params.size(); ++i) {
    py::list items;
    for (const Tensor* tensor : call.tensors(i)) {
      const py::handle dtype(reinterpret_cast<PyObject*>(descr_of(tensor->type)));
      items.append(py::make_tuple(to_tuple(tensor->dims()), dtype));
    }
    const Param& param = call.schema.params[i];
    outputs[py::str(param.name)] = !call.slots[i]  ? py::object(py::none())
                                   : param.is_list ? py::object(items)
                                                   : py::object(items[0]);
  }
  return outputs;
}

py::dict run(const Handle& self, const py::dict& arguments, const py::dict& outputs, int threads,
             Services* services) {
  EagerCall eager(self, arguments);
  const Schema& schema = eager.call().schema;
  for (const auto& [key, destination] : outputs) {
    const std::string name = key.cast<std::string>();
    const int index = schema.find(name);
    if (index < static_cast<int>(schema.input_count)) {
      eager.call().refuse(Fault::kType, "there is no output ", name);
    }
    destination.is_none() ? eager.drop_output(index)
                          : eager.direct_output(index, destination.ptr());
  }
  eager.run(eager.choose(threads > 0 ? threads : num_threads()),
            services ? *services : default_services());
  py::dict results;
  for (size_t i = schema.input_count; i < schema.params.size(); ++i) {
    results[py::str(schema.params[i].name)] = eager.result(i);
  }
  return results;
}

double time_on_card(const Handle& self, const py::dict& arguments, int repeats) {
  EagerCall eager(self, arguments);
  for (int output : self.saved) eager.drop_output(output);
  return eager.time_on_card(eager.choose(1), repeats);
}

}  // namespace

Handle::Handle(Op held, Pin fixed) : op(std::move(held)), pin(std::move(fixed)) {
  const Schema& schema = op.definition().schema;
  for (size_t i = 0; i < schema.params.size(); ++i) {
    if (i < schema.input_count) {
      names.push_back(checked(PyUnicode_InternFromString(schema.params[i].name.c_str())));
    } else {
      (schema.params[i].saved ? saved : returned).push_back(static_cast<int>(i));
    }
  }
}

void bind_ops(py::module_& module) {
  py::class_<Services>(module, "Services");
  py::class_<Handle>(module, "Op")
      .def_property_readonly("name", [](const Handle& self) { return self.op.definition().name; })
      .def_property_readonly("qualified_name",
                             [](const Handle& self) { return self.op.qualified_name(); })
      .def_property_readonly("unit",
                             [](const Handle& self) { return self.op.library->identity().unit; })
      .def_property_readonly("text",
                             [](const Handle& self) { return self.op.definition().schema.text; })
      .def_property_readonly("gradient",
                             [](const Handle& self) { return self.op.definition().gradient; })
      .def_property_readonly("pinned", describe_pin)
      .def("schema", [](const Handle& self) { return describe(self.op.definition().schema); })
      .def("variants", variants, py::arg("target") = py::none())
      .def("using", pin)
      .def("gradient_pin", gradient_pin)
      .def("on_card", on_card)
      .def_readonly("card", &Handle::card)
      .def("explain", explain_call)
      .def("infer", infer)
      .def("time_on_card", time_on_card)
      .def("run", run);
  module.def("parse_schema", [](const std::string& text) {
    const Schema schema = parse_schema(text);
    return py::make_tuple(schema.name, describe(schema));
  });
}

}  // namespace oarlock::binding
