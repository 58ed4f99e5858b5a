// accuracy FLOAT_STRIDE DOUBLE_SAMPLES prints, for each maths function and dtype, its largest error
// in ulps and the argument that gave it. The C library, at a higher precision, is the reference.
#include <float.h>
#include <math.h>
#include <oarlock/vec.h>
#include <stdio.h>
#include <stdlib.h>

using ol::detail::same_bits;

static_assert(LDBL_MANT_DIG > DBL_MANT_DIG, "the reference for double is long double");

// A wrong NaN, infinity or sign of zero is an infinite error.
template <class T, class Wide>
double ulps(T got, Wide exact) {
  const T nearest = T(exact);
  if (isnan(exact) || isnan(got)) return isnan(exact) && isnan(got) ? 0 : INFINITY;
  if (signbit(got) != signbit(exact)) return INFINITY;
  if (isinf(nearest) || exact == 0) return got == nearest ? 0 : INFINITY;
  const int digits = sizeof(T) == 4 ? FLT_MANT_DIG : DBL_MANT_DIG;
  const int lowest = sizeof(T) == 4 ? FLT_MIN_EXP : DBL_MIN_EXP;
  int exponent;
  frexp(exact, &exponent);
  return ldexp(fabs(got - exact), digits - (exponent < lowest ? lowest : exponent));
}

template <class T, class Wide>
struct Meter {
  ol::Vec<T> (*function)(ol::Vec<T>);
  Wide (*reference)(Wide);
  ol::Vec<T> pending{};
  int count = 0;
  double worst = 0, worst_at = 0;

  void add(T x) {
    pending.set(count++, x);
    if (count == pending.size) flush();
  }

  void flush() {
    const ol::Vec<T> got = function(pending);
    for (int i = 0; i < count; ++i) {
      const double error = ulps(got[i], reference(pending[i]));
      if (error > worst) worst = error, worst_at = pending[i];
    }
    count = 0;
  }
};

// The edges of each type, of exp's overflow and underflow, and of the clamps in vec_math.h.
constexpr double kEdges[] = {0,
                             1,
                             INFINITY,
                             NAN,
                             FLT_TRUE_MIN,
                             FLT_MIN,
                             FLT_MAX,
                             DBL_TRUE_MIN,
                             DBL_MIN,
                             DBL_MAX,
                             88.7228317,
                             88.7228394,
                             87.3365,
                             103.972,
                             176.06,
                             709.782712893384,
                             709.7827128933841,
                             745.133,
                             1418.18,
                             4,
                             6,
                             10,
                             10.25,
                             20,
                             27.5};

template <class T, class Wide>
void measure(const char* name, Meter<T, Wide> meter, double reach, uint64_t amount) {
  for (const double edge : kEdges) meter.add(T(edge)), meter.add(T(-edge));
  if constexpr (sizeof(T) == 4) {
    for (uint64_t bits = 0; bits >> 32 == 0; bits += amount) {
      meter.add(same_bits<float>(uint32_t(bits)));
    }
  } else {
    for (uint64_t i = 1; i <= amount; ++i) {
      const uint64_t bits = i * 0x9e3779b97f4a7c15;  // 2^64 / golden ratio: an even spread
      const double unit = int64_t(bits) * 0x1p-63;
      const double choices[] = {same_bits<double>(bits), unit * reach, unit * 2,
                                unit * unit * unit};
      meter.add(choices[i % 4]);
    }
  }
  meter.flush();
  printf("%s float%d %.3f %.17g\n", name, int(8 * sizeof(T)), meter.worst, meter.worst_at);
}

int main(int argc, char** argv) {
  if (argc != 3) return 2;
#define MEASURE(f, reach)                                                                  \
  measure<float, double>(#f, {[](auto v) { return ol::f(v); }, f}, reach, atoll(argv[1])); \
  measure<double, long double>(#f, {[](auto v) { return ol::f(v); }, f##l}, reach, atoll(argv[2]))
  MEASURE(exp, 750);
  MEASURE(log, 100);
  MEASURE(tanh, 21);
  MEASURE(erf, 6.5);
  MEASURE(erfc, 28);
}
