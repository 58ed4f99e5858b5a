// The part of ONNX Runtime's C API that we call, since its wheels have no header. That API is a
// table of functions which only grows at its end, so a function is known by its index.
// tests/sdk/adapters/ort_api.cc compares all of this with the real header.
#pragma once

#include <cstddef>
#include <cstdint>

struct OrtAllocator;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtOpAttr;
struct OrtSessionOptions;
struct OrtShapeInferContext;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;

namespace oarlock::ort {

// The first release that runs with numpy 2.
inline constexpr uint32_t kApiVersion = 19;
// Before this one, shape inference crashes on a node with an absent input.
inline constexpr uint32_t kInfersWithAbsentInputs = 24;
// The one in which OrtCustomOp ended where CustomOp does.
inline constexpr uint32_t kCustomOpVersion = 17;

enum ErrorCode : int { kFail = 1, kInvalidArgument = 2 };
enum Presence : int { kRequired = 0, kOptional = 1, kVariadic = 2 };
enum AttributeType : int { kInt = 1, kInts = 2, kFloat = 3, kFloats = 4, kString = 5 };
inline constexpr int kAnyElementType = 0;
inline constexpr int kDefaultMemory = 0;

using Function = void (*)();

struct ApiBase {
  const Function* (*GetApi)(uint32_t version);  // null if it is too old
  const char* (*GetVersionString)();
};

struct CustomOp {
  uint32_t version;
  Function CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  int (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  int (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void (*KernelCompute)(void*, OrtKernelContext*);
  void (*KernelDestroy)(void*);
  int (*GetInputCharacteristic)(const CustomOp*, size_t);
  int (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  OrtStatus* (*CreateKernelV2)(const CustomOp*, const Function*, const OrtKernelInfo*, void**);
  OrtStatus* (*KernelComputeV2)(void*, OrtKernelContext*);
  OrtStatus* (*InferOutputShapeFn)(const CustomOp*, OrtShapeInferContext*);
  int (*GetStartVersion)(const CustomOp*);
  int (*GetEndVersion)(const CustomOp*);
};

using Status = OrtStatus*;  // null is success
using TensorInfo = OrtTensorTypeAndShapeInfo;

// clang-format off
#define OARLOCK_ORT_FUNCTIONS(X)                                                                   \
  X(0, CreateStatus, Status(int, const char*))                                                     \
  X(2, GetErrorMessage, const char*(const OrtStatus*))                                             \
  X(26, CreateCustomOpDomain, Status(const char*, OrtCustomOpDomain**))                            \
  X(27, CustomOpDomain_Add, Status(OrtCustomOpDomain*, const CustomOp*))                           \
  X(28, AddCustomOpDomain, Status(OrtSessionOptions*, OrtCustomOpDomain*))                         \
  X(51, GetTensorMutableData, Status(OrtValue*, void**))                                           \
  X(57, CreateTensorTypeAndShapeInfo, Status(TensorInfo**))                                        \
  X(58, SetTensorElementType, Status(TensorInfo*, int))                                            \
  X(59, SetDimensions, Status(TensorInfo*, const int64_t*, size_t))                                \
  X(60, GetTensorElementType, Status(const TensorInfo*, int*))                                     \
  X(61, GetDimensionsCount, Status(const TensorInfo*, size_t*))                                    \
  X(62, GetDimensions, Status(const TensorInfo*, int64_t*, size_t))                                \
  X(63, GetSymbolicDimensions, Status(const TensorInfo*, const char**, size_t))                    \
  X(65, GetTensorTypeAndShape, Status(const OrtValue*, TensorInfo**))                              \
  X(78, GetAllocatorWithDefaultOptions, Status(OrtAllocator**))                                    \
  X(85, KernelInfoGetAttribute_float, Status(const OrtKernelInfo*, const char*, float*))           \
  X(86, KernelInfoGetAttribute_int64, Status(const OrtKernelInfo*, const char*, int64_t*))         \
  X(87, KernelInfoGetAttribute_string, Status(const OrtKernelInfo*, const char*, char*, size_t*))  \
  X(88, KernelContext_GetInputCount, Status(const OrtKernelContext*, size_t*))                     \
  X(89, KernelContext_GetOutputCount, Status(const OrtKernelContext*, size_t*))                    \
  X(90, KernelContext_GetInput, Status(const OrtKernelContext*, size_t, const OrtValue**))         \
  X(91, KernelContext_GetOutput,                                                                   \
    Status(OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**))                         \
  X(93, ReleaseStatus, void(OrtStatus*))                                                           \
  X(96, ReleaseValue, void(OrtValue*))                                                             \
  X(99, ReleaseTensorTypeAndShapeInfo, void(TensorInfo*))                                          \
  X(162, KernelInfoGetAttributeArray_float,                                                        \
    Status(const OrtKernelInfo*, const char*, float*, size_t*))                                    \
  X(163, KernelInfoGetAttributeArray_int64,                                                        \
    Status(const OrtKernelInfo*, const char*, int64_t*, size_t*))                                  \
  X(230, KernelInfo_GetInputCount, Status(const OrtKernelInfo*, size_t*))                          \
  X(236, KernelInfoGetAttribute_tensor,                                                            \
    Status(const OrtKernelInfo*, const char*, OrtAllocator*, OrtValue**))                          \
  X(249, KernelInfoGetConstantInput_tensor,                                                        \
    Status(const OrtKernelInfo*, size_t, int*, const OrtValue**))                                  \
  X(267, ShapeInferContext_GetInputCount, Status(const OrtShapeInferContext*, size_t*))            \
  X(268, ShapeInferContext_GetInputTypeShape,                                                      \
    Status(const OrtShapeInferContext*, size_t, TensorInfo**))                                     \
  X(269, ShapeInferContext_GetAttribute,                                                           \
    Status(const OrtShapeInferContext*, const char*, const OrtOpAttr**))                           \
  X(270, ShapeInferContext_SetOutputTypeShape,                                                     \
    Status(const OrtShapeInferContext*, size_t, const TensorInfo*))                                \
  X(271, SetSymbolicDimensions, Status(TensorInfo*, const char**, size_t))                         \
  X(272, ReadOpAttr, Status(const OrtOpAttr*, int, void*, size_t, size_t*))                        \
  X(274, KernelContext_ParallelFor,                                                                \
    Status(const OrtKernelContext*, void (*)(void*, size_t), size_t, size_t, void*))
// clang-format on

// Set once, when the library is first registered.
inline const Function* api_table = nullptr;

template <int kIndex, class Type>
struct Entry;
template <int kIndex, class Result, class... Params>
struct Entry<kIndex, Result(Params...)> {
  Result operator()(Params... arguments) const {
    return reinterpret_cast<Result (*)(Params...)>(api_table[kIndex])(arguments...);
  }
};

#define OARLOCK_ORT_DECLARE(index, name, ...) inline constexpr Entry<index, __VA_ARGS__> name;
OARLOCK_ORT_FUNCTIONS(OARLOCK_ORT_DECLARE)
#undef OARLOCK_ORT_DECLARE

}  // namespace oarlock::ort
