#include <torch/extension.h>

#include "rms_norm.h"

at::Tensor rms_norm_forward(at::Tensor x, at::Tensor weight, double eps) {
  at::Tensor y = at::empty_like(x);
  AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "rms_norm", [&] {
    auto data = [](const at::Tensor& t) { return t.data_ptr<scalar_t>(); };
    forward(x.numel(), weight.numel(), data(x), data(weight), eps, data(y));
  });
  return y;
}

std::vector<at::Tensor> rms_norm_grad(at::Tensor x, at::Tensor weight, at::Tensor grad_y,
                                      double eps) {
  at::Tensor grad_x = at::empty_like(x), grad_weight = at::empty_like(weight);
  AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "rms_norm_grad", [&] {
    auto data = [](const at::Tensor& t) { return t.data_ptr<scalar_t>(); };
    backward(x.numel(), weight.numel(), data(x), data(weight), data(grad_y), eps, data(grad_x),
             data(grad_weight));
  });
  return {grad_x, grad_weight};
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("rms_norm", &rms_norm_forward);
  module.def("rms_norm_grad", &rms_norm_grad);
}
