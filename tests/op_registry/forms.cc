// An op for each form that a schema can take, and ops that report what the host gave them.
#include <oarlock/op.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

using I64 = ol::Out<int64_t>;

template <class T>
void affine(ol::In<T> x, ol::In<T> weight, ol::In<T> bias, double shift, ol::Out<T> y) {
  for (int64_t i = 0; i < x.size(); ++i) {
    const int64_t column = i % x.dim(-1);
    y[i] = T(x[i] * weight[column] + (bias ? double(bias[column]) : 0) + shift);
  }
}
template <class T>
void affine_grad(ol::In<T> weight, ol::In<T> bias, ol::In<T> grad_y, ol::Out<T> grad_x,
                 ol::Out<T> grad_bias) {
  for (int64_t i = 0; i < grad_bias.size(); ++i) grad_bias[i] = 0;
  for (int64_t i = 0; i < grad_y.size(); ++i) {
    if (grad_x) grad_x[i] = grad_y[i] * weight[i % weight.size()];
    if (grad_bias) grad_bias[i % bias.size()] += grad_y[i];
  }
}
OL_OP(affine,
      "(x: T[..., n], weight: T[n], bias: T[n] | None = None, shift: float = 0) -> (y: T[..., n])",
      affine<float>, affine<double>, affine<ol::f16>, affine<ol::bf16>);
OL_GRAD(affine, "(weight, bias, grad_y) -> (grad_x | None, grad_bias | None)", affine_grad<float>);

void row_sums(ol::In<float> x, ol::Out<float> y) {
  for (int64_t i = 0; i < y.size(); ++i) y[i] = 0;
  for (int64_t i = 0; i < x.size(); ++i) y[i / x.dim(1)] += x[i];
}
void row_sums_grad(ol::In<float> grad_y, ol::Out<float> grad_x) {
  for (int64_t i = 0; i < grad_x.size(); ++i) grad_x[i] = grad_y[i / grad_x.dim(1)];
}
OL_OP(row_sums, "(x: f32[m, n]) -> (y: f32[m])", row_sums);
OL_GRAD(row_sums, "(grad_y) -> (grad_x)", row_sums_grad);

// Reads each element after writing another, so any overlap changes its answer.
void reverse(ol::In<float> x, ol::Out<float> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[x.size() - 1 - i];
}
OL_OP(reverse, "(x: f32[...]) -> (y: f32[...])", reverse);

void add_reversed(ol::InOut<float> y, ol::In<float> x) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] += x[x.size() - 1 - i];
}
OL_OP(add_reversed, "(y: mut f32[...], x: f32[...]) -> ()", add_reversed);

void windows(ol::In<float> x, int64_t k, int64_t stride, ol::Out<float> y) {
  for (int64_t i = 0; i < y.size(); ++i) y[i] = x[i / k * stride + i % k];
}
void windows_grad(ol::Shape x, ol::In<float> grad_y, int64_t stride, ol::Out<float> grad_x) {
  const int64_t k = grad_y.dim(1);
  for (int64_t i = 0; i < x.size(); ++i) grad_x[i] = 0;
  for (int64_t i = 0; i < grad_y.size(); ++i) grad_x[i / k * stride + i % k] += grad_y[i];
}
OL_OP(windows,
      "(x: f32[l], k: int, stride: int = 1) -> (y: f32[(l - k) // stride + 1, k])"
      " where stride >= 1",
      windows);
OL_GRAD(windows, "(shape(x), grad_y, stride) -> (grad_x)", windows_grad);

void positive(ol::In<float> x, bool forget, ol::Out<float> value, I64 index) {
  int64_t count = 0;
  for (int64_t i = 0; i < x.size(); ++i) {
    if (x[i] > 0) value[count] = x[i], index[count++] = i;
  }
  value.shrink(count);
  if (!forget) index.shrink(count);
}
OL_OP(positive, "(x: f32[n], forget: bool = False) -> (value: f32[<=n], index: i64[<=n])",
      positive);

void keeps(ol::In<float> x, ol::Out<bool> recorded, ol::Out<float> copy) {
  recorded[0] = bool(copy);
  for (int64_t i = 0; i < copy.size(); ++i) copy[i] = x[i];
}
OL_OP(keeps, "(x: f32[n]) -> (recorded: bool[], copy: saved f32[n])", keeps);

template <class T, class U>
void convert(ol::In<T> x, ol::DType to, ol::Out<U> y) {
  OL_CHECK(to.is<U>() && to == y.dtype(), "dispatched to the wrong dtype");
  for (int64_t i = 0; i < x.size(); ++i) y[i] = U(x[i]);
}
OL_OP(convert, "(x: T[...], to: dtype[U] = i32) -> (y: U[...])", convert<float, int32_t>,
      convert<float, double>, convert<int32_t, float>);

void address(ol::In<ol::Any> x, I64 at) { at[0] = reinterpret_cast<intptr_t>(x.data()); }
OL_OP(address, "(x: T[?]) -> (at: i64[])", address);

void in_place(ol::In<float> x, ol::Out<float> y) {
  for (int64_t i = 0; i < y.size(); ++i) y[i] = x.data() == y.data();
}
OL_OP(in_place, "(x: f32[n]) -> (y: reuses(x) f32[n])", in_place);

void zeros(ol::Shape, ol::Shape, ol::Out<uint8_t> y) {
  for (int64_t i = 0; i < y.size(); ++i) y[i] = 0;
}
OL_OP(zeros, "(a: shape[...a], b: shape[...b, n]) -> (y: u8[broadcast(...a, ...b), 2 * n])", zeros);

void gate(ol::In<float> x, ol::In<float> pairs, ol::Out<float> y) {
  for (int64_t i = 0; i < y.size(); ++i) y[i] = x[i] * pairs[2 * i];
}
OL_OP(gate, "(x: f32[h], pairs: f32[2 * h]) -> (y: f32[h])", gate);

void reshape_shape(ol::Shape, ol::In<int64_t> shape, ol::OutShape y) {
  y.set({shape.data(), shape.data() + shape.size()});
}
OL_OP(reshape, "(x: T[?], shape: host i64[r]) -> (y: view(x) T[?])");
OL_SHAPE(reshape, reshape_shape);

void flatten_all(ol::List<ol::In<ol::Any>> xs, ol::List<ol::Out<ol::Any>> ys) {
  for (int64_t i = 0; i < xs.size(); ++i) {
    for (int64_t j = 0; j < xs[i].size() * xs[i].itemsize(); ++j) ys[i][j] = xs[i][j];
  }
}
void flatten_all_shape(ol::List<ol::Shape> xs, ol::OutShapes ys) {
  for (ol::Shape x : xs) {
    OL_CHECK(x.rank() < 4, "cannot flatten ", x);
    ys.push_back({{x.size()}});
  }
}
OL_OP(flatten_all, "(xs: list[T[?]]) -> (ys: list[T[?]])", flatten_all);
OL_SHAPE(flatten_all, flatten_all_shape);

template <class Text, class Numbers, class Maybe>
void attributes(const Text& mode, Numbers sizes, Maybe limit, ol::List<double> gains,
                ol::Out<double> y) {
  y[0] = mode == "relu", y[1] = 0, y[2] = limit.value_or(-1), y[3] = gains[gains.size() - 1];
  for (int64_t size : sizes) y[1] += size;
}
#define ATTRIBUTES                                                                          \
  "(mode: str = 'none', sizes: list[int] = [1, 2], limit: int | None = None,"               \
  " gains: list[float] = (0.5,)) -> (y: f64[4]) where mode in ('none', 'relu'), limit > 0," \
  " len(gains) >= 1"
OL_OP(attributes, ATTRIBUTES, attributes<ol::Str, ol::List<int64_t>, ol::Optional<int64_t>>);
OL_VARIANT(attributes, views,
           attributes<std::string_view, std::vector<int64_t>, std::optional<int64_t>>);
OL_VARIANT(attributes, strings, attributes<std::string, ol::List<int64_t>, std::optional<int64_t>>);

template <class T, int kNumber>
void which(ol::In<T>, I64 y) {
  y[0] = kNumber, y[1] = ol::knob("tile");
}
OL_OP(which, "(x: T[n]) -> (y: i64[2])", which<float, 0>, which<double, 0>);
OL_KNOB(which, tile, 32, 64);
OL_VARIANT(which, plain, which<float, 1>);
OL_VARIANT_KNOB(which, plain, tile, 7, 9);
OL_VARIANT_IF(which, even, "n % 2 == 0", which<float, 2>);
OL_VARIANT_IF(which, fourth, "n % 4 == 0, n > 0", which<float, 3>);
#ifdef __AVX2__
OL_VARIANT(which, wide, which<float, 4>);
#endif

void double_it(ol::In<float> weight) {
  float* doubled = ol::allocate_prepared<float>(weight.size());
  for (int64_t i = 0; i < weight.size(); ++i) doubled[i] = 2 * weight[i];
}
void packed(ol::In<float> x, ol::In<float>, ol::Out<float> y) {
  ol::parallel_for(x.size(), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) y[i] = x[i] * ol::prepared<float>()[i];
  });
}
OL_OP(packed, "(x: f32[n], weight: f32[n]) -> (y: f32[n])", packed);
OL_PREPARE(packed, default, "(weight)", double_it);
OL_VARIANT(packed, unprepared, packed);

void fails(ol::Str how, I64 y) {
  ol::parallel_for(100, 1, [&](int64_t begin, int64_t end) {
    OL_CHECK(how != "chunk" || begin > 99 || end <= 99, "item ", 99, " of ", y, " is ", 0.5);
    if (how == "exception") throw std::out_of_range("from the standard library");
    if (how == "int") throw 3;
    if (how == "scratch") ol::Scratch<char> huge(int64_t{1} << 60);
    if (how == "knob") ol::knob("absent");
    if (how == "axis") y.dim(2);
  });
  y[0] = 1;
}
OL_OP(fails, "(how: str) -> (y: i64[1])", fails);

// For each item: how often it was visited, the start of its chunk, and how many inner chunks ran.
void chunks(int64_t n, int64_t grain, I64 visits, I64 starts, I64 inner) {
  for (int64_t i = 0; i < n; ++i) visits[i] = inner[i] = 0;
  ol::parallel_for(n, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) ++visits[i], starts[i] = begin;
    ol::parallel_for(1000, 1, [&](int64_t, int64_t) { ++inner[begin]; });
  });
}
OL_OP(chunks, "(n: int, grain: int) -> (visits: i64[n], starts: i64[n], inner: i64[n])", chunks);

// Ends only when that many threads are in it at once.
void meet(int64_t threads, I64 cap) {
  int64_t arrived = 0;
  ol::parallel_for(threads, 1, [&](int64_t, int64_t) {
    __atomic_add_fetch(&arrived, 1, __ATOMIC_SEQ_CST);
    while (__atomic_load_n(&arrived, __ATOMIC_SEQ_CST) < threads) continue;
  });
  cap[0] = ol::num_threads();
}
OL_OP(meet, "(threads: int) -> (cap: i64[])", meet);

// Raises the first flag, and waits for the second.
void handshake(ol::InOut<int64_t> flags) {
  __atomic_store_n(&flags[0], 1, __ATOMIC_SEQ_CST);
  while (!__atomic_load_n(&flags[1], __ATOMIC_SEQ_CST)) continue;
}
OL_OP(handshake, "(flags: mut i64[2]) -> ()", handshake);

void scratch(int64_t n, I64 offsets) {
  ol::Scratch<uint8_t> a(n), b(n);
  for (int64_t i = 0; i < n; ++i) a[i] = 1, b[i] = 2;
  for (int64_t i = 0; i < n; ++i) OL_CHECK(a[i] == 1, "two buffers overlap");
  offsets[0] = reinterpret_cast<intptr_t>(a.data()) % 64;
  offsets[1] = reinterpret_cast<intptr_t>(b.data()) % 64;
}
OL_OP(scratch, "(n: int) -> (offsets: i64[2])", scratch);

void last_nonzero(ol::In<uint8_t> x, I64 at) {
  ol::parallel_for(x.size(), 1, [&](int64_t, int64_t end) {
    if (end == x.size() && x[end - 1]) at[0] = end - 1;
  });
}
OL_OP(last_nonzero, "(x: u8[n]) -> (at: i64[])", last_nonzero);
