#include "runtime/capi/status.h"

#include <cstring>

#include "runtime/core/program.h"

namespace oarlock::capi {
namespace {

thread_local char last_message[1024];

oarlock_status keep(oarlock_status status, const char* message) {
  size_t length = strnlen(message, sizeof last_message - 1);
  while (length && (message[length] & 0xC0) == 0x80) --length;  // whole characters of UTF-8
  std::memcpy(last_message, message, length);
  last_message[length] = '\0';
  return status;
}

oarlock_status status_of(core::Fault fault) {
  switch (fault) {
    case core::Fault::kType:
    case core::Fault::kValue:
      return OARLOCK_ERROR_ARGUMENT;
    case core::Fault::kSchema:
    case core::Fault::kLibrary:
      return OARLOCK_ERROR_LIBRARY;
    case core::Fault::kKernel:
      return OARLOCK_ERROR_KERNEL;
    case core::Fault::kMemory:
      return OARLOCK_ERROR_MEMORY;
  }
  return OARLOCK_ERROR_INTERNAL;
}

}  // namespace

oarlock_status report_exception() noexcept {
  try {
    throw;
  } catch (const Refusal& error) {
    return keep(error.status, error.what());
  } catch (const core::Error& error) {
    return keep(status_of(error.fault), error.what());
  } catch (const runtime::Timeout& error) {
    return keep(OARLOCK_ERROR_TIMEOUT, error.what());
  } catch (const std::bad_alloc&) {
    return keep(OARLOCK_ERROR_MEMORY, "out of memory");
  } catch (const std::length_error&) {
    return keep(OARLOCK_ERROR_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return keep(OARLOCK_ERROR_INTERNAL, error.what());
  } catch (...) {
    return keep(OARLOCK_ERROR_INTERNAL, "something was thrown that is not a std::exception");
  }
}

}  // namespace oarlock::capi

const char* oarlock_last_error() { return oarlock::capi::last_message; }
