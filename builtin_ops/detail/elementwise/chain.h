// Evaluates a formula of elementwise ops, a block at a time: each step is a plain loop, but what it
// leaves for the next never gets beyond the L1 cache.
#pragma once

#include "../activation.h"
#include "elementwise.h"

namespace builtin::chain {

inline constexpr int kMostOperands = 6, kMostWords = 32;

// The words are these functions, then the activations in the order of their Kind, then the
// operands.
inline constexpr const char* kNames[] = {"add",     "subtract", "multiply", "divide",
                                         "maximum", "minimum",  "abs",      "erf",
                                         "exp",     "negative", "sqrt"};
enum Word : int {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMaximum,
  kMinimum,
  kAbs,
  kErf,
  kExp,
  kNegative,
  kSqrt,
  kActivation,                                           // plus its Kind
  kOperand = kActivation + int(activations::Kind::none)  // plus its number
};

inline int arity(int word) { return word >= kOperand ? 0 : word <= kMinimum ? 2 : 1; }

// Null for an activation with parameters, which a formula has no way to give.
constexpr const char* name_of(int word) {
  if (word < kActivation) return kNames[word];
  const activations::Row& row = activations::kRows[word - kActivation];
  return row.defaults.has_parameters ? nullptr : row.name;
}

struct Formula {
  int words[kMostWords], count = 0;
};

inline int find_word(const char* text, int64_t length, int64_t operands) {
  if (length == 1 && *text >= '0' && *text < '0' + operands) return kOperand + (*text - '0');
  for (int word = 0; word < kOperand; ++word) {
    const char* name = name_of(word);
    if (name && !__builtin_strncmp(text, name, length) && !name[length]) return word;
  }
  return -1;
}

inline Formula parse(ol::Str text, int64_t operands) {
  Formula formula;
  int depth = 0;
  for (int64_t begin = 0, end; begin < text.size(); begin = end + 1) {
    for (end = begin; end < text.size() && text.c_str()[end] != ' ';) ++end;
    if (end == begin) continue;
    const int word = find_word(text.c_str() + begin, end - begin, operands);
    OL_CHECK(word >= 0, "word ", formula.count + 1, " of the formula '", text,
             "' is neither a function nor an operand from 0 to ", operands - 1);
    OL_CHECK(formula.count < kMostWords, "the formula has more than ", kMostWords, " words");
    OL_CHECK(depth >= arity(word), "in the formula '", text, "', ", name_of(word),
             " lacks a value");
    depth += 1 - arity(word);
    formula.words[formula.count++] = word;
  }
  OL_CHECK(depth == 1 && formula.count > 1, "the formula is '", text,
           "', expected one that ends in a function and leaves one value");
  return formula;
}

template <class T, int... K, class F>
[[gnu::noinline]] void run(const Tile& tile, F function) {
  vector_kernel<T, T, F, K...>(tile, &function);
}

// The function is called, not unrolled: that takes a fraction of the time to build.
template <class T>
[[gnu::noinline]] void run_costly(const Tile& tile, ol::Vec<T> (*function)(ol::Vec<T>)) {
  vector_kernel<T, T, decltype(function), 0>(tile, &function);
}

template <class T, int kWord, activations::Cost kCost, class F>
void run_activation(const Tile& tile, F function) {
  if constexpr (activations::kRows[kWord - kActivation].defaults.has_parameters) {
    return;
  } else if constexpr (kCost == activations::kLight) {
    run<T, 0>(tile, function);
  } else {
    run_costly<T>(tile, function);
  }
}

template <class T>
void apply(int word, const Tile& tile) {
  using V = ol::Vec<T>;
  switch (word) {
    case kAdd:
      return run<T, 0, 1>(tile, [](V a, V b) { return a + b; });
    case kSubtract:
      return run<T, 0, 1>(tile, [](V a, V b) { return a - b; });
    case kMultiply:
      return run<T, 0, 1>(tile, [](V a, V b) { return a * b; });
    case kDivide:
      return run<T, 0, 1>(tile, [](V a, V b) { return a / b; });
    case kMaximum:
      return run<T, 0, 1>(tile, [](V a, V b) { return max(a, b); });
    case kMinimum:
      return run<T, 0, 1>(tile, [](V a, V b) { return min(a, b); });
    case kAbs:
      return run<T, 0>(tile, [](V x) { return ol::abs(x); });
    case kNegative:
      return run<T, 0>(tile, [](V x) { return -x; });
    case kSqrt:
      return run<T, 0>(tile, [](V x) { return ol::sqrt(x); });
    case kErf:
      return run_costly<T>(tile, [](V x) { return ol::erf(x); });
    case kExp:
      return run_costly<T>(tile, [](V x) { return ol::exp(x); });
#define CASE(name, cost, ...)                                                                \
  case kActivation + int(activations::Kind::name):                                           \
    return run_activation<T, kActivation + int(activations::Kind::name), activations::cost>( \
        tile, [](V x) { return Formulas<T>().name(x); });
      ACTIVATIONS(CASE)
#undef CASE
  }
}

// A Kernel, whose state is a Formula.
template <class T>
void evaluate(const Tile& tile, const void* state) {
  constexpr int64_t kBlock = 4096 / sizeof(T);
  const Formula& formula = *static_cast<const Formula*>(state);
  alignas(64) T results[kMostWords / 2][kBlock];  // one for each place of the stack
  Rows stack[kMostWords / 2];
  const int64_t width = tile.n < kBlock ? tile.n : kBlock, height = kBlock / width;
  for (int64_t row = 0; row < tile.rows; row += height) {
    for (int64_t column = 0; column < tile.n; column += width) {
      const int64_t rows = tile.rows - row < height ? tile.rows - row : height;
      const int64_t n = tile.n - column < width ? tile.n - column : width;
      for (int i = 0, depth = 0; i < formula.count; ++i, ++depth) {
        const int word = formula.words[i];
        if (word >= kOperand) {
          Rows& in = stack[depth] = tile.in[word - kOperand];
          in.data = static_cast<const T*>(in.data) + row * in.stride + (in.repeats ? 0 : column);
          continue;
        }
        depth -= arity(word);
        const bool is_last = i + 1 == formula.count;
        T* const to = is_last ? static_cast<T*>(tile.out) + row * tile.n + column : results[depth];
        apply<T>(word, {stack + depth, to, rows, n});
        stack[depth] = {to, n, false};
      }
    }
  }
}

}  // namespace builtin::chain
