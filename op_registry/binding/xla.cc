// The one XLA custom call behind every ol.to_jax op. It runs on XLA's threads, without the GIL.
//
// Its attributes are `op`, the name of a lent op, and `words`, the rest of the call.
#include "binding/buffers.h"
#include "binding/xla_abi.h"

namespace oarlock::binding {
namespace {

void append(std::vector<Buffer>& buffers, const xla::Buffers& theirs, bool on_host) {
  for (const xla::Buffer* buffer : Span<xla::Buffer*>{theirs.items, theirs.size}) {
    const DType type = find_dtype_if([&](const DTypeInfo& x) { return x.xla == buffer->dtype; });
    buffers.push_back({buffer->data, type, {buffer->dims, buffer->rank}, on_host});
  }
}

void execute(const xla::CallFrame& frame, const Device& device) {
  const xla::Attributes& attributes = frame.attrs;
  if (attributes.size != 2 || attributes.types[0] != xla::kStringAttribute ||
      attributes.types[1] != xla::kArrayAttribute ||
      static_cast<xla::Array*>(attributes.attrs[1])->dtype != xla::kS64) {
    fail(Fault::kValue, "this custom call was not made by ol.to_jax");
  }
  const auto& name = *static_cast<xla::String*>(attributes.attrs[0]);
  const auto& words = *static_cast<xla::Array*>(attributes.attrs[1]);
  // The results end with the `mut` inputs, whose memory they share.
  std::vector<Buffer> buffers;
  append(buffers, frame.args, device.kind == DeviceKind::kCpu);
  append(buffers, frame.rets, device.kind == DeviceKind::kCpu);
  run_on_buffers(lent_op({name.ptr, name.len}),
                 {static_cast<int64_t*>(words.data), static_cast<int64_t>(words.size)}, buffers,
                 device);
}

xla::Error* report(const xla::Api& api, int code, const char* message) {
  xla::ErrorCreate error{{sizeof error, nullptr}, message, code};
  return api.error_create(&error);
}

template <DeviceKind kKind>
xla::Error* handle(xla::CallFrame* frame) noexcept {
  if (frame->extension_start && frame->extension_start->type == xla::kMetadataExtension) {
    xla::Metadata& metadata =
        *static_cast<xla::MetadataExtension*>(frame->extension_start)->metadata;
    // Version 0.1 asks without giving its API.
    const int theirs = frame->api ? frame->api->api_version.minor_version : 1;
    const int minor = std::min(xla::kMinorVersion, theirs);
    metadata.api_version = {{sizeof(xla::Version), nullptr}, xla::kMajorVersion, minor};
    metadata.traits = 0;
    return nullptr;
  }
  const xla::Api& api = *frame->api;
  Device device{kKind};
  if constexpr (kKind == DeviceKind::kCuda) {
    xla::Query<void*> stream{{sizeof stream, nullptr}, frame->ctx, nullptr};
    xla::Query<int32_t> ordinal{{sizeof ordinal, nullptr}, frame->ctx, 0};
    if (xla::Error* error = api.stream_get(&stream)) return error;
    if (xla::Error* error = api.device_ordinal_get(&ordinal)) return error;
    device = {kKind, ordinal.answer, stream.answer};
  }
  try {
    execute(*frame, device);
    return nullptr;
  } catch (const Error& error) {
    const bool is_argument = error.fault == Fault::kType || error.fault == Fault::kValue;
    return report(api,
                  is_argument                     ? xla::kInvalidArgument
                  : error.fault == Fault::kMemory ? xla::kResourceExhausted
                                                  : xla::kInternal,
                  error.what());
  } catch (const std::exception& error) {
    return report(api, xla::kInternal, error.what());
  }
}

}  // namespace

void bind_xla(py::module_& module) {
  py::dict handlers;
  handlers["cpu"] = py::capsule(reinterpret_cast<void*>(handle<DeviceKind::kCpu>));
  handlers["CUDA"] = py::capsule(reinterpret_cast<void*>(handle<DeviceKind::kCuda>));
  module.attr("XLA_HANDLERS") = handlers;
}

}  // namespace oarlock::binding
