// What an eager call does differently on a card.
//
// The caller's framework allocates the results and copies what isn't dense, so they are its own
// tensors in every way: on its current stream, from its allocator, and known to its graph capture.
#include "binding/eager.h"
#include "core/cuda_driver.h"
#include "core/invoke.h"
#include "core/layout.h"

namespace oarlock::binding {
namespace {

std::string name_of(std::optional<int> card) { return card ? concat("cuda:", *card) : "the CPU"; }

py::object foreign(const char* name) { return helper("foreign", name); }

// Stands copies on the card in for a call's host tensors.
class Staging {
 public:
  explicit Staging(const Device& device) : device_(device) {}
  ~Staging() {
    for (const Item& item : items_) {
      item.tensor->data = item.host;
      if (item.block) backend_.release(device_, item.block);
    }
  }

  // Outputs are uploaded too, and addresses keep their offset from a boundary, so that a kernel
  // which skips an element or assumes an alignment fails as it would on the caller's own memory.
  void add(Tensor& tensor, bool is_written) {
    constexpr size_t kAlignment = 256;
    const size_t bytes = span_bytes(tensor);
    char* const host = static_cast<char*>(tensor.data);
    Item& item = items_.emplace_back(Item{&tensor, host, bytes, nullptr, is_written, {}});
    if (is_written && tensor.strides) item.before.assign(host, host + bytes);
    for (const Item& other : items_) {
      if (other.block && other.host == item.host && other.bytes == bytes) {
        tensor.data = other.tensor->data;
        return;
      }
    }
    const size_t offset = reinterpret_cast<uintptr_t>(item.host) % kAlignment;
    item.block = backend_.allocate(device_, offset + bytes);
    tensor.data = static_cast<char*>(item.block) + offset;
    backend_.copy(device_, tensor.data, item.host, bytes, Copy::kToDevice);
  }

  void fetch() {
    backend_.synchronize(device_);
    for (const Item& item : items_) {
      if (!item.is_written) continue;
      // The gaps of a strided tensor may hold another, so only what the kernel changed comes back.
      std::vector<char> after(item.before.size());
      backend_.copy(device_, after.empty() ? item.host : after.data(), item.tensor->data,
                    item.bytes, Copy::kToHost);
      for (size_t i = 0; i < after.size(); ++i) {
        if (after[i] != item.before[i]) item.host[i] = after[i];
      }
    }
  }

 private:
  struct Item {
    Tensor* tensor;
    char* host;
    size_t bytes;
    void* block;
    bool is_written;
    std::vector<char> before;  // of a strided tensor that is written
  };
  const Device device_;
  Backend& backend_ = backend_of(device_.kind);
  std::vector<Item> items_;
};

}  // namespace

void invoke_staged(const Choice& choice, const Call& call, Services& services) {
  Staging staging(choice.device);
  for (size_t i = 0; i < call.schema.params.size(); ++i) {
    const Param& param = call.schema.params[i];
    if (param.host || param.kind != Kind::kTensor) continue;
    for (Tensor* tensor : call.tensors(i)) {
      staging.add(*tensor, param.mut || i >= call.schema.input_count);
    }
  }
  invoke(choice, call, services);
  try {
    staging.fetch();
  } catch (const Error& error) {
    call.refuse(error.fault, error.what());
  }
}

std::string EagerCall::label(size_t param, int64_t item) const {
  return concat(param < call_.schema.input_count ? "" : "out for ", call_.name_of(param, item));
}

void EagerCall::note_place(size_t param, int64_t item, std::optional<int> card, PyObject* given,
                           void* stream) {
  if (call_.schema.params[param].host) {
    if (!card) return;
    call_.refuse(Fault::kValue, label(param, item), " is on ", name_of(card),
                 ", expected the CPU: it is a host argument");
  }
  if (first_) {
    if (card == first_->card) return;
    call_.refuse(Fault::kValue, label(param, item), " is on ", name_of(card), ", expected ",
                 name_of(first_->card), " from ", label(first_->param, first_->item));
  }
  first_ = {param, item, card};
  if (!card) return;
  foreign_ = given;
  move_to_card(*card, stream);
}

void EagerCall::move_to_card(int card, void* stream) {
  const auto refuse = [&](const auto&... problem) {
    call_.refuse(Fault::kValue, first_ ? label(first_->param, first_->item) : "the call", " is on ",
                 name_of(card), ", but ", problem...);
  };
  call_.device = {DeviceKind::kCuda, card, stream};
  const cuda::Capture capture = cuda::capture_of(call_.device);
  if (capture == cuda::Capture::kInvalidated) refuse_failed_capture();
  is_captured_ = capture == cuda::Capture::kActive;
  call_.form = on_device(handle_.op, DeviceKind::kCuda);
  if (!call_.form) {
    refuse("the op has no CUDA kernel: move the tensors to the CPU, or give it one with OL_CUDA");
  }
  const Pin& pin = handle_.pin;
  if (pin.empty() || call_.form->is_view() || pin.target == call_.form) return;
  if (pin.names_target) {
    refuse("the target ", pin.target->variants[0].target, " runs on arrays in host memory");
  }
  card_pin_ = make_pin(handle_.op, concat(pin.variant ? pin.variant->name : "", "@", kCudaTarget),
                       pin.knobs);
}

// `using` may send arrays in host memory to the simulator, or by way of copies to the first card.
void EagerCall::follow_pin() {
  const Pin& pin = handle_.pin;
  if (on_card()) return;
  if (handle_.card) return move_to_card(*handle_.card, nullptr);
  if (!pin.target || pin.target->device == DeviceKind::kCpu) return;
  if (!pin.names_target && !pin.variant) return;
  call_.device.kind = pin.target->device;
  call_.form = pin.target;
}

PyArrayObject* EagerCall::accept(Loan loan) {
  PyObject* array = hold(std::move(loan.array));
  if (!loan.card) return as_array(array);
  if (is_captured_) keep_for_replays(lender_of(array));
  if (loan.stream == call_.device.stream) return as_array(array);
  // Whoever owns this memory may reuse it too soon, not knowing of the call's stream.
  if (!strangers_) strangers_ = hold(py::list());
  py::reinterpret_borrow<py::list>(strangers_).append(py::handle(array).attr("base"));
  if (loan.stream && !std::count(other_streams_.begin(), other_streams_.end(), *loan.stream)) {
    other_streams_.push_back(*loan.stream);
  }
  return as_array(array);
}

void EagerCall::give_card_memory(Tensor& tensor, py::handle contents, py::handle model) {
  const py::handle dtype(reinterpret_cast<PyObject*>(descr_of(tensor.type)));
  const py::object made =
      contents ? foreign("dense_copy")(lender_of(contents.ptr()), dtype, call_.op.name)
               : foreign("empty")(model, to_tuple(tensor.dims()), dtype, call_.device.id);
  Loan loan = borrow_quickly(made.ptr());
  if (!loan.array) loan = borrow(made, call_.op.name, call_.device.stream);
  const bool fits = loan.card == call_.device.id && is_dense(as_array(loan.array.ptr())) &&
                    PyArray_NBYTES(as_array(loan.array.ptr())) == tensor.bytes();
  if (!fits)
    call_.refuse(Fault::kType, "the framework did not allocate the tensor that was asked for");
  if (is_captured_ && loan.stream != call_.device.stream) {
    call_.refuse(Fault::kValue, "cannot be captured in a CUDA graph, because Oarlock cannot ",
                 "allocate tensors of this kind in one: pass dense tensors, and out=");
  }
  PyArrayObject* array = accept(std::move(loan));
  tensor.owner = array;
  tensor.data = PyArray_DATA(array);
  tensor.strides = nullptr;
}

void EagerCall::view_on_card(Tensor& output, const Tensor& input) {
  const py::object view = foreign("reshape")(lender_of(input.owner), to_tuple(output.dims()));
  output.data = input.data;
  output.owner = hold(view_of(input.data, output.type, output.dims(), nullptr, false,
                              py::make_tuple(view, py::none())));
}

// It refuses before anything is queued, so the capture can go on.
void EagerCall::require_capturable() const {
  for (void* stream : other_streams_) {
    if (is_captured_ ||
        cuda::capture_of({DeviceKind::kCuda, call_.device.id, stream}) != cuda::Capture::kNone) {
      call_.refuse(Fault::kValue, "cannot be captured in a CUDA graph, because its tensors have ",
                   "different current streams: make the captured one current for them all");
    }
  }
  if (!is_captured_) return;
  for (const Param& param : call_.schema.params) {
    if (!param.bounded) continue;
    call_.refuse(Fault::kValue, "cannot be captured in a CUDA graph, because the length of ",
                 param.name, " depends on the data: call it outside the capture");
  }
}

void EagerCall::refuse_failed_capture() const {
  call_.refuse(Fault::kKernel, "the capture of a CUDA graph has failed, in this call or before ",
               "it: captured code must not wait for the GPU, call cudaMalloc or use the default ",
               "stream");
}

// Each tensor is kept as it joins the call, since what a failed call has queued stays in the graph.
void EagerCall::keep_for_replays(py::handle tensor) const {
  foreign("keep_for_replays")(call_.device.id, reinterpret_cast<uintptr_t>(call_.device.stream),
                              tensor);
}

// A captured copy from host memory reads it in every replay.
void EagerCall::keep_host_inputs() const {
  for (size_t i = 0; i < call_.schema.input_count; ++i) {
    if (!call_.schema.params[i].host) continue;
    for (const Tensor* input : call_.tensors(i)) {
      keep_for_replays(static_cast<PyObject*>(input->owner));
    }
  }
}

void EagerCall::finish_capture() const {
  if (cuda::capture_of(call_.device) != cuda::Capture::kActive) refuse_failed_capture();
}

void EagerCall::await_other_streams() {
  for (void* stream : other_streams_) {
    cuda::Event({DeviceKind::kCuda, call_.device.id, stream}).hold_back(call_.device);
  }
}

void EagerCall::hand_back_to_other_streams() {
  if (!strangers_) return;
  auto done = std::make_unique<cuda::Event>(call_.device);
  for (void* stream : other_streams_) done->hold_back({DeviceKind::kCuda, call_.device.id, stream});
  helper("cuda", "keep_until")(py::cast(std::move(done)), py::handle(strangers_));
}

void EagerCall::write_back_on_card(const Destination& destination) {
  const Tensor& tensor = *destination.tensor;
  foreign("assign")(py::handle(destination.given), lender_of(tensor.owner), tensor.length,
                    call_.op.name);
}

py::object EagerCall::result_on_card(const Tensor& tensor, const Destination* directed) {
  const py::handle made = directed ? directed->given : lender_of(tensor.owner);
  if (tensor.length < 0 && Py_TYPE(made.ptr()) == Py_TYPE(foreign_)) {
    return py::reinterpret_borrow<py::object>(made);
  }
  return foreign("finish")(made, tensor.length, py::handle(foreign_));
}

py::object EagerCall::host_copy(size_t param, Tensor& tensor) {
  py::object copy = new_array(tensor.type, tensor.dims());
  if (!is_on_card(param)) {
    copy_into(copy, static_cast<PyObject*>(tensor.owner));
    return copy;
  }
  if (!tensor.data || tensor.strides)
    give_memory(param, tensor, static_cast<PyObject*>(tensor.owner));
  await_other_streams();
  cuda::backend().copy(call_.device, PyArray_DATA(as_array(copy.ptr())), tensor.data,
                       tensor.bytes(), Copy::kToHost);
  return copy;
}

double EagerCall::time_on_card(const Choice& choice, int repeats) {
  if (!on_card()) call_.refuse(Fault::kValue, "events time only calls on CUDA tensors");
  if (is_captured_) call_.refuse(Fault::kValue, "cannot be timed while a CUDA graph is captured");
  place_tensors();
  await_other_streams();
  const py::gil_scoped_release released;
  const cuda::Event start(call_.device, /*timed=*/true);
  for (int i = 0; i < repeats; ++i) invoke(choice, call_, default_services());
  return cuda::Event(call_.device, /*timed=*/true).seconds_since(start) / repeats;
}

}  // namespace oarlock::binding
