// How OL_CHECK fails a call. Include <oarlock/op.h>, not this file.
#pragma once

#include <cstdint>

namespace oarlock::detail {

// Unwinds a kernel or a chunk as far as the ABI. Without text, the host already knows the cause.
class Failure {
 public:
  const char* text() const { return text_; }

  void add(const char* part) {
    while (*part && size_ + 1 < kCapacity) text_[size_++] = *part++;
    text_[size_] = '\0';
  }
  void add(double number) { print("%g", number); }
  template <class T, class = decltype(T() % 2)>
  void add(T number) {
    print("%lld", static_cast<long long>(number));
  }
  template <class T>
  auto add(const T& text) -> decltype(void(text.c_str())) {
    add(text.c_str());
  }
  template <class T, class = decltype(&T::dims)>
  auto add(const T& shape) -> decltype(void(shape.rank())) {
    add("(");
    for (int i = 0; i < shape.rank(); ++i) {
      add(i ? ", " : "");
      add(shape.dims()[i]);
    }
    add(shape.rank() == 1 ? ",)" : ")");
  }

 private:
  template <class T>
  void print(const char* format, T number) {
    char digits[32];
    __builtin_snprintf(digits, sizeof digits, format, number);
    add(static_cast<const char*>(digits));
  }

  static constexpr int kCapacity = 512;
  char text_[kCapacity] = "";
  int size_ = 0;
};

// Takes its parts by value, so that a check in a loop doesn't force them out of registers.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Parts... parts) {
  Failure failure;
  (failure.add(parts), ...);
  throw failure;
}

}  // namespace oarlock::detail
