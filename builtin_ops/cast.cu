// Conversion between any two dtypes on CUDA. A value passes through a complex double or a 64-bit
// integer, which holds it exactly, so one kernel with a switch on each side serves all the pairs.
#include "detail/cuda/arithmetic.h"
#include "detail/cuda/grid.h"

namespace builtin::cuda {

struct Convert {
  const void* x;
  void* y;
  TypeId from, to;

  __device__ void operator()(int64_t i) const {
    Complex<double> number = {};
    uint64_t whole = 0;  // modulo 2^64
    bool is_whole = false, is_negative = false;
    with_type(from, [&](auto item) {
      using T = decltype(item);
      const T value = static_cast<const T*>(x)[i];
      is_whole = std::is_integral_v<T>;
      if constexpr (std::is_integral_v<T>) {
        whole = uint64_t(value);
        if constexpr (std::is_signed_v<T>) is_negative = value < 0;
      } else {
        number = convert_number<Complex<double>>(value);
      }
    });
    with_type(to, [&](auto item) {
      using T = decltype(item);
      static_cast<T*>(y)[i] = !is_whole     ? convert_number<T>(number)
                              : is_negative ? convert_number<T>(int64_t(whole))
                                            : convert_number<T>(whole);
    });
  }
};

void cast(ol::In<ol::Any> x, ol::DType to, ol::Out<ol::Any> y) {
  launch_each(y.size(), Convert{x.data(), y.data(), type_id(x.dtype()), type_id(to)});
}
CUDA_FORM(cast, cast);

}  // namespace builtin::cuda
