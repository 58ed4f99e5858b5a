"""Shape rules for quantized_products.cc."""

from oarlock.builtin_ops.convolution_shape_rules import conv

quantized_conv = conv
