// Runs named pieces of vec.h on arrays from stdin, so that numpy can judge any target, also under
// an emulator. A request is the line "DTYPE KERNEL n in_bytes out_bytes", then the input; the
// reply is the output. Both end at a guard page.
#include <oarlock/vec.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

namespace {

struct Request {
  char kernel[64];
  int64_t n;
  const void* in;
  void* out;

  bool is(const char* name) const { return strcmp(kernel, name) == 0; }
};

template <class T>
using Function = ol::Vec<T> (*)(ol::Vec<T>, ol::Vec<T>, ol::Vec<T>);

#define FUNCTION(name, expression)                               \
  if (strcmp(wanted, name) == 0) {                               \
    return [](V a, [[maybe_unused]] V b, [[maybe_unused]] V c) { \
      (void)a;                                                   \
      return V(expression);                                      \
    };                                                           \
  }
#define PREDICATE(name, mask) FUNCTION(name, select(mask, 1, V()))

template <class T>
Function<T> find_function(const char* wanted) {
  using V = ol::Vec<T>;
  FUNCTION("add", a += b)
  FUNCTION("subtract", a -= b)
  FUNCTION("multiply", a *= b)
  FUNCTION("divide", a /= b)
  FUNCTION("negative", -a)
  FUNCTION("with_scalars", 7 - a * 2)
  FUNCTION("fma", ol::fma(a, b, c))
  FUNCTION("fma_scalar", ol::fma(2, a, 1))
  FUNCTION("maximum", ol::max(a, b))
  FUNCTION("minimum", ol::min(a, b))
  FUNCTION("relu", max(a, 0))
  FUNCTION("scalar_first", min(5, max(1, a)))
  FUNCTION("clamp", clamp(a, b, c))
  FUNCTION("abs", abs(a))
  FUNCTION("floor", floor(a))
  FUNCTION("ceil", ceil(a))
  FUNCTION("round", round(a))
  FUNCTION("select", select(a < b, c, a))
  PREDICATE("equal", a == b)
  PREDICATE("not_equal", a != b)
  PREDICATE("less_equal", a <= b)
  PREDICATE("greater", a > b)
  PREDICATE("greater_equal", a >= b)
  PREDICATE("mask_logic", (((a < b) & !(b < c)) | (a == c)) ^ ~(a < c))
  FUNCTION("iota", V::iota(3))
  FUNCTION("lanes", (b.set(V::size - 1, a[1]), b.set(0, (a < c)[1]), b))
  FUNCTION("any", T(any(a != 0)))
  FUNCTION("all", T(all(a != 0)))
  FUNCTION("reduce_sum", reduce_sum(a))
  FUNCTION("reduce_max", reduce_max(a))
  FUNCTION("reduce_min", reduce_min(a))
  if constexpr (T(0.5) > 0) {
    using Integer = ol::detail::isa::Signed<T>;
    FUNCTION("sqrt", sqrt(a))
    FUNCTION("copysign", copysign(a, b))
    FUNCTION("truncate", ol::convert<T>(ol::convert<Integer>(a)))
    FUNCTION("next_bits", ol::bit_cast<T>(ol::bit_cast<Integer>(a) + 1))
  } else {
    FUNCTION("bit_logic", ((a &= b) |= ~c) ^= b)
    FUNCTION("shift_left", a <<= 3)
    FUNCTION("shift_right", a >>= 3)
    FUNCTION("shift_by_lane", (a << (b & 7)) >> (c & 7))
  }
  return nullptr;
}

// The input is three arrays of n elements.
template <class T>
void apply(Function<T> function, const T* in, T* out, int64_t n) {
  using V = ol::Vec<T>;
  ol::for_lanes<T>(n, [&](int64_t i, auto lanes) {
    function(V::load(in + i, lanes), V::load(in + n + i, lanes), V::load(in + 2 * n + i, lanes))
        .store(out + i, lanes);
  });
}

template <class T, class From, class To>
void copy(const Request& request) {
  ol::for_lanes<T>(request.n, [&](int64_t i, auto lanes) {
    ol::Vec<T>::load(static_cast<const From*>(request.in) + i, lanes)
        .store(static_cast<To*>(request.out) + i, lanes);
  });
}

// "load:U" and "store:U" convert from and to U; "fill:U" gives all lanes of one partial load.
template <class T, class U>
bool run_storage(const Request& request, const char* name) {
  const char* colon = strchr(request.kernel, ':');
  if (!colon || strcmp(colon + 1, name) != 0) return false;
  if (request.kernel[0] == 'l') copy<T, U, T>(request);
  if (request.kernel[0] == 's') copy<T, T, U>(request);
  if (request.kernel[0] == 'f') {
    ol::Vec<T>::load(static_cast<const U*>(request.in), request.n, 9)
        .store(static_cast<T*>(request.out));
  }
  return true;
}

template <class T>
bool run(const Request& request, const char* dtype) {
  using V = ol::Vec<T>;
  const T* in = static_cast<const T*>(request.in);
  T* out = static_cast<T*>(request.out);
  if (Function<T> function = find_function<T>(request.kernel)) {
    return apply(function, in, out, request.n), true;
  }
  if (request.is("size")) return out[0] = V::size, true;
  if (request.is("store_count")) return V::iota(1).store(out, request.n), true;
  if (request.is("first")) return select(V::Mask::first(request.n), V(1), 0).store(out), true;
  if constexpr (sizeof(T) >= 4) {
    if (request.is("transpose")) {
      V rows[V::size];
      for (int i = 0; i < V::size; ++i) rows[i] = V::load(in + i * V::size);
      transpose(rows);
      for (int i = 0; i < V::size; ++i) rows[i].store(out + i * V::size);
      return true;
    }
    if (run_storage<T, int8_t>(request, "int8")) return true;
    if (run_storage<T, bool>(request, "bool")) return true;
  }
  if constexpr (sizeof(T) == 8) {
    if (run_storage<T, float>(request, "float32")) return true;
    if (run_storage<T, int32_t>(request, "int32")) return true;
  }
  if constexpr (ol::detail::isa::is_same<T, float>) {
    if (run_storage<T, uint8_t>(request, "uint8")) return true;
    if (run_storage<T, int16_t>(request, "int16")) return true;
    if (run_storage<T, ol::f16>(request, "f16")) return true;
    if (run_storage<T, ol::bf16>(request, "bf16")) return true;
    if (run_storage<T, ol::f8e4m3>(request, "f8e4m3")) return true;
    if (run_storage<T, ol::f8e5m2>(request, "f8e5m2")) return true;
  }
  return run_storage<T, T>(request, dtype);
}

// Memory that ends where a page without access begins.
struct Guarded {
  size_t length;
  char* start;
  char* data;

  explicit Guarded(size_t bytes) {
    const size_t page = sysconf(_SC_PAGESIZE);
    length = (bytes / page + 2) * page;
    start = static_cast<char*>(
        mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (start == MAP_FAILED || mprotect(start + length - page, page, PROT_NONE) != 0) abort();
    data = start + length - page - bytes;
  }
  ~Guarded() { munmap(start, length); }
};

}  // namespace

int main() {
  Request request;
  char line[256], dtype[16];
  long n, in_bytes, out_bytes;
  while (fgets(line, sizeof line, stdin)) {
    if (sscanf(line, "%15s %63s %ld %ld %ld", dtype, request.kernel, &n, &in_bytes, &out_bytes) !=
        5)
      return 2;
    const Guarded in(in_bytes), out(out_bytes);
    if (long(fread(in.data, 1, in_bytes, stdin)) != in_bytes) return 2;
    request.n = n, request.in = in.data, request.out = out.data;
#define RUN(T, name) (strcmp(dtype, name) == 0 && run<T>(request, name))
    if (!(RUN(float, "float32") || RUN(double, "float64") || RUN(int8_t, "int8") ||
          RUN(uint8_t, "uint8") || RUN(int16_t, "int16") || RUN(int32_t, "int32") ||
          RUN(int64_t, "int64") || RUN(uint16_t, "uint16") || RUN(uint32_t, "uint32") ||
          RUN(uint64_t, "uint64")))
      return 3;
    fwrite(out.data, 1, out_bytes, stdout);
    fflush(stdout);
  }
}
