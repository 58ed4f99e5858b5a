#include "core/invoke.h"

#include <atomic>
#include <optional>
#include <utility>

#include "core/fitting.h"

namespace oarlock::core {
namespace {

// What the threads of one call share.
struct Run {
  const Definition& op;
  Services& services;
  Fault fault;  // of a failure that the function reports
  Device device = {};
  const Function* function = nullptr;
  void* prepared = nullptr;
  int64_t prepared_bytes = 0;
  bool preparing = false;
  // Only the thread that sets `failed` writes `exception`, which is read once all have ended.
  std::atomic<bool> failed{false};
  std::exception_ptr exception = nullptr;

  ~Run() {
    if (prepared) release(device.kind != DeviceKind::kCpu, prepared);
  }

  // The simulator's device memory comes from the services, where the checker watches it.
  bool is_card_memory(bool on_device) const {
    return on_device && device.kind == DeviceKind::kCuda;
  }
  void release(bool on_device, void* data) {
    is_card_memory(on_device) ? backend_of(device.kind).release(device, data)
                              : services.release(data);
  }

  template <class... Parts>
  void fail(Fault kind, const Parts&... parts) noexcept {
    if (failed.exchange(true)) return;
    try {
      core::fail(kind, op.name, ": ", parts...);
    } catch (...) {
      exception = std::current_exception();
    }
  }
};

struct Context : oarlock_context {
  Run* run;
  bool in_chunk;
};

const Context& context_of(const oarlock_context* base) {
  return *static_cast<const Context*>(base);
}

void host_fail(const oarlock_context* context, const char* message) {
  Run& run = *context_of(context).run;
  run.fail(run.fault, message);
}

int32_t host_parallel_for(const oarlock_context* base, int64_t n, int64_t grain,
                          oarlock_chunk chunk, void* closure) {
  const Context& context = context_of(base);
  Run& run = *context.run;
  if (n > 0 && context.in_chunk) {
    chunk(base, closure, 0, n);
  } else if (n > 0) {
    struct Loop {
      Context context;
      oarlock_chunk chunk;
      void* closure;
    } loop{context, chunk, closure};
    loop.context.in_chunk = true;
    const RangeTask task = [](void* state, int64_t begin, int64_t end) {
      const Loop& self = *static_cast<Loop*>(state);
      if (self.context.run->failed.load(std::memory_order_relaxed)) return;
      self.chunk(&self.context, self.closure, begin, end);
    };
    run.services.parallel_for(n, std::max<int64_t>(grain, 1), context.threads, task, &loop);
  }
  return run.failed.load(std::memory_order_relaxed);
}

void* host_allocate(const oarlock_context* context, int32_t device_type, int64_t bytes) {
  Run& run = *context_of(context).run;
  const bool on_device = device_type != OARLOCK_DEVICE_CPU;
  if (on_device && run.device.kind == DeviceKind::kCpu) {
    run.fail(run.fault, "a call on the CPU has no device memory");
    return nullptr;
  }
  const bool addressable = bytes >= 0 && static_cast<uint64_t>(bytes) <= PTRDIFF_MAX;
  if (addressable && run.is_card_memory(on_device)) {
    try {
      return backend_of(run.device.kind).allocate(run.device, static_cast<size_t>(bytes));
    } catch (const Error& error) {
      run.fail(error.fault, error.what());
      return nullptr;
    }
  }
  void* data = addressable ? run.services.allocate(static_cast<size_t>(bytes)) : nullptr;
  if (!data) run.fail(Fault::kMemory, "cannot allocate ", bytes, " bytes of scratch memory");
  return data;
}

void host_release(const oarlock_context* context, int32_t device_type, void* data) {
  context_of(context).run->release(device_type != OARLOCK_DEVICE_CPU, data);
}

void* host_allocate_prepared(const oarlock_context* context, int64_t bytes) {
  Run& run = *context_of(context).run;
  if (!run.preparing || context_of(context).in_chunk || run.prepared) {
    run.fail(run.fault,
             "ol::allocate_prepared is for an OL_PREPARE function, once, outside chunks");
    return nullptr;
  }
  run.prepared_bytes = bytes;
  return run.prepared = host_allocate(context, context->device_type, bytes);
}

constexpr oarlock_host kHost = {sizeof(oarlock_host), host_fail,    host_parallel_for,
                                host_allocate,        host_release, host_allocate_prepared};

Context make_context(Run& run, int threads) {
  Context context{};
  context.struct_size = sizeof(oarlock_context);
  context.threads = threads;
  context.host = &kHost;
  context.device_type =
      run.device.kind == DeviceKind::kCpu ? OARLOCK_DEVICE_CPU : OARLOCK_DEVICE_CUDA;
  context.device_id = run.device.id;
  context.stream = run.device.stream;
  context.run = &run;
  return context;
}

void enter(const Function& function, const Context& context, void* const* slots) {
  void* arguments[kMaxParams];
  for (size_t i = 0; i < function.passed.size(); ++i) arguments[i] = slots[function.passed[i]];
  context.run->function = &function;
  std::optional<Entered> card;
  if (const Device& device = context.run->device; device.kind == DeviceKind::kCuda) {
    card.emplace(backend_of(device.kind), device.id);
  }
  function.invoke(&context, arguments);
  if (context.run->failed) std::rethrow_exception(context.run->exception);
}

Context make_context(Run& run, const Choice& choice) {
  Context context = make_context(run, choice.threads);
  context.knob_names = choice.variant->knob_names.data();
  context.knob_values = choice.knobs;
  context.knob_count = static_cast<int64_t>(choice.variant->knob_names.size());
  return context;
}

void enter_prepare(const Choice& choice, const Context& context, void* const* slots) {
  context.run->preparing = true;
  enter(*choice.prepare, context, slots);
  context.run->preparing = false;
}

// `slots_for` gives the slots that a function is to be called with.
template <class SlotsFor>
void prepare_and_run(const Definition& op, const Choice& choice, const Prepared* kept,
                     Services& services, SlotsFor slots_for) {
  Run run{op, services, Fault::kKernel, choice.device};
  Context context = make_context(run, choice);
  if (choice.prepare && !kept) enter_prepare(choice, context, slots_for(*choice.prepare));
  context.prepared = kept ? kept->data.get() : run.prepared;
  context.prepared_bytes = kept ? kept->bytes : run.prepared_bytes;
  enter(*choice.kernel, context, slots_for(*choice.kernel));
}

// Apart, so that a call without layouts has no room for a Fitting on its stack.
[[gnu::noinline]] void launch_fitted(const Definition& op, const Choice& choice, void* const* slots,
                                     const Prepared* kept, Services& services) {
  Fitting fitting(op, choice.device, services, slots);
  prepare_and_run(op, choice, kept, services,
                  [&](const Function& function) { return fitting.slots_for(function); });
  fitting.write_back();
}

}  // namespace

bool has_work(const Call& call) {
  for (size_t i = 0; i < call.schema.params.size(); ++i) {
    if (call.schema.params[i].mut) return true;
    if (i < call.schema.input_count) continue;
    for (const Tensor* output : call.tensors(i)) {
      if (output->count) return true;
    }
  }
  // An op without outputs exists for its checks.
  return call.schema.input_count == call.schema.params.size();
}

Prepared prepare(const Definition& op, const Choice& choice, void* const* slots) {
  Run run{op, default_services(), Fault::kKernel, choice.device};
  Fitting fitting(op, choice.device, run.services, slots);
  enter_prepare(choice, make_context(run, choice), fitting.slots_for(*choice.prepare));
  if (!run.prepared) return {};
  const Device device{choice.device.kind, choice.device.id};  // the stream may be gone by then
  backend_of(device.kind).synchronize(choice.device);
  const auto release = [device](void* data) {
    device.kind == DeviceKind::kCuda ? backend_of(device.kind).release(device, data)
                                     : default_services().release(data);
  };
  return {{std::exchange(run.prepared, nullptr), release}, run.prepared_bytes};
}

void launch(const Definition& op, const Choice& choice, void* const* slots, const Prepared* kept,
            Services& services) {
  if (op.schema.has_layouts) return launch_fitted(op, choice, slots, kept, services);
  prepare_and_run(op, choice, kept, services, [&](const Function&) { return slots; });
}

void invoke(const Choice& choice, const Call& call, Services& services) {
  const bool runs = choice.kernel && has_work(call);
  if (runs) {
    const Prepared* kept = choice.prepare ? services.kept(call.op, choice, call.slots) : nullptr;
    launch(call.op, choice, call.slots, kept, services);
  }
  for (size_t i = call.schema.input_count; i < call.schema.params.size(); ++i) {
    const Param& param = call.schema.params[i];
    if (!param.bounded || !call.slots[i]) continue;
    Tensor& output = *call.tensors(i)[0];
    if (!runs) output.length = 0;
    if (output.length < 0) {
      call.refuse(Fault::kKernel, "the kernel did not set the length of ", param.name, " with ",
                  param.name, ".shrink(k)");
    }
  }
}

void invoke_shape_function(const Definition& op, void* const* slots) {
  Run run{op, default_services(), Fault::kValue};
  enter(*op.shape, make_context(run, 1), slots);
}

const Function& running_function(const oarlock_context* context) {
  return *context_of(context).run->function;
}

void fail_with(const oarlock_context* context, std::exception_ptr exception) {
  Run& run = *context_of(context).run;
  if (!run.failed.exchange(true)) run.exception = std::move(exception);
}

}  // namespace oarlock::core
