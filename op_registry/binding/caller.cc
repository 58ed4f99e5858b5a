// The base class of Python's Op. Its calls take the vectorcall protocol, past pybind11's dispatch.
#include <utility>

#include "binding/eager.h"

namespace oarlock::binding {
namespace {

// Room for one call after another: it is too large for the heap to hand out quickly.
using Room = std::optional<EagerCall>;

struct Caller {
  PyObject_HEAD;
  vectorcallfunc vectorcall;
  PyObject* owner;  // the Python object of the handle
  const Handle* handle;
  Room* spare;  // with the last call in it; a call takes it, so no two threads share it
};

py::object defer(const Deferred& deferred, PyObject* op, PyObject* const* args, size_t count,
                 PyObject* keywords) {
  py::tuple positional(count);
  for (size_t i = 0; i < count; ++i) positional[i] = py::handle(args[i]);
  py::dict named;
  for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
    named[PyTuple_GET_ITEM(keywords, i)] = py::handle(args[count + i]);
  }
  return deferred.hook(py::handle(op), positional, named);
}

py::object call(PyObject* op, PyObject* const* args, size_t count, PyObject* keywords) {
  Caller& self = *reinterpret_cast<Caller*>(op);
  std::unique_ptr<Room> room(self.spare ? std::exchange(self.spare, nullptr) : new Room);
  Room& eager = *room;
  const auto pass = [&] {
    eager->pass(args, count);
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
      eager->pass(PyTuple_GET_ITEM(keywords, i), args[count + i]);
    }
  };
  try {
    if (eager) pass();
    if (!eager || !eager->infer_again()) {
      eager.emplace(*self.handle);
      pass();
      eager->infer();
    }
  } catch (const Deferred& deferred) {
    return defer(deferred, op, args, count, keywords);
  }
  for (int output : self.handle->saved) eager->drop_output(output);
  eager->run(eager->choose(num_threads()), default_services());
  py::object results = eager->results();
  if (!eager->recycle()) eager.reset();
  if (!self.spare) self.spare = room.release();
  return results;
}

PyObject* vectorcall(PyObject* op, PyObject* const* args, size_t flags, PyObject* keywords) {
  try {
    return call(op, args, PyVectorcall_NARGS(flags), keywords).release().ptr();
  } catch (const Error& error) {
    set_python_error(error);
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// The handle is the first argument, and is never replaced: other threads may be calling it.
PyObject* create(PyTypeObject* type, PyObject* args, PyObject*) {
  PyObject* owner = PyTuple_GET_SIZE(args) ? PyTuple_GET_ITEM(args, 0) : Py_None;
  if (!py::isinstance<Handle>(owner)) {
    return PyErr_Format(PyExc_TypeError, "ops come from ol.load and ol.define");
  }
  // Before Python 3.12, a subclass doesn't inherit this flag.
  if (type->tp_call == PyVectorcall_Call) type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
  Caller* self = reinterpret_cast<Caller*>(type->tp_alloc(type, 0));
  if (!self) return nullptr;
  self->vectorcall = vectorcall;
  self->owner = Py_NewRef(owner);
  self->handle = py::handle(owner).cast<const Handle*>();
  return reinterpret_cast<PyObject*>(self);
}

void destroy(PyObject* self) {
  delete reinterpret_cast<Caller*>(self)->spare;
  Py_DECREF(reinterpret_cast<Caller*>(self)->owner);
  Py_TYPE(self)->tp_free(self);
}

}  // namespace

void bind_caller(py::module_& module) {
  static PyTypeObject type;
  Py_SET_REFCNT(&type, 1);
  type.tp_name = "oarlock.op_registry._native.Caller";
  type.tp_basicsize = sizeof(Caller);
  type.tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_VECTORCALL;
  type.tp_vectorcall_offset = offsetof(Caller, vectorcall);
  type.tp_call = PyVectorcall_Call;
  type.tp_new = create;
  type.tp_dealloc = destroy;
  if (PyType_Ready(&type) < 0) throw py::error_already_set();
  module.add_object("Caller", reinterpret_cast<PyObject*>(&type));
}

}  // namespace oarlock::binding
