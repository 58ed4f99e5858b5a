// What Python may ask of the cards: `oarlock.op_registry.cuda` is built on it.
#include "binding/python.h"
#include "core/cuda_driver.h"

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

}  // namespace

void bind_cuda(py::module_& module) {
  open_cuda_backend = cuda::backend;
  module.def("cuda_driver", describe_driver);
  module.def("cuda_allocate", allocate);
  module.def("cuda_upload", copy<Copy::kToDevice>, WithoutGil());
  module.def("cuda_download", copy<Copy::kToHost>, WithoutGil());
  module.def("cuda_copy", copy<Copy::kWithin>, WithoutGil());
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
