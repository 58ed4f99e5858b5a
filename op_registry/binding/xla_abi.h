// The part of XLA's foreign function interface that the handler uses.
//
// It is declared here so that building Oarlock needs no JAX, and using JAX needs no compiler. XLA's
// structs only grow within a major version; a test holds these against jaxlib's own header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace oarlock::xla {

inline constexpr int kMajorVersion = 0, kMinorVersion = 3;
inline constexpr int kMetadataExtension = 1;
inline constexpr int kInvalidArgument = 3, kResourceExhausted = 8, kInternal = 13;
inline constexpr int kArrayAttribute = 1, kStringAttribute = 4;
inline constexpr int kS64 = 5;

struct Extension {
  size_t struct_size;
  int type;
  Extension* next;
};

struct Header {
  size_t struct_size;
  Extension* extension_start;
};

struct Version : Header {
  int major_version, minor_version;
};

struct Metadata {
  size_t struct_size;
  Version api_version;
  uint32_t traits;
};

struct MetadataExtension : Extension {
  Metadata* metadata;
};

struct Buffer : Header {
  int dtype;
  void* data;
  int64_t rank;
  int64_t* dims;
};

// Both the arguments and the results.
struct Buffers : Header {
  int64_t size;
  int* types;
  Buffer** items;
};

struct String {
  const char* ptr;
  size_t len;
};

struct Array {
  int dtype;
  size_t size;
  void* data;
};

// Sorted by name.
struct Attributes : Header {
  int64_t size;
  int* types;
  String** names;
  void** attrs;
};

struct Error;

struct ErrorCreate : Header {
  const char* message;
  int errc;
};

template <class T>
struct Query : Header {
  void* ctx;
  T answer;
};

struct Api : Header {
  Version api_version;
  const void* internal_api;
  Error* (*error_create)(ErrorCreate*);
  void* unused[3];
  Error* (*stream_get)(Query<void*>*);
  void* also_unused[12];
  Error* (*device_ordinal_get)(Query<int32_t>*);
};

struct CallFrame : Header {
  const Api* api;
  void* ctx;
  int stage;
  Buffers args, rets;
  Attributes attrs;
};

}  // namespace oarlock::xla
