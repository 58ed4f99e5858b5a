// A user's ops that have no CPU form.
#include <oarlock/cuda.h>

namespace {

__global__ void cube_kernel(ol::In<float> x, ol::Out<float> y) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < x.size()) y[i] = x[i] * x[i] * x[i];
}

void cube(ol::In<float> x, ol::Out<float> y) {
  ol::launch(cube_kernel, (x.size() + 63) / 64, 64, 0, x, y);
}

__global__ void sum_kernel(int64_t first, ol::In<int64_t> second, ol::Out<int64_t> y) {
  y[0] = first + second[0];
}

void both_sides(ol::In<int64_t> first, ol::In<int64_t> second, ol::Out<int64_t> y) {
  OL_CHECK(first.data() != second.data(), "both are in one memory");
  OL_CHECK(first[0] >= 0, "first is negative");
  ol::launch(sum_kernel, 1, 1, 0, first[0], second, y);
}

}  // namespace

OL_OP(cube, "(x: f32[...]) -> (y: f32[...])", cube);
OL_OP(both_sides, "(first: host i64[1], second: i64[1]) -> (y: i64[1])", both_sides);
