#include "core/tuning_key.h"

#include "core/cpu.h"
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
  void dtype(DType dtype) { text += dtype == DType::kAny ? "" : info(dtype).name; }
  void word(std::string_view word) { text += escape(word); }
};

struct Hash {
  uint64_t state = 0;

  // FxHash's step, with its 64-bit multiplier.
  void number(int64_t value) { state = ((state << 5 | state >> 59) ^ value) * 0x517cc1b727220a95; }
  void name(std::string_view name) { number(reinterpret_cast<intptr_t>(name.data())); }
  void mark(char) {}
  void dtype(DType dtype) { number(static_cast<int>(dtype)); }
  void word(std::string_view word) {
    for (const char c : word) number(c);
  }
};

template <class Sink, class Round>
void put_numbers(Sink& sink, Dims numbers, Round round) {
  sink.mark('[');
  for (int64_t i = 0; i < numbers.count; ++i) {
    if (i) sink.mark(',');
    sink.number(round(numbers[i]));
  }
  sink.mark(']');
}

// A list counts as its first item and its length.
template <class Sink>
void put_tensors(Sink& sink, const Param& param, Span<Tensor* const> tensors) {
  sink.name(param.name);
  if (tensors.count) {
    sink.dtype(tensors[0]->type);
    put_numbers(sink, tensors[0]->dims(), [](int64_t dim) { return round_up(dim); });
  }
  if (!param.is_list) return;
  sink.mark('*');
  sink.number(round_up(tensors.count));
}

// The values of floats and of seeds seldom change a kernel's speed, and often change between calls.
template <class Sink>
void put_attribute(Sink& sink, const Call& call, size_t index) {
  const Param& param = call.schema.params[index];
  if (param.kind == Kind::kFloat || param.name == std::string_view("seed")) {
    if (!param.optional) return;
    sink.name(param.name);
    return sink.mark('*');
  }
  sink.name(param.name);
  if (param.kind == Kind::kStr) {
    const Span<const char> text = call.list<char>(index);
    sink.word({text.items, static_cast<size_t>(std::min(text.count, kMostItems))});
  } else if (param.kind == Kind::kDType) {
    sink.dtype(call.dtypes[param.variable]);
  } else if (param.is_list) {
    const Dims items = call.list<int64_t>(index);
    put_numbers(sink, {items.items, std::min(items.count, kMostItems)}, round_int);
  } else {
    sink.number(round_int(call.value<int64_t>(index)));
  }
}

template <class Sink>
void put_call(Sink& sink, const Call& call) {
  const std::vector<Param>& params = call.schema.params;
  // The inputs' shapes fix those of the outputs, unless a shape function reads values.
  const size_t count = call.op.shape ? params.size() : call.schema.input_count;
  for (size_t i = 0; i < count; ++i) {
    const Param& param = params[i];
    if (!call.slots[i]) continue;
    if (i >= call.schema.input_count && (!param.asks_shape() || param.saved)) continue;
    param.shaped() ? put_tensors(sink, param, call.tensors(i)) : put_attribute(sink, call, i);
  }
}

}  // namespace

std::string tuning_device(const Library& library) {
  static const std::string* const model = new std::string(cpu_model());
  const std::string device = concat(*model, " ", library.targets()[0]);
  return device.substr(device.find_first_not_of(' '));
}

std::string tuning_prefix(const Op& op) {
  const std::string& source = op.library->identity().fingerprint;
  return concat(escape(op.qualified_name()), kFieldSeparator, source.empty() ? "-" : escape(source),
                kFieldSeparator, escape(tuning_device(*op.library), true), kFieldSeparator);
}

std::string tuning_key(const Op& op, const Call& call, const Variant& untuned, int threads) {
  Text sink;
  put_call(sink, call);
  if (untuned.condition) sink.text += concat(" if:", escape(untuned.name));
  return concat(tuning_prefix(op), "cap=", threads, kFieldSeparator,
                sink.text.empty() ? "-" : sink.text.substr(1));
}

uint64_t tuning_hash(const Call& call, const Variant& untuned, int threads) {
  Hash sink;
  sink.number(threads);
  sink.name(untuned.name);
  put_call(sink, call);
  sink.number(sink.state >> 32);
  return sink.state;
}

}  // namespace oarlock::core
