#include "runtime/bench/arrays.h"

#include <oarlock/detail/half.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <cstring>

#include "runtime/capi/bytes.h"
#include "runtime/capi/model_file.h"
#include "runtime/capi/status.h"

namespace oarlock::bench {
namespace {

// The layout is that of numpy.lib.format.
constexpr std::string_view kMagic = "\x93NUMPY";
constexpr size_t kHeaderAlignment = 64;

// As "f4". numpy writes a dtype that is not its own as raw bytes, but for
// float8_e5m2, which ml_dtypes gives the kind of a float.
std::string npy_code(const core::DTypeInfo& dtype) {
  const bool is_raw = dtype.extends_numpy() && dtype.name != core::info(DType::kF8E5M2).name;
  return (is_raw ? 'V' : dtype.kind) + std::to_string(dtype.abi.bits / 8);
}

// Calls visit(T()) if the dtype is a float.
template <class Visit>
void with_float_type(DType dtype, Visit visit) {
#define VISIT(id, name, T, kind, ...) \
  if constexpr (kind == 'f') dtype == DType::id ? visit(T()) : void();
  OARLOCK_DTYPES(VISIT)
#undef VISIT
}

// What follows a key of the header, which is a dict as Python prints it.
std::string_view after_key(std::string_view header, std::string_view key) {
  const size_t colon = header.find(':', header.find(key));
  return header.substr(std::min(header.find_first_not_of(": '\"", colon), header.size()));
}

std::optional<std::vector<int64_t>> parse_tuple(std::string_view text) {
  if (text.substr(0, 1) != "(") return std::nullopt;
  std::vector<int64_t> dims;
  for (size_t at = 1; (at = text.find_first_not_of(", ", at)) != text.npos;) {
    if (text[at] == ')') return dims;
    const auto parsed =
        std::from_chars(text.data() + at, text.data() + text.size(), dims.emplace_back());
    if (parsed.ec != std::errc()) break;
    at = parsed.ptr - text.data();
  }
  return std::nullopt;
}

void from_column_major(HostArray& array) {
  const std::vector<char> stored = array.data;
  const size_t size = core::itemsize(array.dtype), count = stored.size() / size;
  for (size_t from = 0; from < count; ++from) {
    size_t to = 0, rest = from;
    for (const int64_t dim : array.shape) to = to * dim + rest % dim, rest /= dim;
    std::memcpy(&array.data[to * size], &stored[from * size], size);
  }
}

}  // namespace

HostArray read_npy(const std::string& path) {
  const capi::Bytes file = capi::read_file(path);
  const auto require = [&](bool holds, const char* problem) {
    if (!holds) capi::refuse(OARLOCK_ERROR_FILE, path, problem);
  };
  std::string_view rest = file.view;
  require(rest.size() >= 12 && rest.substr(0, kMagic.size()) == kMagic, " is not a .npy file");
  const size_t length_bytes = rest[kMagic.size()] == 1 ? 2 : 4;
  uint32_t length = 0;
  rest.copy(reinterpret_cast<char*>(&length), length_bytes, kMagic.size() + 2);
  rest.remove_prefix(kMagic.size() + 2 + length_bytes);
  require(length <= rest.size(), " is cut short");
  const std::string_view header = rest.substr(0, length), descr = after_key(header, "descr");
  rest.remove_prefix(length);

  const auto shape = parse_tuple(after_key(header, "shape"));
  require(shape && descr.size() > 3, " has a damaged header");
  const std::string_view code = descr.substr(1, descr.find_first_of("'\"") - 1);
  const DType dtype = core::find_dtype_if([&](const auto& x) { return npy_code(x) == code; });
  require(dtype != DType::kAny, " has a dtype that no op takes");
  const int64_t bytes = capi::bytes_of(dtype, capi::dims_of(*shape));
  require(bytes >= 0 && static_cast<uint64_t>(bytes) <= rest.size(), " is cut short");

  HostArray array{dtype, *shape, {rest.begin(), rest.begin() + bytes}};
  const size_t size = core::itemsize(part_of(dtype));
  for (size_t at = 0; descr[0] == '>' && at < array.data.size(); at += size) {
    std::reverse(&array.data[at], &array.data[at] + size);
  }
  if (after_key(header, "fortran_order").substr(0, 4) == "True") from_column_major(array);
  return array;
}

std::string to_npy(const runtime::Array& array) {
  const core::Dims shape = capi::dims_of(array.shape);
  const auto bytes = static_cast<size_t>(capi::bytes_of(array.dtype, shape));
  const bool widens = core::info(array.dtype).extends_numpy();
  std::string header =
      core::concat("{'descr': '<", npy_code(core::info(widens ? DType::kF32 : array.dtype)),
                   "', 'fortran_order': False, 'shape': ", core::format_shape(shape), ", }");
  std::string text = core::concat(kMagic, std::string_view("\1\0\0\0", 4));
  header.append(-(text.size() + header.size() + 1) % kHeaderAlignment, ' ') += '\n';
  const auto length = static_cast<uint16_t>(header.size());
  std::memcpy(&text[text.size() - sizeof length], &length, sizeof length);
  text += header;
  if (!widens) return text.append(static_cast<const char*>(array.data), bytes);
  for (size_t i = 0; i < bytes / core::itemsize(array.dtype); ++i) {
    const auto value = static_cast<float>(float_at(array.dtype, array.data, i));
    text.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  return text;
}

HostArray made_up(DType dtype, std::vector<int64_t> shape) {
  const int64_t bytes = capi::bytes_of(dtype, capi::dims_of(shape));
  if (bytes < 0 || bytes > PTRDIFF_MAX) throw std::bad_alloc();
  HostArray array{dtype, std::move(shape), std::vector<char>(bytes)};
  unsigned short state[3] = {1, 2, 3};
  with_float_type(part_of(dtype), [&](auto element) {
    for (size_t at = 0; at < array.data.size(); at += sizeof element) {
      // Box and Muller's transform.
      const double radius = std::sqrt(-2 * std::log(1 - erand48(state)));
      element = decltype(element)(static_cast<float>(radius * std::cos(2 * M_PI * erand48(state))));
      std::memcpy(&array.data[at], &element, sizeof element);
    }
  });
  return array;
}

DType part_of(DType dtype) {
  return dtype == DType::kC64 ? DType::kF32 : dtype == DType::kC128 ? DType::kF64 : dtype;
}

double float_at(DType dtype, const void* data, size_t index) {
  double value = 0;
  with_float_type(
      dtype, [&](auto element) { value = static_cast<const decltype(element)*>(data)[index]; });
  return value;
}

}  // namespace oarlock::bench
