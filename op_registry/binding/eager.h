// One call from Python: from its objects to the core's Call, and back.
#pragma once

#include "binding/dlpack.h"
#include "core/services.h"

namespace oarlock::binding {

// An argument with this method takes the whole call over: `method(op, args, kwargs)`. It is how
// the floors above trace calls.
inline constexpr const char* kCallHook = "_oarlock_call";

// Thrown for such an argument.
struct Deferred : std::exception {
  explicit Deferred(py::object hook) : hook(std::move(hook)) {}
  const char* what() const noexcept override { return "a traced value has no data"; }
  py::object hook;
};

// Runs a card's kernel on copies of tensors in host memory, and waits for it.
void invoke_staged(const Choice& choice, const Call& call, Services& services);

// Its steps, in order: pass the arguments, infer(), direct any outputs, run(), take the results.
// The arguments are borrowed.
class EagerCall {
 public:
  explicit EagerCall(const Handle& handle);
  // With the first two steps taken.
  EagerCall(const Handle& handle, const py::dict& kwargs, const py::tuple& args = py::tuple());
  ~EagerCall();

  void pass(PyObject* const* args, size_t count);
  void pass(PyObject* name, PyObject* value);
  // Takes up to the output shapes; reads no data but that of `host` tensors.
  void infer();

  void direct_output(size_t param, PyObject* destination);
  void drop_output(size_t param);
  Choice choose(int threads) { return core::choose(handle_.op, call_, pin(), threads); }
  const Pin& pin() const { return card_pin_ ? *card_pin_ : handle_.pin; }
  void run(const Choice& choice, Services& services);

  py::object result(size_t param);
  py::object results();  // as a call returns them
  const Call& call() const { return call_; }

  // Whether the tensors that it was given are on a card.
  bool on_card() const { return first_ && first_->card; }
  // A dense copy of an input, in host memory.
  py::object host_copy(size_t param, Tensor& tensor);
  // In place of run(): the seconds of one of so many runs in a row, by the card's own clock.
  double time_on_card(const Choice& choice, int repeats);

  // Ends the call, and lets go of its arrays. If true, it can take another's arguments.
  bool recycle();
  // In place of infer(), where those have the same dtypes, shapes and attributes, as calls in a
  // loop mostly do: it halves the cost of a small call. If false, this call is of no more use.
  bool infer_again();

 private:
  // An array that the kernel writes, if need be through a dense stand-in.
  struct Destination {
    size_t param;
    Tensor* tensor;
    PyObject* given;
    PyArrayObject* array;
    Destination* next;
  };
  struct Held {
    PyObject* object;
    Held* next;
  };
  struct Place {
    size_t param;
    int64_t item;
    std::optional<int> card;
  };

  void set_tensors(size_t param, PyObject* object);
  Tensor* to_tensor(size_t param, int64_t item, PyObject* object);
  PyArrayObject* to_array(size_t param, int64_t item, PyObject* object);
  PyArrayObject* to_host_array(size_t param, PyObject* object);
  void direct_out();
  void add_destination(size_t param, int64_t item, Tensor* tensor, PyObject* given,
                       PyArrayObject* array);
  bool part_from_inputs(const Destination& destination);
  void give_memory(size_t param, Tensor& tensor, py::handle contents = {}, py::handle model = {});
  void place_tensors();
  void write_back();
  py::object result(const Tensor& tensor);
  PyObject* hold(py::object object);
  void let_go();
  bool remember_attributes();

  // In eager_device.cc.
  std::string label(size_t param, int64_t item) const;
  bool is_on_card(size_t param) const { return on_card() && !call_.schema.params[param].host; }
  void note_place(size_t param, int64_t item, std::optional<int> card, PyObject* given,
                  void* stream);
  void move_to_card(int card, void* stream);
  void follow_pin();
  PyArrayObject* accept(Loan loan);
  void give_card_memory(Tensor& tensor, py::handle contents, py::handle model);
  void view_on_card(Tensor& output, const Tensor& input);
  void require_capturable() const;
  [[noreturn]] void refuse_failed_capture() const;
  void keep_for_replays(py::handle tensor) const;
  void keep_host_inputs() const;
  void finish_capture() const;
  void await_other_streams();
  void hand_back_to_other_streams();
  void write_back_on_card(const Destination& destination);
  py::object result_on_card(const Tensor& tensor, const Destination* directed);

  const Handle& handle_;
  Call call_;
  PyObject** const given_;
  PyObject* out_ = nullptr;
  PyObject* foreign_ = nullptr;  // the first input that isn't numpy's; results are of its kind
  Destination* destinations_ = nullptr;
  Held* held_ = nullptr;
  Arena::Mark first_call_end_{};
  PyObject** attributes_ = nullptr;  // once recycled: what each input that is no array was given

  std::optional<Place> first_;        // the tensor whose device the others must share
  std::optional<Pin> card_pin_;       // the handle's, moved to the card
  std::vector<void*> other_streams_;  // the current ones of other frameworks among the tensors
  PyObject* strangers_ = nullptr;     // a list of what must outlive the kernel
  bool is_captured_ = false;          // whether the call's stream is being captured in a CUDA graph
};

}  // namespace oarlock::binding
