// The activations on CUDA, for float32.
#include "detail/cuda/activation.h"
#include "detail/cuda/elementwise.h"

namespace builtin::cuda {

using In = ol::In<float>;
using Out = ol::Out<float>;

void relu(In x, Out y) { map(x, y, Activation("relu")); }
CUDA_FORM(relu, relu);

void leaky_relu(In x, double alpha, Out y) { map(x, y, Activation("leaky_relu", alpha)); }
CUDA_FORM(leaky_relu, leaky_relu);

void sigmoid(In x, Out y) { map(x, y, Activation("sigmoid")); }
CUDA_FORM(sigmoid, sigmoid);

void silu(In x, Out y) { map(x, y, Activation("silu")); }
CUDA_FORM(silu, silu);

void gelu(In x, ol::Str approximate, Out y) {
  map(x, y, Activation(approximate == "tanh" ? "gelu_tanh" : "gelu"));
}
CUDA_FORM(gelu, gelu);

void hard_sigmoid(In x, double alpha, double beta, Out y) {
  map(x, y, Activation("hard_sigmoid", alpha, beta));
}
CUDA_FORM(hard_sigmoid, hard_sigmoid);

void hard_swish(In x, Out y) { map(x, y, Activation("hard_swish")); }
CUDA_FORM(hard_swish, hard_swish);

}  // namespace builtin::cuda
