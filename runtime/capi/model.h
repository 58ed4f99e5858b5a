// A model that is ready to run.
#pragma once

#include <oarlock/c_api.h>

#include <deque>

#include "runtime/capi/bytes.h"
#include "runtime/core/executor.h"

namespace oarlock::capi {

oarlock_type type_of(core::DType dtype);
// kAny if there is no such type.
core::DType dtype_of(oarlock_type type);

// The C struct, and what it points to.
struct Spec : oarlock_spec {
  Spec() : oarlock_spec{} {}
  Spec(const Spec&) = delete;

  std::string own_name;
  std::vector<int64_t> own_shape;
  std::vector<std::string> own_dim_names;
  std::vector<const char*> dim_name_pointers;

  std::string shape_text() const;  // as in "(batch, 3, ?)"
  std::string text() const;        // as in "x: float32 (batch, 3, ?)"
};

// Apart from the model, since results and handles keep it for longer.
struct Signature {
  std::deque<Spec> inputs, outputs;
};

struct Model {
  std::vector<Bytes> storage;  // of the weights
  std::shared_ptr<const Signature> signature;
  std::unique_ptr<runtime::Executor> executor;
};

// Validates the graph, as validation.py does, and resolves its ops, as lowering.py does. `label`
// starts the messages. Zero threads are all.
std::shared_ptr<const Model> open_model(const Bytes& bytes, const std::string& label, int threads);

}  // namespace oarlock::capi
