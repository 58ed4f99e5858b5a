// Ops that are wrong only where AVX-512 or VNNI is compiled in.
#include <immintrin.h>
#include <oarlock/op.h>

void twice(ol::In<float> x, ol::Out<float> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = 2 * x[i];
}
OL_OP(twice, "(x: f32[n]) -> (y: f32[n])", twice);

#ifdef __AVX512F__
void masked(ol::In<float> x, ol::Out<float> y, int extra_lanes_read) {
  for (int64_t i = 0; i < x.size(); i += 16) {
    const auto first = [&](int64_t n) { return __mmask16(n < 16 ? (1 << n) - 1 : 0xFFFF); };
    const __m512 v = _mm512_maskz_loadu_ps(first(x.size() - i + extra_lanes_read), &x[i]);
    volatile __m512 sum = v + v;
    _mm512_mask_storeu_ps(&y[i], first(x.size() - i), sum);
  }
}
void right(ol::In<float> x, ol::Out<float> y) { masked(x, y, 0); }
void reads_too_much(ol::In<float> x, ol::Out<float> y) { masked(x, y, 1); }
OL_VARIANT(twice, right, right);
OL_VARIANT(twice, reads_too_much, reads_too_much);
#endif

// vpdpbusd takes its first bytes as unsigned.
void square(ol::In<int8_t> x, ol::Out<int32_t> y) {
  for (int64_t i = 0; i < x.size(); ++i) {
#ifdef __AVX512VNNI__
    const __m512i bytes = _mm512_set1_epi32(uint8_t(x[i]));
    y[i] = __v16si(_mm512_dpbusd_epi32(_mm512_setzero_si512(), bytes, bytes))[0];
#else
    y[i] = x[i] * x[i];
#endif
  }
}
OL_OP(square, "(x: i8[n]) -> (y: i32[n])", square);
