// The simulator's stand-in for CUDA's header of this name.
#pragma once

#include <oarlock/detail/cudasim/cudasim.h>
