// Ops whose variants take a set time by the clock, and are wrong, crash or hang to order.
#include <oarlock/op.h>
#include <time.h>
#include <unistd.h>

namespace {

using In = ol::In<float>;
using Out = ol::Out<float>;

constexpr int64_t kSlow = 600, kFast = 100, kFastest = 10;  // microseconds

void spend(int64_t microseconds) {
  const auto now = [] {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000 + time.tv_nsec / 1000;
  };
  for (const int64_t end = now() + microseconds; now() < end;) continue;
}

// y = kPercent% of 2 x, but for the last kLeft elements.
template <class T, int64_t kTime, int kPercent = 100, int kLeft = 0>
void twice(ol::In<T> x, ol::Out<T> y) {
  spend(kTime);
  for (int64_t i = 0; i < x.size() - kLeft; ++i) y[i] = 2 * x[i] * (T(kPercent) / 100);
}
#define TWICE(op, ...) OL_OP(op, "(x: f32[n]) -> (y: f32[n])", twice<float, __VA_ARGS__>)

void by_knob(In x, Out y) {
  spend(ol::knob("delay"));
  twice<float, 0>(x, y);
}
void by_eights(In x, Out y) {
  for (int64_t i = 0; i < x.size() / 8 * 8; ++i) y[i] = 2 * x[i];
}
void crashes(In, Out) { __builtin_trap(); }
void exits(In, Out) { _exit(3); }
void spins(In, Out) { spend(int64_t{1} << 40); }
void sleeps(In, Out) { pause(); }
void refuses(In, Out) { OL_CHECK(false, "<b>not today</b>"); }
void overruns(In x, Out y) { twice<float, 0>(x, y), y[y.size()] = 0; }
void scribbles(In x, Out y) { twice<float, 0>(x, y), const_cast<float*>(x.data())[0] += 1; }
// Right only if its scratch still holds what `fills` left there.
template <bool kFills>
void through_scratch(In x, Out y) {
  ol::Scratch<float> held(x.size());
  spend(kFills ? kFast : 0);
  for (int64_t i = 0; i < x.size() && kFills; ++i) held[i] = 2 * x[i];
  for (int64_t i = 0; i < x.size(); ++i) y[i] = held[i];
}
void on_baseline(In x, Out y) {
#ifdef __AVX2__
  spend(kSlow);
#endif
  twice<float, kFast>(x, y);
}
void alone(In x, Out y) {
  spend(ol::num_threads() > 1 ? kSlow : 0);
  twice<float, kFast>(x, y);
}

template <int64_t kTime>
void add_to(ol::InOut<float> y, In x) {
  spend(kTime);
  for (int64_t i = 0; i < x.size(); ++i) y[i] += x[i];
}

template <int64_t kTime, int kError>
void with_sum(In x, Out y, Out sum) {
  twice<float, kTime>(x, y);
  if (!sum) return;
  sum[0] = kError;
  for (int64_t i = 0; i < x.size(); ++i) sum[0] += x[i];
}

}  // namespace

OL_OP(plain, "(x: T[n]) -> (y: T[n])", twice<float, kSlow>, twice<double, kSlow>);
OL_VARIANT(plain, quick, by_knob);
OL_VARIANT_KNOB(plain, quick, delay, 400, 50, 900);
OL_GRAD(plain, "(grad_y) -> (grad_x)", twice<float, kSlow>);
OL_VARIANT(plain_grad, quick, twice<float, kFast>);
OL_VARIANT(plain_grad, off, twice<float, kFastest, 101>);

TWICE(tied, kFast);
OL_VARIANT(tied, twin, twice<float, kFast>);
OL_KNOB(tied, unread, 1, 2);

TWICE(wrong, kSlow);
OL_VARIANT(wrong, fills, through_scratch<true>);
OL_VARIANT(wrong, stale, through_scratch<false>);
OL_VARIANT(wrong, gap, twice<float, kFastest, 100, 1>);
OL_VARIANT(wrong, off, twice<float, kFastest, 101>);
OL_VARIANT(wrong, scribbles, scribbles);

TWICE(fatal, kSlow);
OL_VARIANT(fatal, crashes, crashes);
OL_VARIANT(fatal, exits, exits);
OL_VARIANT(fatal, overruns, overruns);
OL_VARIANT(fatal, refuses, refuses);
OL_VARIANT(fatal, spins, spins);
OL_VARIANT(fatal, sleeps, sleeps);
OL_VARIANT(fatal, quick, twice<float, kFast>);

TWICE(ragged, kSlow);
OL_VARIANT(ragged, eights, by_eights);
OL_VARIANT(ragged, quick, twice<float, kFast>);

TWICE(bad_default, kFastest, 101);
OL_VARIANT(bad_default, right, twice<float, kSlow>);

TWICE(hopeless, kFastest, 101);

TWICE(conditional, kSlow);
OL_VARIANT_IF(conditional, even, "n % 2 == 0", twice<float, kFastest>);
OL_VARIANT(conditional, quick, twice<float, kFast>);

OL_OP(targets, "(x: f32[n]) -> (y: f32[n])", on_baseline);
OL_OP(threads, "(x: f32[n]) -> (y: f32[n])", alone);

OL_OP(accumulate, "(y: mut f32[n], x: f32[n]) -> ()", add_to<kSlow>);
OL_VARIANT(accumulate, quick, add_to<kFast>);

OL_OP(saving, "(x: f32[n]) -> (y: f32[n], sum: saved f32[])", with_sum<kSlow, 0>);
OL_VARIANT(saving, miscounts, with_sum<kFastest, 1>);
OL_VARIANT(saving, quick, with_sum<kFast, 0>);
