// Writes each token's key into its slot of a paged cache. A slot of -1 marks a padding token.
#include <oarlock/op.h>

void kv_write(ol::InOut<float> cache, ol::In<float> keys, ol::In<int64_t> slots) {
  const int64_t size = cache.dim(1), d = cache.dim(2);
  ol::parallel_for(slots.size(), 4, [&](int64_t begin, int64_t end) {
    for (int64_t t = begin; t < end; ++t) {
      if (slots[t] < 0) continue;
      const int64_t at = slots[t] / size * cache.stride(0) + slots[t] % size * cache.stride(1);
      for (int64_t j = 0; j < d; ++j) cache[at + j] = keys[t * keys.stride(0) + j];
    }
  });
}

OL_OP(kv_write,
      "(cache: mut strided f32[blocks, size, d], keys: strided f32[n, d], slots: i64[n]) -> ()",
      kv_write);
