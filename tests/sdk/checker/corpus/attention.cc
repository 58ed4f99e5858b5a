// Causal, so it never reads values that its reference multiplies by zero.
#include <oarlock/op.h>

#include <cmath>

using In = ol::In<float>;
using Out = ol::Out<float>;

float dot(const float* a, const float* b, int64_t d) {
  float sum = 0;
  for (int64_t c = 0; c < d; ++c) sum += a[c] * b[c];
  return sum;
}

void forward(In q, In k, In v, bool causal, Out y, Out lse) {
  const int64_t n = q.dim(0), d = q.dim(1), e = v.dim(1);
  const float scale = 1 / std::sqrt(float(d));
  ol::parallel_for(n, 2, [&](int64_t begin, int64_t end) {
    ol::Scratch<float> scores(n);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t seen = causal ? i + 1 : n;
      float top = -INFINITY, total = 0;
      for (int64_t j = 0; j < seen; ++j) {
        scores[j] = dot(&q[i * d], &k[j * d], d) * scale;
        top = std::fmax(top, scores[j]);
      }
      for (int64_t j = 0; j < seen; ++j) total += scores[j] = std::exp(scores[j] - top);
      for (int64_t c = 0; c < e; ++c) {
        float sum = 0;
        for (int64_t j = 0; j < seen; ++j) sum += scores[j] * v[j * e + c];
        y[i * e + c] = sum / total;
      }
      if (lse) lse[i] = top + std::log(total);
    }
  });
}

void backward(In q, In k, In v, In y, In lse, In g, bool causal, Out dq, Out dk, Out dv) {
  const int64_t n = q.dim(0), d = q.dim(1), e = v.dim(1);
  const float scale = 1 / std::sqrt(float(d));
  for (int64_t i = 0; i < n * d; ++i) dq[i] = dk[i] = 0;
  for (int64_t i = 0; i < n * e; ++i) dv[i] = 0;
  for (int64_t i = 0; i < n; ++i) {
    const float mean = dot(&g[i * e], &y[i * e], e);
    for (int64_t j = 0; j < (causal ? i + 1 : n); ++j) {
      const float p = std::exp(dot(&q[i * d], &k[j * d], d) * scale - lse[i]);
      const float ds = p * (dot(&g[i * e], &v[j * e], e) - mean) * scale;
      for (int64_t c = 0; c < e; ++c) dv[j * e + c] += p * g[i * e + c];
      for (int64_t c = 0; c < d; ++c) dq[i * d + c] += ds * k[j * d + c];
      for (int64_t c = 0; c < d; ++c) dk[j * d + c] += ds * q[i * d + c];
    }
  }
}

OL_OP(attention,
      "(q: f32[n, d], k: f32[n, d], v: f32[n, e], causal: bool = True)"
      " -> (y: f32[n, e], lse: saved f32[n]) where d >= 1",
      forward);
OL_GRAD(attention, "(q, k, v, y, lse, grad_y, causal) -> (grad_q, grad_k, grad_v)", backward);
