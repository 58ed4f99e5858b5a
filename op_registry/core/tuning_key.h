// What makes two calls alike to the tuner: a key, as text and as a hash.
#pragma once

#include <string>
#include <vector>

#include "core/call.h"
#include "core/library.h"

namespace oarlock::core {

// The CPU's model, and the best target that the library may use on it; or the card's model.
std::string tuning_device(const Library& library, const Device& device);

// The fields that all of an op's keys start with: op and source, and then the device.
std::string source_prefix(const Op& op, bool on_card);
std::string tuning_prefix(const Op& op, const Device& device);

// `untuned` is the variant that the call runs without a record. It is part of the key, so that a
// record never displaces a conditional variant that it was not timed against.
std::string tuning_key(const Op& op, const Call& call, const Variant& untuned, int threads);

// The parameters that an op's keys hold, sorted once so that a call's hash has little to decide.
struct KeyedParams {
  explicit KeyedParams(const Schema& schema);

  std::vector<int> tensors;
  std::vector<int> others;  // lists, attributes, and tensors whose rows may be strided
};

struct KeyHash {
  uint64_t state;

  // FxHash's step, with its 64-bit multiplier.
  void number(int64_t value) { state = ((state << 5 | state >> 59) ^ value) * 0x517cc1b727220a95; }
  // What fits in seven bits is shifted in: each multiplication adds to the call's time.
  void small(uint64_t value) { state = (state << 7 | state >> 57) + value; }
  void size(int64_t value) { small(63 ^ __builtin_clzll(2 * uint64_t(value) - 1)); }
  void dtype(DType dtype) { small(static_cast<int>(dtype) + 1); }
  void name(std::string_view name) { number(reinterpret_cast<intptr_t>(name.data())); }
  void mark(char) {}
  void word(std::string_view word) {
    for (const char c : word) number(c);
  }
};

uint64_t hash_others(uint64_t state, const KeyedParams& keyed, const Call& call);

// Among one op's calls, equal where their keys are.
inline uint64_t tuning_hash(const KeyedParams& keyed, const Call& call, const Variant& untuned,
                            int threads) {
  KeyHash hash{reinterpret_cast<uintptr_t>(&untuned)};
  hash.number(int64_t{threads} << 52);  // above the bits of an address
  if (!keyed.others.empty()) hash.state = hash_others(hash.state, keyed, call);
  for (const int index : keyed.tensors) {
    const Tensor* tensor = static_cast<const Tensor*>(call.slots[index]);
    if (!tensor) continue;
    hash.dtype(tensor->type);
    for (const int64_t dim : tensor->dims()) hash.size(dim);
    hash.number(index);
  }
  return hash.state;
}

}  // namespace oarlock::core
