// The gradient of attention by q, k and v. It follows `Head` and `mask_scores` in attention.cc.
//
// The weights p were never stored, so each strip of queries works them out again. With g for grad_y
// and ds = scale p (g v' - sum(p g v')), the gradients are ds k, ds' q and p' g.
#pragma once

#include "../detail/reduction/fold.h"
#include "products.h"

namespace {

template <class T>
struct HeadGradients {
  const T* y;
  T *q, *k, *v;
};

// Turns a query's scores into its softmax, and the gradient by that into the one by the scores.
template <class T>
void chain_through_softmax(const Head<T>& head, int64_t query, T* p, T* ds) {
  using V = ol::Vec<T>;
  const int64_t seen = head.causal ? least(head.keys, query + 1) : head.keys;
  const Mask<T> scored = head.scored.at(query, 0);
  if (scored.kept) drop_unscored(p, seen, scored);
  const T top = mask_scores(p, seen, head.scale, head.mask.at(query, 0));
  const T shift = top == kMasked<T> ? 0 : top;
  const T sum = fold<Sum, T>(seen, [&](int64_t i, auto lanes) {
    const V e = weight_of(V::load(p + i, lanes, kMasked<T>) - shift);
    e.store(p + i, lanes);
    return e;
  });
  const T weighted = fold<Sum, T>(
      seen, [&](int64_t i, auto lanes) { return V::load(p + i, lanes) * V::load(ds + i, lanes); });
  if (head.nan_rows == NanRows::kZero ? !(sum > 0) : sum == 0 && head.nan_rows != NanRows::kKeep) {
    return set_to_zero(p, head.keys), set_to_zero(ds, head.keys);
  }
  const T share = 1 / sum, mean = weighted * share, scale = head.scale;
  for (int64_t i = 0; i < seen; ++i) p[i] *= share, ds[i] = scale * p[i] * (ds[i] - mean);
  for (int64_t i = 0; scored.kept && i < seen; ++i) {
    if (!scored.kept[i * scored.key_step]) ds[i] = 0;
  }
  for (int64_t i = seen; i < head.keys; ++i) p[i] = ds[i] = 0;
}

template <class T>
void head_grad(const Head<T>& head, const HeadGradients<T>& grad) {
  constexpr int64_t kStrip = 192;
  const int64_t keys = head.keys, d = head.depth, e = head.width;
  const int64_t size = least(kStrip, head.queries) * keys;
  // mask_scores works in whole vectors, so it gets each row in a buffer with room for that.
  const ol::Scratch<T> p(size), ds(size), row(round_up(keys, ol::Vec<T>::size));
  set_to_zero(row.data(), row.size());
  const int64_t strips = ceil_div(head.queries, kStrip);
  ArraySum<T> by_k(grad.k, keys * d, strips), by_v(grad.v, keys * e, strips);
  const Factor<T> k{head.k, keys, d}, v{head.v, keys, e};
  for (int64_t first = 0; first < head.queries; first += kStrip) {
    const int64_t rows = least(kStrip, head.queries - first);
    const Factor<T> q{head.q + first * d, rows, d}, g{grad.y + first * e, rows, e};
    product(q, k.transpose(), p.data());
    product(g, v.transpose(), ds.data());
    for (int64_t r = 0; r < rows && keys; ++r) {
      __builtin_memcpy(row.data(), &p[r * keys], keys * sizeof(T));
      chain_through_softmax(head, first + r, row.data(), &ds[r * keys]);
      __builtin_memcpy(&p[r * keys], row.data(), keys * sizeof(T));
    }
    const Factor<T> by_scores{ds.data(), rows, keys};
    product(by_scores, k, grad.q + first * d);
    product(by_scores.transpose(), q, by_k.next()), by_k.add();
    product(Factor<T>{p.data(), rows, keys}.transpose(), g, by_v.next()), by_v.add();
  }
}

// A gradient for each head. Where heads share the input, theirs are summed afterwards.
template <class T>
class PerHead {
 public:
  PerHead(ol::Out<T> grad, const ol::Dims& heads)
      : grad_(grad),
        dims_(heads),
        size_(grad.dim(-2) * grad.dim(-1)),
        spare_(count_of(heads) * size_ == grad.size() ? 0 : count_of(heads) * size_) {
    dims_.push_back(grad.dim(-2)), dims_.push_back(grad.dim(-1));
  }

  T* at(int64_t head) const {
    return (spare_.size() ? spare_.data() : grad_.data()) + head * size_;
  }
  void finish() const {
    if (count_of(dims_) != grad_.size()) sum_to(spare_.data(), dims_, grad_.data(), grad_);
  }

 private:
  ol::Out<T> grad_;
  ol::Dims dims_;
  int64_t size_;
  ol::Scratch<T> spare_;
};

template <class T, class M>
void attention_grad(ol::In<T> q, ol::In<T> k, ol::In<T> v, ol::In<M> mask, ol::In<T> grad_y,
                    bool causal, ol::Optional<double> scale, ol::In<bool> scored, ol::Str nan_rows,
                    bool broadcast, ol::Out<T> grad_q, ol::Out<T> grad_k, ol::Out<T> grad_v) {
  check_shape("grad_y", grad_y, attention_dims(q, k, v, mask, scored, broadcast));
  const int64_t queries = q.dim(-2), keys = k.dim(-2), d = q.dim(-1), e = v.dim(-1);
  OL_CHECK(queries == grad_y.dim(-2) && keys == v.dim(-2), "q and k have shapes ", q, " and ", k,
           ", expected a row for each of the masks' queries and keys");
  const Heads<T, M> all{q, k, v, mask, scored, grad_y, causal, scale, nan_rows_named(nan_rows)};
  const ol::Dims heads = batch_of(grad_y);
  const PerHead<T> by_q(grad_q, heads), by_k(grad_k, heads), by_v(grad_v, heads);
  const int64_t work = 1 + queries * keys * (d + e + 16);
  ol::parallel_for(count_of(heads), 1 + (1 << 16) / work, [&](int64_t i, int64_t end) {
    for (; i < end; ++i) {
      head_grad<T>(all.at(i, nullptr),
                   {grad_y.data() + i * queries * e, by_q.at(i), by_k.at(i), by_v.at(i)});
    }
  });
  by_q.finish(), by_k.finish(), by_v.finish();
}

}  // namespace

OL_GRAD(attention,
        "(q, k, v, mask, grad_y, causal, scale, scored, nan_rows, broadcast)"
        " -> (grad_q, grad_k, grad_v)",
        attention_grad<float, float>, attention_grad<float, bool>, attention_grad<double, double>,
        attention_grad<double, bool>);
OL_KNOB(attention_grad, depth, gemm::kDepth);
OL_KNOB(attention_grad, block_kib, gemm::kBlockKib);
