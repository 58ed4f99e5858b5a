#include "core/lexer.h"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdlib>

namespace oarlock::core {
namespace {

// Longer symbols come before their prefixes.
constexpr std::string_view kSymbols[] = {"->", "//", "<=", ">=", "==", "!=", "(",
                                         ")",  "[",  "]",  ",",  ":",  "=",  "|",
                                         "?",  "+",  "-",  "*",  "%",  "<",  ">"};

struct Slip {
  char written;
  std::string_view advice;
};
constexpr Slip kSlips[] = {{'/', "division is '//', which rounds down"},
                           {'&', "conditions are joined by ',' or 'and'"},
                           {'!', "negation is 'not'"},
                           {'.', "a group of dims is '...'"}};

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }
bool is_word(char c) { return is_letter(c) || is_digit(c); }
bool is_space(char c) { return c == ' ' || c == '\t' || c == '\n' || c == '\r'; }
bool starts_character(char byte) { return (byte & 0xC0) != 0x80; }  // in UTF-8

using std::from_chars;
#ifndef __cpp_lib_to_chars
// Android's libc++ reads only integers. The decimal point there is the same in every locale.
std::from_chars_result from_chars(const char* first, const char*, double& value) {
  char* end = nullptr;
  errno = 0;
  value = std::strtod(first, &end);
  return {end, errno == ERANGE ? std::errc::result_out_of_range : std::errc()};
}
#endif

}  // namespace

bool is_identifier(std::string_view text) {
  return !text.empty() && is_letter(text[0]) && std::all_of(text.begin(), text.end(), is_word);
}

Lexer::Lexer(std::string_view source) : source_(source) {
  if (source.size() > kMaxSchemaBytes) {
    fail(Fault::kSchema, "a schema has at most ", kMaxSchemaBytes, " bytes, and this one has ",
         source.size());
  }
  size_t offset = 0;
  do {
    while (offset < source.size() && is_space(source[offset])) ++offset;
    tokens_.push_back(scan(offset));
    offset += tokens_.back().text.size();
  } while (tokens_.back().type != Token::kEnd);
}

Token Lexer::scan(size_t offset) const {
  const std::string_view rest = source_.substr(offset);
  const auto at = [&](size_t i) { return i < rest.size() ? rest[i] : '\0'; };
  const auto token = [&](Token::Type type, size_t size) {
    return Token{type, rest.substr(0, size), offset};
  };
  const auto word_end = [&](size_t i) {
    while (is_word(at(i))) ++i;
    return i;
  };
  if (rest.empty()) return token(Token::kEnd, 0);
  if (is_letter(rest[0])) return token(Token::kName, word_end(0));
  if (rest.substr(0, 3) == "...") return token(Token::kGroup, word_end(3));
  if (is_digit(rest[0]) || (rest[0] == '.' && is_digit(at(1)))) {
    size_t end = word_end(0);
    if (at(end) == '.') end = word_end(end + 1);
    const bool exponent = rest[end - 1] == 'e' || rest[end - 1] == 'E';
    if (exponent && (at(end) == '-' || at(end) == '+')) end = word_end(end + 1);
    return token(Token::kNumber, end);
  }
  if (rest[0] == '"' || rest[0] == '\'') {
    const char ends[] = {rest[0], '\n', '\0'};
    const size_t end = rest.find_first_of(ends, 1, sizeof ends);
    if (at(end) != rest[0]) fail_at(offset, "this string has no closing quote");
    return token(Token::kString, end + 1);
  }
  for (std::string_view symbol : kSymbols) {
    if (rest.substr(0, symbol.size()) == symbol) return token(Token::kSymbol, symbol.size());
  }
  for (const Slip& slip : kSlips) {
    if (rest[0] == slip.written) fail_at(offset, concat("unexpected character: ", slip.advice));
  }
  fail_at(offset, "unexpected character");
}

const Token& Lexer::peek(size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& Lexer::next() {
  const Token& token = peek();
  if (token.type != Token::kEnd) ++position_;
  return token;
}

bool Lexer::accept(std::string_view text) {
  if (!at(text)) return false;
  next();
  return true;
}

void Lexer::expect(std::string_view text) {
  if (!accept(text)) expected(concat("'", text, "'"));
}

void Lexer::expect_end() const {
  if (peek().type != Token::kEnd) expected("the end");
}

const Token& Lexer::expect_name(std::string_view what) {
  if (peek().type != Token::kName) expected(what);
  return next();
}

Constant Lexer::literal(bool negated) {
  const Token& token = next();
  if (token.type == Token::kString) return std::string(token.text.substr(1, token.text.size() - 2));
  const std::string digits = concat(negated ? "-" : "", token.text);
  const auto convert = [&](auto value) -> Constant {
    const char* last = digits.data() + digits.size();
    const auto [end, error] = from_chars(digits.data(), last, value);
    if (error == std::errc::result_out_of_range)
      fail_at(token.offset, "this number is out of range");
    if (error != std::errc() || end != last) fail_at(token.offset, "this is not a number");
    return value;
  };
  return std::all_of(token.text.begin(), token.text.end(), is_digit) ? convert(int64_t{})
                                                                     : convert(double{});
}

std::string Lexer::since(size_t offset) const {
  size_t first = position_;
  while (first > 0 && tokens_[first - 1].offset >= offset) --first;
  std::string text;
  for (size_t i = first; i < position_; ++i) {
    if (i > first && is_space(source_[tokens_[i].offset - 1])) text += ' ';
    text += tokens_[i].text;
  }
  return text;
}

void Lexer::fail_at(size_t offset, const std::string& message) const {
  const std::string_view before = source_.substr(0, offset);
  const size_t start = before.rfind('\n') + 1;  // npos + 1 is 0
  std::string line(source_.substr(start, source_.find('\n', offset) - start));
  std::replace_if(line.begin(), line.end(), [](unsigned char c) { return c < ' '; }, ' ');
  const size_t column = std::count_if(before.begin() + start, before.end(), starts_character);
  const std::string row =
      start ? concat("line ", 1 + std::count(before.begin(), before.end(), '\n'), ", ") : "";
  fail(Fault::kSchema, message, " (", row, "column ", column + 1, ")\n  ", line, "\n  ",
       std::string(column, ' '), "^");
}

void Lexer::expected(std::string_view what) const {
  const Token& found = peek();
  fail_at(found.offset,
          concat("expected ", what, ", found ",
                 found.type == Token::kEnd ? "the end" : concat("'", found.text, "'")));
}

}  // namespace oarlock::core
