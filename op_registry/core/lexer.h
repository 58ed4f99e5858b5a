// The tokens of schemas and the other macros' strings, and errors that point at one.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "core/schema.h"

namespace oarlock::core {

struct Token {
  enum Type { kName, kNumber, kString, kGroup, kSymbol, kEnd };
  Type type;
  std::string_view text;
  size_t offset;
};

class Lexer {
 public:
  explicit Lexer(std::string_view source);

  const Token& peek(size_t ahead = 0) const;
  const Token& next();
  bool at(std::string_view text, size_t ahead = 0) const { return peek(ahead).text == text; }
  bool accept(std::string_view text);
  void expect(std::string_view text);
  void expect_end() const;
  const Token& expect_name(std::string_view what);

  // Calls `item` for each of a list's items, up to and past `close`. A last comma is allowed.
  template <class Item>
  void items(std::string_view close, Item item) {
    while (!accept(close)) {
      item();
      if (!at(close) && !accept(",")) expected(concat("',' or '", close, "'"));
    }
  }

  // The value of the number or string that comes next.
  Constant literal(bool negated = false);

  // What has been read since `offset`, with a space for each run of white space.
  std::string since(size_t offset) const;

  [[noreturn]] void fail_at(size_t offset, const std::string& message) const;
  [[noreturn]] void expected(std::string_view what) const;

 private:
  Token scan(size_t offset) const;

  std::string_view source_;
  std::vector<Token> tokens_;
  size_t position_ = 0;
};

bool is_identifier(std::string_view text);

}  // namespace oarlock::core
