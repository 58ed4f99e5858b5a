// The gradient of an op that moves data only moves and adds, so its kernels for float and double
// can serve every dtype that has a gradient.
#pragma once

#include "../detail/dtypes.h"

namespace builtin {

// Not inlined, so that all the gradients of a family share each loop.
template <class From, class To>
[[gnu::noinline]] void copy_numbers(const From* from, To* to, int64_t count, int from_step = 1,
                                    int to_step = 1) {
  for (int64_t i = 0; i < count; ++i) to[i * to_step] = To(from[i * from_step]);
}

// Calls linear(from, to), on pointers to floats or doubles, to make y of x. Small floats are
// widened, so that their sums are rounded once. Complex numbers go one part after the other.
template <class T, class Linear>
void apply_linear(ol::In<T> x, ol::Out<T> y, const Linear& linear) {
  if (!y.size()) return;
  if constexpr (std::is_floating_point_v<T>) {
    linear(x.data(), y.data());
  } else if constexpr (kIsComplex<T>) {
    using Real = decltype(T::real);
    const ol::Scratch<Real> from(x.size()), to(y.size());
    for (int part = 0; part < 2; ++part) {
      if (x.size())
        copy_numbers(reinterpret_cast<const Real*>(x.data()) + part, from.data(), x.size(), 2, 1);
      linear(from.data(), to.data());
      copy_numbers(to.data(), reinterpret_cast<Real*>(y.data()) + part, y.size(), 1, 2);
    }
  } else {
    const ol::Scratch<float> from(x.size()), to(y.size());
    copy_numbers(x.data(), from.data(), x.size());
    linear(from.data(), to.data());
    copy_numbers(to.data(), y.data(), y.size());
  }
}

}  // namespace builtin
