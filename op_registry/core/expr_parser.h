// Dims and conditions: Python's grammar for the operators that they have.
#pragma once

#include "core/lexer.h"
#include "core/schema.h"

namespace oarlock::core {

// Parsing leaves every bare name a kDim: an attribute may be declared after a dim that reads it.
Expr parse_expr(Lexer& lexer);
Expr parse_dim(Lexer& lexer);

// These tie the names to the schema's, and check the types.
void resolve_dim(Expr& dim, const Schema& schema, const Lexer& lexer);
void resolve_condition(Expr& condition, const Schema& schema, const Lexer& lexer);

}  // namespace oarlock::core
