// Powers on CUDA, for float32.
#include "detail/cuda/elementwise.h"

namespace builtin::cuda {

struct Raise {
  // Models square whole tensors, in variances.
  __device__ float operator()(float a, float b) const { return b == 2 ? a * a : powf(a, b); }
};

void power(ol::In<float> a, ol::In<float> b, ol::Out<float> y) { map(a, b, y, Raise()); }
CUDA_FORM(power, power);

}  // namespace builtin::cuda
