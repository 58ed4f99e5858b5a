// Changes two arguments in place, and has no outputs.
#include <oarlock/op.h>

template <class T>
void step(ol::InOut<T> w, ol::InOut<T> v, ol::In<T> g, double rate, double decay, bool nesterov) {
  ol::parallel_for(w.size(), 1024, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      v[i] = T(decay) * v[i] + g[i];
      w[i] -= T(rate) * (nesterov ? g[i] + T(decay) * v[i] : v[i]);
    }
  });
}

OL_OP(momentum,
      "(w: mut T[...], v: mut T[...], g: T[...], rate: float, decay: float = 0.9,"
      " nesterov: bool = False) -> ()",
      step<float>, step<double>);
