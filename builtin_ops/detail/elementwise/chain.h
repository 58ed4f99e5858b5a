// Evaluates a formula of elementwise ops, a block at a time: each step is a plain loop, but what it
// leaves for the next never gets beyond the L1 cache.
#pragma once

#include "../activation.h"
#include "elementwise.h"

namespace builtin::chain {

inline constexpr int kMostOperands = 6, kMostWords = 32;

template <class T, int... K, class F>
[[gnu::noinline]] void run(const Tile& tile, F function) {
  vector_kernel<T, T, F, K...>(tile, &function);
}

// The function is called, not unrolled: that takes a fraction of the time to build.
template <class T>
[[gnu::noinline]] void run_costly(const Tile& tile, ol::Vec<T> (*function)(ol::Vec<T>)) {
  vector_kernel<T, T, decltype(function), 0>(tile, &function);
}

// A function or an operand.
struct Word {
  const char* name;  // null for an activation with parameters, which a formula has no way to give
  int arity;
  void (*apply)(const Tile&);
  int operand = 0;
};

template <class T, activations::Cost kCost, bool kIsWord, class F>
void run_unary(const Tile& tile, [[maybe_unused]] F function) {
  if constexpr (kIsWord && kCost == activations::kLight) run<T, 0>(tile, function);
  if constexpr (kIsWord && kCost == activations::kHeavy) run_costly<T>(tile, function);
}

// clang-format off
#define BINARY(name, formula) \
  {name, 2, [](const Tile& tile) { run<T, 0, 1>(tile, [](V a, V b) { return formula; }); }},
#define UNARY(name, cost, is_word, formula)                                         \
  {is_word ? name : nullptr, 1, [](const Tile& tile) {                              \
     run_unary<T, activations::cost, is_word>(tile, [](V x) { return formula; }); }},
#define ACTIVATION(name, cost, ...)                                                             \
  UNARY(#name, cost, !activations::kRows[int(activations::Kind::name)].defaults.has_parameters, \
        Formulas<T>().name(x))

// Its arity is -1 if there is no such word.
template <class T>
Word find_word(const char* text, int64_t length, int64_t operands) {
  using V = ol::Vec<T>;
  static constexpr Word kFunctions[] = {
      BINARY("add", a + b)
      BINARY("subtract", a - b)
      BINARY("multiply", a * b)
      BINARY("divide", a / b)
      BINARY("maximum", max(a, b))
      BINARY("minimum", min(a, b))
      UNARY("abs", kLight, true, ol::abs(x))
      UNARY("negative", kLight, true, -x)
      UNARY("sqrt", kLight, true, ol::sqrt(x))
      UNARY("erf", kHeavy, true, ol::erf(x))
      UNARY("exp", kHeavy, true, ol::exp(x))
      ACTIVATIONS(ACTIVATION)};
  // clang-format on
  if (length == 1 && *text >= '0' && *text < '0' + operands) return {"", 0, nullptr, *text - '0'};
  for (const Word& word : kFunctions) {
    if (word.name && !__builtin_strncmp(text, word.name, length) && !word.name[length]) return word;
  }
  return {"", -1, nullptr};
}

struct Formula {
  Word words[kMostWords];
  int count = 0;
};

template <class T>
Formula parse(ol::Str text, int64_t operands) {
  Formula formula;
  int depth = 0;
  for (int64_t begin = 0, end; begin < text.size(); begin = end + 1) {
    for (end = begin; end < text.size() && text.c_str()[end] != ' ';) ++end;
    if (end == begin) continue;
    const Word word = find_word<T>(text.c_str() + begin, end - begin, operands);
    OL_CHECK(word.arity >= 0, "word ", formula.count + 1, " of the formula '", text,
             "' is neither a function nor an operand from 0 to ", operands - 1);
    OL_CHECK(formula.count < kMostWords, "the formula has more than ", kMostWords, " words");
    OL_CHECK(depth >= word.arity, "in the formula '", text, "', ", word.name, " lacks a value");
    depth += 1 - word.arity;
    formula.words[formula.count++] = word;
  }
  OL_CHECK(depth == 1 && formula.count > 1, "the formula is '", text,
           "', expected one that ends in a function and leaves one value");
  return formula;
}

// A Kernel, whose state is a Formula.
template <class T>
void evaluate(const Tile& tile, const void* state) {
  constexpr int64_t kBlock = 4096 / sizeof(T);
  const Formula& formula = *static_cast<const Formula*>(state);
  alignas(64) T results[kMostWords / 2][kBlock];  // one for each place of the stack
  Rows stack[kMostWords / 2];
  const int64_t width = least(tile.n, kBlock), height = kBlock / width;
  for (int64_t row = 0; row < tile.rows; row += height) {
    for (int64_t column = 0; column < tile.n; column += width) {
      const int64_t rows = least(tile.rows - row, height), n = least(tile.n - column, width);
      for (int i = 0, depth = 0; i < formula.count; ++i, ++depth) {
        const Word& word = formula.words[i];
        if (word.arity == 0) {
          Rows& in = stack[depth] = tile.in[word.operand];
          in.data = static_cast<const T*>(in.data) + row * in.stride + (in.repeats ? 0 : column);
          continue;
        }
        depth -= word.arity;
        const bool is_last = i + 1 == formula.count;
        T* const to = is_last ? static_cast<T*>(tile.out) + row * tile.n + column : results[depth];
        word.apply({stack + depth, to, rows, n});
        stack[depth] = {to, n, false};
      }
    }
  }
}

}  // namespace builtin::chain
