// The activations on CUDA, for float32.
#include "detail/cuda/activation.h"
#include "detail/cuda/elementwise.h"

namespace builtin::cuda {

using In = ol::In<float>;
using Out = ol::Out<float>;

void relu(In x, Out y) { map(x, y, Activation("relu")); }
OL_CUDA(relu, relu);
BLOCK_KNOB(relu);

void leaky_relu(In x, double alpha, Out y) { map(x, y, Activation("leaky_relu", alpha)); }
OL_CUDA(leaky_relu, leaky_relu);
BLOCK_KNOB(leaky_relu);

void sigmoid(In x, Out y) { map(x, y, Activation("sigmoid")); }
OL_CUDA(sigmoid, sigmoid);
BLOCK_KNOB(sigmoid);

void silu(In x, Out y) { map(x, y, Activation("silu")); }
OL_CUDA(silu, silu);
BLOCK_KNOB(silu);

void gelu(In x, ol::Str approximate, Out y) {
  map(x, y, Activation(approximate == "tanh" ? "gelu_tanh" : "gelu"));
}
OL_CUDA(gelu, gelu);
BLOCK_KNOB(gelu);

void hard_sigmoid(In x, double alpha, double beta, Out y) {
  map(x, y, Activation("hard_sigmoid", alpha, beta));
}
OL_CUDA(hard_sigmoid, hard_sigmoid);
BLOCK_KNOB(hard_sigmoid);

void hard_swish(In x, Out y) { map(x, y, Activation("hard_swish")); }
OL_CUDA(hard_swish, hard_swish);
BLOCK_KNOB(hard_swish);

}  // namespace builtin::cuda
