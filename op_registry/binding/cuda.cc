// What Python may ask of the cards.
#include "binding/python.h"
#include "core/cuda_driver.h"

namespace oarlock::binding {

void bind_cuda(py::module_& module) {
  open_cuda_backend = cuda::backend;
  module.def("cuda_driver", [] {
    py::list cards;
    for (const cuda::Card& card : cuda::driver().cards) {
      cards.append(py::make_tuple(card.model, concat("sm_", card.major, card.minor),
                                  card.multiprocessors, card.memory_bytes, card.bytes_per_second));
    }
    return py::make_tuple(cuda::driver().cuda_version, cards);
  });
}

}  // namespace oarlock::binding
