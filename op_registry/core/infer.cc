// Holds a call's inputs against the schema, and works out its outputs.
#include <algorithm>

#include "core/call.h"
#include "core/evaluate.h"
#include "core/invoke.h"

namespace oarlock::core {
namespace {

Span<const Expr> dims_of(const Param& param) {
  return {param.dims.data(), static_cast<int64_t>(param.dims.size())};
}

std::string declared_shape(const Param& param) {
  const bool single = param.dims.size() == 1 && !param.has_group;
  return concat("(", join(param.dims, [](const Expr& dim) { return dim.text; }),
                single ? ",)" : ")");
}

[[noreturn]] void refuse_shape(const Call& call, int index, int64_t item) {
  const Param& param = call.schema.params[index];
  call.refuse(Fault::kValue, call.name_of(index, item), " has shape ",
              format_shape(call.tensors(index)[item]->dims()), ", expected ", declared_shape(param),
              describe_values(dims_of(param), call, item ? -1 : index));
}

[[noreturn]] void refuse_dtype(const Call& call, int index, int64_t item, DType given) {
  const Param& param = call.schema.params[index];
  std::string expected = call.expected_dtypes(index);
  if (param.variable >= 0 && call.dtypes[param.variable] != DType::kAny) {
    int source = 0;
    while (call.schema.params[source].variable != param.variable || !call.slots[source]) ++source;
    expected = concat(call.schema.variables[param.variable], " = ",
                      info(call.dtypes[param.variable]).numpy_name, " from ",
                      call.schema.params[source].name);
  }
  const bool is_tensor = param.kind == Kind::kTensor;
  call.refuse(Fault::kType, call.name_of(index, item), is_tensor ? " has dtype " : " is ",
              info(given).numpy_name, ", expected ", expected);
}

void bind_dtype(Call& call, int index, int64_t item, DType given) {
  const Param& param = call.schema.params[index];
  const DType bound = param.dtype_given(call.dtypes);
  if (bound == given) return;
  if (bound != DType::kAny || !(call.form->dtypes[param.variable] & set_of(given))) {
    refuse_dtype(call, index, item, given);
  }
  call.dtypes[param.variable] = given;
}

void bind_shape(Call& call, int index, int64_t item, const Tensor& tensor) {
  const auto bind = [&](const Expr& name, int64_t first, int64_t count) {
    const Dims given{tensor.shape + first, count};
    Binding& bound = (name.op == Expr::kDim ? call.dims : call.groups)[name.index];
    if (bound.source < 0) {
      bound = {given, index};
    } else if (!same(bound.dims, given)) {
      refuse_shape(call, index, item);
    }
  };
  if (!call.schema.params[index].match(tensor.rank, bind)) refuse_shape(call, index, item);
}

void bind_input(Call& call, int index) {
  const Param& param = call.schema.params[index];
  if (!call.slots[index]) {
    if (!param.optional) call.refuse(Fault::kType, param.name, " is None, expected ", param.text);
    return;
  }
  if (param.kind == Kind::kDType) {
    bind_dtype(call, index, 0, find_dtype(call.value<oarlock_dtype>(index)));
  }
  const Span<Tensor* const> tensors = call.tensors(index);
  for (int64_t item = 0; item < tensors.count; ++item) {
    if (param.kind == Kind::kTensor) bind_dtype(call, index, item, tensors[item]->type);
    if (param.binds) bind_shape(call, index, item, *tensors[item]);
  }
}

void check_arithmetic(Call& call, int index) {
  const Span<Tensor* const> tensors = call.tensors(index);
  if (!tensors.count) return;
  const std::optional<Dims> expected = evaluate_shape(call.schema.params[index], call);
  for (int64_t item = 0; expected && item < tensors.count; ++item) {
    if (same(tensors[item]->dims(), *expected)) continue;
    const Param& param = call.schema.params[index];
    call.refuse(Fault::kValue, call.name_of(index, item), " has shape ",
                format_shape(tensors[item]->dims()), ", expected ", declared_shape(param), " = ",
                format_shape(*expected), describe_values(dims_of(param), call));
  }
}

void set_output(Call& call, int index, Span<const Dims> shapes) {
  const Param& param = call.schema.params[index];
  const DType dtype = param.dtype_given(call.dtypes);
  if (dtype == DType::kAny && shapes.count) {
    if (param.role == Role::kGradInput) return;  // the gradient of something absent
    call.refuse(Fault::kValue, "an empty list leaves ", param.name, " without a dtype");
  }
  Tensor** tensors = call.arena.array<Tensor*>(shapes.count);
  for (int64_t i = 0; i < shapes.count; ++i) tensors[i] = call.make_tensor(index, dtype, shapes[i]);
  call.set_tensors(index, {tensors, shapes.count});
}

void infer_output(Call& call, int index) {
  const Param& param = call.schema.params[index];
  if (param.like >= 0 && call.slots[param.like]) {
    const Span<Tensor* const> models = call.tensors(param.like);
    Dims* shapes = call.arena.array<Dims>(models.count);
    for (int64_t i = 0; i < models.count; ++i) shapes[i] = models[i]->dims();
    return set_output(call, index, {shapes, models.count});
  }
  // The gradient of an absent input is absent too, unless its kernel was promised one.
  if (param.like >= 0 && (param.optional || param.any_shape || param.is_list)) return;
  const std::optional<Dims> shape = evaluate_shape(param, call);
  if (!shape) {
    if (param.role == Role::kGradInput) return;
    call.refuse(Fault::kValue, "an empty list leaves ", param.name, " without a shape");
  }
  if (std::any_of(shape->begin(), shape->end(), [](int64_t dim) { return dim < 0; })) {
    call.refuse(Fault::kValue, param.name, " would have the negative shape ", format_shape(*shape),
                ", which is ", declared_shape(param), describe_values(dims_of(param), call));
  }
  set_output(call, index, {&*shape, 1});
}

struct Sink : oarlock_shape_sink {
  Arena* arena;
  Dims* shapes;
  int64_t count;
  bool exhausted;

  static void add_to(oarlock_shape_sink* base, const int64_t* dims, int32_t rank) noexcept {
    Sink& sink = static_cast<Sink&>(*base);
    try {
      if ((sink.count & (sink.count - 1)) == 0) {  // full at 0, 1, 2, 4, ...
        Dims* larger = sink.arena->array<Dims>(std::max<int64_t>(1, 2 * sink.count));
        std::copy_n(sink.shapes, sink.count, larger);
        sink.shapes = larger;
      }
      sink.shapes[sink.count] = {sink.arena->copy(dims, rank), rank};
      ++sink.count;
    } catch (const std::bad_alloc&) {
      sink.exhausted = true;
    }
  }
};

void ask_shape_function(Call& call) {
  const std::vector<int>& passed = call.op.shape->passed;
  const auto outputs = passed.begin() + call.schema.input_count;
  for (auto output = outputs; output != passed.end(); ++output) {
    call.set_value(
        *output, Sink{{sizeof(oarlock_shape_sink), Sink::add_to}, &call.arena, nullptr, 0, false});
  }
  invoke_shape_function(call.op, call.slots);
  for (auto output = outputs; output != passed.end(); ++output) {
    const Sink& sink = call.value<Sink>(*output);
    const Param& param = call.schema.params[*output];
    if (sink.exhausted) throw std::bad_alloc();
    if (!param.is_list && sink.count != 1) {
      call.refuse(Fault::kKernel, "the shape function set the shape of ", param.name, " ",
                  sink.count, " times, expected once");
    }
    call.slots[*output] = nullptr;
    set_output(call, *output, {sink.shapes, sink.count});
  }
}

void check_view(const Call& call, int index) {
  const Param& param = call.schema.params[index];
  const Tensor &view = call.value<Tensor>(index), &input = call.value<Tensor>(param.view);
  if (view.count != input.count) {
    call.refuse(Fault::kValue, call.schema.params[param.view].name, " has shape ",
                format_shape(input.dims()), ", which cannot be viewed as ",
                format_shape(view.dims()));
  }
}

}  // namespace

void Call::infer() {
  const int inputs = static_cast<int>(schema.input_count);
  const int count = static_cast<int>(schema.params.size());
  for (int i = 0; i < inputs; ++i) bind_input(*this, i);
  // Conditions come before any arithmetic on dims, which they may guard.
  for (const Expr& condition : schema.conditions) {
    if (evaluate(condition, *this) == 0) {
      refuse(Fault::kValue, "expected ", condition.text, ", but was called",
             describe_values({&condition, 1}, *this));
    }
  }
  for (int i = 0; i < inputs; ++i) {
    if (schema.params[i].has_arithmetic) check_arithmetic(*this, i);
  }
  if (op.shape) ask_shape_function(*this);
  for (int i = inputs; i < count; ++i) {
    if (!schema.params[i].asks_shape()) infer_output(*this, i);
    if (schema.params[i].view >= 0) check_view(*this, i);
  }
}

}  // namespace oarlock::core
