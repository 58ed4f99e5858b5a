// What differs from one export to the next. exporting/linking.py writes the definitions.
#pragma once

#include <oarlock/abi.h>

namespace oarlock::capi {

using Constructor = void (*)();

// One target of one op library, with one combination of its macro knobs.
struct LinkedOps {
  const char* name;
  const char* unit;
  const char* fingerprint;
  const char* macros;  // this and the key are as core/macros.h has them
  const char* key;
  const oarlock_record* const* records_begin;
  const oarlock_record* const* records_end;
  // Those of its static objects. They may use the target's instructions, so no loader runs them.
  const Constructor* constructors_begin;
  const Constructor* constructors_end;
};

// A library's rows are adjacent, and a null name ends the table.
extern const LinkedOps kLinkedOps[];
extern const char kVersion[];

}  // namespace oarlock::capi
