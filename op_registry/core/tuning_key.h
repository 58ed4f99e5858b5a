// What makes two calls alike to the tuner. One walk gives the key's text and its hash.
#pragma once

#include <string>

#include "core/call.h"
#include "core/library.h"

namespace oarlock::core {

// The CPU's model, and the best target that the library may use on it.
std::string tuning_device(const Library& library);

// The fields that all of an op's keys start with: op, source and device.
std::string tuning_prefix(const Op& op);

// `untuned` is the variant that the call runs without a record. It is part of the key, so that a
// record never displaces a conditional variant that it was not timed against.
std::string tuning_key(const Op& op, const Call& call, const Variant& untuned, int threads);

// Among one op's calls, equal where their keys are.
uint64_t tuning_hash(const Call& call, const Variant& untuned, int threads);

}  // namespace oarlock::core
