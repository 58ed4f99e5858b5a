// Conversion between any two dtypes on CUDA. A value passes through a double or an int64, which
// holds it exactly, so one kernel with a switch on each side serves all the pairs.
#include "detail/cuda/grid.h"
#include "detail/cuda/numbers.h"

namespace builtin::cuda {

template <class... T>
struct DTypes {
  static int index_of(ol::DType dtype) {
    int index = 0;
    (void)((dtype.is<T>() || !++index) || ...);
    return index;
  }

  // Calls visit(a null pointer to that type).
  template <class Visit>
  static __device__ void with(int index, const Visit& visit) {
    ((index-- == 0 ? visit(static_cast<T*>(nullptr)) : void()), ...);
  }
};
using All =
    DTypes<ol::f16, ol::bf16, float, double, int8_t, uint8_t, int16_t, int32_t, int64_t, bool>;

struct Convert {
  const void* x;
  void* y;
  int from, to;

  __device__ void operator()(int64_t i) const {
    double real = 0;
    int64_t integer = 0;
    bool is_integer = false;
    All::with(from, [&](auto* type) {
      using T = std::remove_pointer_t<decltype(type)>;
      const T value = static_cast<const T*>(x)[i];
      is_integer = std::is_integral_v<T>;
      if constexpr (std::is_integral_v<T>) {
        integer = value;
      } else {
        real = value;
      }
    });
    All::with(to, [&](auto* type) {
      using T = std::remove_pointer_t<decltype(type)>;
      static_cast<T*>(y)[i] = is_integer ? T(integer) : convert_number<T>(real);
    });
  }
};

void cast(ol::In<ol::Any> x, ol::DType to, ol::Out<ol::Any> y) {
  launch_each(y.size(), Convert{x.data(), y.data(), All::index_of(x.dtype()), All::index_of(to)});
}
OL_CUDA(cast, cast);
BLOCK_KNOB(cast);

}  // namespace builtin::cuda
