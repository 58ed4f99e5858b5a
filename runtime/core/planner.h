// Makes plans: infers shapes, computes what needs no feed's data, chooses kernels, places buffers.
#pragma once

#include "runtime/core/frame.h"
#include "runtime/core/plan.h"
#include "runtime/core/program.h"

namespace oarlock::runtime {

// Runs the nodes that read constants alone. The plan has no steps.
std::shared_ptr<Plan> fold_constants(Program& program, Frame& frame, int threads);

// The frame holds the shapes of all that comes before the segment, and the data of its `contents`.
// Afterwards it holds the segment's shapes too.
std::shared_ptr<Plan> plan_segment(Program& program, const Segment& segment, Frame& frame,
                                   int threads, Clock::time_point deadline);

// Leaves in the frame the shapes of all nodes but those that data shapes. The feeds need no data,
// and the plan is not for running.
std::shared_ptr<Plan> plan_shapes(Program& program, Frame& frame, int threads);

}  // namespace oarlock::runtime
