#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include "rms_norm.h"

using tvm::ffi::TensorView;

template <class F>
void dispatch(TensorView x, F function) {
  TVM_FFI_ICHECK(x.dtype().code == kDLFloat && x.dtype().bits >= 32);
  x.dtype().bits == 32 ? function(float()) : function(double());
}

void rms_norm(TensorView x, TensorView weight, double eps, TensorView y) {
  dispatch(x, [&](auto zero) {
    auto data = [](TensorView t) { return static_cast<decltype(zero)*>(t.data_ptr()); };
    forward(x.numel(), weight.numel(), data(x), data(weight), eps, data(y));
  });
}

void rms_norm_grad(TensorView x, TensorView weight, TensorView grad_y, double eps,
                   TensorView grad_x, TensorView grad_weight) {
  dispatch(x, [&](auto zero) {
    auto data = [](TensorView t) { return static_cast<decltype(zero)*>(t.data_ptr()); };
    backward(x.numel(), weight.numel(), data(x), data(weight), data(grad_y), eps, data(grad_x),
             data(grad_weight));
  });
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(rms_norm, rms_norm);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(rms_norm_grad, rms_norm_grad);
