// Four items at a time where the tensors are aligned, on a grid of limited size.
#include <oarlock/cuda.h>

__global__ void times(const float* x, const float* factor, float* y, int64_t n, int64_t quads) {
  const int64_t first = blockIdx.x * blockDim.x + threadIdx.x, stride = gridDim.x * blockDim.x;
  const float k = __ldg(factor);
  for (int64_t i = first; i < quads; i += stride) {
    const float4 v = reinterpret_cast<const float4*>(x)[i];
    reinterpret_cast<float4*>(y)[i] = make_float4(v.x * k, v.y * k, v.z * k, v.w * k);
  }
  for (int64_t i = 4 * quads + first; i < n; i += stride) y[i] = x[i] * k;
}

void scale(ol::In<float> x, ol::In<float> factor, ol::Out<float> y) {
  const bool aligned = (uintptr_t(x.data()) | uintptr_t(y.data())) % sizeof(float4) == 0;
  const int64_t n = x.size(), blocks = min((n + 255) / 256, int64_t{256});
  ol::launch(times, blocks, 256, 0, x.data(), factor.data(), y.data(), n, aligned ? n / 4 : 0);
}

OL_CUDA(scale, scale);
