// Tensors in and out by DLPack. numpy's own support lacks bfloat16, and knows only the host.
#pragma once

#include <optional>

#include "binding/arrays.h"

namespace oarlock::binding {

// A tensor of another framework, as a numpy array that keeps it alive.
struct Loan {
  // On a card, it only describes the memory: it is never read, and never shown to Python's code.
  py::object array;
  std::optional<int> card;
  std::optional<void*> stream;  // its framework's current one, if that has such a thing
};

// By the C exchange API, with no Python code. The array is null unless all is plain sailing.
Loan borrow_quickly(PyObject* tensor);
// Cheaper still, with no array: the data of a tensor that is dense in host memory and has this
// dtype and shape, or null. It is valid while the tensor lives and is not resized.
const void* glimpse(PyObject* tensor, const Tensor& expected);
// By `__dlpack__`. If the producer has no current stream, it makes `stream` wait for the data.
Loan borrow(py::handle tensor, const std::string& label, void* stream);
// The tensor that a card's array was borrowed from.
py::handle lender_of(void* array);

// An array in host memory, as the kind of tensor that `model` is.
py::object convert(py::object array, PyObject* model);

}  // namespace oarlock::binding
