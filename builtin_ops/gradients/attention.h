// The gradient of attention by q, k and v. It follows `Head` and `mask_scores` in attention.cc.
//
// The weights p were never stored, so each strip of queries works them out again. With g for grad_y
// and ds = scale p (g v' - sum(p g v')), the gradients are ds k, ds' q and p' g.
#pragma once

#include "products.h"

namespace {

using builtin::Factor;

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
  const T top = mask_scores(p, seen, head.scale, head.mask.at(query * head.mask.query_step));
  const T shift = top == kMasked<T> ? 0 : top;
  V sums, weighted;
  ol::for_lanes<T>(seen, [&](int64_t i, auto lanes) {
    const V e = weight_of(V::load(p + i, lanes, kMasked<T>) - shift);
    e.store(p + i, lanes);
    sums += e, weighted += e * V::load(ds + i, lanes);
  });
  const T sum = reduce_sum(sums), share = sum == 0 ? 0 : 1 / sum;
  const T mean = reduce_sum(weighted) * share, scale = head.scale;
  for (int64_t i = 0; i < seen; ++i) p[i] *= share, ds[i] = scale * p[i] * (ds[i] - mean);
  for (int64_t i = seen; i < head.keys; ++i) p[i] = ds[i] = 0;
}

template <class T>
void head_grad(const Head<T>& head, const HeadGradients<T>& grad) {
  constexpr int64_t kStrip = 192;
  const int64_t keys = head.keys, d = head.depth, e = head.width;
  const int64_t size = least(kStrip, head.queries) * keys;
  // mask_scores works in whole vectors, so it gets each row in a buffer with room for that.
  const ol::Scratch<T> p(size), ds(size), row(gemm::round_up(keys, ol::Vec<T>::size));
  const ol::Scratch<T> term(keys * gemm::most(d, e));
  builtin::set_to_zero(row.data(), row.size());
  builtin::set_to_zero(grad.k, keys * d), builtin::set_to_zero(grad.v, keys * e);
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
    product(by_scores.transpose(), q, term.data());
    builtin::add_to(grad.k, term.data(), keys * d);
    product(Factor<T>{p.data(), rows, keys}.transpose(), g, term.data());
    builtin::add_to(grad.v, term.data(), keys * e);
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
        spare_(builtin::count_of(heads) * size_ == grad.size() ? 0
                                                               : builtin::count_of(heads) * size_) {
    dims_.push_back(grad.dim(-2)), dims_.push_back(grad.dim(-1));
  }

  T* at(int64_t head) const {
    return (spare_.size() ? spare_.data() : grad_.data()) + head * size_;
  }
  void finish() const {
    if (builtin::count_of(dims_) != grad_.size())
      builtin::sum_to(spare_.data(), dims_, grad_.data(), grad_);
  }

 private:
  ol::Out<T> grad_;
  ol::Dims dims_;
  int64_t size_;
  ol::Scratch<T> spare_;
};

template <class T, class M>
void attention_grad(ol::In<T> q, ol::In<T> k, ol::In<T> v, ol::In<M> mask, ol::In<T> grad_y,
                    bool causal, ol::Optional<double> scale, ol::Out<T> grad_q, ol::Out<T> grad_k,
                    ol::Out<T> grad_v) {
  builtin::check_shape("grad_y", grad_y, attention_dims(q, k, v, mask));
  const int64_t queries = q.dim(-2), keys = k.dim(-2), d = q.dim(-1), e = v.dim(-1);
  const T factor = scale_for(scale, d);
  const ol::Dims heads = batch_of(grad_y);
  const PerHead<T> by_q(grad_q, heads), by_k(grad_k, heads), by_v(grad_v, heads);
  const int64_t work = 1 + queries * keys * (d + e + 16);
  ol::parallel_for(builtin::count_of(heads), 1 + (1 << 16) / work, [&](int64_t i, int64_t end) {
    const builtin::Broadcast<4> walk(heads,
                                     {batch_of(q), batch_of(k), batch_of(v), batch_of(mask)});
    for (builtin::Cursor<4> at(walk, i); i < end; ++i, at.next()) {
      head_grad<T>({q.data() + at.offset(0) * queries * d, k.data() + at.offset(1) * keys * d,
                    v.data() + at.offset(2) * keys * e, mask_of<T>(mask, at.offset(3)), nullptr,
                    queries, keys, d, e, d, e, e, causal, factor},
                   {grad_y.data() + i * queries * e, by_q.at(i), by_k.at(i), by_v.at(i)});
    }
  });
  by_q.finish(), by_k.finish(), by_v.finish();
}

}  // namespace

OL_GRAD(attention, "(q, k, v, mask, grad_y, causal, scale) -> (grad_q, grad_k, grad_v)",
        attention_grad<float, float>, attention_grad<float, bool>, attention_grad<double, double>,
        attention_grad<double, bool>);
OL_KNOB(attention_grad, depth, gemm::kDepth);
OL_KNOB(attention_grad, block_kib, gemm::kBlockKib);
