// KernelTuner's C back end calls a function that times itself, in milliseconds.
#include <time.h>

#include "blocked_matmul.h"

extern "C" float matmul(const float* a, const float* b, float* c, int size) {
  timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  blocked_matmul(a, b, c, size, size, size);
  clock_gettime(CLOCK_MONOTONIC, &end);
  return 1e3f * (end.tv_sec - start.tv_sec) + 1e-6f * (end.tv_nsec - start.tv_nsec);
}
