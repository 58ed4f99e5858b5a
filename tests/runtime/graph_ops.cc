// Ops that show what the executor does: where it puts data, and when it calls what.
#include <oarlock/op.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace {

using In = ol::In<float>;
using Out = ol::Out<float>;
using Int = ol::Out<int64_t>;

std::atomic<int64_t> prepares{0}, measures{0};

void scale(In x, double k, Out y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = static_cast<float>(k) * x[i];
}

void add(In a, In b, Out y) {
  for (int64_t i = 0; i < a.size(); ++i) y[i] = a[i] + b[i];
}

void flip(In x, Out y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[x.size() - 1 - i];
}

void double_weight(In weight) {
  ++prepares;
  float* doubled = ol::allocate_prepared<float>(weight.size());
  for (int64_t i = 0; i < weight.size(); ++i) doubled[i] = 2 * weight[i];
}

void weigh(In x, In weight, Out y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] * ol::prepared<float>()[i % weight.size()];
}

void weigh_directly(In x, In weight, Out y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] * 2 * weight[i % weight.size()];
}

void measure(ol::Shape x, Int y) {
  ++measures;
  y[0] = x.size();
}

void count_positives(In x, Int y) {
  y[0] = 0;
  for (int64_t i = 0; i < x.size(); ++i) y[0] += x[i] > 0;
}

void positives(In x, Out y) {
  int64_t kept = 0;
  for (int64_t i = 0; i < x.size(); ++i) {
    if (x[i] > 0) y[kept++] = x[i];
  }
  y.shrink(kept);
}

void ramp_shape(ol::In<int64_t> length, ol::OutShape y) {
  ol::Dims dims;
  dims.push_back(length[0]);
  y.set(dims);
}

void ramp(ol::In<int64_t>, Out y) {
  for (int64_t i = 0; i < y.size(); ++i) y[i] = static_cast<float>(i);
}

void flat_shape(ol::Shape x, ol::OutShape y) {
  ol::Dims dims;
  dims.push_back(x.size());
  y.set(dims);
}

void halves(In x, Out first, Out second, Out saved) {
  OL_CHECK(!saved, "a graph has no use for a saved output");
  for (int64_t i = 0; i < first.size(); ++i) first[i] = x[i], second[i] = x[first.size() + i];
}

void checked(In x, Out y) {
  for (int64_t i = 0; i < x.size(); ++i) OL_CHECK(x[i] >= 0, "x is negative");
  scale(x, 1, y);
}

void nap(In x, int64_t milliseconds, Out y) {
  std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
  scale(x, 1, y);
}

void address(In x, Int y) { y[0] = reinterpret_cast<intptr_t>(x.data()); }

void threads(In, Int y) {
  ol::parallel_for(64, 1, [](int64_t, int64_t) {});
  y[0] = ol::num_threads();
}

void knob(In, Int y) { y[0] = ol::knob("level"); }
void counters(Int y) { y[0] = prepares, y[1] = measures; }
void clear(ol::InOut<float> x) { x[0] = 0; }
void forget(In, Out) {}

}  // namespace

OL_OP(scale, "(x: f32[...], k: float = 2) -> (y: reuses(x) f32[...])", scale);
OL_OP(add, "(a: f32[...], b: f32[...]) -> (y: reuses(a) f32[...])", add);
OL_OP(flip, "(x: f32[...]) -> (y: f32[...])", flip);
OL_OP(weigh, "(x: f32[..., n], weight: f32[n]) -> (y: f32[..., n])", weigh);
OL_PREPARE(weigh, default, "(weight)", double_weight);
OL_OP(either, "(x: f32[..., n], weight: f32[n]) -> (y: f32[..., n])", weigh_directly);
OL_VARIANT(either, packed, weigh);
OL_PREPARE(either, packed, "(weight)", double_weight);
OL_OP(measure, "(x: f32[?]) -> (y: i64[1])", measure);
OL_OP(count_positives, "(x: f32[?]) -> (y: i64[1])", count_positives);
OL_OP(positives, "(x: f32[n]) -> (y: f32[<=n])", positives);
OL_OP(ramp, "(length: host i64[1]) -> (y: f32[?])", ramp);
OL_SHAPE(ramp, ramp_shape);
OL_OP(flat, "(x: f32[?]) -> (y: view(x) f32[?])");
OL_SHAPE(flat, flat_shape);
OL_OP(halves, "(x: f32[n]) -> (first: f32[n // 2], second: f32[n // 2], both: saved f32[n])",
      halves);
OL_OP(checked, "(x: f32[...]) -> (y: f32[...])", checked);
OL_OP(nap, "(x: f32[...], milliseconds: int) -> (y: f32[...])", nap);
OL_OP(address, "(x: f32[?]) -> (y: i64[])", address);
OL_OP(threads, "(x: f32[?]) -> (y: i64[])", threads);
OL_OP(knob, "(x: f32[?]) -> (y: i64[])", knob);
OL_KNOB(knob, level, 1, 2);
OL_OP(counters, "() -> (y: i64[2])", counters);
OL_OP(clear, "(x: mut f32[n]) -> () where n >= 1", clear);
OL_OP(forget, "(x: f32[n]) -> (y: f32[<=n])", forget);
