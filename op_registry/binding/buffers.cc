#include "binding/buffers.h"

#include <pybind11/stl.h>

#include <cstring>
#include <map>

#include "core/invoke.h"
#include "core/layout.h"
#include "core/locks.h"

namespace oarlock::binding {
namespace {

// A chunk of about this many elements repays waking a thread.
constexpr int64_t kChunkElements = 16384;

// Where an op runs, and how it is defined and pinned there.
struct Site {
  const Op& op;
  Device device;
  const Definition* form;
  Pin pin;
};

Site find_site(const Handle& handle, Device device) {
  const auto refuse = [&](const char* problem) {
    fail(Fault::kValue, handle.op.definition().name, ": ", problem, ", and its tensors are on ",
         device.kind == DeviceKind::kCuda ? "a CUDA device" : "the CPU");
  };
  Pin pin = handle.pin;
  if (pin.target && pin.names_target) {
    const bool on_card = device.kind == DeviceKind::kCuda;
    if (on_card != (pin.target->device == DeviceKind::kCuda)) refuse("`using` holds it elsewhere");
    device.kind = pin.target->device;
    return {handle.op, device, pin.target, pin};
  }
  const Definition* form = on_device(handle.op, device.kind);
  if (!form) refuse("its kernels are for another device");
  if (pin.target && pin.target->device != device.kind) {
    const std::string variant = pin.variant ? pin.variant->name : "";
    pin = make_pin(handle.op, concat(variant, "@", form->variants[0].target), pin.knobs);
  }
  return {handle.op, device, form, pin};
}

// A call whose tensors can be moved from one item of the batch to another.
class BatchCall {
 public:
  BatchCall(const Site& site, Dims words, const std::vector<Buffer>& buffers)
      : call_(site.op.definition()), words_(words), buffers_(buffers) {
    call_.device = site.device;
    call_.form = site.form;
    for (size_t i = 0; i < call_.schema.input_count; ++i) read_input(i);
  }

  // From the inputs.
  Dims batch() const { return {batch_.data(), static_cast<int64_t>(batch_.size())}; }

  // Checks this item's inputs, and gives the outputs their buffers.
  Call& infer(int64_t item) {
    move_to(item);
    call_.infer();
    for (size_t i = call_.schema.input_count; i < call_.schema.params.size(); ++i) {
      if (!take(1)[0]) call_.slots[i] = nullptr;
      for (Tensor* tensor : call_.tensors(i)) place_output(i, tensor);
    }
    return call_;
  }

  void move_to(int64_t item) {
    for (size_t i = 0; i < placed_.size(); ++i) {
      const Buffer& buffer = buffers_[i];
      int64_t offset = 0, stride = placed_[i]->count, rest = item;
      for (size_t axis = batch_.size(); axis--;) {
        if (buffer.strides) stride = buffer.strides[axis];
        if (buffer.dims[axis] != 1) offset += rest % batch_[axis] * stride;
        stride *= buffer.dims[axis];
        rest /= batch_[axis];
      }
      placed_[i]->data = static_cast<char*>(buffer.data) + offset * itemsize(buffer.type);
    }
  }

 private:
  void require(bool holds) const {
    if (!holds) call_.refuse(Fault::kValue, "the framework's call does not match the schema");
  }

  Dims take(int64_t count) {
    require(count >= 0 && count <= words_.count);
    words_ = {words_.items + count, words_.count - count};
    return {words_.items - count, count};
  }

  DType to_dtype(int64_t word) const {
    require(word >= 0 && word < kDTypeCount);
    return static_cast<DType>(word);
  }

  const Buffer& next_buffer() const {
    require(placed_.size() < buffers_.size());
    return buffers_[placed_.size()];
  }

  void read_input(size_t index) {
    const Param& param = call_.schema.params[index];
    const int64_t count = take(1)[0];
    if (count < 0) return;
    require(count <= words_.count && (count == 1 || param.is_list || param.kind == Kind::kStr));
    if (param.shaped()) {
      Tensor** tensors = call_.arena.array<Tensor*>(count);
      for (int64_t i = 0; i < count; ++i) tensors[i] = read_tensor(index);
      return call_.set_tensors(index, {tensors, count});
    }
    const Dims items = take(count);
    if (param.kind == Kind::kStr) {
      char* text = call_.arena.filled<char>(count + 1, 0);
      std::copy(items.begin(), items.end(), text);
      call_.set_list(index, text, count);
    } else if (param.kind == Kind::kDType) {
      call_.set_value(index, info(to_dtype(items[0])).abi);
    } else if (param.is_list) {
      call_.set_list(index, items.items, count);
    } else {
      call_.set_value(index, items[0]);
    }
  }

  Tensor* read_tensor(size_t index) {
    const Param& param = call_.schema.params[index];
    const int64_t rank = take(1)[0];
    if (param.kind == Kind::kShape) return call_.make_tensor(index, DType::kAny, take(rank));
    if (const int64_t dtype = take(1)[0]; dtype >= 0) {
      require(!param.mut);
      Tensor* tensor = call_.make_tensor(index, to_dtype(dtype), take(rank));
      const int64_t* data = take((tensor->bytes() + 7) / 8).items;
      const int64_t size = itemsize(tensor->type);  // which may be more than a word's alignment
      tensor->data = align_up(call_.arena.array<char>(tensor->bytes() + size), size);
      std::memcpy(tensor->data, data, tensor->bytes());
      return tensor;
    }
    const Buffer& buffer = next_buffer();
    const int64_t levels = buffer.dims.count - rank;
    if (param.host && call_.device.kind == DeviceKind::kCuda && !buffer.on_host) {
      call_.refuse(Fault::kValue, param.name, " is on the device, expected host data");
    }
    require(buffer.type != DType::kAny && rank >= 0 && levels >= 0);
    if (placed_.empty()) batch_.assign(levels, 1);
    require(levels == batch().count);
    for (int64_t axis = 0; axis < levels; ++axis) {
      if (batch_[axis] == 1) batch_[axis] = buffer.dims[axis];
      require(buffer.dims[axis] == 1 || buffer.dims[axis] == batch_[axis]);
    }
    placed_.push_back(call_.make_tensor(index, buffer.type, {buffer.dims.items + levels, rank}));
    if (buffer.strides && param.strided != Strided::kNo) {
      placed_.back()->strides = buffer.strides + levels;
    }
    return placed_.back();
  }

  void place_output(size_t index, Tensor* tensor) {
    const Buffer& buffer = next_buffer();
    const int64_t levels = batch().count;
    require(buffer.type == tensor->type && buffer.dims.count >= levels &&
            same({buffer.dims.items, levels}, batch()));
    const Dims expected{buffer.dims.items + levels, buffer.dims.count - levels};
    if (!same(expected, tensor->dims())) {
      call_.refuse(Fault::kValue, call_.schema.params[index].name, " has shape ",
                   format_shape(tensor->dims()), " for one item of the batch, and ",
                   format_shape(expected), " for another");
    }
    placed_.push_back(tensor);
  }

  Call call_;
  Dims words_;  // those not read yet
  const std::vector<Buffer>& buffers_;
  std::vector<Tensor*> placed_;  // in step with the buffers
  std::vector<int64_t> batch_;
};

int64_t product(Dims dims) {
  int64_t count = 1;
  for (int64_t dim : dims) count *= dim;
  return count;
}

struct Job {
  const Site& site;
  Dims words;
  const std::vector<Buffer>& buffers;
  int threads;  // for each item
  std::atomic<bool> failed{false};
  std::exception_ptr failure = nullptr;

  void run(int64_t begin, int64_t end) {
    // A shape function may read `host` data, which differs from item to item.
    const auto is_host = [](const Param& param) { return param.host; };
    const Definition& op = site.op.definition();
    const std::vector<Param>& params = op.schema.params;
    const bool varies = op.shape && std::any_of(params.begin(), params.end(), is_host);
    for (int64_t item = begin; item < end;) {
      BatchCall batch(site, words, buffers);
      Call& call = batch.infer(item);
      const Choice choice = choose(site.op, call, site.pin, threads);
      do {
        batch.move_to(item);
        invoke(choice, call, default_services());
      } while (++item < end && !varies);
    }
  }

  static void run_chunk(void* state, int64_t begin, int64_t end) {
    Job& job = *static_cast<Job*>(state);
    try {
      if (!job.failed) job.run(begin, end);
    } catch (const std::exception&) {
      if (!job.failed.exchange(true)) job.failure = std::current_exception();
    }
  }
};

// The host defines the functions of an op that is written in Python.
bool is_python(const Definition& op) { return !op.is_view() && op.variants[0].kernels[0].state; }

// A shared object is never closed, and its path holds its key, so an address stands for its code.
bool is_same_code(const Handle& a, const Handle& b) {
  const auto entry = [](const Definition& op) -> oarlock_invoke {
    if (op.is_view()) return op.shape ? op.shape->invoke : nullptr;
    return is_python(op) ? nullptr : op.variants[0].kernels[0].invoke;
  };
  // A combination of macro knobs may include a header that the defaults' build never read.
  const auto entries = [&](const Handle& x) {
    return std::pair(entry(x.op.definition()), x.pin.combined ? entry(*x.pin.combined) : nullptr);
  };
  return a.op.library == b.op.library || (entries(a).first && entries(a) == entries(b));
}

struct Lent {
  Mutex mutex;
  std::map<std::string, Handle, std::less<>> ops;
};

Lent& lent() {
  return lazy_static([] { return Lent(); });
}

// Gives `stem`, or that and a number where other code has the name already.
std::string lend_op(const Handle& handle, const std::string& stem) {
  const std::lock_guard lock(lent().mutex);
  for (int number = 0;; ++number) {
    const std::string name = number ? concat(stem, "_", number) : stem;
    const Handle& held = lent().ops.try_emplace(name, handle).first->second;
    if (is_same_code(held, handle)) return name;
  }
}

using Described =
    std::tuple<uintptr_t, std::string, std::vector<int64_t>, bool, std::vector<int64_t>>;

// Each is described as in Buffer. `cuda` is a device's number and a stream.
void run_described(const Handle& handle, const py::bytes& encoded,
                   const std::vector<Described>& described,
                   const std::optional<std::pair<int, uintptr_t>>& cuda) {
  const std::string_view bytes = encoded;
  std::vector<int64_t> words(bytes.size() / sizeof(int64_t));
  std::copy_n(bytes.data(), words.size() * sizeof(int64_t), reinterpret_cast<char*>(words.data()));
  std::vector<Buffer> buffers;
  for (const auto& [address, dtype, dims, on_host, strides] : described) {
    buffers.push_back({reinterpret_cast<void*>(address),
                       find_dtype(dtype),
                       {dims.data(), static_cast<int64_t>(dims.size())},
                       on_host,
                       strides.size() == dims.size() ? strides.data() : nullptr});
  }
  Device device;
  if (cuda) device = {DeviceKind::kCuda, cuda->first, reinterpret_cast<void*>(cuda->second)};

  without_gil([&] {
    run_on_buffers(handle, {words.data(), static_cast<int64_t>(words.size())}, buffers, device);
  });
}

}  // namespace

void run_on_buffers(const Handle& handle, Dims words, const std::vector<Buffer>& buffers,
                    const Device& device) {
  const Site site = find_site(handle, device);
  const int64_t items = product(BatchCall(site, words, buffers).batch());
  const int threads = num_threads();
  Job job{site, words, buffers, threads};
  // With a few items for each thread, the threads share the items rather than each item's work.
  if (items < 4 * threads || site.device.kind != DeviceKind::kCpu || is_python(*site.form)) {
    return job.run(0, items);
  }
  int64_t elements = 0;
  for (const Buffer& buffer : buffers) elements += product(buffer.dims);
  job.threads = 1;
  run_in_pool(items, 1 + kChunkElements / (1 + elements / items), threads, Job::run_chunk, &job);
  if (job.failure) std::rethrow_exception(job.failure);
}

const Handle& lent_op(std::string_view name) {
  const std::lock_guard lock(lent().mutex);
  const auto found = lent().ops.find(name);
  if (found == lent().ops.end()) {
    fail(Fault::kLibrary, name, " is not loaded: load that source, and pass the op to ol.to_jax");
  }
  return found->second;
}

void bind_buffers(py::module_& module) {
  module.def("lend_op", lend_op);
  module.def("run_on_buffers", run_described);
}

}  // namespace oarlock::binding
