// `_native.Probe`: the services and the argument memory that the checker runs a kernel with.
#include "core/probe.h"

#include <pybind11/stl.h>

#include <map>

#include "binding/python.h"

namespace oarlock::binding {
namespace {

std::unique_ptr<Probe> make_probe(const std::string& chunking, const std::string& placement,
                                  uint8_t poison, uint64_t seed) {
  static const std::map<std::string, Chunking> chunkings = {{"whole", Chunking::kWhole},
                                                            {"grain", Chunking::kGrain},
                                                            {"reversed", Chunking::kReversed},
                                                            {"random", Chunking::kRandom},
                                                            {"threads", Chunking::kThreads}};
  static const std::map<std::string, Placement> placements = {
      {"end", Placement::kEnd}, {"start", Placement::kStart}, {"heap", Placement::kHeap}};
  return std::make_unique<Probe>(chunkings.at(chunking), placements.at(placement), poison, seed);
}

// A poisoned array, which keeps its probe alive.
py::object place(py::object probe, const std::string& name, std::vector<npy_intp> shape,
                 py::object dtype) {
  if (!PyArray_DescrCheck(dtype.ptr())) throw py::type_error("place: expected a numpy dtype");
  auto* descr = reinterpret_cast<PyArray_Descr*>(dtype.ptr());
  const size_t itemsize = static_cast<size_t>(PyDataType_ELSIZE(descr));
  size_t bytes = itemsize;
  for (npy_intp size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) throw std::bad_alloc();
  }
  void* data =
      bytes <= PTRDIFF_MAX ? probe.cast<Probe&>().place(name.c_str(), bytes, itemsize) : nullptr;
  if (!data) throw std::bad_alloc();
  dtype.release();  // PyArray_NewFromDescr takes the reference.
  py::object array =
      checked(PyArray_NewFromDescr(&PyArray_Type, descr, static_cast<int>(shape.size()),
                                   shape.data(), nullptr, data, NPY_ARRAY_CARRAY, nullptr));
  if (PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.ptr()), probe.release().ptr())) {
    throw py::error_already_set();
  }
  return array;
}

}  // namespace

void bind_probe(py::module_& module) {
  py::class_<Probe, Services>(module, "Probe")
      .def(py::init(&make_probe))
      .def("place", place)
      .def("damage", &Probe::damage)
      .def_property_readonly("most_chunks", &Probe::most_chunks);
}

}  // namespace oarlock::binding
