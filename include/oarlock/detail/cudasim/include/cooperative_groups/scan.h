// The simulator's stand-in for CUDA's header of this name.
#pragma once

#include <cooperative_groups/reduce.h>
