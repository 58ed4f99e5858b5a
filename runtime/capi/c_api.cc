#include <oarlock/c_api.h>

#include <algorithm>
#include <cstring>

#include "core/cpu.h"
#include "core/locks.h"
#include "core/tuning_file.h"
#include "runtime/capi/libraries.h"
#include "runtime/capi/linked.h"
#include "runtime/capi/model.h"
#include "runtime/capi/model_file.h"
#include "runtime/capi/status.h"

struct oarlock_predictor {
  mutable oarlock::core::Mutex mutex;
  std::shared_ptr<const oarlock::capi::Model> model;
  // Each distinct one that the handle has had, since callers keep pointers into them.
  std::vector<std::shared_ptr<const oarlock::capi::Signature>> signatures;
  const oarlock::capi::Signature* signature = nullptr;
};

struct oarlock_result {
  std::shared_ptr<const oarlock::capi::Signature> signature;
  std::vector<oarlock::runtime::Result> owned;
  std::vector<oarlock_array> outputs;
};

namespace oarlock::capi {
namespace {

using runtime::Clock;

template <class T>
T& required(T* pointer, const char* name) {
  if (!pointer) bad_argument(name, " is null");
  return *pointer;
}

template <class Items>
const auto& item_at(const Items& items, size_t index) {
  if (index >= items.size()) bad_argument("the index is ", index, ", but there are ", items.size());
  return items[index];
}

// The least that a header has given the struct.
template <class Struct>
constexpr size_t kFirstSize = sizeof(Struct);
template <>
constexpr size_t kFirstSize<oarlock_options> = offsetof(oarlock_options, mmap);

// One of an array of the caller's structs, which another header may have given another size.
template <class Struct>
Struct& struct_at(Struct* first, size_t index, const char* name) {
  const size_t size = required(first, name).struct_size;
  const char* bytes = reinterpret_cast<const char*>(first) + index * size;
  Struct& item = *reinterpret_cast<Struct*>(const_cast<char*>(bytes));
  if (size < kFirstSize<std::remove_const_t<Struct>> || size % alignof(Struct) || size > 4096 ||
      item.struct_size != size) {
    bad_argument(name, ": struct_size is not the size of the struct, which is ", sizeof(Struct));
  }
  if (size > sizeof(Struct) &&
      std::any_of(bytes + sizeof(Struct), bytes + size, [](char byte) { return byte != 0; })) {
    bad_argument(name,
                 " sets a field that this library does not know: export with a later Oarlock");
  }
  return item;
}

template <class Options>
Options options_or_default(const Options* options) {
  Options chosen{};
  if (!options) return chosen;
  const size_t size = struct_at(options, 0, "options").struct_size;
  std::memcpy(&chosen, options, std::min(size, sizeof chosen));
  return chosen;
}

std::shared_ptr<const Model> model_of(const oarlock_predictor* predictor) {
  const std::lock_guard lock(required(predictor, "predictor").mutex);
  return predictor->model;
}

const Signature& signature_of(const oarlock_predictor* predictor) {
  const std::lock_guard lock(required(predictor, "predictor").mutex);
  return *predictor->signature;
}

std::string describe(const std::deque<Spec>& specs) {
  return specs.empty() ? "none" : core::join(specs, [](const Spec& spec) { return spec.text(); });
}

// Gives the model that it had, which should be destroyed after the lock is released.
std::shared_ptr<const Model> set_model(oarlock_predictor& predictor,
                                       std::shared_ptr<const Model> model) {
  const Signature& fresh = *model->signature;
  auto& known = predictor.signatures;
  auto same = std::find_if(known.begin(), known.end(), [&](const auto& old) {
    return describe(old->inputs) == describe(fresh.inputs) &&
           describe(old->outputs) == describe(fresh.outputs);
  });
  if (same == known.end()) same = known.insert(same, model->signature);
  predictor.signature = same->get();
  return std::exchange(predictor.model, std::move(model));
}

oarlock_predictor* make_predictor(const Bytes& bytes, const char* label, int threads) {
  if (threads < 0) bad_argument("threads is ", threads, ", expected 0 or more");
  auto predictor = std::make_unique<oarlock_predictor>();
  set_model(*predictor, open_model(bytes, label, threads));
  return predictor.release();
}

bool covers(const Spec& next, const Spec& old) {
  if (next.own_name != old.own_name || (next.type && next.type != old.type)) return false;
  const auto takes = [](int64_t dim, int64_t was) { return dim < 0 || dim == was; };
  return next.rank < 0 || (next.rank == old.rank &&
                           std::equal(next.shape, next.shape + next.rank, old.shape, takes));
}

void require_replaceable(const Signature& old, const Signature& next) {
  const auto require = [](const auto& before, const auto& after, const char* side, auto serves) {
    if (std::equal(after.begin(), after.end(), before.begin(), before.end(), serves)) return;
    refuse(OARLOCK_ERROR_MODEL, "the new model cannot take over: its ", side, " are ",
           describe(after), ", in place of ", describe(before));
  };
  require(old.inputs, next.inputs, "inputs", covers);
  require(old.outputs, next.outputs, "outputs",
          [](const Spec& a, const Spec& b) { return a.own_name == b.own_name; });
}

// `copies` gets the data of one that is not aligned to its elements.
runtime::Array to_feed(const oarlock_array& input, const char* name, std::vector<Bytes>& copies) {
  const core::DType dtype = dtype_of(input.type);
  if (dtype == core::DType::kAny) bad_argument("the input ", name, " has no type: ", input.type);
  if (input.rank < 0 || input.rank > OARLOCK_MAX_RANK) {
    bad_argument("the input ", name, " has rank ", input.rank, ", expected 0 to ",
                 OARLOCK_MAX_RANK);
  }
  if (input.rank && !input.shape) bad_argument("the input ", name, " has a null shape");
  const core::Dims shape{input.shape, input.rank};
  const int64_t bytes = bytes_of(dtype, shape);
  if (bytes < 0) bad_argument("the input ", name, " has the invalid shape ", format_shape(shape));
  const size_t given = input.data ? input.bytes : 0;
  if (static_cast<uint64_t>(bytes) > given) {
    bad_argument("the input ", name, " has ", given, " bytes of data, but ",
                 oarlock_type_name(input.type), " of shape ", format_shape(shape), " takes ",
                 bytes);
  }
  void* data = const_cast<void*>(input.data);
  // The low bits suffice, since an element's size is a power of two.
  if (!data || reinterpret_cast<uintptr_t>(data) & (core::itemsize(dtype) - 1)) {
    copies.push_back(copy_bytes({static_cast<char*>(data), static_cast<size_t>(bytes)}));
    data = copies.back().owner.get();
  }
  return {dtype, {shape.begin(), shape.end()}, data};
}

std::vector<runtime::Array> to_feeds(const std::deque<Spec>& specs, const oarlock_array* inputs,
                                     size_t count, std::vector<Bytes>& copies) {
  if (count != specs.size()) bad_argument("got ", count, " inputs, expected ", describe(specs));
  std::vector<runtime::Array> feeds(count);
  for (size_t i = 0; i < count; ++i) {
    const oarlock_array& input = struct_at(inputs, i, "inputs");
    const auto is_named = [&](const Spec& spec) { return spec.own_name == input.name; };
    size_t place = i;
    if (input.name && !is_named(specs[i])) {
      place = std::find_if(specs.begin(), specs.end(), is_named) - specs.begin();
    }
    if (place == count) {
      bad_argument("there is no input ", input.name, "; expected ", describe(specs));
    }
    if (feeds[place].data) bad_argument("the input ", specs[place].name, " is given twice");
    feeds[place] = to_feed(input, specs[place].name, copies);
  }
  return feeds;
}

void report_profile(const runtime::Graph& graph, const std::vector<runtime::Event>& events,
                    Clock::time_point start, const oarlock_run_options& options) {
  using Seconds = std::chrono::duration<double>;
  for (const runtime::Event& event : events) {
    const runtime::Node& node = graph.nodes[event.node];
    const std::string op = node.op.qualified_name(), variant = event.variant->label();
    const oarlock_event reported{sizeof(oarlock_event),
                                 event.node,
                                 node.name.c_str(),
                                 op.c_str(),
                                 variant.c_str(),
                                 Seconds(event.start - start).count(),
                                 Seconds(event.end - event.start).count()};
    options.profile(options.profile_state, &reported);
  }
}

oarlock_result run_model(const Model& model, const oarlock_array* inputs, size_t count,
                         const oarlock_run_options& options) {
  if (!(options.timeout_seconds >= 0)) bad_argument("timeout_seconds is negative or NaN");
  const bool is_timed = options.timeout_seconds || options.profile;
  const Clock::time_point start = is_timed ? Clock::now() : Clock::time_point();
  std::vector<runtime::Event> events;
  runtime::RunOptions settings;
  if (options.profile) settings.events = &events;
  if (options.timeout_seconds) {
    settings.deadline = runtime::deadline_after(start, options.timeout_seconds);
  }
  std::vector<Bytes> copies;
  const auto feeds = to_feeds(model.signature->inputs, inputs, count, copies);
  oarlock_result result{model.signature, model.executor->run(feeds, settings), {}};
  for (size_t i = 0; i < result.owned.size(); ++i) {
    const runtime::Array& array = result.owned[i].array;
    result.outputs.push_back({sizeof(oarlock_array), type_of(array.dtype),
                              static_cast<int32_t>(array.shape.size()),
                              model.signature->outputs[i].name, array.shape.data(), array.data,
                              static_cast<size_t>(bytes_of(array.dtype, dims_of(array.shape)))});
  }
  report_profile(model.executor->graph(), events, start, options);
  return result;
}

void deliver(const std::vector<oarlock_array>& outputs, oarlock_buffer* buffers) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    oarlock_buffer& buffer = struct_at(buffers, i, "outputs");
    buffer.bytes = outputs[i].bytes;
    buffer.type = outputs[i].type;
    buffer.rank = outputs[i].rank;
    std::copy_n(outputs[i].shape, outputs[i].rank, buffer.shape);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const oarlock_buffer& buffer = struct_at(buffers, i, "outputs");
    if (buffer.bytes <= buffer.capacity) continue;
    refuse(OARLOCK_ERROR_CAPACITY, "the output ", outputs[i].name, " takes ", buffer.bytes,
           " bytes, but its buffer has ", buffer.capacity);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    void* data = struct_at(buffers, i, "outputs").data;
    if (outputs[i].bytes) std::memcpy(data, outputs[i].data, outputs[i].bytes);
  }
}

}  // namespace
}  // namespace oarlock::capi

using namespace oarlock;
using namespace oarlock::capi;

const char* oarlock_version() { return kVersion; }

const char* oarlock_type_name(oarlock_type type) {
  const core::DType dtype = dtype_of(type);
  if (dtype != core::DType::kAny) return core::info(dtype).numpy_name.data();
  return type == OARLOCK_ANY_TYPE ? "any" : "unknown";
}

oarlock_status oarlock_cpu_target(const char** target) {
  return guarded([&] {
    const auto& names = core::lazy_static([] { return core::all_targets(); });
    const std::string best = core::cpu_targets()[0];
    required(target, "target") = std::find(names.begin(), names.end(), best)->c_str();
  });
}

oarlock_status oarlock_set_num_threads(int32_t threads) {
  return guarded([&] { core::set_num_threads(threads); });
}

oarlock_status oarlock_get_num_threads(int32_t* threads) {
  return guarded([&] { required(threads, "threads") = core::num_threads(); });
}

oarlock_status oarlock_load_ops(const char* path, const char* name) {
  return guarded([&] {
    load_library(&required(path, "path"), name ? std::optional<std::string>(name) : std::nullopt);
  });
}

oarlock_status oarlock_load_tuning(const char* path) {
  return guarded([&] {
    if (!path) return core::choose_tuning_file("");
    read_file(path);  // To the core, a missing file is an empty one.
    const std::string problem = core::read_tuning(path).problem;
    if (!problem.empty()) refuse(OARLOCK_ERROR_FILE, "the tuning file ", path, " ", problem);
    // The file is read again when a model is opened, maybe from another working directory.
    const std::unique_ptr<char, runtime::Free> absolute(realpath(path, nullptr));
    if (!absolute) refuse_file(path);
    core::choose_tuning_file(absolute.get());
  });
}

oarlock_status oarlock_predictor_open(const char* path, const oarlock_options* options,
                                      oarlock_predictor** predictor) {
  return guarded([&] {
    required(predictor, "predictor") = nullptr;
    const oarlock_options chosen = options_or_default(options);
    const Bytes source = (chosen.mmap ? map_file : read_file)(&required(path, "path"));
    *predictor = make_predictor(source, path, chosen.threads);
  });
}

oarlock_status oarlock_predictor_open_memory(const void* data, size_t bytes,
                                             const oarlock_options* options,
                                             oarlock_predictor** predictor) {
  return guarded([&] {
    required(predictor, "predictor") = nullptr;
    const oarlock_options chosen = options_or_default(options);
    const std::string_view view(&required(static_cast<const char*>(data), "data"), bytes);
    const Bytes source = chosen.borrow_memory ? Bytes{view, nullptr, false} : copy_bytes(view);
    *predictor = make_predictor(source, "the model", chosen.threads);
  });
}

void oarlock_predictor_free(oarlock_predictor* predictor) { delete predictor; }

oarlock_status oarlock_predictor_input_count(const oarlock_predictor* predictor, size_t* count) {
  return guarded([&] { required(count, "count") = signature_of(predictor).inputs.size(); });
}

oarlock_status oarlock_predictor_output_count(const oarlock_predictor* predictor, size_t* count) {
  return guarded([&] { required(count, "count") = signature_of(predictor).outputs.size(); });
}

oarlock_status oarlock_predictor_input(const oarlock_predictor* predictor, size_t index,
                                       const oarlock_spec** spec) {
  return guarded([&] { required(spec, "spec") = &item_at(signature_of(predictor).inputs, index); });
}

oarlock_status oarlock_predictor_output(const oarlock_predictor* predictor, size_t index,
                                        const oarlock_spec** spec) {
  return guarded(
      [&] { required(spec, "spec") = &item_at(signature_of(predictor).outputs, index); });
}

oarlock_status oarlock_predictor_run(const oarlock_predictor* predictor,
                                     const oarlock_array* inputs, size_t input_count,
                                     const oarlock_run_options* options, oarlock_result** result) {
  return guarded([&] {
    required(result, "result") = nullptr;
    *result = new oarlock_result(
        run_model(*model_of(predictor), inputs, input_count, options_or_default(options)));
  });
}

oarlock_status oarlock_predictor_run_into(const oarlock_predictor* predictor,
                                          const oarlock_array* inputs, size_t input_count,
                                          const oarlock_run_options* options,
                                          oarlock_buffer* outputs, size_t output_count) {
  return guarded([&] {
    const std::shared_ptr<const Model> model = model_of(predictor);
    const std::deque<Spec>& specs = model->signature->outputs;
    if (output_count != specs.size()) {
      bad_argument("got ", output_count, " output buffers, expected ", describe(specs));
    }
    for (size_t i = 0; i < output_count; ++i) {
      const oarlock_buffer& buffer = struct_at(outputs, i, "outputs");
      if (buffer.capacity && !buffer.data)
        bad_argument("the buffer of ", specs[i].name, " is null");
    }
    deliver(run_model(*model, inputs, input_count, options_or_default(options)).outputs, outputs);
  });
}

oarlock_status oarlock_predictor_swap(oarlock_predictor* predictor, const oarlock_predictor* next) {
  return guarded([&] {
    std::shared_ptr<const Model> model = model_of(&required(next, "next"));
    const std::lock_guard lock(required(predictor, "predictor").mutex);
    require_replaceable(*predictor->signature, *model->signature);
    model = set_model(*predictor, model);
  });
}

oarlock_status oarlock_result_count(const oarlock_result* result, size_t* count) {
  return guarded([&] { required(count, "count") = required(result, "result").outputs.size(); });
}

oarlock_status oarlock_result_output(const oarlock_result* result, size_t index,
                                     const oarlock_array** output) {
  return guarded(
      [&] { required(output, "output") = &item_at(required(result, "result").outputs, index); });
}

void oarlock_result_free(oarlock_result* result) { delete result; }
