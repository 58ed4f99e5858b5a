"""Shape rules for quantized_products.cc."""

from oarlock.builtin_ops.convolution_shapes import conv

quantized_conv = conv
