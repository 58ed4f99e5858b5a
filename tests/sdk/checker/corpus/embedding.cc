// A gather, whose gradient adds up repeated indices.
#include <oarlock/op.h>

void forward(ol::In<float> table, ol::In<int64_t> ids, ol::Out<float> y) {
  const int64_t d = table.dim(1);
  for (int64_t i = 0; i < ids.size(); ++i) {
    const int64_t id = ids[i];
    OL_CHECK(id >= 0 && id < table.dim(0), "id ", id, " is out of range");
    for (int64_t j = 0; j < d; ++j) y[i * d + j] = table[id * d + j];
  }
}

void backward(ol::In<int64_t> ids, ol::In<float> g, ol::Out<float> table) {
  const int64_t d = table.dim(1);
  for (int64_t i = 0; i < table.size(); ++i) table[i] = 0;
  ol::parallel_for(d, 2, [&](int64_t begin, int64_t end) {
    for (int64_t i = 0; i < ids.size(); ++i) {
      for (int64_t j = begin; j < end; ++j) table[ids[i] * d + j] += g[i * d + j];
    }
  });
}

OL_OP(embedding, "(table: f32[v, d], ids: i64[...]) -> (y: f32[..., d])", forward);
OL_GRAD(embedding, "(ids, grad_y) -> (grad_table)", backward);
