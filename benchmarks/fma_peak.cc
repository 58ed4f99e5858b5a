// The most multiply-adds that a core can do: independent chains that never leave the registers.
#include <oarlock/op.h>
#include <oarlock/vec.h>

void fma_peak(int64_t steps, double factor, ol::Out<float> total, ol::Out<int64_t> flops) {
  using V = ol::Vec<float>;
  constexpr int kChains = 12;  // more than two units with a latency of five cycles can hold
  const V x = float(factor);
  V chains[kChains], sum;
#pragma GCC unroll 16
  for (int i = 0; i < kChains; ++i) chains[i] = V::iota(i);
  for (int64_t step = 0; step < steps; ++step) {
#pragma GCC unroll 16
    for (int i = 0; i < kChains; ++i) chains[i] = fma(chains[i], x, x);
  }
#pragma GCC unroll 16
  for (int i = 0; i < kChains; ++i) sum += chains[i];
  total[0] = reduce_sum(sum);
  flops[0] = 2 * steps * kChains * V::size;
}

OL_OP(fma_peak, "(steps: int, factor: float = 0.5) -> (total: f32[], flops: i64[])", fma_peak);
