// The dtypes of <oarlock/dtypes.h>, as an enum and a table.
#pragma once

#include <oarlock/abi.h>
#include <oarlock/dtypes.h>

#include <cstdint>
#include <iterator>
#include <string_view>

namespace oarlock::core {

// kAny is also what an unbound dtype variable holds.
#define ENUMERATOR(id, ...) id,
enum class DType : int8_t { kAny = -1, OARLOCK_DTYPES(ENUMERATOR) };
#undef ENUMERATOR

struct DTypeInfo {
  std::string_view name, cpp_name;
  char kind;
  oarlock_dtype abi;
  int fraction_bits;
  std::string_view numpy_name, safetensors_name;
  int onnx, xla, paddle;

  // Whether numpy has it only through ml_dtypes. DLPack's codes after bool are all small floats.
  constexpr bool extends_numpy() const {
    return abi.code == OARLOCK_CODE_BFLOAT || abi.code > OARLOCK_CODE_BOOL;
  }
};

constexpr std::string_view spelling(std::string_view type, char kind, int bits) {
  return kind != 'c' ? type : bits == 64 ? "std::complex<float>" : "std::complex<double>";
}

#define ROW(id, name, type, kind, code, bits, ...) \
  {name, spelling(#type, kind, bits), kind, {OARLOCK_CODE_##code, bits, 1}, __VA_ARGS__},
inline constexpr DTypeInfo kDTypes[] = {OARLOCK_DTYPES(ROW)};
#undef ROW
inline constexpr int kDTypeCount = std::size(kDTypes);

constexpr const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<int>(dtype)]; }
constexpr int64_t itemsize(DType dtype) { return info(dtype).abi.bits / 8; }
constexpr char kind_of(DType dtype) { return dtype == DType::kAny ? '?' : info(dtype).kind; }
constexpr bool is_float(DType dtype) { return kind_of(dtype) == 'f'; }
constexpr bool is_complex(DType dtype) { return kind_of(dtype) == 'c'; }
constexpr bool is_differentiable(DType dtype) { return is_float(dtype) || is_complex(dtype); }

// `wide(T)`: i64 for every dtype of whole numbers that it can hold.
constexpr DType widened(DType dtype) {
  const bool stays = dtype == DType::kAny || dtype == DType::kU64 || is_differentiable(dtype);
  return stays ? dtype : DType::kI64;
}

// A bit for each dtype.
using DTypeSet = uint32_t;
static_assert(kDTypeCount < 32);
constexpr DTypeSet set_of(DType dtype) {
  return dtype == DType::kAny ? (1u << kDTypeCount) - 1 : 1u << static_cast<int>(dtype);
}

// The first dtype for whose DTypeInfo `matches` is true. These all give kAny if there is none.
template <class Matches>
constexpr DType find_dtype_if(Matches matches) {
  for (int i = 0; i < kDTypeCount; ++i) {
    if (matches(kDTypes[i])) return static_cast<DType>(i);
  }
  return DType::kAny;
}

constexpr DType find_dtype(std::string_view name) {
  return find_dtype_if([&](const DTypeInfo& known) { return known.name == name; });
}

constexpr DType find_dtype(oarlock_dtype abi) {
  return find_dtype_if([&](const DTypeInfo& known) {
    return known.abi.code == abi.code && known.abi.bits == abi.bits && abi.lanes == 1;
  });
}

}  // namespace oarlock::core
