"""conv and conv_transpose beside PyTorch's and ONNX's, and their refusals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oarlock as ol
from oarlock.builtin_ops import convolution_ref

# (batch and spatial dims, input channels, output channels, kernel, attributes)
LAYERS = [
    ((1, 97, 101), 3, 64, (7, 7), {"strides": [2], "pads": [3]}),
    ((2, 14, 14), 150, 131, (3, 3), {"pads": [1]}),
    ((1, 7, 7), 1100, 70, (1, 1), {}),
    ((3, 28, 29), 24, 40, (1, 1), {"strides": [2]}),
    ((1, 33, 17), 19, 45, (3, 5), {"pads": [2, 1], "dilations": [2, 3], "strides": [3, 2]}),
    ((1, 14, 14), 1024, 1024, (3, 3), {"pads": [1], "groups": 32}),
    ((2, 57, 55), 75, 75, (3, 3), {"pads": [1], "groups": 75}),
    ((1, 30, 30), 48, 48, (5, 5), {"pads": [2], "strides": [2], "groups": 48}),
    ((1, 9, 9), 8, 16, (3, 3), {"groups": 8}),
    ((1, 9000), 1, 20, (1500,), {"strides": [4], "pads": [700]}),
    ((1, 500), 1, 1, (7,), {"pads": [3]}),
    ((2, 7, 9, 11), 10, 18, (2, 3, 3), {"pads": [1, 0, 2], "strides": [2, 1, 2], "groups": 2}),
]


def whole_numbers(*shapes):
    """Sums of their products are exact, so that one term lost or taken twice shows."""
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes]


def channels_first(x, weight):
    return np.moveaxis(x, -1, 1), np.moveaxis(weight, (-1, -2), (0, 1))


@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
@pytest.mark.parametrize(("size", "c", "o", "kernel", "attributes"), LAYERS, ids=str)
def test_real_layers_equal_pytorchs_and_the_reference(name, size, c, o, kernel, attributes):
    torch = pytest.importorskip("torch")
    groups = attributes.get("groups", 1)
    channels = (c // groups, o) if name == "conv" else (o // groups, c)
    x, weight, bias = whole_numbers((*size, c), (*kernel, *channels), o)
    theirs = getattr(torch.nn.functional, f"{name}{len(kernel)}d")(
        *(torch.tensor(a, dtype=torch.float64) for a in (*channels_first(x, weight), bias)),
        stride=attributes.get("strides", 1),
        padding=attributes.get("pads", 0),
        dilation=attributes.get("dilations", 1),
        groups=groups,
    )
    expected = np.moveaxis(theirs.numpy(), 1, -1)
    assert_array_equal(getattr(convolution_ref, name)(x, weight, bias, **attributes), expected)
    [residual] = whole_numbers(expected.shape)
    op = getattr(ol.ops, name)
    for form in (op, op.using("triple" if name == "conv" else "default", depth=256)):
        assert_array_equal(form(x, weight, bias, **attributes), expected)
        y = form(x, weight, bias, residual, activation="leaky_relu", alpha=0.5, **attributes)
        assert_array_equal(y, np.maximum(expected + residual, (expected + residual) / 2))


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("Conv", {"pads": [0, 2, 1, 0], "strides": [2, 1]}),
        ("Conv", {"auto_pad": "SAME_UPPER", "strides": [2, 3]}),
        ("Conv", {"auto_pad": "SAME_LOWER", "strides": [2, 3]}),
        ("ConvTranspose", {"pads": [0, 2, 1, 0], "strides": [3, 2], "output_padding": [2, 1]}),
        ("ConvTranspose", {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ("ConvTranspose", {"auto_pad": "SAME_LOWER", "strides": [2, 2]}),
        ("ConvTranspose", {"output_shape": [19, 15], "strides": [3, 2]}),
    ],
    ids=str,
)
def test_padding_is_onnxs(operator, attributes):
    onnx = pytest.importorskip("onnx")
    reference = pytest.importorskip("onnx.reference")
    x, weight = whole_numbers((1, 6, 6, 2), (3, 4, 2, 2))
    node = onnx.helper.make_node(operator, ["x", "w"], ["y"], **attributes)
    feeds = dict(zip("xw", map(np.ascontiguousarray, channels_first(x, weight)), strict=True))
    [expected] = reference.ReferenceEvaluator(node).run(None, feeds)
    ours = {**attributes, "auto_pad": attributes.get("auto_pad", "none").lower()}
    op = ol.ops.conv if operator == "Conv" else ol.ops.conv_transpose
    assert_array_equal(op(x, weight, **ours), np.moveaxis(expected, 1, -1))


def test_conv_transpose_is_the_adjoint_of_conv_with_the_same_weight():
    x, weight, y = whole_numbers((2, 10, 9, 6), (3, 2, 3, 8), (2, 5, 5, 8))
    geometry = {"strides": [2], "pads": [1], "groups": 2}
    back = ol.ops.conv_transpose(y, weight, output_padding=[1], **geometry)
    assert_allclose(np.vdot(ol.ops.conv(x, weight, **geometry), y), np.vdot(x, back))


@pytest.mark.parametrize("groups", [1, 2])
def test_an_infinite_weight_of_conv_transpose_reaches_only_the_outputs_of_its_tap(groups):
    x, weight = np.ones((1, 4, 2), np.float32), np.ones((3, 1, 2), np.float32)
    weight[0] = np.inf
    y = ol.ops.conv_transpose(x, weight, groups=groups)
    assert_array_equal(y[0, :, 0] * groups, [np.inf] * 4 + [4, 2])


def test_a_filter_for_each_channel_takes_the_depthwise_path():
    x, weight = whole_numbers((1, 8, 8, 4), (3, 3, 1, 4))
    for op in (ol.ops.conv, ol.ops.conv_transpose):
        assert op.explain(x, weight, groups=4).variant.startswith("depthwise")


def test_huge_strides_pads_and_dilations_read_nothing_outside():
    x, weight = np.ones((1, 3, 3, 3, 2), np.float32), np.ones((3, 3, 3, 2, 1), np.float32)
    far = [2**30 - 1]
    y = ol.ops.conv(x, weight, strides=far, pads=far, dilations=far)
    assert_array_equal(y, np.full((1, 1, 1, 1, 1), 2))


@pytest.mark.parametrize(
    ("name", "x", "weight", "more", "message"),
    [
        ("conv", (1, 5, 4), (3, 3, 2), {}, r"c == i \* groups"),
        ("conv", (1, 5, 4), (3, 2, 3), {"groups": 2}, "o % groups == 0"),
        ("conv", (1, 5, 4), (3, 4, 2), {"groups": 0}, "groups >= 1"),
        ("conv", (1, 5, 5, 4), (3, 4, 2), {}, "as many dims as x"),
        ("conv", (5, 4), (4, 2), {}, "1 to 3 spatial dims"),
        ("conv", (1, 5, 4), (7, 4, 2), {}, "the window spans 7"),
        ("conv", (1, 5, 4), (0, 4, 2), {}, "the kernel's shape has 0"),
        ("conv", (1, 5, 4), (3, 4, 2), {"strides": [0]}, "strides has 0"),
        ("conv", (1, 5, 4), (3, 4, 2), {"residual": np.zeros((1, 5, 2))}, r"\(1, 3, 2\)"),
        ("conv_transpose", (1, 5, 4), (3, 2, 4), {"pads": [4]}, "is 7 before its pads"),
        ("conv_transpose", (1, 5, 4), (3, 2, 4), {"groups": 3}, "c % groups == 0"),
        ("conv_transpose", (1, 5, 4), (3, 2, 4), {"output_padding": [-1]}, "output_padding"),
        ("conv_transpose", (1, 5, 4), (3, 2, 4), {"pads": [1], "output_shape": [5]}, "both given"),
    ],
)
def test_impossible_calls_are_refused(name, x, weight, more, message):
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        getattr(ol.ops, name)(np.zeros(x), np.zeros(weight), **more)
