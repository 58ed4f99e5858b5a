// Ties may come in any order, so its reference compares the values that the indices pick.
#include <oarlock/op.h>

#include <algorithm>

void forward(ol::In<float> x, int64_t k, ol::Out<int64_t> index) {
  ol::Scratch<int64_t> order(x.size());
  for (int64_t i = 0; i < x.size(); ++i) order[i] = x.size() - 1 - i;
  int64_t* first = order.data();
  std::partial_sort(first, first + k, first + x.size(),
                    [&](auto a, auto b) { return x[a] > x[b]; });
  std::copy_n(first, k, index.data());
}

OL_OP(top_k, "(x: f32[n], k: int) -> (index: i64[k]) where 0 <= k <= n", forward);
