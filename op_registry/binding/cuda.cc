// What Python may ask of the cards: `oarlock.op_registry.cuda` is built on it.
#include "binding/python.h"
#include "core/cuda_driver.h"
#include "core/locks.h"

namespace oarlock::binding {
namespace {

using WithoutGil = py::call_guard<py::gil_scoped_release>;

void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

Device on(int card, uintptr_t stream = 0) { return {DeviceKind::kCuda, card, pointer(stream)}; }

py::tuple describe_driver() {
  py::list cards;
  for (const cuda::Card& card : cuda::driver().cards) {
    cards.append(py::make_tuple(card.model, concat("sm_", card.major, card.minor),
                                card.multiprocessors, card.memory_bytes, card.bytes_per_second));
  }
  return py::make_tuple(cuda::driver().cuda_version, cards);
}

// Its address and its owner. It is allocated and freed on the default stream.
py::tuple allocate(int card, size_t bytes) {
  struct Block {
    int card;
    void* data;
  };
  auto* block = new Block{card, cuda::backend().allocate(on(card), bytes)};
  const py::capsule owner(block, [](void* held) {
    const std::unique_ptr<Block> self(static_cast<Block*>(held));
    cuda::backend().release(on(self->card), self->data);
  });
  return py::make_tuple(reinterpret_cast<uintptr_t>(block->data), owner);
}

template <Copy kWay>
void copy(int card, uintptr_t to, uintptr_t from, size_t bytes) {
  cuda::backend().copy(on(card), pointer(to), pointer(from), bytes, kWay);
}

// What graphs have let go of. The driver's thread may not wait for the GIL or free device memory,
// so it leaves these for Python's main thread to drop.
struct Unneeded {
  Mutex mutex;
  std::vector<PyObject*> objects;
  bool is_scheduled = false;
};

Unneeded& unneeded() {
  return lazy_static([] { return Unneeded(); });
}

int drop_unneeded(void*) {
  std::unique_lock lock(unneeded().mutex);
  const std::vector<PyObject*> objects = std::exchange(unneeded().objects, {});
  unneeded().is_scheduled = false;
  lock.unlock();
  for (PyObject* object : objects) Py_DECREF(object);
  return 0;
}

void keep_for_replays(int card, uintptr_t stream, py::object owner) {
  const auto let_go = [](void* object) {
    if (!Py_IsInitialized()) return;
    const std::lock_guard lock(unneeded().mutex);
    unneeded().objects.push_back(static_cast<PyObject*>(object));
    if (!unneeded().is_scheduled) {
      unneeded().is_scheduled = Py_AddPendingCall(drop_unneeded, nullptr) == 0;
    }
  };
  cuda::call_after_last_replay(on(card, stream), let_go, owner.ptr());
  owner.release();
}

}  // namespace

void bind_cuda(py::module_& module) {
  open_cuda_backend = cuda::backend;
  module.def("cuda_driver", describe_driver);
  module.def("cuda_allocate", allocate);
  module.def("cuda_upload", copy<Copy::kToDevice>, WithoutGil());
  module.def("cuda_download", copy<Copy::kToHost>, WithoutGil());
  module.def("cuda_copy", copy<Copy::kWithin>, WithoutGil());
  module.def("cuda_is_captured", [](int card, uintptr_t stream) {
    return cuda::capture_of(on(card, stream)) != cuda::Capture::kNone;
  });
  module.def("cuda_keep_for_replays", keep_for_replays);
  py::class_<cuda::Event>(module, "CudaEvent")
      .def(py::init([](int card, uintptr_t stream, bool timed) {
        return std::make_unique<cuda::Event>(on(card, stream), timed);
      }))
      .def("has_passed", &cuda::Event::has_passed)
      .def("hold_back", [](const cuda::Event& self, int card,
                           uintptr_t stream) { self.hold_back(on(card, stream)); })
      .def("seconds_since", &cuda::Event::seconds_since, WithoutGil());
}

}  // namespace oarlock::binding
