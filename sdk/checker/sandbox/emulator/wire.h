// The stream between the proxy and its guest: 64-bit numbers and counted bytes. Every platform that
// Oarlock builds for is little-endian.
//
// The guest starts by describing its records. Then each call goes like this:
//
//   proxy: the function's number, the context, and the arguments with all their data
//   guest: any number of kSplit, each answered with a list of chunks, and of kShape
//   guest: kDone, the failure's message, the prepared bytes, and every tensor as it is now
#pragma once

#include <oarlock/abi.h>

#include <cstdint>
#include <cstdio>
#include <string>

namespace oarlock::emulator {

enum Message : int64_t { kSplit, kShape, kDone };

// Sent for a null string, an absent argument, or no prepared bytes.
inline constexpr int64_t kNone = -1;

inline bool is_tensor(const oarlock_param& param) {
  return param.kind >= OARLOCK_PARAM_IN && param.kind <= OARLOCK_PARAM_SHAPE;
}

// From the first element to the end of the last, with the gaps of a strided tensor.
inline size_t bytes_of(const oarlock_tensor& x) {
  int64_t span = x.strides && x.count ? 1 : x.count;
  for (int i = 0; x.strides && x.count && i < x.rank; ++i) span += (x.shape[i] - 1) * x.strides[i];
  return size_t(span) * (x.dtype.bits / 8);
}

// A tensor keeps its address modulo this, and so its alignment and its distance from a guard page.
inline constexpr size_t kPageBytes = 4096;

class Wire {
 public:
  struct Closed {};

  Wire(FILE* in, FILE* out) : in_(in), out_(out) {}

  void put(int64_t number) { put_raw(&number, sizeof number); }
  void put(const void* data, int64_t bytes) {
    put(data ? bytes : kNone);
    if (data) put_raw(data, bytes);
  }
  void put_text(const char* text) { put(text, text ? __builtin_strlen(text) : 0); }
  void put_raw(const void* data, size_t bytes) {
    if (bytes && std::fwrite(data, 1, bytes, out_) != bytes) throw Closed();
  }
  void flush() {
    if (std::fflush(out_)) throw Closed();
  }

  template <class T = int64_t>
  T get() {
    T value;
    get_raw(&value, sizeof value);
    return value;
  }
  // Reads what `put` wrote, and says whether it was not null.
  bool get(std::string& bytes) {
    const int64_t size = get();
    bytes.resize(size == kNone ? 0 : size);
    get_raw(bytes.data(), bytes.size());
    return size != kNone;
  }
  void get_raw(void* data, size_t bytes) {
    if (bytes && std::fread(data, 1, bytes, in_) != bytes) throw Closed();
  }

 private:
  FILE *in_, *out_;
};

}  // namespace oarlock::emulator
