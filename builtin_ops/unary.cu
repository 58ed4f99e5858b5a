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
OL_CUDA(abs, unary<Abs>);
BLOCK_KNOB(abs);

FUNCTION(Negative, -x);
OL_CUDA(negative, unary<Negative>);
BLOCK_KNOB(negative);

FUNCTION(Reciprocal, 1 / x);
OL_CUDA(reciprocal, unary<Reciprocal>);
BLOCK_KNOB(reciprocal);

FUNCTION(Sqrt, sqrtf(x));
OL_CUDA(sqrt, unary<Sqrt>);
BLOCK_KNOB(sqrt);

FUNCTION(Floor, floorf(x));
OL_CUDA(floor, unary<Floor>);
BLOCK_KNOB(floor);

FUNCTION(Ceil, ceilf(x));
OL_CUDA(ceil, unary<Ceil>);
BLOCK_KNOB(ceil);

FUNCTION(Exp, expf(x));
OL_CUDA(exp, unary<Exp>);
BLOCK_KNOB(exp);

FUNCTION(Log, logf(x));
OL_CUDA(log, unary<Log>);
BLOCK_KNOB(log);

FUNCTION(Tanh, tanhf(x));
OL_CUDA(tanh, unary<Tanh>);
BLOCK_KNOB(tanh);

FUNCTION(Erf, erff(x));
OL_CUDA(erf, unary<Erf>);
BLOCK_KNOB(erf);

}  // namespace builtin::cuda
