"""Models of 16-bit floats compute in float32, and round at their outputs and their own casts."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_models import normal, onnx, parse, save

import oarlock as ol
from oarlock import runtime as rt

X = np.float16([[300, -1.001, 3]])
HALF = "(float16[1, 3] x) => (float16[1, 3] y)"


def results(model, folder, **feeds):
    """The outputs, which the passes must leave as they are."""
    graph = rt.load(save(model, folder))
    plain, optimized = (rt.Predictor(graph, optimize=on).run(feeds) for on in (False, True))
    for name, y in plain.items():
        assert_allclose(np.float64(optimized[name]), np.float64(y), 1e-3)
    return optimized


def ops_of(graph):
    return [node.op.removeprefix("oarlock.") for node in graph.nodes]


@pytest.mark.parametrize(
    "between",
    [
        "b = Identity(a)",
        "b = Cast<to=10>(a)",
        "b = CastLike(a, x)",
        "t = Transpose(a) b = Transpose(t)",
        "c = Concat<axis=0>(x, a) p, b = Split<axis=0>(c)",
        "s = Shape(a) f = Flatten<axis=0>(a) b = Reshape(f, s)",
        "g = Greater(a, x) b = Where(g, a, x)",
        "b = Clip(a, zero)",
        "b = Max(a, zero)",
    ],
)
def test_a_value_beyond_float16_passes_from_op_to_op(between, tmp_path):
    model = parse(f"{HALF} {{a = Mul(x, x) {between} y = Sqrt(b)}}", zero=np.array(0, np.float16))
    assert_array_equal(results(model, tmp_path, x=X)["y"], np.abs(X), strict=True)


def test_bfloat16_keeps_small_terms_from_op_to_op(tmp_path):
    text = "(bfloat16[2] x, bfloat16[2] big) => (y) {a = Add(x, big) y = Sub(a, big)}"
    x, big = np.array([[1, 3], [4096, 4096]], ml_dtypes.bfloat16)
    assert_array_equal(results(parse(text), tmp_path, x=x, big=big)["y"], x, strict=True)


def test_an_output_is_rounded_but_not_for_the_ops_that_read_it(tmp_path):
    text = "(float16[1, 3] x) => (a, y) {a = Mul(x, x) y = Sqrt(a)}"
    outputs = results(parse(text), tmp_path, x=X)
    assert_array_equal(outputs["a"], np.float16([[np.inf, 1.002, 9]]), strict=True)
    assert_array_equal(outputs["y"], np.abs(X), strict=True)


@pytest.mark.parametrize(("to", "dtype"), [(10, np.float16), (16, ml_dtypes.bfloat16)])
@pytest.mark.parametrize("source", ["x", "constant"])
def test_the_models_own_cast_to_16_bits_rounds(to, dtype, source, tmp_path):
    x = np.float32([1.0001, 300.1, 2049])
    text = f"(float[3] x) => (y) {{h = Cast<to={to}>({source}) a = Add(h, h) y = Cast<to=1>(a)}}"
    y = results(parse(text, constant=x), tmp_path, x=x)["y"]
    assert_array_equal(y, 2 * np.float32(x.astype(dtype)), strict=True)


@pytest.mark.parametrize(("to", "dtype"), [(1, np.float32), (11, np.float64), (6, np.int32)])
def test_a_cast_to_a_wider_dtype_reads_the_value_unrounded(to, dtype, tmp_path):
    model = parse(f"(float16[1, 3] x) => (y) {{a = Mul(x, x) y = Cast<to={to}>(a)}}")
    expected = np.square(np.float32(X)).astype(dtype)
    assert_array_equal(results(model, tmp_path, x=X)["y"], expected, strict=True)


def test_a_model_can_catch_what_would_overflow_at_its_output(tmp_path):
    model = parse(f"{HALF} {{a = Mul(x, x) over = IsInf(a) y = Where(over, x, a)}}", 20)
    assert_array_equal(results(model, tmp_path, x=X)["y"], np.float16([[300, 1.002, 9]]))


def test_gemm_may_scale_its_product_back_into_range(tmp_path):
    text = "(float16[1, 8] x) => (y) {y = Gemm<alpha=0.125>(x, w)}"
    model = parse(text, w=np.full((8, 1), 200, np.float16))
    assert results(model, tmp_path, x=np.full((1, 8), 200, np.float16))["y"] == 40_000


def test_float32_statistics_of_a_batch_norm_are_not_rounded(tmp_path):
    text = f"{HALF} {{y = BatchNormalization(x, one, zero, zero, variance)}}"
    one = np.ones(3, np.float32)
    model = parse(text, one=one, zero=one * 0, variance=one * 1e6)
    assert_allclose(results(model, tmp_path, x=X)["y"], X / 1000, 1e-3)


def test_a_custom_op_gets_and_gives_the_models_dtype(tmp_path):
    seen = []

    def thrice(x):
        seen.append(x.dtype)
        return x * 3

    ol.define("thrice(x: T[...]) -> (y: T[...])", thrice, library="halves")
    nodes = "a = Abs(x) b = halves.thrice(a) c = Mul(b, b) y = Sqrt(c)"
    y = results(parse(f"{HALF} {{{nodes}}}", domains=["halves"]), tmp_path, x=X)["y"]
    assert set(seen) == {np.dtype(np.float16)}
    assert_array_equal(y, np.abs(X) * 3, strict=True)


def test_a_users_rule_sees_the_models_dtype_and_computes_in_float32(tmp_path):
    def hypot(x):
        assert x.dtype == np.float16
        return ol.ops.sqrt(np.float32([300**2]) + x * x + np.float16([700]) * (x * 0 + 100))

    rt.add_import_rule("Hypot", hypot)
    try:
        y = results(parse(f"{HALF} {{a = Neg(x) y = Hypot(a)}}"), tmp_path, x=X)["y"]
    finally:
        rt.add_import_rule("Hypot", None)
    assert_array_equal(y, np.float16(np.hypot(np.float32(X), 400)), strict=True)


def test_the_graph_keeps_its_names_and_its_small_weights_and_casts_only_at_its_ends(tmp_path):
    model = parse(f"{HALF} {{a = MatMul(x, w) b = Relu(a) y = Neg(b)}}", w=np.eye(3, dtype="f2"))
    graph = rt.load(save(model, tmp_path))
    assert ops_of(graph) == ["cast", "cast", "matmul", "relu", "negative", "cast"]
    assert {"a", "b"} <= {name for node in graph.nodes for name in node.writes()}
    assert graph.constants["w"].dtype == np.float16


def test_a_table_stays_in_16_bits_and_no_weight_is_widened_in_each_run(tmp_path):
    text = "(int64[2] i) => (y) {e = Gather(table, i) t = Transpose(table) y = MatMul(e, t)}"
    model = parse(text, table=np.float16(normal(8192, 128)))
    graph = rt.Predictor(rt.load(save(model, tmp_path))).graph
    assert ops_of(graph) == ["gather", "cast", "matmul", "cast"]
    assert graph.constants["table"].dtype == np.float16


GELU = "d = Div(x, root) e = Erf(d) s = Add(e, one) m = Mul(x, s) y = Mul(m, half)"


@pytest.mark.parametrize(
    ("dtype", "root", "is_gelu"),
    [
        (np.float16, 2**0.5, True),
        (ml_dtypes.bfloat16, 2**0.5, True),
        (np.float16, 1.416, False),
        (np.float32, np.float16(2**0.5), False),
    ],
)
def test_a_spelling_is_known_by_constants_as_near_as_its_dtype_has(dtype, root, is_gelu, tmp_path):
    numbers = {"root": root, "one": 1, "half": 0.5}
    model = parse(
        f"(float[3] x) => (y) {{{GELU}}}", **{k: np.array(v, dtype) for k, v in numbers.items()}
    )
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    model.graph.input[0].type.tensor_type.elem_type = code
    assert ("gelu" in ops_of(rt.Predictor(rt.load(save(model, tmp_path))).graph)) == is_gelu
