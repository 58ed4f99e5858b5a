"""The forms of operators that ONNX's node tests leave out, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import assert_agrees, normal, onnx, parse, save

import oarlock as ol
from oarlock import runtime as rt

WEIGHTS = {
    "w": normal(6, 2, 3, 2),
    "up": normal(4, 3, 3, 2),
    "b": normal(6),
    "m": normal(6, 7),
    "row": normal(1, 7),
    "plane": normal(5, 6),
    "none": np.float32([]),
    "twice": np.float32([1, 1, 2, 2]),
    "both_ways": np.float32([1, 1, 0.7, 1.1]),
    "huge": np.float32([2**70]),
    "sizes": np.int64([2, 4, 7, 3]),
    "one": np.int64([1]),
    "no_axes": np.int64([]),
    "far": np.int64([2**63 - 1]),
    "last": np.int64([-1]),
    "six": np.array(6),
    "zero": np.array(0),
    "four": normal(4) ** 2,
    "low": np.float32([-0.5]),
    "starts": np.int32([1, -4]),
    "ends": np.int32([3, 99]),
    "axes": np.int32([1, 3]),
}

# The opset and the nodes that make y from x, which is [2, 4, 5, 6].
FORMS = {
    "softmax that flattens": (11, "y = Softmax(x)"),
    "softmax of all": (11, "y = LogSoftmax<axis=0>(x)"),
    "softmax of the last axis": (12, "y = Softmax<axis=3>(x)"),
    "softmax from the end": (11, "y = Softmax<axis=-2>(x)"),
    "axes as attributes": (11, "u = Unsqueeze<axes=[0, -1]>(x) y = Squeeze<axes=[5]>(u)"),
    "empty axes": (13, "u = Unsqueeze(x, one) y = Squeeze(u, no_axes)"),
    "slice back to the far end": (13, "y = Slice(x, last, far, one, last)"),
    "axes as a scalar": (13, "y = Unsqueeze(x, zero)"),
    "shape as a scalar": (13, "y = Expand(x, six)"),
    "batch norm of opset 7": (7, "y = BatchNormalization<spatial=1>(x, four, four, four, four)"),
    "an empty auto_pad": (11, 'y = Conv<group=2, auto_pad="", pads=[1, 0, 2, 1]>(x, w)'),
    "reduction by attribute": (11, "y = ReduceSum<axes=[1, -1], keepdims=0>(x)"),
    "reduction of all": (11, "y = ReduceMax<keepdims=0>(x)"),
    "reduction by computed axes": (18, "a = Concat<axis=0>(one, last) y = ReduceMean(x, a)"),
    "mean of integers": (13, "e = Exp(x) i = Cast<to=6>(e) y = ReduceMean<axes=[3]>(i)"),
    "split by attribute": (11, "p, y = Split<axis=1, split=[1, 3]>(x)"),
    "split evenly": (11, "p, y, q = Split<axis=-1>(x)"),
    "slice by int32": (11, "y = Slice(x, starts, ends, axes)"),
    "clip by a vector": (11, 'y = Clip(x, low, "")'),
    "clip of opset 10": (10, "y = Clip<min=-0.5, max=0.25>(x)"),
    "flatten at the ends": (11, "f = Flatten<axis=4>(x) y = Flatten<axis=0>(f)"),
    "resize with an empty roi": (11, 'y = Resize<mode="linear">(x, none, twice)'),
    "resize of opset 10": (10, "y = Resize(x, both_ways)"),
    "remainders of floats": (13, "big = Mul(x, huge) y = Mod<fmod=1>(big, b)"),
    "remainders with the divisor's sign": (28, "y = Mod(x, low)"),
    "mean of nothing": (13, "s = Slice(x, one, one, one) y = ReduceMean<axes=[1]>(s)"),
    "resize with empty scales": (11, 'y = Resize<mode="cubic">(x, none, none, sizes)'),
    "conv with everything": (
        11,
        "y = Conv<group=2, pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2]>(x, w, b)",
    ),
    "conv valid": (11, 'y = Conv<group=2, auto_pad="VALID">(x, w)'),
    "conv by a computed weight": (11, "v = Tanh(w) y = Conv<group=2>(x, v)"),
    "transposed conv in groups": (
        11,
        "y = ConvTranspose<group=2, strides=[2, 3], pads=[1, 0, 0, 1], output_padding=[1, 2]>"
        "(x, up, b)",
    ),
    "transposed conv to a shape": (
        11,
        "y = ConvTranspose<strides=[2, 2], output_shape=[10, 11]>(x, up)",
    ),
    "transposed conv same lower": (
        11,
        'y = ConvTranspose<strides=[2, 2], auto_pad="SAME_LOWER">(x, up)',
    ),
    "average with a negative pad": (
        19,
        "y = AveragePool<kernel_shape=[2, 2], strides=[5, 3], ceil_mode=1,"
        ' auto_pad="SAME_UPPER">(x)',
    ),
    "indices of maxima": (12, "v, y = MaxPool<kernel_shape=[2, 3], strides=[2, 1]>(x)"),
    "global pool of any rank": (
        13,
        "u = Unsqueeze(x, one) s = Squeeze(u) y = GlobalAveragePool(s)",
    ),
    "gemm with a row": (13, "f = Flatten<axis=3>(x) y = Gemm<alpha=0.5, beta=2.0>(f, m, row)"),
    "layer norm of two axes": (17, "y = LayerNormalization<axis=2>(x, plane, plane)"),
    "layer norm's mean": (17, "n, y = LayerNormalization<axis=2>(x, plane)"),
    "constants of every kind": (
        13,
        "s = Constant<value_ints=[-1, 2]>() r = Reshape(x, s) h = Constant<value_float=0.5>()"
        " k = Constant<value_floats=[2.0, 3.0]>() i = Constant<value_int=3>()"
        " p = Pow(h, i) y = Max(r, k, p)",
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_agrees_with_onnx_runtime(form, tmp_path):
    opset, nodes = FORMS[form]
    model = parse(f"(float[n, 4, h, w] x) => (y) {{{nodes}}}", opset, **WEIGHTS)
    assert_agrees(save(model, tmp_path), {"x": normal(2, 4, 5, 6)}, tolerance=1e-5)


@pytest.mark.parametrize("keepdims", [0, 1])
def test_a_reduction_follows_axes_that_are_fed(keepdims, tmp_path):
    text = (
        f"(float[a, b, c] x, int64[2] axes) => (y) {{y = ReduceSum<keepdims={keepdims}>(x, axes)}}"
    )
    feeds = [{"x": normal(2, 3, 4), "axes": np.int64(axes)} for axes in ([0, 1], [-1, 0], [2, 1])]
    assert_agrees(save(parse(text), tmp_path), *feeds, tolerance=1e-5)


def test_a_sum_of_int64_is_exact_and_saturates():
    model = parse("(int64[a, b] x) => (y) {y = ReduceSum<axes=[1], keepdims=0>(x)}", 11)
    x = np.int64([[2**62, 2**62], [-(2**63), -5], [2**60, 1]])
    assert rt.onnx_backend.run_model(model, [x]).y.tolist() == [2**63 - 1, -(2**63), 2**60 + 1]


@pytest.mark.parametrize(
    "node", ["GatherElements<axis=-1>(s, i)", "GatherND(s, i)", "GatherND(x, j)"]
)
def test_a_gather_needs_the_rank_of_only_one_input(node, tmp_path):
    text = f"(float[a, b] x, int64[c, 2] i) => (y) {{s = Squeeze(x) j = Squeeze(i) y = {node}}}"
    assert_agrees(save(parse(text), tmp_path), {"x": normal(3, 4), "i": np.int64([[0, 3], [2, 1]])})


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_constant_is_filled_in(indices):
    parts = map(onnx.numpy_helper.from_array, (np.float32([7, 9]), np.int64(indices)))
    sparse = onnx.helper.make_sparse_tensor(*parts, [2, 3])
    [y] = rt.onnx_backend.run_node(
        onnx.helper.make_node("Constant", [], ["y"], sparse_value=sparse), []
    )
    np.testing.assert_array_equal(y, [[0, 7, 0], [0, 0, 9]])


@pytest.mark.parametrize(
    ("opset", "nodes", "message"),
    [
        (6, "y = Add<broadcast=1>(x, b)", "unexpected 'broadcast'"),
        (7, "y = BatchNormalization<spatial=0>(x, b, b, b, b)", "spatial=0 is not supported"),
        (13, "y = Conv<colour=1>(x, w)", "unexpected attribute 'colour'"),
        (13, 'y = Conv<auto_pad="WIDE">(x, w)', "auto_pad is 'WIDE', expected one of NOTSET"),
        (13, "y = Conv<kernel_shape=[3, 3]>(x, w)", r"kernel_shape is \[3, 3\], but the weight"),
        (
            13,
            "y = Conv<strides=[1.5, 1.0]>(x, w)",
            r"strides is \[1.5, 1.0\], expected list\[int\]",
        ),
        (13, "y = Conv(x)", "missing .* 'weight'"),
        (13, "y = Flatten<axis=5>(x)", "axis is 5, but 'x' has 4 dims"),
        (19, "y = Cast<to=18>(x)", "the dtype float8e4m3fnuz is not supported"),
        (13, "u = Cast<to=12>(x) y = Add(u, u)", "the dtype uint32 is not supported by add"),
        (13, "y, z = Relu(x)", "it has 2 outputs, but its rule gives 1"),
        (13, 'y = Constant<value_string="a">()', "value_string is not supported"),
    ],
)
def test_a_node_that_cannot_be_honoured_is_refused(opset, nodes, message, tmp_path):
    model = parse(f"(float[n, 4, h, w] x) => (y) {{{nodes}}}", opset, **WEIGHTS)
    with pytest.raises(rt.ModelError, match=rf"model.onnx: node 'y' \(\w+\): .*{message}"):
        rt.load(save(model, tmp_path))


@pytest.mark.parametrize("operator", ["GatherElements", "GatherND"])
def test_an_index_beyond_its_own_axis_is_refused_though_it_lies_inside_the_tensor(
    operator, tmp_path
):
    text = f"(float[3, 2] x, int64[1, 2] i) => (y) {{y = {operator}(x, i)}}"
    predictor = rt.Predictor(save(parse(text), tmp_path))
    with pytest.raises(ol.KernelError, match="index 3 is out of range"):
        predictor.run({"x": normal(3, 2), "i": np.int64([[0, 3]])})
