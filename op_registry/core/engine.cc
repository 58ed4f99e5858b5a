#include "core/engine.h"

#include "core/tuning_file.h"

namespace oarlock::core {

const Engine& engine() {
  static const Engine table{find_op,           num_threads, &Call::infer, choose,
                            has_work,          prepare,     launch,       default_services(),
                            tuning_generation, on_device,   backend_of};
  return table;
}

}  // namespace oarlock::core
