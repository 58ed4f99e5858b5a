// The traits that follow a schema's outputs: promises to the passes, which a call never reads.
#pragma once

#include "core/lexer.h"

namespace oarlock::core {

// Reads traits up to `where` or the end. Throws Fault::kSchema at one that the schema can't have.
void parse_traits(Lexer& lexer, Schema& schema);
// The part of that check which needs the conditions.
void check_trait_conditions(const Lexer& lexer, const Schema& schema);

}  // namespace oarlock::core
