#include "core/fitting.h"

#include "core/layout.h"

namespace oarlock::core {

Fitting::Fitting(const Definition& op, const Device& device, Services& services, void* const* slots)
    : op_(op),
      device_(device),
      services_(services),
      given_(slots),
      slots_(arena_.filled<void*>(op.schema.params.size(), nullptr)) {}

Fitting::~Fitting() {
  for (const StandIn* each = stand_ins_; each; each = each->next) {
    if (!each->block) continue;
    device_.kind == DeviceKind::kCuda ? backend_of(device_.kind).release(device_, each->block)
                                      : services_.release(each->block);
  }
}

void* const* Fitting::slots_for(const Function& function) {
  for (int param : function.passed) {
    const uint64_t bit = uint64_t{1} << param;
    if (fitted_ & bit) continue;
    slots_[param] = given_[param];
    if (!given_[param] || !op_.schema.params[param].has_layout() || function.unread & bit) continue;
    slots_[param] = fit_slot(param, given_[param]);
    fitted_ |= bit;
  }
  return slots_;
}

void* Fitting::fit_slot(size_t param, void* slot) {
  if (!op_.schema.params[param].is_list) return fit(param, *static_cast<Tensor*>(slot));
  const oarlock_list& list = *static_cast<oarlock_list*>(slot);
  Tensor** items = arena_.copy(static_cast<Tensor* const*>(list.items), list.count);
  for (int64_t i = 0; i < list.count; ++i) items[i] = fit(param, *items[i]);
  return arena_.make(oarlock_list{sizeof(oarlock_list), items, list.count});
}

Tensor* Fitting::fit(size_t index, Tensor& original) {
  const Param& param = op_.schema.params[index];
  stand_ins_ = arena_.make(StandIn{original, &original, index, nullptr, stand_ins_});
  Tensor& tensor = stand_ins_->tensor;
  const bool is_copied = !fits(param, original);
  if (is_copied && !is_dense(original)) {
    fail(Fault::kValue, op_.name, ": the strides of ", param.name, " do not fit ", param.text);
  }
  tensor.strides = nullptr;
  if (param.strided != Strided::kNo) {
    int64_t* strides = arena_.array<int64_t>(tensor.rank);
    kernel_strides(param, original, strides, /*padded=*/is_copied);
    tensor.strides = strides;
  }
  if (is_copied) {
    tensor.data = stand_ins_->block = allocate(index, room_for_copy(param, original));
    tensor.owner = nullptr;
  }
  // This also moves an empty tensor, whose address may be anything.
  tensor.data = align_up(tensor.data, alignment_of(param, tensor.type));
  if (is_copied && !is_output(index)) {
    const Rows rows = rows_of_copy(param, original);
    backend_of(device_.kind)
        .copy_rows(device_, tensor.data, rows.pitch_bytes, original.data, rows.bytes, rows.bytes,
                   rows.count);
  }
  return &tensor;
}

void* Fitting::allocate(size_t param, size_t bytes) {
  const auto refuse = [&](Fault fault, const auto&... problem) {
    fail(fault, op_.name, ": ", op_.schema.params[param].name, " needs an aligned copy, but it ",
         problem...);
  };
  void* block = nullptr;
  try {
    block = device_.kind == DeviceKind::kCuda ? backend_of(device_.kind).allocate(device_, bytes)
                                              : services_.allocate(bytes);
  } catch (const Error& error) {
    refuse(error.fault, error.what());
  }
  if (!block) refuse(Fault::kMemory, "cannot allocate ", bytes, " bytes");
  return block;
}

void Fitting::write_back() {
  for (const StandIn* each = stand_ins_; each; each = each->next) {
    const Param& param = op_.schema.params[each->param];
    const Tensor& tensor = each->tensor;
    if (param.bounded) each->original->length = tensor.length;
    if (!each->block || !(param.mut || is_output(each->param))) continue;
    Rows rows = rows_of_copy(param, tensor);
    // An output is one row. Beyond a bounded one's length, the caller's memory stays as it was.
    if (param.bounded) {
      rows.bytes = rows.bytes / tensor.shape[0] * std::max<int64_t>(tensor.length, 0);
    }
    backend_of(device_.kind)
        .copy_rows(device_, each->original->data, rows.bytes, tensor.data, rows.pitch_bytes,
                   rows.bytes, rows.count);
  }
}

}  // namespace oarlock::core
