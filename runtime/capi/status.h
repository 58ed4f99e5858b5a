// How a failure inside the library becomes a status and a message.
#pragma once

#include <oarlock/c_api.h>

#include "core/error.h"

namespace oarlock::capi {

using core::concat;

struct Refusal : std::runtime_error {
  Refusal(oarlock_status status, const std::string& message)
      : std::runtime_error(message), status(status) {}
  oarlock_status status;
};

template <class... Parts>
[[noreturn, gnu::cold]] void refuse(oarlock_status status, Parts... parts) {
  throw Refusal(status, concat(parts...));
}

template <class... Parts>
[[noreturn]] void bad_argument(Parts... parts) {
  refuse(OARLOCK_ERROR_ARGUMENT, parts...);
}

// Keeps the message of the exception that is being handled, and allocates nothing.
oarlock_status report_exception() noexcept;

// Every way into the library leads through here.
template <class Body>
oarlock_status guarded(const Body& body) noexcept {
  try {
    body();
    return OARLOCK_OK;
  } catch (...) {
    return report_exception();
  }
}

}  // namespace oarlock::capi
