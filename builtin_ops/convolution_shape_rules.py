"""Shape rules for convolution.cc."""

from oarlock.builtin_ops.pooling_shape_rules import windows
from oarlock.sizes import UNKNOWN, Shape


def _spatial_rank(x: Shape, weight: Shape) -> int:
    return len(x if weight is UNKNOWN else weight) - 2


def conv(
    x: Shape,
    weight: Shape,
    strides: list[int],
    pads: list[int],
    dilations: list[int],
    auto_pad: str,
) -> Shape:
    kernel = [weight[i] for i in range(_spatial_rank(x, weight))]
    return (x[0], *windows(x, kernel, strides, pads, dilations, auto_pad), weight[-1])


def pointwise_depthwise_conv(
    x: Shape, weight: Shape, strides: list[int], pads: list[int], auto_pad: str
) -> Shape:
    return conv(x, weight, strides, pads, [1], auto_pad)


def conv_transpose(x: Shape, weight: Shape, groups: int) -> Shape:
    return (x[0], *[UNKNOWN] * _spatial_rank(x, weight), weight[-2] * groups)
