// Ops that show how an exported library was linked, and how it tunes.
#include <oarlock/op.h>
#include <oarlock/vec.h>
#include <unistd.h>

#include <complex>

// Every target has an instance of this name, which a plain static link would merge.
template <class T>
[[gnu::noinline]] T vector_bytes() {
  return sizeof(ol::Vec<float>);
}

namespace {

using In = ol::In<float>;
using Out = ol::Out<float>;

// A static constructor that uses the target's instructions.
volatile float one = 1;
const float lanes = reduce_sum(ol::Vec<float>(float(one)));

void width(In, ol::Out<int64_t> y) { y[0] = vector_bytes<int64_t>(), y[1] = int64_t(lanes); }

void twice(In x, Out y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = 2 * x[i];
}

void slowly(In x, Out y) {
  usleep(5000);
  twice(x, y);
}

void by_knob(In x, Out y) {
  if (const int64_t milliseconds = ol::knob("delay")) usleep(1000 * milliseconds);
  twice(x, y);
}

void all_but_one(In x, Out y) {
  for (int64_t i = 1; i < x.size(); ++i) y[i] = 2 * x[i];
}

void overrunning(In x, Out y) {
  twice(x, y);
  y.data()[y.size()] = 0;
}

void in_fours(In x, Out y) {
  for (int64_t i = 0; i < x.size() / 4 * 4; ++i) y[i] = 2 * x[i];
}

void crashing(In, Out) { __builtin_trap(); }
void hanging(In, Out) { pause(); }
void refusing(In x, Out) { OL_CHECK(x.size() < 0, "never"); }

void positives(In x, Out y) {
  ol::Scratch<float> kept(x.size());
  int64_t count = 0;
  for (int64_t i = 0; i < x.size(); ++i) {
    OL_CHECK(x[i] == x[i], "x has a NaN at ", i);
    if (x[i] > 0) kept[count++] = x[i];
  }
  ol::parallel_for(count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) y[i] = kept[i];
  });
  y.shrink(count);
}

void pack(In weight) {
  float* packed = ol::allocate_prepared<float>(weight.size());
  for (int64_t i = 0; i < weight.size(); ++i) packed[i] = weight[i];
}

void weigh(In x, In weight, Out y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] * ol::prepared<float>()[i % weight.size()];
}

void echo(In, int64_t count, double real, bool flag, ol::Str word, ol::List<int64_t> counts,
          ol::List<double> reals, ol::Out<double> y) {
  const double values[] = {double(count),     real,     double(flag), double(word.size()),
                           double(counts[1]), reals[0], reals[1]};
  for (int i = 0; i < 7; ++i) y[i] = values[i];
}

}  // namespace

void conjugate(ol::In<std::complex<double>> x, ol::Out<std::complex<double>> y) {
  OL_CHECK(reinterpret_cast<uintptr_t>(y.data()) % 512 == 0, "y is misaligned");
  for (int64_t row = 0; row < x.rows(); ++row) {
    OL_CHECK(reinterpret_cast<uintptr_t>(x.row(row)) % 128 == 0, "x is misaligned");
    for (int64_t i = 0; i < x.dim(1); ++i) y.row(row)[i] = std::conj(x.row(row)[i]);
  }
}

OL_OP(conjugate, "(x: strided aligned(128) c128[m, n]) -> (y: aligned(512) c128[m, n])", conjugate);
OL_OP(width, "(x: f32[?]) -> (y: i64[2])", width);
OL_OP(positives, "(x: f32[m, n]) -> (y: f32[<=m * n])", positives);
OL_OP(weigh, "(x: f32[..., n], weight: f32[n]) -> (y: f32[..., n])", weigh);
OL_PREPARE(weigh, default, "(weight)", pack);
OL_OP(echo,
      "(x: f32[?], count: int, real: float, flag: bool, word: str, counts: list[int], "
      "reals: list[float]) -> (y: f64[7])",
      echo);

OL_OP(twice, "(x: f32[...]) -> (y: f32[...])", slowly);
#ifndef __AVX__
OL_VARIANT(twice, by_knob, by_knob);
OL_VARIANT_KNOB(twice, by_knob, delay, 4, 0, 6);
OL_VARIANT(twice, all_but_one, all_but_one);
OL_VARIANT(twice, overrunning, overrunning);
OL_VARIANT(twice, in_fours, in_fours);
OL_VARIANT(twice, crashing, crashing);
OL_VARIANT(twice, hanging, hanging);
OL_VARIANT(twice, refusing, refusing);
#endif
