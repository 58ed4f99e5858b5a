// Mathematical functions of each element on CUDA, for float32.
#include "detail/cuda/elementwise.h"

namespace builtin::cuda {

template <class F>
void unary(ol::In<float> x, ol::Out<float> y) {
  map(x, y, F());
}

#define FUNCTION(Name, formula)                                    \
  struct Name {                                                    \
    __device__ float operator()(float x) const { return formula; } \
  }

FUNCTION(Abs, fabsf(x));
CUDA_FORM(abs, unary<Abs>);

FUNCTION(Negative, -x);
CUDA_FORM(negative, unary<Negative>);

FUNCTION(Reciprocal, 1 / x);
CUDA_FORM(reciprocal, unary<Reciprocal>);

FUNCTION(Sqrt, sqrtf(x));
CUDA_FORM(sqrt, unary<Sqrt>);

FUNCTION(Floor, floorf(x));
CUDA_FORM(floor, unary<Floor>);

FUNCTION(Ceil, ceilf(x));
CUDA_FORM(ceil, unary<Ceil>);

FUNCTION(Exp, expf(x));
CUDA_FORM(exp, unary<Exp>);

FUNCTION(Log, logf(x));
CUDA_FORM(log, unary<Log>);

FUNCTION(Tanh, tanhf(x));
CUDA_FORM(tanh, unary<Tanh>);

FUNCTION(Erf, erff(x));
CUDA_FORM(erf, unary<Erf>);

}  // namespace builtin::cuda
