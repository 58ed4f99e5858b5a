// The core as a table of functions, for code that may be linked apart from it.
//
// A process has one registry, one pool and one tuning table. The graph runtime calls nothing of the
// core's but inline code and this table, so it shares them whether it is in the same library or
// not.
#pragma once

#include "core/invoke.h"
#include "core/registry.h"

namespace oarlock::core {

struct Engine {
  decltype(&core::find_op) find_op;
  decltype(&core::num_threads) num_threads;
  void (Call::*infer)();
  decltype(&core::choose) choose;
  decltype(&core::has_work) has_work;
  decltype(&core::prepare) prepare;
  decltype(&core::launch) launch;
  Services& services;
  const std::atomic<uint64_t>& tuning_generation;
  decltype(&core::on_device) on_device;
  decltype(&core::backend_of) backend_of;
};

const Engine& engine();

}  // namespace oarlock::core
