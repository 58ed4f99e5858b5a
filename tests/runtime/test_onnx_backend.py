import re
import warnings

import numpy as np
import pytest
from onnx_models import assert_agrees, normal, onnx, parse, save

from oarlock import runtime as rt

PROMISED = """
Abs Add And ArgMax AveragePool BatchNormalization Cast CastLike Clip Concat Constant ConstantOfShape
Conv ConvTranspose Div Equal Erf Exp Expand Flatten Gather Gelu Gemm GlobalAveragePool Greater
GreaterOrEqual HardSigmoid HardSwish Identity IsNaN LayerNormalization LeakyRelu Less LessOrEqual
Log LogSoftmax MatMul Max MaxPool Min Mul Neg Not Or Pad Pow Range Reciprocal ReduceMax ReduceMean
ReduceSum Relu Reshape Resize Shape Sigmoid Size Slice Softmax Split Sqrt Squeeze Sub Tanh Tile
Transpose Unsqueeze Where
""".split()  # noqa: SIM905
ORDINARY = ["FLOAT", "DOUBLE", "INT8", "UINT8", "INT32", "INT64", "BOOL"]
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


@pytest.fixture(scope="module")
def cases():
    """ONNX's own node tests, of the operators that have a rule."""
    from onnx.backend.test.case.node import collect_testcases

    from oarlock.runtime.importers.onnx.importer import RULES

    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases(None)
    return [case for case in found if operators(case) <= RULES.keys()]


def operators(case):
    return {node.op_type for node in case.model.graph.node}


def dtypes_of(case):
    ends = [*case.model.graph.input, *case.model.graph.output]
    return {onnx.TensorProto.DataType.Name(end.type.tensor_type.elem_type) for end in ends}


def is_promised(case):
    is_ordinary = dtypes_of(case) <= set(ORDINARY) and operators(case) <= set(PROMISED)
    return is_ordinary and "_expanded" not in case.name


def as_array(data):
    is_proto = isinstance(data, onnx.TensorProto)
    return onnx.numpy_helper.to_array(data) if is_proto else np.asarray(data)


def refusal(case, optimize):
    """Why the case is refused, or None if it passes. A wrong answer fails the test."""
    try:
        prepared = rt.onnx_backend.prepare(case.model, optimize=optimize)
    except rt.ModelError as error:
        return f"{case.name}: {error}"
    for inputs, expected in case.data_sets:
        outputs = prepared.run([as_array(x) for x in inputs])
        for got, wanted in zip(outputs, map(as_array, expected), strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), case.name
            if wanted.dtype.kind in "biu":
                np.testing.assert_array_equal(got, wanted, case.name)
            else:
                pair = got.astype(np.float64), wanted.astype(np.float64)
                # As in ONNX's own runner, which allows bfloat16 two steps.
                rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
                np.testing.assert_allclose(*pair, rtol, case.atol, err_msg=case.name)
    return None


@pytest.mark.parametrize("optimize", [False, True])
def test_the_promised_node_tests_pass(cases, optimize):
    promised = [case for case in cases if is_promised(case) and case.name != DISPUTED]
    assert len(promised) >= 468
    assert [text for case in promised if (text := refusal(case, optimize))] == []


def test_where_a_node_test_and_onnx_runtime_disagree_the_runtime_is_followed(cases, tmp_path):
    [case] = (case for case in cases if case.name == DISPUTED)
    [[x], _] = case.data_sets[0]
    assert_agrees(save(case.model, tmp_path), {"x": x}, tolerance=1e-5)


def test_the_other_node_tests_pass_or_are_refused_for_a_dtype_or_for_training(cases):
    # These spell an operator out, and expect the roundings of the whole: docs/onnx.md lists them.
    rounded_apart = re.compile("small_log_probability_float(32|64).*_expanded")
    others = [
        case for case in cases if not is_promised(case) and not rounded_apart.search(case.name)
    ]
    refusals = [refusal(case, True) for case in others]
    assert refusals.count(None) >= 602
    causes = ("the dtype", "only tensors", "training_mode")
    assert [text for text in refusals if text and not any(cause in text for cause in causes)] == []


@pytest.mark.parametrize("optimize", [False, True])
def test_the_node_tests_of_quantised_operators_pass_for_8_bit_integers(cases, optimize):
    from oarlock.runtime.importers.onnx.quantized import RULES

    dtypes = {*ORDINARY, "FLOAT16"}
    ours = [x for x in cases if operators(x) & RULES.keys() and dtypes_of(x) <= dtypes]
    assert set().union(*map(operators, ours)) >= RULES.keys()
    assert [text for case in ours if (text := refusal(case, optimize))] == []


def test_inputs_and_outputs_go_by_place_or_by_name():
    model = parse(
        "(float[n] a, float[n] b) => (float[n] d, float[n] s) {d = Sub(a, b) s = Add(a, b)}"
    )
    a, b = normal(2, 5)
    by_place = rt.onnx_backend.run_model(model, [a, b])
    by_name = rt.onnx_backend.prepare(model).run({"b": b, "a": a})
    np.testing.assert_equal([by_place[0], by_name["d"], by_name.s], [a - b, a - b, a + b])
    with pytest.raises(ValueError, match=r"got 1 inputs, expected 2: \['a', 'b'\]"):
        rt.onnx_backend.run_model(model, a)


def test_run_node_follows_the_opset():
    node, x = onnx.helper.make_node("Softmax", ["x"], ["y"], axis=1), normal(2, 3, 4)
    [old] = rt.onnx_backend.run_node(node, [x], opset_version=11)
    [new] = rt.onnx_backend.run_node(node, [x])
    np.testing.assert_allclose(old.sum((1, 2)), 1, rtol=1e-5)
    np.testing.assert_allclose(new.sum(1), 1, rtol=1e-5)


def test_it_says_what_it_can_run():
    relu, det = (parse(f"(float[2, 2] x) => (y) {{y = {name}(x)}}") for name in ("Relu", "Det"))
    assert rt.onnx_backend.is_compatible(relu)
    assert not rt.onnx_backend.is_compatible(det)
    assert not rt.onnx_backend.is_compatible(relu, "CUDA")
    with pytest.raises(ValueError, match="expected 'CPU'"):
        rt.onnx_backend.prepare(relu, "CUDA")
