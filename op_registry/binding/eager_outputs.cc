// The second half of an eager call: memory for the kernel, running it, and its results.
#include "binding/eager.h"
#include "binding/views.h"
#include "core/invoke.h"

namespace oarlock::binding {
namespace {

py::handle object_of(void* array) { return static_cast<PyObject*>(array); }

bool is_sequence(PyObject* object) { return PyTuple_Check(object) || PyList_Check(object); }

// The rows of a bounded output that its kernel kept.
py::object kept_rows(py::handle array, const Tensor& tensor) {
  if (tensor.length < 0) return py::reinterpret_borrow<py::object>(array);
  return checked(PySequence_GetSlice(array.ptr(), 0, tensor.length));
}

}  // namespace

void EagerCall::direct_out() {
  const std::vector<int>& returned = handle_.returned;
  // As with a ufunc, a single output may come in a tuple too.
  const bool is_bare =
      returned.size() == 1 && (!is_sequence(out_) || call_.schema.params[returned[0]].is_list);
  if (is_bare) return direct_output(returned[0], out_);
  if (!is_sequence(out_) || py::len(out_) != returned.size()) {
    call_.refuse(Fault::kType, "out must be a tuple of ", returned.size(),
                 " arrays, one for each output");
  }
  PyObject* items = hold(checked(PySequence_Tuple(out_)));
  for (size_t i = 0; i < returned.size(); ++i) {
    PyObject* item = PyTuple_GET_ITEM(items, i);
    if (item != Py_None) direct_output(returned[i], item);
  }
}

void EagerCall::direct_output(size_t param, PyObject* destination) {
  const Param& declared = call_.schema.params[param];
  const Span<Tensor* const> tensors = call_.tensors(param);
  if (!call_.slots[param]) {
    call_.refuse(Fault::kValue, "out has an array for ", declared.name, ", which this call lacks");
  }
  if (declared.is_list) {
    if (!is_sequence(destination) || py::len(destination) != tensors.size()) {
      call_.refuse(Fault::kType, "out for ", declared.name, " must be a list of ", tensors.count,
                   " arrays");
    }
    destination = hold(checked(PySequence_Tuple(destination)));
  }
  for (int64_t item = 0; item < tensors.count; ++item) {
    Tensor& tensor = *tensors[item];
    PyObject* given = declared.is_list ? PyTuple_GET_ITEM(destination, item) : destination;
    PyArrayObject* array = to_array(param, item, given);
    if (dtype_of(array) != tensor.type) {
      call_.refuse(Fault::kType, "out for ", call_.name_of(param, item), " has dtype ",
                   std::string(py::str(object_of(PyArray_DESCR(array)))), ", expected ",
                   info(tensor.type).numpy_name);
    }
    const Dims shape = dims_of(array, call_.arena);
    if (!same(shape, tensor.dims())) {
      call_.refuse(Fault::kValue, "out for ", call_.name_of(param, item), " has shape ",
                   format_shape(shape), ", expected ", format_shape(tensor.dims()));
    }
    add_destination(param, item, &tensor, given, array);
  }
}

void EagerCall::drop_output(size_t param) {
  const Param& declared = call_.schema.params[param];
  if (!declared.saved && !declared.optional) {
    call_.refuse(Fault::kValue, declared.name, " is neither saved nor optional, so it is computed");
  }
  call_.slots[param] = nullptr;
}

void EagerCall::add_destination(size_t param, int64_t item, Tensor* tensor, PyObject* given,
                                PyArrayObject* array) {
  const auto refuse = [&](const auto&... problem) {
    call_.refuse(Fault::kValue, label(param, item), problem...);
  };
  if (!PyArray_ISWRITEABLE(array)) refuse(" is read-only, but the op writes to it");
  if (repeats_elements(array)) refuse(" has a stride of 0, but the op writes to it");
  for (const Destination* other = destinations_; other; other = other->next) {
    if (overlap(array, other->array)) {
      refuse(" overlaps ", call_.schema.params[other->param].name, ", and the op writes to both");
    }
  }
  destinations_ = call_.arena.make(Destination{param, tensor, given, array, destinations_});
}

// Makes sure that the kernel can write the destination's own memory without changing an input, by
// copying those that overlap it. False where a stand-in for the destination is the smaller copy.
bool EagerCall::part_from_inputs(const Destination& destination) {
  const Tensor& output = *destination.tensor;
  for (size_t i = 0; i < call_.schema.input_count; ++i) {
    if (call_.schema.params[i].mut) continue;
    for (Tensor* input : call_.tensors(i)) {
      if (!input->owner || !overlap(as_array(input->owner), destination.array)) continue;
      const bool in_place = call_.schema.params[destination.param].reuses == static_cast<int>(i) &&
                            input->data == output.data && !input->strides &&
                            input->count == output.count && input->bytes() == output.bytes();
      if (in_place) continue;
      if (input->bytes() >= output.bytes()) return false;
      give_memory(i, *input, object_of(input->owner));
    }
  }
  return true;
}

// On a card, the memory is a tensor of the kind that `contents` or else `model` is.
void EagerCall::give_memory(size_t param, Tensor& tensor, py::handle contents, py::handle model) {
  if (is_on_card(param)) return give_card_memory(tensor, contents, model ? model : foreign_);
  const Param& declared = call_.schema.params[param];
  PyObject* array = hold(new_fitting_array(declared, tensor));
  if (contents) copy_into(array, contents);
  point_at(declared, tensor, as_array(array), call_.arena);
}

void EagerCall::place_tensors() {
  for (size_t i = 0; i < call_.schema.input_count; ++i) {
    if (call_.schema.params[i].mut) continue;
    for (Tensor* input : call_.tensors(i)) {
      if (input->owner && !input->data) give_memory(i, *input, object_of(input->owner));
    }
  }
  for (const Destination* each = destinations_; each; each = each->next) {
    const Param& param = call_.schema.params[each->param];
    if (param.view >= 0) continue;
    if (!param.mut) point_at(param, *each->tensor, each->array, call_.arena);
    if (!each->tensor->data || !part_from_inputs(*each)) {
      give_memory(each->param, *each->tensor, param.mut ? object_of(each->array) : py::handle(),
                  each->given);
    }
  }
  for (size_t i = call_.schema.input_count; i < call_.schema.params.size(); ++i) {
    const int viewed = call_.schema.params[i].view;
    for (Tensor* output : call_.tensors(i)) {
      if (viewed >= 0 && on_card()) {
        view_on_card(*output, call_.value<Tensor>(viewed));
      } else if (viewed >= 0) {
        const Tensor& input = call_.value<Tensor>(viewed);
        output->data = input.data;
        output->owner =
            hold(view_of(input.data, output->type, output->dims(), nullptr,
                         PyArray_ISWRITEABLE(as_array(input.owner)), object_of(input.owner)));
      } else if (!output->owner) {
        give_memory(i, *output);
      }
    }
  }
}

void EagerCall::write_back() {
  for (const Destination* each = destinations_; each; each = each->next) {
    const Tensor& tensor = *each->tensor;
    if (tensor.owner == each->array) continue;
    if (is_on_card(each->param)) {
      write_back_on_card(*each);
      continue;
    }
    copy_into(kept_rows(object_of(each->array), tensor),
              kept_rows(object_of(tensor.owner), tensor));
  }
}

void EagerCall::run(const Choice& choice, Services& services) {
  if (on_card()) require_capturable();
  place_tensors();
  if (is_captured_) keep_host_inputs();
  if (on_card()) await_other_streams();
  const bool is_staged = choice.device.kind == DeviceKind::kCuda && choice.kernel && !on_card();

  // The size of the arguments says little about a kernel's time, so every call lets go of the GIL.
  std::exception_ptr failure;
  PyThreadState* state = release_gil();
  try {
    is_staged ? invoke_staged(choice, call_, services) : invoke(choice, call_, services);
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  take_gil(state);
  if (on_card()) hand_back_to_other_streams();  // a failed call may have queued work too
  if (failure) std::rethrow_exception(failure);
  if (is_captured_) finish_capture();
  write_back();
}

py::object EagerCall::result(const Tensor& tensor) {
  const Destination* directed = destinations_;
  while (directed && directed->tensor != &tensor) directed = directed->next;
  if (directed && tensor.length < 0) return py::reinterpret_borrow<py::object>(directed->given);
  if (on_card()) return result_on_card(tensor, directed);
  py::object array = kept_rows(object_of(directed ? directed->array : tensor.owner), tensor);
  // A few rows shouldn't keep a large bound's memory alive.
  if (!directed && tensor.length >= 0 && tensor.length < tensor.shape[0] / 2)
    array = array.attr("copy")();
  return foreign_ ? convert(std::move(array), foreign_) : array;
}

py::object EagerCall::result(size_t param) {
  const Param& declared = call_.schema.params[param];
  // The gradient of an absent input may have had memory, but it has no value.
  if (!call_.slots[param] || (declared.like >= 0 && !call_.slots[declared.like])) return py::none();
  if (!declared.is_list) return result(call_.value<Tensor>(param));
  py::list items;
  for (const Tensor* tensor : call_.tensors(param)) items.append(result(*tensor));
  return items;
}

py::object EagerCall::results() {
  const std::vector<int>& returned = handle_.returned;
  if (returned.empty()) return py::none();
  if (returned.size() == 1) return result(returned[0]);
  py::tuple items(returned.size());
  for (size_t i = 0; i < returned.size(); ++i) items[i] = result(returned[i]);
  return items;
}

}  // namespace oarlock::binding
