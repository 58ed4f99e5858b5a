// Runs one block without a host, so that an emulator can try the switch between fibers.
#include <oarlock/detail/cudasim/cudasim.h>

using namespace oarlock::detail::cudasim;

static int sum;
static double last;

// Whole numbers and floats both live across each switch.
static void kernel(const void*) {
  int own = threadIdx.x;
  double mine = own + 0.5;
  for (int turn = 0; turn < 3; ++turn) own += __syncthreads_count(1) - 100, mine += own % 2 / 3.0;
  atomicAdd(&sum, own);
  last = mine;
}

int main() {
  const auto registers = [] { return Registers{&threadIdx, &blockIdx, &blockDim, &gridDim}; };
  const Launch launch{kernel, nullptr, 0, nullptr, 1, 100, 0, registers, nullptr};
  const bool ran = Plain::here().begin(launch, false) && Plain::here().run(0);
  printf("%d %d %g\n", !ran, sum, last);
}
