// `_native.Probe`: the services and the argument memory that the checker runs a kernel with.
// `_native.Keeper`: those with which the tuner times a node of a graph.
// `_native.fits`: whether some memory would reach a kernel as it is.
#include "core/probe.h"

#include <pybind11/stl.h>

#include <map>
#include <optional>
#include <set>

#include "binding/python.h"
#include "core/invoke.h"
#include "core/layout.h"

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
                 py::object dtype, size_t alignment) {
  if (!PyArray_DescrCheck(dtype.ptr())) throw py::type_error("place: expected a numpy dtype");
  if (alignment > kMaxAlignment || alignment & (alignment - 1)) {
    throw py::value_error(concat("place: expected a power of two, up to ", kMaxAlignment));
  }
  auto* descr = reinterpret_cast<PyArray_Descr*>(dtype.ptr());
  const size_t itemsize = static_cast<size_t>(PyDataType_ELSIZE(descr));
  size_t bytes = itemsize;
  for (npy_intp size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) throw std::bad_alloc();
  }
  alignment = std::max(alignment, itemsize);
  void* data =
      bytes <= PTRDIFF_MAX ? probe.cast<Probe&>().place(name.c_str(), bytes, alignment) : nullptr;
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

bool memory_fits(const Handle& handle, const std::string& name, uintptr_t address,
                 const std::string& dtype, const std::vector<int64_t>& shape,
                 const std::vector<int64_t>& strides) {
  Call call(handle.op.definition());
  const int param = call.schema.find(name);
  if (param < 0) call.refuse(Fault::kValue, "there is no parameter ", name);
  if (find_dtype(dtype) == DType::kAny || shape.size() != strides.size()) {
    call.refuse(Fault::kValue, "expected a schema's dtype, and a stride for each dim");
  }
  Tensor& tensor = *call.make_tensor(param, find_dtype(dtype),
                                     {shape.data(), static_cast<int64_t>(shape.size())});
  tensor.data = reinterpret_cast<void*>(address);
  tensor.strides = strides.data();
  return fits(call.schema.params[param], tensor);
}

// The usual services, for repeats of one call: what depends on constants alone is prepared once.
class Keeper : public Services {
 public:
  explicit Keeper(std::set<std::string> varying) : varying_(std::move(varying)) {}

  void parallel_for(int64_t n, int64_t grain, int threads, RangeTask task, void* state) override {
    default_services().parallel_for(n, grain, threads, task, state);
  }
  void* allocate(size_t bytes) override { return default_services().allocate(bytes); }
  void release(void* data) override { default_services().release(data); }

  const Prepared* kept(const Definition& op, const Choice& choice, void* const* slots) override {
    for (int param : choice.prepare->passed) {
      if (varying_.count(op.schema.params[param].name)) return nullptr;
    }
    if (!prepared_) prepared_ = prepare(op, choice, slots);
    return &*prepared_;
  }

 private:
  const std::set<std::string> varying_;
  std::optional<Prepared> prepared_;
};

}  // namespace

void bind_probe(py::module_& module) {
  py::class_<Probe, Services>(module, "Probe")
      .def(py::init(&make_probe))
      .def("place", place, py::arg("name"), py::arg("shape"), py::arg("dtype"),
           py::arg("alignment") = 0)
      .def("damage", &Probe::damage)
      .def_property_readonly("most_chunks", &Probe::most_chunks);
  py::class_<Keeper, Services>(module, "Keeper").def(py::init<std::set<std::string>>());
  module.def("fits", memory_fits);
}

}  // namespace oarlock::binding
