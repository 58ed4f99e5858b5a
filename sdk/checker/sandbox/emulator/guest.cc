// Runs an op library of another platform, under its emulator: `guest LIBRARY`, with the proxy's
// stream on descriptor 3. Memory comes from the checker's probe, so its guard pages work here too.
#include <dlfcn.h>
#include <sys/time.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <vector>

#include "core/probe.h"
#include "wire.h"

namespace oarlock::emulator {
namespace {

Wire wire(fdopen(3, "r"), fdopen(3, "w"));

std::vector<const oarlock_function*> describe(const oarlock_library& library) {
  std::vector<const oarlock_function*> functions;
  wire.put(library.abi_version);
  wire.put(library.records_end - library.records_begin);
  for (auto at = library.records_begin; at != library.records_end; ++at) {
    const oarlock_record& record = **at;
    wire.put(record.kind), wire.put(record.order), wire.put(record.line);
    for (const char* text : {record.unit, record.file, record.op, record.variant, record.text}) {
      wire.put_text(text);
    }
    wire.put(record.values, record.value_count * sizeof(int64_t));
    wire.put(record.function_count);
    for (int64_t i = 0; i < record.function_count; ++i) {
      const oarlock_function& function = *functions.emplace_back(record.functions[i]);
      wire.put(function.param_count);
      for (uint32_t k = 0; k < function.param_count; ++k) {
        wire.put_raw(function.params[k], sizeof(oarlock_param));
      }
    }
  }
  wire.flush();
  return functions;
}

// One call: its context, and the memory that its arguments point to.
class ReceivedCall {
 public:
  ReceivedCall(core::Placement placement, uint8_t poison)
      : probe_(core::Chunking::kWhole, placement, poison, 0),
        placement_(placement),
        poison_(poison) {
    current_ = this;
    context_.threads = int32_t(wire.get());
    for (context_.knob_count = wire.get(); int64_t(knobs_.size()) < context_.knob_count;) {
      knob_names_.push_back(read_bytes()->c_str());
      knobs_.push_back(wire.get());
    }
    context_.knob_names = knob_names_.data(), context_.knob_values = knobs_.data();
    if (const int64_t bytes = wire.get(); bytes != kNone) {
      context_.prepared = read_into("prepared memory", bytes, OARLOCK_SCRATCH_ALIGNMENT);
      context_.prepared_bytes = bytes;
    }
  }

  void run(const oarlock_function& function) {
    std::vector<void*> arguments;
    for (uint32_t i = 0; i < function.param_count; ++i) {
      arguments.push_back(wire.get() == kNone ? nullptr : read_argument(*function.params[i], i));
    }
    function.invoke(&context_, arguments.data());
    if (const std::string damage = probe_.damage(); !damage.empty()) fault(damage);
    for (const Margin& margin : margins_) {
      if (size_t(std::count(margin.first, margin.first + margin.bytes, poison_)) < margin.bytes) {
        fault(margin.where);
      }
    }
    wire.put(kDone);
    wire.put_text(failed_ ? message_.c_str() : nullptr);
    wire.put(prepared_, prepared_bytes_);
    for (const oarlock_tensor& x : tensors_) wire.put(x.length), wire.put(x.data, bytes_of(x));
    wire.flush();
  }

 private:
  struct Sink : oarlock_shape_sink {
    int64_t index;
  };

  // What lies between a tensor and its guard page.
  struct Margin {
    const uint8_t* first;
    size_t bytes;
    std::string where;
  };

  [[noreturn]] static void fault(const std::string& where) {
    std::fprintf(stderr, "\noarlock fault: %s\n", where.c_str());
    std::_Exit(1);
  }

  std::string* read_bytes() {
    wire.get(bytes_.emplace_back());
    return &bytes_.back();
  }

  void* read_into(const char* name, size_t bytes, size_t alignment) {
    void* const data = probe_.place(name, bytes, alignment);
    if (!data) throw std::bad_alloc();
    wire.get_raw(data, bytes);
    return data;
  }

  void* read_at(size_t offset_in_page, const std::string& name, size_t bytes) {
    const bool at_end = placement_ == core::Placement::kEnd;
    const size_t margin = at_end ? -(offset_in_page + bytes) % kPageBytes : offset_in_page;
    auto* const block = static_cast<uint8_t*>(probe_.place(name.c_str(), margin + bytes, 1));
    if (!block) throw std::bad_alloc();
    const char* const side = at_end ? "just past the end of " : "just before the start of ";
    margins_.push_back({at_end ? block + bytes : block, margin, side + name});
    uint8_t* const data = at_end ? block : block + margin;
    wire.get_raw(data, bytes);
    return data;
  }

  void* read_argument(const oarlock_param& param, uint32_t index) {
    const bool is_list = param.flags & OARLOCK_PARAM_IS_LIST;
    if (param.kind == OARLOCK_PARAM_OUT_SHAPE) {
      return &sinks_.emplace_back(Sink{{sizeof(oarlock_shape_sink), add_shape}, index});
    }
    if (is_tensor(param) && !is_list) return read_tensor(index);
    if (is_tensor(param)) {
      std::vector<oarlock_tensor*>& items = tensor_lists_.emplace_back(size_t(wire.get()));
      for (oarlock_tensor*& item : items) item = read_tensor(index);
      return list_of(items.data(), items.size());
    }
    std::string& bytes = *read_bytes();
    if (param.kind == OARLOCK_PARAM_STR) return list_of(bytes.c_str(), bytes.size());
    const int64_t* const values = as_numbers(bytes);
    return is_list ? list_of(values, bytes.size() / 8)
                   : const_cast<void*>(static_cast<const void*>(values));
  }

  const int64_t* as_numbers(const std::string& bytes) {
    std::vector<int64_t>& numbers = numbers_.emplace_back(bytes.size() / 8 + 1);
    std::memcpy(numbers.data(), bytes.data(), bytes.size());
    return numbers.data();
  }

  oarlock_list* list_of(const void* items, size_t count) {
    return &lists_.emplace_back(oarlock_list{sizeof(oarlock_list), items, int64_t(count)});
  }

  oarlock_tensor* read_tensor(uint32_t index) {
    const size_t own = tensors_.size();
    oarlock_tensor& x = tensors_.emplace_back();
    x.struct_size = sizeof x, x.dtype = wire.get<oarlock_dtype>();
    x.count = wire.get(), x.length = wire.get();
    const std::string& dims = *read_bytes();
    x.shape = as_numbers(dims), x.rank = int32_t(dims.size() / 8);
    if (std::string strides; wire.get(strides)) x.strides = as_numbers(strides);
    const auto offset_in_page = size_t(wire.get());
    const int64_t holder = wire.get();
    const std::string name = "the kernel's parameter " + std::to_string(index + 1);
    x.data = holder == kNone        ? nullptr
             : size_t(holder) < own ? tensors_[holder].data
                                    : read_at(offset_in_page, name, bytes_of(x));
    return &x;
  }

  static void add_shape(oarlock_shape_sink* sink, const int64_t* dims, int32_t rank) {
    wire.put(kShape), wire.put(static_cast<Sink*>(sink)->index), wire.put(rank);
    wire.put_raw(dims, rank * sizeof *dims);
  }

  static void fail(const oarlock_context*, const char* message) {
    if (!current_->failed_) current_->message_ = message;
    current_->failed_ = true;
  }

  // The checker chooses the chunks and their order, as it would for a kernel of its own machine.
  static int32_t parallel_for(const oarlock_context* context, int64_t n, int64_t grain,
                              oarlock_chunk chunk, void* closure) {
    ReceivedCall& call = *current_;
    if (call.in_chunk_) {
      if (n > 0) chunk(context, closure, 0, n);
      return call.failed_;
    }
    wire.put(kSplit), wire.put(n), wire.put(grain), wire.flush();
    std::vector<int64_t> bounds(size_t(wire.get()));
    wire.get_raw(bounds.data(), bounds.size() * sizeof(int64_t));
    call.in_chunk_ = true;
    for (size_t i = 0; i < bounds.size() && !call.failed_; i += 2) {
      chunk(context, closure, bounds[i], bounds[i + 1]);
    }
    call.in_chunk_ = false;
    return call.failed_;
  }

  static void* allocate(const oarlock_context* context, int32_t, int64_t bytes) {
    void* const data = bytes > PTRDIFF_MAX / 2 ? nullptr : current_->probe_.allocate(size_t(bytes));
    if (!data) fail(context, "the emulated machine has no memory for this allocation");
    return data;
  }

  static void release(const oarlock_context*, int32_t, void* data) {
    current_->probe_.release(data);
  }

  static void* allocate_prepared(const oarlock_context* context, int64_t bytes) {
    ReceivedCall& call = *current_;
    call.prepared_ = call.probe_.place("prepared memory", size_t(bytes), OARLOCK_SCRATCH_ALIGNMENT);
    call.prepared_bytes_ = bytes;
    if (!call.prepared_) fail(context, "the emulated machine has no memory for this allocation");
    return call.prepared_;
  }

  static constexpr oarlock_host kHost = {
      sizeof(oarlock_host), fail, parallel_for, allocate, release, allocate_prepared};
  static inline ReceivedCall* current_;

  core::Probe probe_;
  const core::Placement placement_;
  const uint8_t poison_;
  std::vector<Margin> margins_;
  oarlock_context context_{sizeof(oarlock_context),
                           1,
                           &kHost,
                           OARLOCK_DEVICE_CPU,
                           0,
                           nullptr,
                           nullptr,
                           nullptr,
                           0,
                           nullptr,
                           0};
  std::vector<const char*> knob_names_;
  std::vector<int64_t> knobs_;
  std::deque<std::string> bytes_;
  std::deque<std::vector<int64_t>> numbers_;
  std::deque<oarlock_tensor> tensors_;
  std::deque<std::vector<oarlock_tensor*>> tensor_lists_;
  std::deque<oarlock_list> lists_;
  std::deque<Sink> sinks_;
  void* prepared_ = nullptr;
  int64_t prepared_bytes_ = 0;
  std::string message_;
  bool failed_ = false, in_chunk_ = false;
};

int serve(const char* path) try {
  void* const handle = dlopen(path, RTLD_NOW);
  void* const entry = handle ? dlsym(handle, "oarlock_library_entry") : nullptr;
  if (!entry) return std::fprintf(stderr, "%s\n", dlerror()), 1;
  const auto functions = describe(*reinterpret_cast<decltype(&oarlock_library_entry)>(entry)());
  for (;;) {
    const oarlock_function& function = *functions.at(size_t(wire.get()));
    const itimerval limit{{}, {time_t(wire.get()), 0}};
    setitimer(ITIMER_PROF, &limit, nullptr);
    const auto placement = core::Placement(wire.get());
    ReceivedCall(placement, uint8_t(wire.get())).run(function);
  }
} catch (Wire::Closed) {
  return 0;
}

}  // namespace
}  // namespace oarlock::emulator

int main(int count, char** words) { return count == 2 ? oarlock::emulator::serve(words[1]) : 2; }
