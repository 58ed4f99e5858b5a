// Ops that tell what memory their kernels were given.
#include <oarlock/op.h>

#include <complex>

namespace {

using Facts = ol::Out<int64_t>;

int64_t address_of(const void* data) { return reinterpret_cast<intptr_t>(data); }

// Element i, in row-major order.
template <class View>
auto* element(View x, int64_t i) {
  const int64_t length = x.rank() ? x.dim(-1) : 1, step = x.rank() ? x.stride(-1) : 0;
  return x.row(i / length) + i % length * step * (sizeof(x[0]) == 1 ? x.itemsize() : 1);
}

// The address, and then the strides.
template <class View>
void tell(View x, Facts facts) {
  facts[0] = address_of(x.data());
  for (int axis = 0; axis < x.rank(); ++axis) {
    OL_CHECK(x.stride(axis) == x.stride(axis - x.rank()), "a negative axis has another stride");
    facts[1 + axis] = x.stride(axis);
  }
}

void read(ol::In<ol::Any> x, ol::Out<ol::Any> y, Facts facts) {
  for (int64_t i = 0; i < x.size(); ++i) {
    __builtin_memcpy(&y[i * y.itemsize()], element(x, i), x.itemsize());
  }
  tell(x, facts);
}

template <class T>
void bump(ol::InOut<T> x, Facts facts) {
  for (int64_t i = 0; i < x.size(); ++i) *element(x, i) += 1;
  tell(x, facts);
}

// Each is written before the next is read, so any overlap shows in the results.
void store(ol::InOut<float> k, ol::InOut<float> v, ol::In<float> x, Facts at) {
  for (int64_t i = 0; i < k.size(); ++i) {
    *element(k, i) = *element(x, x.size() - 1 - i);
    *element(v, i) = -*element(x, i);
  }
  at[0] = address_of(k.data()), at[1] = address_of(v.data()), at[2] = address_of(x.data());
}

void put_row(ol::InOut<float> cache, ol::In<float> row, int64_t index, Facts at) {
  for (int64_t i = 0; i < row.size(); ++i)
    cache.row(index)[i] = row[(row.size() - 1 - i) * row.stride(0)];
  at[0] = address_of(cache.data());
}

void twice(ol::In<float> x, ol::Out<float> y, Facts at) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = 2 * *element(x, i);
  at[0] = address_of(x.data()), at[1] = address_of(y.data());
}

void twice_grad(ol::In<float> x, ol::In<float> grad_y, ol::Out<float> grad_x) {
  OL_CHECK((address_of(x.data()) | address_of(grad_y.data()) | address_of(grad_x.data())) % 16 == 0,
           "misaligned");
  for (int64_t i = 0; i < x.size(); ++i) grad_x[i] = 2 * grad_y[i];
}

void positive(ol::In<float> x, ol::Out<float> kept) {
  OL_CHECK(address_of(kept.data()) % 256 == 0, "misaligned");
  int64_t count = 0;
  for (int64_t i = 0; i < x.size(); ++i) {
    if (x[i] > 0) kept[count++] = x[i];
  }
  kept.shrink(count);
}

void add_to_all(ol::List<ol::InOut<float>> ys, ol::In<float> x, Facts at) {
  for (int64_t item = 0; item < ys.size(); ++item) {
    for (int64_t i = 0; i < ys[item].size(); ++i) *element(ys[item], i) += x ? *element(x, i) : 1;
    at[item] = address_of(ys[item].data());
  }
}

void pack(ol::In<float> w) {
  float* packed = ol::allocate_prepared<float>(w.size());
  for (int64_t row = 0; row < w.rows(); ++row) {
    OL_CHECK(address_of(w.row(row)) % 32 == 0, "misaligned");
  }
  for (int64_t i = 0; i < w.size(); ++i) packed[i] = *element(w, i);
}

void unpack_shape(ol::Shape, ol::Shape w, ol::OutShape y) { y.set({{w.size()}}); }

void unpack(ol::In<float> scale, ol::Shape, ol::Out<float> y) {
  for (int64_t i = 0; i < y.size(); ++i) y[i] = scale[0] * ol::prepared<float>()[i];
}

void stride_at(ol::In<float> x, int64_t axis, Facts y) { y[0] = x.stride(axis); }

void copy(ol::In<ol::Any> x, ol::Out<ol::Any> y) {
  __builtin_memcpy(y.data(), x.data(), x.size() * x.itemsize());
}

template <class T>
void typed_copy(ol::In<T> x, ol::Out<T> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i];
}

}  // namespace

#define LAYOUT(name, modifiers)                                                                  \
  OL_OP(read_##name, "(x: " modifiers " T[...]) -> (y: T[...], facts: i64[1 + rank(x)])", read); \
  OL_OP(bump_##name, "(x: mut " modifiers " T[...]) -> (facts: i64[1 + rank(x)])", bump<int8_t>, \
        bump<float>, bump<double>, bump<std::complex<double>>)

LAYOUT(dense, "");
LAYOUT(rows, "strided");
LAYOUT(all, "strided(all)");
LAYOUT(dense_16, "aligned(16)");
LAYOUT(rows_16, "strided aligned(16)");
LAYOUT(all_16, "strided(all) aligned(16)");
LAYOUT(rows_2, "strided aligned(2)");
LAYOUT(rows_4096, "strided aligned(4096)");

OL_OP(store,
      "(k: mut strided(all) f32[...], v: mut strided(all) f32[...], x: strided(all) f32[...])"
      " -> (at: i64[3])",
      store);
OL_OP(put_row,
      "(cache: mut strided f32[m, n], row: strided(all) f32[n], index: int) -> (at: i64[1])",
      put_row);
OL_OP(twice,
      "(x: strided(all) aligned(16) f32[...]) -> (y: reuses(x) aligned(128) f32[...], at: i64[2])",
      twice);
OL_GRAD(twice, "(x, grad_y) -> (grad_x)", twice_grad);
OL_OP(positive, "(x: f32[n]) -> (kept: aligned(256) f32[<=n])", positive);
OL_OP(add_to_all,
      "(ys: mut strided aligned(16) list[f32[m, n]], x: strided f32[m, n] | None = None)"
      " -> (at: i64[len(ys)])",
      add_to_all);
OL_OP(unpack, "(scale: f32[], w: strided aligned(32) f32[?]) -> (y: f32[?])", unpack);
OL_SHAPE(unpack, unpack_shape);
OL_PREPARE(unpack, default, "(w)", pack);
OL_OP(stride_at, "(x: f32[...], axis: int) -> (y: i64[])", stride_at);

OL_OP(copy_floats, "(x: T[n]) -> (y: T[n]) where T in (f32, f16)", copy);
OL_GRAD(copy_floats, "(grad_y) -> (grad_x)", copy);
OL_OP(copy_some, "(x: T[n]) -> (y: T[n]) where n >= 1, T in (f32, i8, i64)", typed_copy<float>,
      typed_copy<double>, typed_copy<int8_t>);
OL_OP(flatten_ints, "(x: T[m, n]) -> (y: view(x) T[m * n]) where T in (i32, i64)");
