#include "binding/aligned.h"

#include <cstring>

namespace oarlock::binding {
namespace {

constexpr size_t kLine = 64;
constexpr char kCapsuleName[] = "mem_handler";

// Blocks come from numpy's own allocator, which asks for huge pages. The data starts 1 to kLine
// bytes into its block, and the byte before it says how many.
const PyDataMemAllocator* numpy_allocator;

size_t offset_in(void* block) { return kLine - reinterpret_cast<uintptr_t>(block) % kLine; }
size_t offset_of(void* data) { return static_cast<unsigned char*>(data)[-1]; }

void* data_in(void* block) {
  if (!block) return nullptr;
  unsigned char* data = static_cast<unsigned char*>(block) + offset_in(block);
  data[-1] = static_cast<unsigned char>(offset_in(block));
  return data;
}

void* allocate(void*, size_t bytes) {
  return data_in(numpy_allocator->malloc(numpy_allocator->ctx, bytes + kLine));
}

void* allocate_zeros(void*, size_t count, size_t itemsize) {
  return data_in(numpy_allocator->calloc(numpy_allocator->ctx, count * itemsize + kLine, 1));
}

void* reallocate(void*, void* data, size_t bytes) {
  if (!data) return allocate(nullptr, bytes);
  const size_t offset = offset_of(data);
  char* block = static_cast<char*>(numpy_allocator->realloc(
      numpy_allocator->ctx, static_cast<char*>(data) - offset, bytes + kLine));
  if (block) std::memmove(block + offset_in(block), block + offset, bytes);
  return data_in(block);
}

void release(void*, void* data, size_t bytes) {
  if (!data) return;
  numpy_allocator->free(numpy_allocator->ctx, static_cast<char*>(data) - offset_of(data),
                        bytes + kLine);
}

// Never freed: arrays refer to it.
PyObject* aligning_handler() {
  static PyDataMem_Handler handler = {
      "oarlock_aligned", 1, {nullptr, allocate, allocate_zeros, reallocate, release}};
  static PyObject* capsule = nullptr;
  if (!capsule) {
    void* numpys = PyCapsule_GetPointer(PyDataMem_DefaultHandler, kCapsuleName);
    if (!numpys) throw py::error_already_set();
    numpy_allocator = &static_cast<PyDataMem_Handler*>(numpys)->allocator;
    capsule = checked(PyCapsule_New(&handler, kCapsuleName, nullptr)).release().ptr();
  }
  return capsule;
}

}  // namespace

AlignedAllocation::AlignedAllocation() {
  if (checked(PyDataMem_GetHandler()).ptr() != PyDataMem_DefaultHandler) return;
  previous_ = checked(PyDataMem_SetHandler(aligning_handler()));
}

AlignedAllocation::~AlignedAllocation() {
  if (!previous_) return;
  const py::error_scope pending;
  Py_XDECREF(PyDataMem_SetHandler(previous_.ptr()));
}

}  // namespace oarlock::binding
