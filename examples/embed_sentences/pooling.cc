// Turns the vectors of a sentence's tokens into one vector of length 1.
#include <oarlock/op.h>

#include <cmath>

namespace {

// The mean of the tokens that the mask keeps, normalised, in which their count cancels.
void mean_pool(ol::In<float> tokens, ol::In<int64_t> mask, ol::Out<float> embedding) {
  const int64_t length = tokens.dim(1), width = tokens.dim(2);
  ol::parallel_for(tokens.dim(0), /*grain=*/4, [&](int64_t begin, int64_t end) {
    ol::Scratch<double> sum(width);
    for (int64_t sentence = begin; sentence < end; ++sentence) {
      for (int64_t i = 0; i < width; ++i) sum[i] = 0;
      for (int64_t token = sentence * length; token < (sentence + 1) * length; ++token) {
        if (!mask[token]) continue;
        for (int64_t i = 0; i < width; ++i) sum[i] += tokens[token * width + i];
      }
      double squares = 0;
      for (int64_t i = 0; i < width; ++i) squares += sum[i] * sum[i];
      const double norm = squares == 0 ? 1 : std::sqrt(squares);
      for (int64_t i = 0; i < width; ++i) embedding[sentence * width + i] = sum[i] / norm;
    }
  });
}

}  // namespace

OL_OP(mean_pool, "(tokens: f32[b, l, d], mask: i64[b, l]) -> (embedding: f32[b, d])", mean_pool);
