// Conversion between any two dtypes on CUDA. A value passes through a double or an int64, which
// holds it exactly, so one kernel with a switch on each side serves all the pairs.
#include "detail/cuda/arithmetic.h"
#include "detail/cuda/grid.h"

namespace builtin::cuda {

struct Convert {
  const void* x;
  void* y;
  TypeId from, to;

  __device__ void operator()(int64_t i) const {
    double real = 0;
    int64_t integer = 0;
    bool is_integer = false;
    with_type(from, [&](auto item) {
      using T = decltype(item);
      const T value = static_cast<const T*>(x)[i];
      is_integer = std::is_integral_v<T>;
      if constexpr (std::is_integral_v<T>) {
        static_assert(uint64_t(kHighest<T>) <= INT64_MAX, "an int64 must hold every value");
        integer = value;
      } else {
        real = value;
      }
    });
    with_type(to, [&](auto item) {
      using T = decltype(item);
      static_cast<T*>(y)[i] = is_integer ? T(integer) : convert_number<T>(real);
    });
  }
};

void cast(ol::In<ol::Any> x, ol::DType to, ol::Out<ol::Any> y) {
  launch_each(y.size(), Convert{x.data(), y.data(), type_id(x.dtype()), type_id(to)});
}
CUDA_FORM(cast, cast);

}  // namespace builtin::cuda
