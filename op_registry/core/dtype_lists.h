// `where T in (f32, f16)`: the clauses of a schema that list a variable's dtypes.
#pragma once

#include "core/lexer.h"

namespace oarlock::core {

// Parses such a clause into `schema.allowed`, if one comes next. A dim or an attribute may be
// called T too, and `T in (1, 2)` is then an ordinary condition.
bool accept_dtype_list(Lexer& lexer, Schema& schema);

// The clause that lists this variable's dtypes.
std::string dtype_list_text(const Schema& schema, size_t variable);

}  // namespace oarlock::core
