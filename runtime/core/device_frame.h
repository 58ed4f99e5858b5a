// What a run on a device writes besides its frame: a stream, and values in device memory.
//
// The frame still has every shape, and all data that is on the host. Data is followed by root, as
// `tensors[root].data` of the frame or of this, and each step's arguments are pointed at it.
#pragma once

#include "runtime/core/frame.h"
#include "runtime/core/plan.h"
#include "runtime/core/program.h"

namespace oarlock::runtime {

class DeviceFrame {
 public:
  DeviceFrame(const Program& program, Frame& frame);

  const Queue queue;

  // Whether a feed, or a root that an earlier segment wrote, is in that memory.
  bool holds(int root, Side side) const { return held_[root] >> side & 1; }
  // The frame's tensor has just been given a feed, whose data is on that side.
  void feed(int value, Side side);

  // A node's arguments, with the data that is on the device for all but `host` parameters.
  void* const* slots(int node) { return point(node, kDevice); }
  void set_constant(int root, void* data) { tensors_[root].data = data; }

  // These four follow a plan.
  void begin(const Plan& plan);
  void transfer(const Placement& to, std::byte* host_arena);
  void place(const Placement& output);
  void launch(const Step& step);

  // Gives the frame the value's data for the rest of its life.
  void fetch(int value);
  // The value's data, in device memory that the caller then owns.
  DeviceBuffer take(int value);
  void release(int root) { buffers_[root].reset(); }

  // Waits for what a failed run has queued, which may read its feeds and its plans.
  void abandon() noexcept;
  void end_run() noexcept;

 private:
  void* const* point(int node, Side side);
  void copy(void* to, const void* from, int64_t bytes, Copy way);
  int root_of(int value) const { return program_.schedule.values[value].root; }

  const Program& program_;
  Frame& frame_;
  // All by value.
  std::vector<Tensor> tensors_;
  std::vector<DeviceBuffer> buffers_;
  std::vector<uint8_t> held_;  // a bit for each side; copies in an arena don't count

  Slots slots_;
  Reserve<DeviceBuffer> arena_;
  std::byte* arena_data_ = nullptr;
};

}  // namespace oarlock::runtime
