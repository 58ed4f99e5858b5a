// Calls on memory that a framework owns, over any leading batch dims. Nothing here needs the GIL.
//
// All but the buffers comes as 64-bit words, which sdk/adapters/marshalling.py writes. For each
// input in order there is a count, or -1 if it is absent, and then that many items:
//
//   int, bool, float   the value; a float's bits
//   str                a byte
//   dtype              its place in kDTypes
//   shape              the rank, and the dims
//   tensor             the rank, and -1 for the next buffer; or the rank, a dtype, dims and data
//
// Then each output has a word that says whether it is wanted.
#pragma once

#include "binding/python.h"

namespace oarlock::binding {

// Any dims beyond the tensor's rank come first, and are the batch's: every buffer has as many, and
// one that is only read may have 1 in place of any. Each item is dense, or fits its parameter.
struct Buffer {
  void* data;
  DType type;
  Dims dims;
  bool on_host;
  const int64_t* strides = nullptr;  // in elements; null if the whole is dense
};

// Runs the op once for each item of the batch. `buffers` has the inputs', then the outputs'.
void run_on_buffers(const Handle& handle, Dims words, const std::vector<Buffer>& buffers,
                    const Device& device);

// The op that `_native.lend_op` gave this name. It lives as long as the process.
const Handle& lent_op(std::string_view name);

void bind_buffers(py::module_& module);
void bind_xla(py::module_& module);

}  // namespace oarlock::binding
