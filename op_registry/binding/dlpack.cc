// Tensors in and out by DLPack. numpy's own support lacks bfloat16.
#include "binding/arrays.h"

namespace oarlock::binding {
namespace {

constexpr int32_t kPinnedHost = 3;  // kDLCUDAHost

// The layouts of DLPack 1.x: DLTensor, DLManagedTensor and DLManagedTensorVersioned.
struct DLTensor {
  void* data;
  int32_t device_type, device_id;
  int32_t rank;
  oarlock_dtype dtype;
  int64_t* shape;
  int64_t* strides;  // in elements; null means dense
  uint64_t offset_bytes;
};

struct Unversioned {
  static constexpr const char *kFresh = "dltensor", *kUsed = "used_dltensor";
  DLTensor tensor;
  void* manager;
  void (*deleter)(Unversioned*);
};

struct Versioned {
  static constexpr const char *kFresh = "dltensor_versioned", *kUsed = "used_dltensor_versioned";
  static constexpr uint64_t kReadOnly = 1, kCopied = 2;
  uint32_t major, minor;
  void* manager;
  void (*deleter)(Versioned*);
  uint64_t flags;
  DLTensor tensor;
};

template <class Managed>
Managed* peek(py::handle capsule) {
  if (!PyCapsule_IsValid(capsule.ptr(), Managed::kFresh)) return nullptr;
  return static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::kFresh));
}

template <class Managed>
py::object consume(py::handle capsule, Managed* managed, bool writable, const std::string& label) {
  const DLTensor& tensor = managed->tensor;
  const DType dtype = find_dtype(tensor.dtype);
  if (tensor.device_type != OARLOCK_DEVICE_CPU && tensor.device_type != kPinnedHost) {
    fail(Fault::kValue, label, " is on DLPack device type ", tensor.device_type,
         ", expected the CPU");
  }
  if (dtype == DType::kAny) {
    fail(Fault::kType, label, " has a dtype that no op takes (DLPack code ", tensor.dtype.code,
         ", ", tensor.dtype.bits, " bits)");
  }
  if (tensor.rank > OARLOCK_MAX_RANK) {
    fail(Fault::kValue, label, " has ", tensor.rank, " dims, expected at most ", OARLOCK_MAX_RANK);
  }
  const py::capsule owner(managed, [](void* held) {
    Managed* self = static_cast<Managed*>(held);
    if (self->deleter) self->deleter(self);
  });
  PyCapsule_SetName(capsule.ptr(), Managed::kUsed);
  npy_intp stride_bytes[OARLOCK_MAX_RANK];
  for (int axis = 0; tensor.strides && axis < tensor.rank; ++axis) {
    stride_bytes[axis] = tensor.strides[axis] * itemsize(dtype);
  }
  return view_of(static_cast<char*>(tensor.data) + tensor.offset_bytes, dtype,
                 {tensor.shape, tensor.rank}, tensor.strides ? stride_bytes : nullptr, writable,
                 owner);
}

// Marks a capsule of 16-bit integers, which numpy can export, as one of bfloat16.
py::object as_bfloat16(py::object capsule) {
  Versioned* versioned = peek<Versioned>(capsule);
  Unversioned* unversioned = peek<Unversioned>(capsule);
  DLTensor* tensor = versioned ? &versioned->tensor : unversioned ? &unversioned->tensor : nullptr;
  if (!tensor || tensor->dtype.bits != 16) throw py::type_error("expected a 16-bit DLPack capsule");
  tensor->dtype.code = OARLOCK_CODE_BFLOAT;
  return capsule;
}

}  // namespace

py::object import_dlpack(py::handle tensor, const std::string& label) {
  const py::tuple exported = helper("foreign", "export")(tensor, label);
  const py::object capsule = exported[0];
  const bool writable = exported[1].cast<bool>();
  if (Versioned* managed = peek<Versioned>(capsule); managed && managed->major == 1) {
    // What is written to a copy never reaches the caller.
    const bool shared = !(managed->flags & (Versioned::kReadOnly | Versioned::kCopied));
    return consume(capsule, managed, writable && shared, label);
  }
  if (Unversioned* managed = peek<Unversioned>(capsule)) {
    return consume(capsule, managed, writable, label);
  }
  fail(Fault::kType, label, ".__dlpack__() returned no capsule of DLPack 0.x or 1.x");
}

void bind_dlpack(py::module_& module) { module.def("as_bfloat16", as_bfloat16); }

}  // namespace oarlock::binding
