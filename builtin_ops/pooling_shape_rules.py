"""Shape rules for pooling.cc."""

from oarlock.sizes import UNKNOWN, Shape, is_known


def _per_axis(values: Shape, count: int) -> Shape:
    return [values[i % len(values)] for i in range(count)]


def windows(
    x: Shape,
    kernel: Shape,
    strides: list[int],
    pads: list[int],
    dilations: list[int],
    auto_pad: str,
) -> Shape:
    """How many windows fit along each spatial axis, as in `detail/window.h`."""
    count, sizes = len(kernel), []
    for i, taps in enumerate(kernel):
        stride, dilation = strides[i % len(strides)], dilations[i % len(dilations)]
        padding = pads[i % len(pads)] + pads[(count + i) % len(pads)]
        slack = padding - (taps - 1) * dilation - 1 if auto_pad == "none" else -1
        sizes.append((x[1 + i] + (slack + stride)) // stride)
    return sizes


def max_pool(
    x: Shape,
    kernel: list[int],
    strides: list[int],
    pads: list[int],
    dilations: list[int],
    auto_pad: str,
    ceil_mode: bool,
    convention: str,
) -> Shape:
    batch, *spatial, channels = x
    window = _per_axis(kernel, len(spatial)), strides, pads, dilations, auto_pad
    sizes = windows(x, *window)
    if ceil_mode or convention == "onnxruntime":
        sizes = [UNKNOWN] * len(spatial)
    elif convention == "paddle":  # It differs where no window fits.
        fewest = windows([n if is_known(n) else 0 for n in x], *window)
        sizes = [n if least > 0 else UNKNOWN for n, least in zip(sizes, fewest, strict=True)]
    return (batch, *sizes, channels)


def adaptive_max_pool(x: Shape, sizes: list[int]) -> Shape:
    batch, *spatial, channels = x
    return (batch, *_per_axis(sizes, len(spatial)), channels)


argmax_pool = average_pool = max_pool
adaptive_average_pool = adaptive_max_pool
