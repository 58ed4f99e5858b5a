#include "core/dispatch.h"

#include <algorithm>

#include "core/evaluate.h"
#include "core/tuning.h"
#include "core/tuning_key.h"

namespace oarlock::core {
namespace {

bool serves_dtypes(const Variant& variant, const Call& call) {
  return variant.kernels.empty() || find_function(variant.kernels, call.dtypes);
}

std::string describe_dtypes(const Schema& schema, const DType* dtypes) {
  std::vector<std::string> parts;
  for (size_t i = 0; i < schema.variables.size(); ++i) {
    if (dtypes[i] == DType::kAny) continue;
    parts.push_back(concat(schema.variables[i], " = ", info(dtypes[i]).numpy_name));
  }
  return concat("(", join(parts), ")");
}

[[noreturn]] void refuse_dtypes(const Variant& variant, const Call& call) {
  const auto describe = [&](const Function& kernel) {
    return describe_dtypes(call.schema, kernel.dtypes.data());
  };
  call.refuse(Fault::kType, "the variant ", variant.name, " has no kernel for ",
              describe_dtypes(call.schema, call.dtypes), ", expected ",
              join(variant.kernels, describe, " or "));
}

bool holds(const Variant& variant, const Call& call) {
  return !variant.condition || evaluate(*variant.condition, call) == 1;
}

// Outputs get their shapes before there is a choice, so from the default build's shape function.
// The kernel of a combination that wants others would overrun them.
[[gnu::noinline]] bool has_same_shapes(const Definition& combined, const Call& call) {
  Call own(combined);
  std::copy_n(call.slots, call.schema.input_count, own.slots);
  own.infer();
  for (size_t i = call.schema.input_count; i < call.schema.params.size(); ++i) {
    const Span<Tensor* const> given = call.tensors(i), wanted = own.tensors(i);
    const auto alike = [](const Tensor* a, const Tensor* b) { return same(a->dims(), b->dims()); };
    if (call.slots[i] &&
        !std::equal(given.begin(), given.end(), wanted.begin(), wanted.end(), alike)) {
      return false;
    }
  }
  return true;
}

[[gnu::noinline]] bool takes_shapes(const Definition& combined, const Call& call) {
  try {
    return has_same_shapes(combined, call);
  } catch (const Error&) {
    return false;
  }
}

// The key has the dtypes, but a hash found it, and a kernel for other dtypes would overrun memory.
bool takes(const Tuned& tuned, const Call& call) {
  return tuned.variant && (!tuned.kernel || tuned.kernel->accepts(call.dtypes)) &&
         holds(*tuned.variant, call) && (!tuned.reshaper || takes_shapes(*tuned.reshaper, call));
}

// The index of a knob that has this value among its declared ones.
int require_knob(const Definition& op, const Variant& variant, const std::string& name,
                 int64_t value) {
  const int index = variant.find_knob(name);
  if (index < 0) {
    fail(Fault::kValue, op.name, ": the variant ", variant.name, " has no knob ", name,
         variant.knob_names.empty() ? "" : "; its knobs are ", join(variant.knob_names));
  }
  const std::vector<int64_t>& values = variant.knob_values[index];
  if (!std::count(values.begin(), values.end(), value)) {
    fail(Fault::kValue, op.name, ": the knob ", name, " is ", value, ", expected one of ",
         join(values));
  }
  return index;
}

// The op on this machine's card, or null if there is no card or no such form.
const Definition* on_card(const Op& op) {
  if (op.library->find_target(kCudaTarget) < 0) return nullptr;
  try {
    backend_of(DeviceKind::kCuda);
  } catch (const Error&) {
    return nullptr;
  }
  return on_device(op, DeviceKind::kCuda);
}

// Without a target in the label, the simulator is never considered.
void pin_variant(Pin& pin, const Op& op, std::string_view label) {
  const Library& library = *op.library;
  const size_t at = label.find('@');
  const std::string_view name = label.substr(0, at);
  std::vector<std::string> known;
  const auto found_in = [&](const Definition* form) {
    if (!form) return false;
    pin.target = form;
    if (name.empty()) return true;
    for (const Variant& variant : form->variants) {
      pin.variant = &variant;
      if (variant.name == name) return true;
      known.push_back(variant.label());
    }
    return false;
  };
  if (at == label.npos) {
    for (size_t target = 0; target < library.targets().size(); ++target) {
      if (found_in(library.on_target(op.index, target))) return;
    }
    if (found_in(on_card(op))) return;
  } else if (const int target = library.find_target(label.substr(at + 1)); target < 0) {
    fail(Fault::kValue, op.definition().name, ": ", label, " cannot run here; the targets are ",
         join(library.all_targets()));
  } else if (found_in(library.on_target(op.index, target))) {
    return;
  }
  const bool simulates = at == label.npos && library.find_target(kCudaSimTarget) >= 0;
  fail(Fault::kValue, op.definition().name, ": there is no variant ", label,
       known.empty() ? "" : "; the variants are ", join(known),
       simulates ? concat(". The simulator's are named in full, as ", label, "@cudasim") : "");
}

bool has_knobs(const Op& op, const Definition& form, const Pin& pin) {
  return std::all_of(pin.knobs.begin(), pin.knobs.end(), [&](const auto& knob) {
    const auto has_it = [&](const Variant& variant) {
      const int index = variant.find_knob(knob.first);
      return index >= 0 && std::count(variant.knob_values[index].begin(),
                                      variant.knob_values[index].end(), knob.second);
    };
    return op.library->macros().find(knob.first) ||
           std::any_of(form.variants.begin(), form.variants.end(), has_it);
  });
}

// Moves the pin from its target's default build to the one with its macro knobs.
void pin_combination(Pin& pin, const Op& op) {
  const std::string& name = op.definition().name;
  Knobs combination;
  try {
    combination = op.library->macros().combination(pin.knobs);
  } catch (const Error& error) {
    fail(error.fault, name, ": ", error.what());
  }
  if (combination.empty()) return;
  const int target = op.library->find_target(pin.target->variants[0].target);
  pin.combined = &op.library->in_combination(op.index, target, combination);
  if (!pin.variant) return;
  const std::vector<Variant>& variants = pin.combined->variants;
  const auto twin = std::find_if(variants.begin(), variants.end(),
                                 [&](const Variant& x) { return x.name == pin.variant->name; });
  if (twin == variants.end()) {
    fail(Fault::kValue, name, ": there is no variant ", pin.variant->label(), " with ",
         format_knobs(combination));
  }
  pin.variant = &*twin;
}

// Simulated times say nothing, so the simulator has no records.
bool follows_tuning(const Call& call) { return call.device.kind != DeviceKind::kCudaSim; }

}  // namespace

const Variant& untuned_variant(const Definition& op, const Call& call) {
  for (size_t i = op.variants.size() - 1; i > 0; --i) {
    const Variant& variant = op.variants[i];
    if (variant.condition && serves_dtypes(variant, call) && holds(variant, call)) return variant;
  }
  return op.variants[0];
}

Pin make_pin(const Op& op, std::string_view label, Knobs knobs) {
  Pin pin{&op.definition(), nullptr, std::move(knobs), label.find('@') != label.npos};
  if (!label.empty()) {
    pin_variant(pin, op, label);
  } else if (!has_knobs(op, *pin.target, pin)) {
    const Definition* card = on_card(op);
    if (card && has_knobs(op, *card, pin)) pin.target = card;
  }
  pin_combination(pin, op);
  const std::vector<Variant>& variants = (pin.combined ? pin.combined : pin.target)->variants;
  for (const auto& [name, value] : pin.knobs) {
    // Without a variant, any that has the knob will do for now; each call checks its own.
    const auto owner =
        std::find_if(variants.begin(), variants.end(),
                     [&name = name](const Variant& v) { return v.find_knob(name) >= 0; });
    const Variant& variant = pin.variant               ? *pin.variant
                             : owner == variants.end() ? variants[0]
                                                       : *owner;
    require_knob(*pin.target, variant, name, value);
  }
  return pin;
}

Choice choose(const Op& op, Call& call, const Pin& pin, int threads) {
  const Definition& form = !pin.target ? *call.form : pin.combined ? *pin.combined : *pin.target;
  if (form.device != call.device.kind && !form.is_view()) {
    call.refuse(Fault::kValue, "it has only CUDA kernels, and its arguments are on the CPU: pass ",
                "CUDA tensors, or run it in the simulator with using(\"default@cudasim\")");
  }
  threads = threads_on(call.device, threads);
  const Variant& variant = pin.variant ? *pin.variant : untuned_variant(form, call);
  if (pin.empty() && follows_tuning(call) && may_be_tuned(op, call.device)) {
    const Tuned* tuned = find_tuned(op, call, variant, threads);
    if (tuned && takes(*tuned, call)) {
      return {tuned->variant,
              tuned->kernel,
              tuned->prepare,
              tuned->knobs.data(),
              std::min(tuned->threads, threads),
              call.device};
    }
  }
  if (pin.variant && !holds(variant, call)) {
    call.refuse(Fault::kValue, "the variant ", variant.name, " needs ", variant.condition->text,
                ", but was called", describe_values({&*variant.condition, 1}, call));
  }
  const Function* kernel = find_function(variant.kernels, call.dtypes);
  if (!kernel && !variant.kernels.empty()) refuse_dtypes(variant, call);

  const int64_t* knobs = variant.knob_defaults.data();
  if (!pin.knobs.empty()) {
    int64_t* values = call.arena.copy(knobs, variant.knob_defaults.size());
    for (const auto& [name, value] : pin.knobs) {
      values[require_knob(call.op, variant, name, value)] = value;
    }
    knobs = values;
    if (pin.combined && form.shape && !has_same_shapes(form, call)) {
      call.refuse(Fault::kValue, "with ", format_knobs(pin.knobs), " its shape function gives ",
                  "other shapes than with the defaults, which no knob may change");
    }
  }
  const Function* prepare = find_function(variant.prepares, call.dtypes);
  return {&variant, kernel, prepare, knobs, threads, call.device};
}

std::string explain(const Op& op, const Call& call, const Pin& pin, int threads) {
  if (!pin.empty()) return "chosen with using()";
  threads = threads_on(call.device, threads);
  const Variant& untuned = untuned_variant(*call.form, call);
  const Tuned* tuned = find_tuned(op, call, untuned, threads);
  if (tuned && takes(*tuned, call)) {
    return concat("tuned on this device, with a gain of ", tuned->record->gain);
  }
  const std::string miss =
      !tuned ? explain_miss(tuning_key(op, call, untuned, threads))
             : concat("the record for ", tuned->record->variant, " is ignored: ",
                      tuned->variant ? "that variant does not take this call" : tuned->misfit);
  return untuned.condition ? concat("its condition holds: ", untuned.condition->text, "; ", miss)
                           : concat("the default, on the best target; ", miss);
}

}  // namespace oarlock::core
