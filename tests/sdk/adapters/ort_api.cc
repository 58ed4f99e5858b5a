// Compiles only if sdk/adapters/ort/api.h agrees with ONNX Runtime's own header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "api.h"

namespace ours = oarlock::ort;

// Their type as we write it: an enum is an int, and the structs that we declare again are ours.
template <class T>
struct Ours {
  static_assert(!std::is_enum_v<T> || sizeof(std::conditional_t<std::is_enum_v<T>, T, int>) == 4);
  using type = std::conditional_t<std::is_enum_v<T>, int, T>;
};
template <class T>
using OursOf = typename Ours<T>::type;
#define MAPS(theirs, ...)     \
  struct Ours<theirs> {       \
    using type = __VA_ARGS__; \
  }
template <class T>
MAPS(T*, OursOf<T>*);
template <class T>
MAPS(const T, const OursOf<T>);
template <class Result, class... Params>
MAPS(Result(Params...), OursOf<Result>(OursOf<Params>...));
template <class Result, class... Params>
MAPS(Result(Params...) noexcept, OursOf<Result>(OursOf<Params>...));
template <>
MAPS(OrtCustomOp, ours::CustomOp);
template <>
MAPS(OrtApi, ours::Function);

#define FUNCTION(index, name, ...)                                         \
  static_assert(offsetof(OrtApi, name) == index * sizeof(ours::Function)); \
  static_assert(std::is_same_v<OursOf<decltype(OrtApi::name)>, std::add_pointer_t<__VA_ARGS__>>);
namespace oarlock::ort {
OARLOCK_ORT_FUNCTIONS(FUNCTION)
}

#define FIELD(type, name)                                                  \
  static_assert(offsetof(Ort##type, name) == offsetof(ours::type, name) && \
                std::is_same_v<OursOf<decltype(Ort##type::name)>, decltype(ours::type::name)>)
FIELD(ApiBase, GetApi);
FIELD(ApiBase, GetVersionString);
FIELD(CustomOp, version);
FIELD(CustomOp, GetName);
FIELD(CustomOp, GetExecutionProviderType);
FIELD(CustomOp, GetInputType);
FIELD(CustomOp, GetInputTypeCount);
FIELD(CustomOp, GetOutputType);
FIELD(CustomOp, GetOutputTypeCount);
FIELD(CustomOp, KernelCompute);
FIELD(CustomOp, KernelDestroy);
FIELD(CustomOp, GetInputCharacteristic);
FIELD(CustomOp, GetOutputCharacteristic);
FIELD(CustomOp, GetInputMemoryType);
FIELD(CustomOp, GetVariadicInputMinArity);
FIELD(CustomOp, GetVariadicInputHomogeneity);
FIELD(CustomOp, GetVariadicOutputMinArity);
FIELD(CustomOp, GetVariadicOutputHomogeneity);
FIELD(CustomOp, CreateKernelV2);
FIELD(CustomOp, KernelComputeV2);
FIELD(CustomOp, InferOutputShapeFn);
FIELD(CustomOp, GetStartVersion);
FIELD(CustomOp, GetEndVersion);
static_assert(offsetof(OrtCustomOp, GetMayInplace) == sizeof(ours::CustomOp));  // new in 18
static_assert(ours::kApiVersion <= ORT_API_VERSION);

#define SAME(a, b) static_assert(int(ours::a) == int(b))
SAME(kFail, ORT_FAIL);
SAME(kInvalidArgument, ORT_INVALID_ARGUMENT);
SAME(kRequired, INPUT_OUTPUT_REQUIRED);
SAME(kOptional, INPUT_OUTPUT_OPTIONAL);
SAME(kVariadic, INPUT_OUTPUT_VARIADIC);
SAME(kInt, ORT_OP_ATTR_INT);
SAME(kInts, ORT_OP_ATTR_INTS);
SAME(kFloat, ORT_OP_ATTR_FLOAT);
SAME(kFloats, ORT_OP_ATTR_FLOATS);
SAME(kString, ORT_OP_ATTR_STRING);
SAME(kDefaultMemory, OrtMemTypeDefault);
SAME(kAnyElementType, ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED);
