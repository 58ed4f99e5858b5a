#include "core/tuning_key.h"

#include "core/cpu.h"
#include "core/locks.h"
#include "core/tuning_file.h"

namespace oarlock::core {
namespace {

// Axes, strides and window sizes lie below this, and each value of theirs is its own problem.
constexpr int64_t kLargestExactInt = 16;
// Of a string or of a list of ints.
constexpr int64_t kMostItems = 32;

int64_t round_up(int64_t size) {
  return size <= 1 ? size : int64_t{1} << std::min(62, 64 - __builtin_clzll(size - 1));
}

int64_t round_int(int64_t value) {
  if (value >= -kLargestExactInt && value <= kLargestExactInt) return value;
  return value > 0 ? round_up(value) : -round_up(-std::max(value, -INT64_MAX));
}

struct Text {
  std::string text;

  void name(std::string_view name) { text += concat(" ", escape(name), "="); }
  void mark(char c) { text += c; }
  void number(int64_t value) { text += std::to_string(value); }
  void size(int64_t value) { number(round_up(value)); }
  void dtype(DType dtype) { text += dtype == DType::kAny ? "" : info(dtype).name; }
  void word(std::string_view word) { text += escape(word); }
};

template <class Sink, class Put>
void put_each(Sink& sink, Dims numbers, Put put) {
  sink.mark('[');
  for (int64_t i = 0; i < numbers.count; ++i) {
    if (i) sink.mark(',');
    put(numbers[i]);
  }
  sink.mark(']');
}

// Gaps between rows seldom change which kernel is fastest. Gaps within them do, as in a transpose.
bool has_strided_rows(const Tensor& tensor) {
  const int last = tensor.rank - 1;
  return tensor.strides && tensor.count && last >= 0 && tensor.shape[last] > 1 &&
         tensor.strides[last] != 1;
}

// A list counts as its first item and its length.
template <class Sink>
void put_tensors(Sink& sink, const Param& param, Span<Tensor* const> tensors) {
  if (tensors.count) {
    sink.dtype(tensors[0]->type);
    put_each(sink, tensors[0]->dims(), [&](int64_t dim) { sink.size(dim); });
    if (has_strided_rows(*tensors[0])) sink.word("-strided");
  }
  if (!param.is_list) return;
  sink.mark('*');
  sink.size(tensors.count);
}

// The values of floats and of seeds seldom change a kernel's speed, and often change between calls.
bool value_matters(const Param& param) {
  return param.shaped() || (param.kind != Kind::kFloat && param.name != std::string_view("seed"));
}

// The inputs' shapes fix those of the outputs, unless a shape function reads values.
bool is_keyed(const Schema& schema, size_t index) {
  const Param& param = schema.params[index];
  if (index >= schema.input_count) return param.asks_shape() && !param.saved;
  return param.optional || value_matters(param);
}

template <class Sink>
void put_param(Sink& sink, const Call& call, size_t index) {
  const Param& param = call.schema.params[index];
  if (!call.slots[index]) return;
  sink.name(param.name);
  if (param.shaped()) {
    put_tensors(sink, param, call.tensors(index));
  } else if (!value_matters(param)) {
    sink.mark('*');
  } else if (param.kind == Kind::kStr) {
    const Span<const char> text = call.list<char>(index);
    sink.word({text.items, static_cast<size_t>(std::min(text.count, kMostItems))});
  } else if (param.kind == Kind::kDType) {
    sink.dtype(call.dtypes[param.variable]);
  } else if (param.is_list) {
    const Dims items = call.list<int64_t>(index);
    put_each(sink, {items.items, std::min(items.count, kMostItems)},
             [&](int64_t item) { sink.number(round_int(item)); });
  } else {
    sink.number(round_int(call.value<int64_t>(index)));
  }
}

}  // namespace

std::string tuning_device(const Library& library, const Device& device) {
  if (device.kind == DeviceKind::kCuda) {
    return concat(backend_of(device.kind).model(device.id), " ", kCudaTarget);
  }
  const std::string& model = lazy_static([] { return cpu_model(); });
  const std::string name = concat(model, " ", library.all_targets()[0]);
  return name.substr(name.find_first_not_of(' '));
}

std::string source_prefix(const Op& op, bool on_card) {
  const std::string& source =
      on_card ? op.library->device_part().fingerprint : op.library->identity().fingerprint;
  return concat(escape(op.qualified_name()), kFieldSeparator, source.empty() ? "-" : escape(source),
                kFieldSeparator);
}

std::string tuning_prefix(const Op& op, const Device& device) {
  return concat(source_prefix(op, device.kind == DeviceKind::kCuda),
                escape(tuning_device(*op.library, device), true), kFieldSeparator);
}

std::string tuning_key(const Op& op, const Call& call, const Variant& untuned, int threads) {
  Text sink;
  for (size_t i = 0; i < call.schema.params.size(); ++i) {
    if (is_keyed(call.schema, i)) put_param(sink, call, i);
  }
  if (untuned.condition) sink.text += concat(" if:", escape(untuned.name));
  return concat(tuning_prefix(op, call.device), "cap=", threads_on(call.device, threads),
                kFieldSeparator, sink.text.empty() ? "-" : sink.text.substr(1));
}

KeyedParams::KeyedParams(const Schema& schema) {
  for (size_t i = 0; i < schema.params.size(); ++i) {
    const Param& param = schema.params[i];
    const bool is_plain = param.shaped() && !param.is_list && param.strided != Strided::kAll;
    if (is_keyed(schema, i)) (is_plain ? tensors : others).push_back(i);
  }
}

[[gnu::flatten]] uint64_t hash_others(uint64_t state, const KeyedParams& keyed, const Call& call) {
  KeyHash hash{state};
  for (const int index : keyed.others) put_param(hash, call, index);
  hash.number(0);  // carries the last sizes to the top bits, which are the ones that are used
  return hash.state;
}

}  // namespace oarlock::core
