// An op library for this machine that is a proxy for another's: it has that one's records, and
// hands each call to a guest process. GUEST_COMMAND is the list of that process's words.
//
// It is for the checker's worker alone. Calls come one at a time, and if the guest dies, this
// process dies in the same way, for the checker to explain.
#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <deque>
#include <mutex>
#include <utility>
#include <vector>

#include "core/probe.h"
#include "wire.h"

namespace oarlock::emulator {
namespace {

constexpr int kMostFunctions = 1024;
// How many times the worker's CPU time a call may take under the emulator.
constexpr int kSlowdown = 8;

class Guest {
 public:
  Guest() {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) throw Wire::Closed();
    if ((pid_ = fork()) == 0) {
      const char* const words[] = {GUEST_COMMAND, nullptr};
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      dup2(dup(ends[1]), 3);
      execv(words[0], const_cast<char* const*>(words));
      _exit(127);
    }
    close(ends[1]);
    in_ = fdopen(ends[0], "r"), out_ = fdopen(fcntl(ends[0], F_DUPFD_CLOEXEC, 0), "w");
  }
  Guest(const Guest&) = delete;
  ~Guest() { end(); }

  Wire wire() const { return {in_, out_}; }

  // Closes the stream, which ends the guest if it is alive, and gives its wait status.
  int end() {
    int status = 0;
    if (in_) std::fclose(std::exchange(in_, nullptr)), std::fclose(out_);
    if (pid_ > 0) waitpid(std::exchange(pid_, 0), &status, 0);
    return status;
  }

 private:
  pid_t pid_ = 0;
  FILE *in_ = nullptr, *out_ = nullptr;
};

void forward(int function, const oarlock_context* context, void* const* arguments);

// The ABI gives a function no state, so each needs an address of its own.
template <int I>
void thunk(const oarlock_context* context, void* const* arguments) {
  forward(I, context, arguments);
}

template <int... I>
constexpr std::array<oarlock_invoke, sizeof...(I)> thunks(std::integer_sequence<int, I...>) {
  return {thunk<I>...};
}

// The guest's records, in this machine's layout.
class Mirror {
 public:
  explicit Mirror(Wire wire) {
    const auto version = uint32_t(wire.get());
    for (int64_t left = wire.get(); left > 0; --left) pointers_.push_back(read_record(wire));
    library = {sizeof library, version, pointers_.data(), pointers_.data() + pointers_.size()};
  }

  oarlock_library library;
  std::deque<oarlock_function> functions;

 private:
  const oarlock_record* read_record(Wire& wire) {
    oarlock_record& record = records_.emplace_back();
    record.struct_size = sizeof record, record.device_type = OARLOCK_DEVICE_CPU;
    record.kind = int32_t(wire.get()), record.order = int32_t(wire.get()), record.line = wire.get();
    for (auto text : {&record.unit, &record.file, &record.op, &record.variant, &record.text}) {
      *text = wire.get(texts_.emplace_back()) ? texts_.back().c_str() : nullptr;
    }
    std::string bytes;
    wire.get(bytes);
    std::vector<int64_t>& values = values_.emplace_back(bytes.size() / sizeof(int64_t));
    if (!values.empty()) std::memcpy(values.data(), bytes.data(), bytes.size());
    record.values = values.data(), record.value_count = values.size();
    auto& own = function_lists_.emplace_back(wire.get());
    for (const oarlock_function*& function : own) function = read_function(wire);
    record.functions = own.data(), record.function_count = own.size();
    return &record;
  }

  const oarlock_function* read_function(Wire& wire) {
    static constexpr auto kThunks = thunks(std::make_integer_sequence<int, kMostFunctions>());
    if (functions.size() == kMostFunctions) {
      std::fprintf(stderr, "an emulated library may have %d functions\n", kMostFunctions);
      throw Wire::Closed();
    }
    auto& own = param_lists_.emplace_back(wire.get());
    for (const oarlock_param*& param : own)
      param = &params_.emplace_back(wire.get<oarlock_param>());
    const oarlock_invoke invoke = kThunks[functions.size()];
    functions.push_back({sizeof(oarlock_function), uint32_t(own.size()), own.data(), invoke});
    return &functions.back();
  }

  std::vector<const oarlock_record*> pointers_;
  std::deque<oarlock_record> records_;
  std::deque<std::string> texts_;
  std::deque<std::vector<int64_t>> values_;
  std::deque<oarlock_param> params_;
  std::deque<std::vector<const oarlock_param*>> param_lists_;
  std::deque<std::vector<const oarlock_function*>> function_lists_;
};

class ForwardedCall {
 public:
  ForwardedCall(Wire wire, const oarlock_context* context) : wire_(wire), context_(context) {}

  void run(int index, const oarlock_function& function, void* const* arguments) {
    wire_.put(index);
    put_context();
    for (uint32_t i = 0; i < function.param_count; ++i) {
      wire_.put(arguments[i] ? 0 : kNone);
      if (arguments[i]) put_argument(*function.params[i], arguments[i]);
    }
    wire_.flush();
    for (int64_t message; (message = wire_.get()) != kDone;) {
      if (message == kSplit) split();
      if (message != kShape) continue;
      const auto sink = static_cast<oarlock_shape_sink*>(arguments[wire_.get()]);
      std::vector<int64_t> dims(wire_.get());
      wire_.get_raw(dims.data(), dims.size() * sizeof(int64_t));
      sink->add(sink, dims.data(), int32_t(dims.size()));
    }
    take_results();
  }

 private:
  void put_context() {
    itimerval limit;
    getitimer(ITIMER_PROF, &limit);
    wire_.put(timerisset(&limit.it_value) ? (limit.it_value.tv_sec + 1) * kSlowdown : 0);
    // A sample of the host's scratch memory shows which side it guards, and what it is filled with.
    const oarlock_host& host = *context_->host;
    void* const sample = host.allocate(context_, OARLOCK_DEVICE_CPU, OARLOCK_SCRATCH_ALIGNMENT);
    const bool starts_page = reinterpret_cast<uintptr_t>(sample) % getpagesize() == 0;
    wire_.put(int64_t(starts_page ? core::Placement::kStart : core::Placement::kEnd));
    wire_.put(sample ? *static_cast<uint8_t*>(sample) : 0xFF);
    host.release(context_, OARLOCK_DEVICE_CPU, sample);
    wire_.put(context_->threads), wire_.put(context_->knob_count);
    for (int64_t i = 0; i < context_->knob_count; ++i) {
      wire_.put_text(context_->knob_names[i]), wire_.put(context_->knob_values[i]);
    }
    wire_.put(context_->prepared, context_->prepared_bytes);
  }

  void put_argument(const oarlock_param& param, void* argument) {
    if (param.kind == OARLOCK_PARAM_OUT_SHAPE) return;
    const auto* const list = static_cast<const oarlock_list*>(argument);
    const bool is_list = param.flags & OARLOCK_PARAM_IS_LIST;
    if (is_tensor(param) && !is_list)
      return put_tensor(param, static_cast<oarlock_tensor*>(argument));
    if (is_tensor(param)) {
      wire_.put(list->count);
      const auto* const items = static_cast<oarlock_tensor* const*>(list->items);
      for (int64_t i = 0; i < list->count; ++i) put_tensor(param, items[i]);
      return;
    }
    if (param.kind == OARLOCK_PARAM_STR) return wire_.put(list->items, list->count);
    if (is_list) return wire_.put(list->items, list->count * sizeof(int64_t));
    wire_.put(argument,
              param.kind == OARLOCK_PARAM_DTYPE ? sizeof(oarlock_dtype) : sizeof(int64_t));
  }

  // An output that reuses an input names that input as the holder of its data.
  void put_tensor(const oarlock_param& param, oarlock_tensor* x) {
    wire_.put_raw(&x->dtype, sizeof x->dtype), wire_.put(x->count), wire_.put(x->length);
    wire_.put(x->shape, x->rank * sizeof(int64_t));
    wire_.put(x->strides, x->rank * sizeof(int64_t));
    wire_.put(reinterpret_cast<uintptr_t>(x->data) % kPageBytes);
    const bool has_data = x->data && param.kind != OARLOCK_PARAM_SHAPE;
    size_t holder = 0;
    while (holder < tensors_.size() &&
           !(has_data_[holder] && x->count > 0 && tensors_[holder]->data == x->data &&
             bytes_of(*tensors_[holder]) == bytes_of(*x)))
      ++holder;
    wire_.put(has_data ? int64_t(holder) : kNone);
    if (has_data && holder == tensors_.size()) wire_.put_raw(x->data, bytes_of(*x));
    tensors_.push_back(x), has_data_.push_back(has_data);
  }

  void split() {
    struct Chunks {
      std::mutex mutex;
      std::vector<int64_t> bounds;
    } chunks;
    const auto note = [](const oarlock_context*, void* state, int64_t begin, int64_t end) {
      Chunks& chunks = *static_cast<Chunks*>(state);
      const std::lock_guard lock(chunks.mutex);
      chunks.bounds.insert(chunks.bounds.end(), {begin, end});
    };
    const int64_t n = wire_.get(), grain = wire_.get();
    context_->host->parallel_for(context_, n, grain, note, &chunks);
    wire_.put(chunks.bounds.size());
    wire_.put_raw(chunks.bounds.data(), chunks.bounds.size() * sizeof(int64_t));
    wire_.flush();
  }

  // An input that the kernel changed is changed here too, where the checker looks for that.
  void take_results() {
    std::string bytes;
    if (wire_.get(bytes)) context_->host->fail(context_, bytes.c_str());
    if (wire_.get(bytes)) {
      void* const prepared = context_->host->allocate_prepared(context_, bytes.size());
      if (prepared) std::memcpy(prepared, bytes.data(), bytes.size());
    }
    for (oarlock_tensor* x : tensors_) {
      x->length = wire_.get();
      if (wire_.get(bytes) && std::memcmp(x->data, bytes.data(), bytes.size())) {
        std::memcpy(x->data, bytes.data(), bytes.size());
      }
    }
  }

  Wire wire_;
  const oarlock_context* context_;
  std::vector<oarlock_tensor*> tensors_;
  std::vector<bool> has_data_;
};

void forward(int function, const oarlock_context* context, void* const* arguments) {
  static Guest guest;
  try {
    static const Mirror mirror(guest.wire());
    ForwardedCall(guest.wire(), context).run(function, mirror.functions[function], arguments);
  } catch (Wire::Closed) {
    const int status = guest.end();
    if (WIFSIGNALED(status)) signal(WTERMSIG(status), SIG_DFL), raise(WTERMSIG(status));
    _exit(WEXITSTATUS(status));
  }
}

}  // namespace
}  // namespace oarlock::emulator

// The guest that describes the records ends at once, so a process that only opens this keeps none.
[[gnu::visibility("default")]] const oarlock_library* oarlock_library_entry() {
  using namespace oarlock::emulator;
  try {
    static const Mirror mirror(Guest().wire());
    return &mirror.library;
  } catch (Wire::Closed) {
    static const oarlock_library empty{sizeof empty, OARLOCK_ABI_VERSION, nullptr, nullptr};
    return &empty;
  }
}
