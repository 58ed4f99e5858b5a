// Scaled dot-product attention. The kernels never store the whole matrix of scores. They take a
// block of keys and a few queries at a time, and keep a running maximum and sum for each query.
#include <oarlock/op.h>
#include <oarlock/vec.h>

#include "detail/elementwise/broadcast.h"
#include "detail/gemm/gemm.h"
#include "detail/gemm/thin.h"
#include "detail/nan_rows.h"
#include "detail/reduction/long_sums.h"

namespace {

using namespace builtin;

template <class T>
constexpr T kMasked = -__builtin_inf();

// The mask of one head, which is at most one of these. A step is 0 where the mask is repeated.
template <class T>
struct Mask {
  const T* added = nullptr;
  const bool* kept = nullptr;
  int64_t query_step = 0, key_step = 0;

  void set(const T* values) { added = values; }
  void set(const bool* values) { kept = values; }
  Mask at(int64_t query, int64_t key) const { return at(query * query_step + key * key_step); }
  Mask at(int64_t offset) const {
    return {added ? added + offset : nullptr, kept ? kept + offset : nullptr, query_step, key_step};
  }
};

template <class T>
struct Head {
  const T *q, *k, *v;
  Mask<T> mask, scored;
  T* y;
  int64_t queries, keys, depth, width;             // l, s, d and e
  int64_t q_stride, k_stride, v_stride, y_stride;  // from one row to the next
  bool causal;
  T scale;
  NanRows nan_rows;
};

// Puts zeros in place of those among `count` values that `scored` leaves out.
template <class T>
[[gnu::noinline]] void drop_unscored(T* values, int64_t count, const Mask<T>& scored) {
  using V = ol::Vec<T>;
  const bool* const kept = scored.kept;
  if (!scored.key_step && *kept) return;
  ol::for_lanes<T>(count, [&](int64_t i, auto lanes) {
    const V flags = scored.key_step ? V::load(kept + i, lanes) : V();
    select(flags != T(0), V::load(values + i), T(0)).store(values + i);
  });
}

// Scales and masks a query's first `count` scores in place, and gives the largest.
template <class T>
T mask_scores(T* scores, int64_t count, T scale, const Mask<T>& mask) {
  using V = ol::Vec<T>;
  V tops = kMasked<T>;
  const auto each = [&](auto masked) {
    ol::for_lanes<T>(count, [&](int64_t i, auto lanes) {
      V x = masked(V::load(scores + i) * scale, i, lanes);
      if (lanes < V::size) x = select(V::Mask::first(lanes), x, kMasked<T>);
      x.store(scores + i);
      tops = select(x > tops, x, tops);  // a NaN spreads through the sum
    });
  };
  const T* added = mask.added;
  const bool* kept = mask.kept;
  if (mask.key_step && added) {
    each([&](V x, int64_t i, auto lanes) { return x + V::load(added + i, lanes); });
  } else if (mask.key_step && kept) {
    each([&](V x, int64_t i, auto lanes) {
      return select(V::load(kept + i, lanes) != T(0), x, kMasked<T>);
    });
  } else if (added || (kept && !*kept)) {
    each([&](V x, int64_t, auto) { return added ? x + *added : V(kMasked<T>); });
  } else {
    each([](V x, int64_t, auto) { return x; });
  }
  return reduce_max(tops);
}

// exp(x) for x <= 0, without subnormal results, which some CPUs take a hundred cycles over.
template <class T>
OL_VEC_INLINE ol::Vec<T> weight_of(ol::Vec<T> x) {
  constexpr T kLowest = sizeof(T) == 4 ? -80 : -700;
  return select(x < kLowest, T(0), exp(max(x, kLowest)));
}

template <class T>
void scale_row(T* row, int64_t n, T factor) {
  ol::for_lanes<T>(n, [&](int64_t i, auto lanes) {
    (ol::Vec<T>::load(row + i, lanes) * factor).store(row + i, lanes);
  });
}

// A query's softmax so far: its row of y is the sum of exp(score - top) v, to be divided by `sum`.
// `fade` is what the latest block of keys has multiplied the terms before it by.
template <class T>
struct Running {
  T top, fade;
  double sum;
};

// Turns a query's scores for a block of keys into weights.
template <class T>
void weigh(const Head<T>& head, int64_t query, Range keys, T* scores, Running<T>& running) {
  using V = ol::Vec<T>;
  const int64_t seen = head.causal ? most(least(keys.end, query + 1) - keys.begin, 0) : keys.size();
  const Mask<T> mask = head.mask.at(query, keys.begin);
  if (head.scored.kept) drop_unscored(scores, seen, head.scored.at(query, keys.begin));
  const T before = keys.begin ? running.top : kMasked<T>;
  const T here = mask_scores(scores, seen, head.scale, mask), top = here > before ? here : before;
  const T shift = top == kMasked<T> ? 0 : top;
  V sums;
  int64_t i = 0;
  for (; i < seen; i += V::size) {
    const V weights = weight_of(V::load(scores + i) - shift);
    weights.store(scores + i);
    sums += weights;
  }
  for (; i < keys.size(); i += V::size) V().store(scores + i);
  const T sum = reduce_sum(sums);
  if (!keys.begin) return void(running = {top, 0, sum});
  const T fade = top == before ? 1 : weight_of(V(before - shift))[0];
  running = {top, fade, running.sum * fade + sum};
}

// A query's row of y, where the sum of its weights is NaN, or 0 because every key is masked. In the
// second case the row holds what weights of zero give.
template <class T>
[[gnu::noinline, gnu::cold]] void settle_nan_row(const Head<T>& head, T* row, T sum) {
  if (head.nan_rows == NanRows::kKeep) return scale_row(row, head.width, 1 / sum);
  const bool zeroes_weights = head.nan_rows == NanRows::kZero;
  if (zeroes_weights ? sum == 0 : sum != 0) return;
  for (int64_t i = 0; i < head.width; ++i) row[i] = 0;
  for (int64_t key = 0; zeroes_weights && key < head.keys; ++key) {
    for (int64_t i = 0; i < head.width; ++i) row[i] += 0 * head.v[key * head.v_stride + i];
  }
}

// With more keys than this, each block's part of y is added to totals in float64.
constexpr int64_t kManyKeys = 8192;

// One thread's memory, and its work on the heads that it is given.
template <class T>
class Worker {
 public:
  Worker(const Head<T>& head, int64_t block)
      : block_(block),
        thin_(sizeof(T) == 4 && head.queries <= gemm::kThin && head.q_stride == head.depth &&
              head.k_stride == head.depth),
        is_long_(head.keys > kManyKeys),
        scores_(tile_.rows * block),
        keys_(thin_ ? 0 : gemm::packed_size<T>(head.depth, block)),
        values_(thin_ ? 0 : gemm::packed_size<T>(block, head.width)),
        running_(head.queries),
        totals_(is_long_ ? head.queries : 0, head.width) {
    // Whole vectors of scores are loaded, and the lanes beyond the keys then masked.
    for (int64_t i = 0; i < scores_.size(); ++i) scores_[i] = 0;
  }

  // Takes every `parts`-th strip of queries, so that a causal head is shared evenly.
  void run(const Head<T>& head, int64_t part, int64_t parts) {
    const auto last_key = [&](int64_t queries) {
      return head.causal ? least(head.keys, queries) : head.keys;
    };
    totals_.clear();
    for (int64_t first = 0; first < last_key(head.queries); first += block_) {
      const Range block{first, least(first + block_, last_key(head.queries))};
      if (!thin_) pack(head, block);
      for (int64_t row = part * tile_.rows; row < head.queries; row += parts * tile_.rows) {
        const Range queries{row, least(row + tile_.rows, head.queries)};
        const Range keys{first, least(block.end, last_key(queries.end))};
        if (keys.size() <= 0) continue;
        score(head, queries, keys, block.size());
        for (int64_t i = 0; i < queries.size(); ++i) {
          weigh(head, row + i, keys, scores_.data() + i * block_, running_[row + i]);
        }
        accumulate(head, queries, keys, block.size());
        for (int64_t i = row; i < queries.end && keys.end == last_key(queries.end); ++i) {
          T* const y = head.y + i * head.y_stride;
          if (is_long_) totals_.store(i, y);
          const T sum = T(running_[i].sum);
          sum > 0 ? scale_row(y, head.width, 1 / sum) : settle_nan_row(head, y, sum);
        }
      }
    }
  }

 private:
  void pack(const Head<T>& head, Range keys) {
    gemm::pack<T>({head.k + keys.begin * head.k_stride, head.k_stride, true},
                  {keys_.data(), head.depth, keys.size(), tile_.width()});
    gemm::pack<T>({head.v + keys.begin * head.v_stride, head.v_stride},
                  {values_.data(), keys.size(), head.width, tile_.width()});
  }

  // `packed` keys are in the panels, and a strip that needs fewer still takes whole panels.
  void score(const Head<T>& head, Range queries, Range keys, int64_t packed) {
    const T* q = head.q + queries.begin * head.q_stride;
    const gemm::Store<T> store{scores_.data()};
    if constexpr (sizeof(T) == 4) {
      if (thin_) {
        return gemm::dots(q, queries.size(), head.k + keys.begin * head.depth, keys.size(),
                          head.depth, store, block_);
      }
    }
    const int64_t columns =
        least(round_up(keys.size(), tile_.width()), round_up(packed, ol::Vec<T>::size));
    gemm::multiply_block<T>(tile_, {q, head.q_stride}, queries.size(), {0, head.depth},
                            keys_.data(), head.depth, columns, store, block_);
  }

  void accumulate(const Head<T>& head, Range queries, Range keys, int64_t packed) {
    const auto row = [&](int64_t query) { return head.y + query * head.y_stride; };
    const bool adds = keys.begin && !is_long_;
    for (int64_t i = queries.begin; adds && i < queries.end; ++i) {
      if (running_[i].fade != 1) scale_row(row(i), head.width, running_[i].fade);
    }
    T* const y = row(queries.begin);
    multiply_values(head, queries, keys, packed, {y, nullptr, adds ? y : nullptr});
    for (int64_t i = queries.begin; is_long_ && i < queries.end; ++i) {
      totals_.add(i, row(i), running_[i].fade);
    }
  }

  void multiply_values(const Head<T>& head, Range queries, Range keys, int64_t packed,
                       const gemm::Store<T>& store) {
    const gemm::Matrix<T> weights{scores_.data(), block_};
    if constexpr (sizeof(T) == 4) {
      if (thin_) {
        return gemm::combine<T>(weights, queries.size(), keys.size(),
                                {head.v + keys.begin * head.v_stride, head.v_stride}, head.width,
                                store, head.y_stride);
      }
    }
    gemm::multiply_block(tile_, weights, queries.size(), {0, keys.size()}, values_.data(), packed,
                         head.width, store, head.y_stride);
  }

  const gemm::Tile<T>& tile_ = gemm::default_tile<T>();
  int64_t block_;
  bool thin_, is_long_;
  ol::Scratch<T> scores_, keys_, values_;
  ol::Scratch<Running<T>> running_;
  Totals totals_;
};

// head_at(i) gives each of the heads, which differ only in their pointers.
template <class T, class HeadAt>
void attend(int64_t heads, HeadAt head_at) {
  const Head<T> first = head_at(0);
  const int64_t rows = gemm::default_tile<T>().rows;
  const int64_t panel = gemm::default_tile<T>().width(), both = first.depth + first.width;
  const int64_t fitting = gemm::kBlockKib * 1024 / sizeof(T) / both;
  const int64_t block =
      gemm::Split{first.keys, panel, 1}.within(least(ol::knob("keys"), fitting)).longest();
  // A score costs about 16 multiply-adds besides its products, and a key as much as 4 queries.
  const int threads =
      gemm::useful_threads<T>(double(heads) * (first.queries + 4) * first.keys * (both + 16));
  const bool goes_round = heads % threads == 0 || heads >= 8 * threads;
  const int64_t parts = goes_round ? 1 : least(threads, ceil_div(first.queries, 4 * rows));
  gemm::share(heads * parts, threads, [&](int64_t begin, int64_t end) {
    Worker<T> worker(first, block);
    for (int64_t task = begin; task < end; ++task) {
      worker.run(head_at(task / parts), task % parts, parts);
    }
  });
}

// Either widens the scores' dims to a mask's, or requires that they hold it.
void fit_mask(const char* name, ol::Shape mask, bool broadcast, ol::Dims& scores) {
  OL_CHECK(!mask || (broadcast ? broadcast_into(scores, mask) : broadcasts_to(mask, scores)), name,
           " has shape ", mask, ", expected one that broadcasts ", broadcast ? "with" : "to",
           " the scores', ", scores);
}

// The mask of the head that has this index among the mask's own batch dims.
template <class T, class M>
Mask<T> mask_of(ol::In<M> mask, int64_t index) {
  const int64_t queries = mask.rank() >= 2 ? mask.dim(-2) : 1;
  const int64_t keys = mask.rank() >= 1 ? mask.dim(-1) : 1;
  Mask<T> first{nullptr, nullptr, queries > 1 ? keys : 0, keys > 1};
  first.set(mask.data());
  return first.at(index * queries * keys);
}

double scale_for(ol::Optional<double> scale, int64_t depth) {
  return scale.value_or(1 / __builtin_sqrt(most(depth, 1)));
}

ol::Dims attention_dims(ol::Shape q, ol::Shape k, ol::Shape v, ol::Shape mask, ol::Shape scored,
                        bool broadcast) {
  ol::Dims dims = batch_of(q);
  OL_CHECK(broadcast_into(dims, batch_of(k)) && broadcast_into(dims, batch_of(v)),
           "q, k and v have shapes ", q, ", ", k, " and ", v,
           ", expected batch dims that broadcast");
  dims.push_back(q.dim(-2));
  dims.push_back(k.dim(-2));
  fit_mask("mask", mask, broadcast, dims), fit_mask("scored", scored, broadcast, dims);
  OL_CHECK(v.dim(-2) == dims[-1], "v has shape ", v, ", expected a row for each of the ", dims[-1],
           " keys");
  dims[-1] = v.dim(-1);
  return dims;
}

void attention_shape(ol::Shape q, ol::Shape k, ol::Shape v, ol::Shape mask, bool,
                     ol::Optional<double>, ol::Shape scored, ol::Str, bool broadcast,
                     ol::OutShape y) {
  y.set(attention_dims(q, k, v, mask, scored, broadcast));
}

// The heads of a call of `attention`, whose result has the shape `y`.
template <class T, class M>
struct Heads {
  ol::In<T> q, k, v;
  ol::In<M> mask;
  ol::In<bool> scored;
  ol::Shape y;
  bool causal;
  ol::Optional<double> scale;
  NanRows nan_rows;
  Broadcast<5> walk{batch_of(y),
                    {batch_of(q), batch_of(k), batch_of(v), batch_of(mask), batch_of(scored)}};

  Head<T> at(int64_t index, T* result) const {
    const Cursor<5> cursor(walk, index);
    const int64_t l = y.dim(-2), s = v.dim(-2), d = q.dim(-1), e = v.dim(-1);
    return {q.data() + cursor.offset(0) * q.dim(-2) * d,
            k.data() + cursor.offset(1) * k.dim(-2) * d,
            v.data() + cursor.offset(2) * s * e,
            mask_of<T>(mask, cursor.offset(3)),
            mask_of<T>(scored, cursor.offset(4)),
            result,
            l,
            s,
            d,
            e,
            q.dim(-2) == l ? d : 0,
            k.dim(-2) == s ? d : 0,
            e,
            e,
            causal,
            T(scale_for(scale, d)),
            nan_rows};
  }
};

template <class T, class M>
void attention(ol::In<T> q, ol::In<T> k, ol::In<T> v, ol::In<M> mask, bool causal,
               ol::Optional<double> scale, ol::In<bool> scored, ol::Str nan_rows, bool,
               ol::Out<T> y) {
  if (v.dim(-2) == 0) return void(__builtin_memset(y.data(), 0, y.size() * sizeof(T)));
  const Heads<T, M> heads{q, k, v, mask, scored, y, causal, scale, nan_rows_named(nan_rows)};
  attend<T>(heads.walk.size(), [&](int64_t index) {
    return heads.at(index, y.data() + index * y.dim(-2) * y.dim(-1));
  });
}

// The batch dims of x, and then a dim for the heads.
ol::Dims heads_of(ol::Shape x, int64_t heads) {
  ol::Dims dims = batch_of(x);
  dims.push_back(heads);
  return dims;
}

void self_attention_shape(ol::Shape qkv, ol::Shape mask, int64_t heads, bool, ol::Optional<double>,
                          ol::Shape scored, ol::Str, bool broadcast, ol::OutShape y) {
  ol::Dims scores = heads_of(qkv, heads);
  scores.push_back(qkv.dim(-2));
  scores.push_back(qkv.dim(-2));
  fit_mask("mask", mask, broadcast, scores), fit_mask("scored", scored, broadcast, scores);
  OL_CHECK(scores[-3] == heads && scores[-1] == qkv.dim(-2), "the masks give the scores the shape ",
           scores, ", expected ", heads, " heads and ", qkv.dim(-2), " keys");
  ol::Dims dims(scores.begin(), scores.end() - 3);
  dims.push_back(scores[-2]);
  dims.push_back(qkv.dim(-1) / 3);
  y.set(dims);
}

template <class T, class M>
void self_attention(ol::In<T> qkv, ol::In<M> mask, int64_t heads, bool causal,
                    ol::Optional<double> scale, ol::In<bool> scored, ol::Str nan_rows, bool,
                    ol::Out<T> y) {
  const int64_t l = y.dim(-2), s = qkv.dim(-2), w = y.dim(-1), d = w / heads;
  const T factor = scale_for(scale, d);
  const NanRows policy = nan_rows_named(nan_rows);
  const Broadcast<3> walk(heads_of(y, heads), {heads_of(qkv, 1), batch_of(mask), batch_of(scored)});
  attend<T>(walk.size(), [&](int64_t index) {
    const Cursor<3> at(walk, index);
    const int64_t column = index % heads * d, q_stride = s == l ? 3 * w : 0;
    const T* q = qkv.data() + at.offset(0) * s * 3 * w + column;
    T* const to = y.data() + index / heads * l * w + column;
    const Mask<T> own = mask_of<T>(mask, at.offset(1)), kept = mask_of<T>(scored, at.offset(2));
    return Head<T>{q, q + w,    q + 2 * w, own,   kept, to,     l,      s,     d,
                   d, q_stride, 3 * w,     3 * w, w,    causal, factor, policy};
  });
}

}  // namespace

// `softmax(scale * q @ k.mT + mask) @ v`. `scale` defaults to `1 / sqrt(d)`. Batch dims broadcast,
// so several heads can share keys, as in grouped-query attention.
//
// `mask` broadcasts to the shape of the scores, `[..., l, s]`. A float mask is added to them. A
// boolean mask is true where a query may attend to a key. With `causal`, query `i` attends only to
// keys 0 to `i`. If all of a query's keys are masked, its output is zeros.
//
// The graph passes use the last three parameters to reproduce exactly what a model's own ops
// compute:
//
// - Where `scored` is false, the product of the query and the key counts as 0, even if it is NaN.
// - `nan_rows` decides the result for a query whose softmax is NaN. `'keep'` leaves the NaN, and
//   `'zero'` sets its weights to 0.
// - With `broadcast`, the masks may be larger than the scores, which are then broadcast to fit
//   them.
OL_OP(attention,
      "(q: T[...a, l, d], k: T[...b, s, d], v: T[...c, t, e], mask: M[?] | None = None,"
      " causal: bool = False, scale: float | None = None, scored: bool[?] | None = None,"
      " nan_rows: str = 'zero_if_masked', broadcast: bool = False) -> (y: T[?])"
      " where nan_rows in ('zero_if_masked', 'keep', 'zero')",
      attention<float, float>, attention<float, bool>, attention<double, double>,
      attention<double, bool>);
OL_SHAPE(attention, attention_shape);
OL_KNOB(attention, keys, 512, 256, 128);

// Multi-head `attention` that reads queries, keys and values from one tensor, without splitting or
// transposing it. Each row of `qkv` is laid out as `[3, heads, d]`: a token's queries, then its
// keys, then its values. Each row of `y` is `[heads, d]`. `mask` broadcasts to
// `[..., heads, l, l]`.
OL_OP(self_attention,
      "(qkv: T[..., l, w], mask: M[?] | None = None, heads: int = 1, causal: bool = False,"
      " scale: float | None = None, scored: bool[?] | None = None,"
      " nan_rows: str = 'zero_if_masked', broadcast: bool = False) -> (y: T[?])"
      " where heads >= 1, w % (3 * heads) == 0, nan_rows in ('zero_if_masked', 'keep', 'zero')",
      self_attention<float, float>, self_attention<float, bool>, self_attention<double, double>,
      self_attention<double, bool>);
OL_SHAPE(self_attention, self_attention_shape);
OL_KNOB(self_attention, keys, 512, 256, 128);

#ifndef OL_INFERENCE_ONLY
#include "gradients/attention.h"
#endif
