// Turns C++ functions into the ABI's constant records. Include <oarlock/op.h>, not this file.
#pragma once

#include <oarlock/abi.h>
#include <oarlock/detail/arguments.h>
#include <oarlock/detail/services.h>
#include <oarlock/detail/target.h>

#include <cstdint>
#include <type_traits>
#include <utility>

// Exported, gcc's inline variables would be one per process: in a library compiled by hand, the
// records of a kernel would be those of an earlier library's kernel of the same name.
#pragma GCC visibility push(hidden)
namespace oarlock::detail {

template <int Kind, int Flags = 0, class Element = void>
struct Describes {
  static constexpr oarlock_param param = {sizeof(oarlock_param), Kind, Flags, kDType<Element>};
};

// Param<P> describes the parameter type P to the host, and reads a P from its argument. A type
// without a specialisation still compiles: the host refuses it at load, by the parameter's name.
template <class P, class = void>
struct Param : Describes<OARLOCK_PARAM_UNKNOWN> {};

template <class P, int Kind, class Stored, int Flags = 0, class Element = void>
struct Points : Describes<Kind, Flags, Element> {
  static P read(void* argument) { return P(static_cast<Stored*>(argument)); }
};
template <class P, int Kind, class Stored = P>
struct Holds : Describes<Kind> {
  static P read(void* argument) { return P(*static_cast<Stored*>(argument)); }
};

template <class T>
struct Param<In<T>> : Points<In<T>, OARLOCK_PARAM_IN, oarlock_tensor, 0, T> {};
template <class T>
struct Param<Out<T>> : Points<Out<T>, OARLOCK_PARAM_OUT, oarlock_tensor, 0, T> {};
template <class T>
struct Param<InOut<T>> : Points<InOut<T>, OARLOCK_PARAM_INOUT, oarlock_tensor, 0, T> {};
template <>
struct Param<Shape> : Points<Shape, OARLOCK_PARAM_SHAPE, oarlock_tensor> {};
template <>
struct Param<OutShape> : Points<OutShape, OARLOCK_PARAM_OUT_SHAPE, oarlock_shape_sink> {};
template <>
struct Param<OutShapes>
    : Points<OutShapes, OARLOCK_PARAM_OUT_SHAPE, oarlock_shape_sink, OARLOCK_PARAM_IS_LIST> {};
template <>
struct Param<int64_t> : Holds<int64_t, OARLOCK_PARAM_INT> {};
template <>
struct Param<double> : Holds<double, OARLOCK_PARAM_FLOAT> {};
template <>
struct Param<bool> : Holds<bool, OARLOCK_PARAM_BOOL, int64_t> {};
template <>
struct Param<DType> : Holds<DType, OARLOCK_PARAM_DTYPE, oarlock_dtype> {};

template <class P>
struct Text : Describes<OARLOCK_PARAM_STR> {
  static P read(void* argument) {
    const oarlock_list& list = *static_cast<oarlock_list*>(argument);
    return P(static_cast<const char*>(list.items), list.count);
  }
};
template <>
struct Param<Str> : Text<Str> {};
template <>
struct Param<const char*> : Describes<OARLOCK_PARAM_STR> {
  static const char* read(void* argument) { return Text<Str>::read(argument).c_str(); }
};

template <class Inner, int Flag>
struct Wraps {
  static constexpr oarlock_param inner = Param<Inner>::param;
  static constexpr oarlock_param param = {sizeof(oarlock_param),
                                          inner.flags & Flag ? uint16_t{0} : inner.kind,
                                          inner.flags | Flag, inner.dtype};
};
template <class P, class Inner, class Item>
struct Sequence : Wraps<Inner, OARLOCK_PARAM_IS_LIST> {
  static P read(void* argument) {
    if (!argument) return P();
    const oarlock_list& list = *static_cast<oarlock_list*>(argument);
    const Item* first = static_cast<const Item*>(list.items);
    return P(first, first + list.count);
  }
};
template <class T>
struct Param<List<T>, std::enable_if_t<std::is_base_of_v<Shape, T>>>
    : Sequence<List<T>, T, const oarlock_tensor*> {};

// Unlike std::void_t, this keeps two specialisations apart for clang 14.
template <class>
struct Void {
  using type = void;
};

// The rest go by their members, so that std::string_view, std::string, std::optional and
// std::vector serve as well as our own types do, without their headers being included here.
template <class P>
struct Param<P, typename Void<typename P::traits_type>::type> : Text<P> {};

template <class P>
struct Param<P, typename Void<decltype(P().has_value())>::type>
    : Wraps<typename P::value_type, OARLOCK_PARAM_IS_OPTIONAL> {
  static P read(void* argument) {
    return argument ? P(Param<typename P::value_type>::read(argument)) : P();
  }
};

template <class P, class T = typename P::value_type>
using IfNumbers = std::enable_if_t<(std::is_same_v<T, int64_t> || std::is_same_v<T, double>) &&
                                   std::is_constructible_v<P, const T*, const T*>>;
template <class P>
struct Param<P, IfNumbers<P>> : Sequence<P, typename P::value_type, typename P::value_type> {};

template <auto Kernel, class... P>
struct Function {
  template <std::size_t... I>
  static void call([[maybe_unused]] void* const* arguments, std::index_sequence<I...>) {
    if constexpr (((Param<P>::param.kind != OARLOCK_PARAM_UNKNOWN) && ...)) {
      // Named values, so that a kernel may take them by value or by reference.
      [](P... values) { Kernel(values...); }(Param<P>::read(arguments[I])...);
    }
  }
  static void body(const void* arguments) {
    call(static_cast<void* const*>(arguments), std::index_sequence_for<P...>());
#ifdef __CUDACC__
    // A launch by <<<>>> leaves its error here. A shape function runs without a device.
    if (context()->device_type != OARLOCK_DEVICE_CUDA) return;
    if (const cudaError_t error = cudaGetLastError()) {
      fail(cudaGetErrorString(error), " (", cudaGetErrorName(error), ")");
    }
#endif
  }
  static void invoke(const oarlock_context* context, void* const* arguments) {
    enter(context, body, arguments);
  }
  static constexpr const oarlock_param* params[] = {&Param<P>::param..., nullptr};
  static constexpr oarlock_function record = {sizeof(oarlock_function), sizeof...(P), params,
                                              invoke};
};

template <auto Kernel, class Result, class... P>
constexpr const oarlock_function* function_record(Result (*)(P...)) {
  static_assert(std::is_void_v<Result>,
                "a kernel returns void: its outputs are ol::Out parameters");
  return &Function<Kernel, std::decay_t<P>...>::record;
}

template <auto... Kernels>
struct Functions {
  static constexpr const oarlock_function* items[] = {function_record<Kernels>(Kernels)...,
                                                      nullptr};
  static constexpr int64_t count = sizeof...(Kernels);
};

template <int64_t... Numbers>
struct Values {
  static constexpr int64_t items[] = {Numbers..., 0};
  static constexpr int64_t count = sizeof...(Numbers);
};

template <class F, class V>
constexpr oarlock_record make_record(int kind, int order, const char* unit, const char* file,
                                     int line, const char* op, const char* variant,
                                     const char* text) {
  return {sizeof(oarlock_record),
          kind,
          OARLOCK_RECORD_DEVICE,
          order,
          unit,
          file,
          line,
          op,
          variant,
          text,
          F::items,
          F::count,
          V::items,
          V::count};
}

}  // namespace oarlock::detail
#pragma GCC visibility pop

// The linker gathers the records into one section and defines its bounds, so nothing runs at load.
#define OARLOCK_RECORD(order, kind, op, variant, text, ...)                                     \
  static constexpr oarlock_record oarlock_record_##order =                                      \
      oarlock::detail::make_record<__VA_ARGS__>(kind, order, __BASE_FILE__, __FILE__, __LINE__, \
                                                op, variant, text);                             \
  [[gnu::used,                                                                                  \
    gnu::section(                                                                               \
        "oarlock_records")]] static const oarlock_record* oarlock_record_pointer_##order =      \
      &oarlock_record_##order
#define OARLOCK_EXPAND(...) OARLOCK_RECORD(__VA_ARGS__)
// The kind is pasted at once, since a user may have a macro of that name.
#define OARLOCK_FUNCTIONS(kind, op, variant, text, ...)                 \
  OARLOCK_EXPAND(__COUNTER__, OARLOCK_RECORD_##kind, op, variant, text, \
                 oarlock::detail::Functions<__VA_ARGS__>, oarlock::detail::Values<>)
#define OARLOCK_KNOB(op, variant, name, ...)                          \
  OARLOCK_EXPAND(__COUNTER__, OARLOCK_RECORD_KNOB, op, variant, name, \
                 oarlock::detail::Functions<>, oarlock::detail::Values<__VA_ARGS__>)

#if defined(__ELF__) && !defined(OARLOCK_DEVICE_PASS)
asm(".pushsection .note.oarlock, \"a\", %note\n"
    ".balign 4\n"
    ".long 8, 2f - 1f, 1\n"
    ".asciz \"oarlock\"\n"
    "1: .asciz \"" OARLOCK_TARGET
    "\"\n"
    "2: .balign 4\n"
    ".popsection");
#endif

extern "C" {
[[gnu::weak, gnu::visibility("hidden")]] extern const oarlock_record* __start_oarlock_records[];
[[gnu::weak, gnu::visibility("hidden")]] extern const oarlock_record* __stop_oarlock_records[];

// Weak, because every source of a library defines it.
[[gnu::weak, gnu::visibility("default")]] const oarlock_library* oarlock_library_entry() {
  static constexpr oarlock_library library = {sizeof(oarlock_library), OARLOCK_ABI_VERSION,
                                              __start_oarlock_records, __stop_oarlock_records};
  return &library;
}
}
