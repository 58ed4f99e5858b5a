"""Quantised ONNX files, as ONNX Runtime's tools write them, run as integers."""

from types import SimpleNamespace

import model_zoo
import numpy as np
import pytest
from onnx_models import assert_agrees, normal, parse, save
from rewriting import names

from oarlock import runtime as rt

quantization = pytest.importorskip("onnxruntime.quantization")
U8, I8 = quantization.QuantType.QUInt8, quantization.QuantType.QInt8
FLOAT_PRODUCTS = {"conv", "matmul"}
FEEDS = {"x": normal(5, 3, 12, 12)}


@pytest.fixture
def network(tmp_path):
    text = """(float[n, 3, 12, 12] x) => (float[n, 6] y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, first, bias)
        b = Relu(a)
        c = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(b)
        d = Conv<pads=[1, 1, 1, 1], group=8>(c, second)
        e = Add(c, d)
        f = Relu(e)
        g = Conv<strides=[2, 2]>(f, third)
        h = Flatten(g)
        i = Gemm<transB=1>(h, fourth, last)
        y = MatMul(i, fifth)
    }"""
    shapes = {"first": (8, 3, 3, 3), "second": (8, 1, 3, 3), "third": (4, 8, 1, 1), "bias": (8,)}
    shapes |= {"fourth": (10, 36), "last": (10,), "fifth": (10, 6)}
    return save(parse(text, **{k: normal(*shape) / 3 for k, shape in shapes.items()}), tmp_path)


def statically(path, **options):
    feeds = iter([FEEDS])
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    # Without `reduce_range`, ONNX Runtime's own sums saturate on some CPUs.
    quantization.quantize_static(path, path, reader, reduce_range=True, **options)
    return rt.Predictor(rt.load(path)).graph


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(("activations", "weights"), [(U8, I8), (I8, I8), (U8, U8)], ids=str)
def test_a_qdq_file_has_one_conversion_at_each_end(network, activations, weights, per_channel):
    types = {"activation_type": activations, "weight_type": weights}
    graph = statically(network, per_channel=per_channel, **types)
    assert [op for op in names(graph) if op not in ("transpose", "flatten")] == [
        *("quantize", "quantized_conv", "max_pool", "quantized_conv", "quantized_add"),
        *("quantized_conv", "quantized_matmul", "quantized_matmul", "dequantize"),
    ]
    assert names(graph).count("transpose") == 2
    assert {node.attributes.get("weight_bits") for node in graph.nodes} == {None, 7}
    assert_agrees(network, FEEDS, tolerance=0.02)


@pytest.mark.parametrize("activations", [U8, I8], ids=str)
def test_qlinear_operators_become_integer_layers(network, activations):
    options = {"quant_format": quantization.QuantFormat.QOperator, "per_channel": True}
    chosen = ["Conv", "MatMul", "MaxPool"]
    graph = statically(network, activation_type=activations, op_types_to_quantize=chosen, **options)
    assert [names(graph).count(op) for op in ("quantized_conv", "quantized_matmul")] == [3, 1]
    assert_agrees(network, FEEDS, tolerance=0.02)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamic_file_keeps_no_wide_integers(network, per_channel):
    options = {"per_channel": per_channel, "reduce_range": True, "weight_type": U8}
    quantization.quantize_dynamic(network, network, **options)
    ops = names(rt.Predictor(rt.load(network)).graph)
    assert [ops.count(op) for op in ("quantized_conv", "quantized_matmul")] == [3, 2]
    assert not {"cast", "multiply", "dequantize", *FLOAT_PRODUCTS} & {*ops}
    assert_agrees(network, FEEDS, tolerance=0.02)


def test_integer_sums_are_exact_past_what_a_float_holds(tmp_path):
    a, b = np.full((1, 3001), 255, np.uint8), np.full((3001, 2), 127, np.int8)
    path = save(parse("(uint8[1, 3001] a) => (int32 y) {y = MatMulInteger(a, b)}", b=b), tmp_path)
    assert rt.Predictor(path).run({"a": a})["y"].tolist() == [[3001 * 255 * 127] * 2]


def test_scales_along_the_sum_and_a_second_rounding_are_not_fused_away(tmp_path):
    text = """(float[n, 4] x) => (float[n, 4] y) {
        q = QuantizeLinear(x, fine, zero)
        a = DequantizeLinear(q, fine, zero)
        r = QuantizeLinear(a, coarse, zero)
        b = DequantizeLinear(r, coarse, zero)
        w = DequantizeLinear<axis=0>(codes, scales)
        y = MatMul(b, w)
    }"""
    constants = {"fine": np.float32(1 / 64), "coarse": np.float32(1), "zero": np.uint8(128)}
    constants |= {"codes": np.int8(normal(4, 4) * 20), "scales": np.float32([1, 2, 3, 4])}
    path = save(parse(text, **{k: np.asarray(x) for k, x in constants.items()}), tmp_path)
    x = normal(9, 4)
    rounded = np.rint(np.rint(x * 64).clip(-128, 127) / 64)
    expected = rounded @ (constants["codes"] * constants["scales"][:, None])
    np.testing.assert_array_equal(rt.Predictor(path).run({"x": x})["y"], expected)


def test_a_wider_type_is_refused(tmp_path):
    text = "(float[4] x) => (y) {y = QuantizeLinear(x, scale, zero)}"
    model = parse(text, 21, scale=np.ones((), np.float32), zero=np.zeros((), np.int16))
    with pytest.raises(
        rt.ModelError, match=r"QuantizeLinear.*int16 is not supported, expected uint8"
    ):
        rt.load(save(model, tmp_path))


@pytest.mark.exhaustive
def test_the_hubs_minilm_keeps_its_attention_fused():
    path = model_zoo.folder("minilm_int8") / "hub.onnx"
    ops = names(rt.Predictor(path).graph)
    assert [ops.count(op) for op in ("quantized_matmul", "self_attention", "matmul")] == [24, 6, 0]
    ids = np.array([[101, 1996, 4937, 2938, 2006, 1996, 13523, 102]])
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    assert_agrees(path, feeds, tolerance=0.05)
