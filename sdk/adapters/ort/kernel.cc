// Runs one node of a session.
#include <atomic>
#include <cstring>
#include <map>

#include "core/invoke.h"
#include "core/locks.h"
#include "node.h"

namespace oarlock::ort {
namespace {

using core::Tensor;

// Chunks run on the session's threads: a pool of our own would fight those for the cores.
class SessionServices final : public core::Services {
 public:
  explicit SessionServices(const OrtKernelContext* context) : context_(context) {}

  void parallel_for(int64_t n, int64_t grain, int threads, core::RangeTask task,
                    void* state) override {
    const int64_t size = std::max(grain, (n - 1) / (threads * kChunksPerThread) + 1);
    if (threads == 1 || size >= n) return task(state, 0, n);
    struct Loop {
      int64_t n, size, chunks;
      core::RangeTask task;
      void* state;
      std::atomic<int64_t> next{0};
    } loop{n, size, (n - 1) / size + 1, task, state};
    const auto work = [](void* shared, size_t) {
      Loop& self = *static_cast<Loop*>(shared);
      for (int64_t chunk; (chunk = self.next.fetch_add(1)) < self.chunks;) {
        const int64_t begin = chunk * self.size;
        self.task(self.state, begin, begin + std::min(self.size, self.n - begin));
      }
    };
    const size_t workers = std::min<int64_t>(threads, loop.chunks);
    if (!succeeded(KernelContext_ParallelFor(context_, work, workers, 0, &loop))) work(&loop, 0);
  }
  void* allocate(size_t bytes) override { return core::default_services().allocate(bytes); }
  void release(void* data) override { core::default_services().release(data); }

 private:
  static constexpr int64_t kChunksPerThread = 4;
  const OrtKernelContext* context_;
};

struct Kernel {
  const Signature& signature;
  Attributes attributes;
  uint64_t varying = 0;         // a bit for each parameter that may differ from run to run
  core::WorkMutex preparing{};  // whoever reads or adds to `prepared` holds it
  core::Mutex adding{};
  // By prepare function and knob values, which the inputs' shapes may choose.
  std::map<std::pair<const void*, const void*>, core::Prepared> prepared{};

  // Whether the choice prepares from constants alone. Bounded outputs need invoke()'s checks.
  bool can_keep(const core::Choice& choice, const Call& call) const {
    if (!choice.prepare || !core::has_work(call)) return false;
    const std::vector<int>& taken = choice.prepare->passed;
    const std::vector<Param>& params = call.schema.params;
    return std::none_of(taken.begin(), taken.end(), [&](int i) { return varying >> i & 1; }) &&
           std::none_of(params.begin(), params.end(), [](const Param& p) { return p.bounded; });
  }

  const core::Prepared& kept(const core::Choice& choice, const Call& call) {
    const std::lock_guard lock(preparing);
    const decltype(prepared)::key_type key(choice.prepare, choice.knobs);
    if (const auto found = prepared.find(key); found != prepared.end()) return found->second;
    core::Prepared fresh = core::prepare(call.op, choice, call.slots);
    const std::lock_guard whole(adding);
    return prepared.emplace(key, std::move(fresh)).first->second;
  }
};

void* data_of(const OrtValue* value) {
  alignas(OARLOCK_SCRATCH_ALIGNMENT) static char nothing;  // for an empty tensor, which has none
  void* data = get<void*>(GetTensorMutableData, const_cast<OrtValue*>(value));
  return data ? data : &nothing;
}

Tensor* read_input(Call& call, int param, const OrtKernelContext* context, size_t index) {
  const OrtValue* value = get<const OrtValue*>(KernelContext_GetInput, context, index);
  if (!value) return nullptr;
  const OwnedTensorInfo info(get<TensorInfo*>(GetTensorTypeAndShape, value));
  const core::Span<int64_t> dims = dims_of(call, info.get());
  const DType dtype = input_dtype(call, param, info.get());
  Tensor* tensor = call.make_tensor(param, dtype, {dims.items, dims.count});
  if (dtype != DType::kAny) tensor->data = data_of(value);
  return tensor;
}

// The session's memory for an output of this dtype and shape, or null if the node has none there.
void* claim_output(const Call& call, int param, const Tensor& tensor, OrtKernelContext* context,
                   size_t index) {
  const OrtValue* value = get<OrtValue*>(KernelContext_GetOutput, context, index, tensor.shape,
                                         static_cast<size_t>(tensor.rank));
  if (!value) return nullptr;
  const OwnedTensorInfo info(get<TensorInfo*>(GetTensorTypeAndShape, value));
  if (get<int>(GetTensorElementType, info.get()) != element_type(tensor.type)) {
    call.refuse(Fault::kType, call.schema.params[param].name, " has dtype ",
                core::info(tensor.type).numpy_name, ", but the model gives it another");
  }
  return data_of(value);
}

// Memory for the outputs that the session doesn't want, or can't give beforehand.
class Spare {
 public:
  ~Spare() {
    for (void* block : blocks_) core::default_services().release(block);
  }
  void* allocate(size_t bytes) {
    blocks_.reserve(blocks_.size() + 1);
    void* block = core::default_services().allocate(bytes);
    if (!block) throw std::bad_alloc();
    return blocks_.emplace_back(block);
  }

 private:
  std::vector<void*> blocks_;
};

void place_output(Call& call, int param, size_t first, size_t count, OrtKernelContext* context,
                  Spare& spare) {
  const Param& declared = call.schema.params[param];
  const core::Span<Tensor* const> tensors = call.tensors(param);
  if (declared.is_list && tensors.size() != count) {
    call.refuse(Fault::kValue, declared.name, " has ", tensors.size(),
                " tensors, but the node has ", count, " outputs for it");
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    Tensor& tensor = *tensors[i];
    if (count && !declared.bounded) {
      tensor.data = claim_output(call, param, tensor, context, first + i);
    }
    if (tensor.data) continue;
    const bool unwanted = !declared.is_list && !(count && declared.bounded);
    if (unwanted && (declared.saved || declared.optional)) {
      call.slots[param] = nullptr;
    } else {
      tensor.data = spare.allocate(tensor.bytes());
    }
  }
}

// A view is copied from its input, and a bounded output once its length is known.
void finish_output(Call& call, int param, size_t index, OrtKernelContext* context) {
  const Param& declared = call.schema.params[param];
  if (!call.slots[param] || (declared.view < 0 && !declared.bounded)) return;
  const Tensor& tensor = call.value<Tensor>(param);
  if (declared.view >= 0) {
    std::memcpy(tensor.data, call.value<Tensor>(declared.view).data, tensor.bytes());
    return;
  }
  int64_t* dims = call.arena.copy(tensor.shape, tensor.rank);
  dims[0] = tensor.length;
  const Tensor& shrunk = *call.make_tensor(param, tensor.type, {dims, tensor.rank});
  if (void* data = claim_output(call, param, shrunk, context, index)) {
    std::memcpy(data, tensor.data, shrunk.bytes());
  }
}

}  // namespace

void* create_kernel(const Signature& signature, const OrtKernelInfo* node) {
  std::unique_ptr<Kernel> kernel(
      new Kernel{signature, read_attributes(signature.op.definition(), node)});
  const size_t total = get<size_t>(KernelInfo_GetInputCount, node);
  signature.spread(signature.inputs, total, [&](int param, size_t first, size_t count) {
    for (size_t index = first; index < first + count; ++index) {
      int constant = 0;
      get<const OrtValue*>(KernelInfoGetConstantInput_tensor, node, index, &constant);
      if (!constant) kernel->varying |= uint64_t{1} << param;
    }
  });
  return kernel.release();
}

void run_kernel(void* state, OrtKernelContext* context) {
  Kernel& kernel = *static_cast<Kernel*>(state);
  const Signature& signature = kernel.signature;
  Call call(signature.op.definition());
  set_attributes(call, kernel.attributes);
  set_inputs(call, signature, get<size_t>(KernelContext_GetInputCount, context),
             [&](int param, size_t index) { return read_input(call, param, context, index); });
  call.infer();
  const core::Choice choice = core::choose(signature.op, call, {}, core::num_threads());

  const std::vector<int>& outputs = signature.outputs;
  for (size_t param = call.schema.input_count; param < call.schema.params.size(); ++param) {
    if (!std::count(outputs.begin(), outputs.end(), param)) call.slots[param] = nullptr;
  }
  Spare spare;
  const size_t total = get<size_t>(KernelContext_GetOutputCount, context);
  signature.spread(outputs, total, [&](int param, size_t first, size_t count) {
    place_output(call, param, first, count, context, spare);
  });
  SessionServices services(context);
  if (kernel.can_keep(choice, call)) {
    core::launch(call.op, choice, call.slots, &kernel.kept(choice, call), services);
  } else {
    core::invoke(choice, call, services);
  }
  signature.spread(outputs, total, [&](int param, size_t first, size_t) {
    finish_output(call, param, first, context);
  });
}

void destroy_kernel(void* kernel) { delete static_cast<Kernel*>(kernel); }

}  // namespace oarlock::ort
