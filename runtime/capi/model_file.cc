#include "runtime/capi/model_file.h"

#include <algorithm>
#include <set>

#include "runtime/capi/status.h"

namespace oarlock::capi {
namespace {

using core::DType;

constexpr std::string_view kFormatVersions[] = {"1", "2"};
constexpr std::string_view kMetadata = "__metadata__";
constexpr std::string_view kComplex128 = "oarlock.complex128";
constexpr size_t kLengthBytes = 8;
constexpr uint64_t kMostHeaderBytes = 100'000'000;  // the limit of the safetensors library

using Extent = std::pair<int64_t, int64_t>;

std::vector<int64_t> integers(const Json& owner, std::string_view name) {
  std::vector<int64_t> values;
  for (const Json& item : owner.field(name, Json::kList).items) {
    values.push_back(item.as(Json::kInt, name).integer);
  }
  return values;
}

// safetensors has no complex128. Such a tensor is stored as float64, with a last dim of 2.
std::set<std::string> complex128_keys(const Json& metadata) {
  std::set<std::string> keys;
  if (metadata[kComplex128].kind == Json::kNull) return keys;
  const Json list = parse_json(metadata.field(kComplex128, Json::kString).text, "a list of keys");
  for (const Json& key : list.field("tensors", Json::kList).items) {
    keys.insert(key.as(Json::kString, "a tensor's name").text);
  }
  return keys;
}

runtime::Array read_tensor(const Json& fields, bool is_complex128, std::string_view data,
                           std::vector<Extent>& used) {
  const std::string& stored = fields.field("dtype", Json::kString).text;
  const auto is_stored = [&](const auto& x) {
    return !stored.empty() && x.safetensors_name == stored;
  };
  runtime::Array array{core::find_dtype_if(is_stored), integers(fields, "shape")};
  if (is_complex128) {
    const bool has_pairs =
        array.dtype == DType::kF64 && !array.shape.empty() && array.shape.back() == 2;
    array.dtype = has_pairs ? DType::kC128 : DType::kAny;
    if (has_pairs) array.shape.pop_back();
  }
  const std::vector<int64_t> span = integers(fields, "data_offsets");
  if (array.dtype == DType::kAny || array.shape.size() > OARLOCK_MAX_RANK || span.size() != 2 ||
      span[0] < 0 || span[1] < span[0] ||
      bytes_of(array.dtype, dims_of(array.shape)) != span[1] - span[0]) {
    throw Malformed(concat("the tensor ", fields.key, " has no valid dtype, shape and offsets"));
  }
  if (static_cast<uint64_t>(span[1]) > data.size()) {
    refuse(OARLOCK_ERROR_MODEL, "it is cut short: the tensor ", fields.key,
           " ends past its last byte");
  }
  used.emplace_back(span[0], span[1]);
  array.data = const_cast<char*>(data.data() + span[0]);
  return array;
}

bool tile(std::vector<Extent> extents, int64_t size) {
  std::sort(extents.begin(), extents.end());
  int64_t end = 0;
  for (const Extent& extent : extents) {
    if (extent.first != end) return false;
    end = extent.second;
  }
  return end == size;
}

}  // namespace

DType dtype_named(std::string_view name) {
  return core::find_dtype_if([&](const auto& x) { return x.numpy_name == name || x.name == name; });
}

int64_t bytes_of(DType dtype, core::Dims shape) {
  int64_t bytes = core::itemsize(dtype);
  for (const int64_t dim : shape) {
    if (dim < 0 || __builtin_mul_overflow(bytes, dim ? dim : 1, &bytes)) return -1;
  }
  return std::count(shape.begin(), shape.end(), 0) ? 0 : bytes;
}

ModelFile read_model_file(std::string_view bytes) {
  uint64_t length = 0;  // every platform is little-endian
  bytes.copy(reinterpret_cast<char*>(&length), kLengthBytes);
  if (length > kMostHeaderBytes || kLengthBytes + length > bytes.size()) {
    refuse(OARLOCK_ERROR_MODEL, "it is cut short, or no .oarlock file: its ", bytes.size(),
           " bytes hold no header of ", length, ". `oarlock export` converts other formats");
  }
  const Json header = parse_json(bytes.substr(kLengthBytes, length), "the header");
  const Json& version = header[kMetadata]["oarlock.version"];
  if (version.kind == Json::kNull) {
    refuse(OARLOCK_ERROR_MODEL, "it is a safetensors file without an Oarlock graph");
  }
  if (!std::count(std::begin(kFormatVersions), std::end(kFormatVersions),
                  version.as(Json::kString, "the version").text)) {
    refuse(OARLOCK_ERROR_MODEL, "it has format version ", version.text.substr(0, 20),
           ", but this library reads ", *std::rbegin(kFormatVersions),
           ": export with a later Oarlock");
  }
  const Json& graph = header[kMetadata].field("oarlock.graph", Json::kString);
  ModelFile file{parse_json(graph.text, "the graph"), {}};

  const std::string_view data = bytes.substr(kLengthBytes + length);
  std::vector<Extent> used;
  const std::set<std::string> pairs = complex128_keys(header[kMetadata]);
  for (const Json& fields : header.items) {
    if (fields.key == kMetadata) continue;
    file.tensors[fields.key] = read_tensor(fields, pairs.count(fields.key), data, used);
  }
  if (!tile(std::move(used), data.size())) {
    throw Malformed("its tensors overlap, or leave bytes over");
  }
  return file;
}

}  // namespace oarlock::capi
