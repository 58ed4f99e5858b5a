import subprocess
import sys

import numpy as np
import pytest

import oarlock as ol
from oarlock import runtime as rt

torch = pytest.importorskip("torch")
ort = pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxscript")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = torch.nn.Parameter(torch.linspace(0.5, 2, 4))

    def forward(self, x):
        return self.function(x, self.weight)


def rows(count):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(count))


def export(function, path, dynamo):
    model = Model(function).eval()
    if dynamo:
        options = {"dynamic_shapes": {"x": {0: "batch"}}}
    else:
        options = {"dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(model, (rows(3),), path, input_names=["x"], dynamo=dynamo, **options)
    return model


def assert_matches(model, x, found):
    for ours, theirs in zip(found, model(x), strict=True):
        np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=1e-5, strict=True)


@pytest.mark.parametrize("dynamo", [True, False], ids=["default", "torchscript"])
def test_an_exported_model_runs_in_both_runtimes_at_another_size(ops, tmp_path, dynamo):
    used = "rms_norm affine attributes convert flatten_all keeps positive reshape windows zeros"
    rms_norm, affine, attributes, convert, flatten_all, keeps, positive, reshape, windows, zeros = (
        ol.to_torch(getattr(ops, name)) for name in used.split()
    )

    def function(x, weight):
        y = rms_norm(x, weight, eps=0.25).relu()
        return (
            rms_norm(y, weight),
            affine(y, weight, None, 0.5),
            attributes("relu", [3, 4], 7, [1.0, -0.25]) + attributes(sizes=[]),
            convert(x * 5),
            convert(x, torch.float64) + 1,
            *flatten_all([x, weight]),
            keeps(x[0]),
            *positive(x.flatten()),
            reshape(weight * 2, [2, 2]),
            windows(x.flatten(), 3, 2),
            zeros([x.shape[0], 1], [3]),
            windows(x.flatten(), x.shape[1] // 2),
            affine(y, weight, shift=y.size(-1) ** -0.5),
        )

    model = export(function, tmp_path / "model.onnx", dynamo)
    nodes = onnx.load(tmp_path / "model.onnx").graph.node
    assert sum((x.domain, x.op_type) == ("rms_norm", "rms_norm") for x in nodes) == 2
    options = ort.SessionOptions()
    for op in (ops.rms_norm, ops.affine):
        options.register_custom_ops_library(ol.onnxruntime_library(op))
    session, x = ort.InferenceSession(tmp_path / "model.onnx", options), rows(5)
    assert_matches(model, x, session.run(None, {"x": x.numpy()}))
    assert_matches(model, x, rt.Predictor(tmp_path / "model.onnx").run({"x": x.numpy()}).values())


def test_an_exported_program_with_a_saved_output_and_a_gradient_exports(ops, tmp_path):
    softmax = ol.to_torch(ops.softmax)
    model, x = Model(lambda x, weight: (softmax(x * weight),)).eval(), rows(3)
    torch.onnx.export(torch.export.export(model, (x,)), f=tmp_path / "model.onnx")
    assert_matches(model, x, rt.Predictor(tmp_path / "model.onnx").run({"x": x.numpy()}).values())


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("affine", lambda x, w: (x, w, None, 1e-60), "floats have 32 bits, in which 1e-60 is 0.0"),
        ("windows", lambda x, w: (x.flatten(), x.shape[0]), "k cannot be an ONNX attribute"),
        ("affine", lambda x, w: (x, w, None, 1 / x.size(0)), "shift cannot be an ONNX attribute"),
        ("affine", lambda x, w: (x, w, None, x.max()), "shift cannot be an ONNX attribute"),
        ("attributes", lambda x, w: ("relu", x.shape), "sizes cannot be an ONNX attribute"),
        ("centre", lambda x, w: (x, x.sum()), "it changes count in place"),
    ],
)
def test_what_a_node_cannot_say_stops_the_export(ops, tmp_path, op, arguments, message):
    function = ol.to_torch(getattr(ops, op))
    with pytest.raises(ValueError, match=message):
        export(lambda x, w: function(*arguments(x, w)), tmp_path / "model.onnx", dynamo=False)


@pytest.mark.exhaustive
def test_an_attribute_that_is_a_dynamic_size_stops_the_export(ops, tmp_path):
    windows = ol.to_torch(ops.windows)
    with pytest.raises(Exception, match="k cannot be an ONNX attribute: it is computed"):
        export(lambda x, _: windows(x.flatten(), x.shape[0]), tmp_path / "model.onnx", dynamo=True)


@pytest.mark.exhaustive
def test_to_torch_imports_no_onnxscript_and_the_first_export_still_knows_the_op(tmp_path):
    script = """
import sys, torch, oarlock as ol
twice = ol.to_torch(ol.define("twice(x: T[n]) -> (y: T[n])", lambda x: 2 * x, library="demo"))
assert "onnxscript" not in sys.modules
class Model(torch.nn.Module):
    def forward(self, x):
        return twice(x)
program = torch.onnx.export(Model().eval(), (torch.ones(3),))
assert [node.domain for node in program.model.graph] == ["demo"]
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("dynamo", [True, False], ids=["default", "torchscript"])
def test_a_dtype_attribute_gets_its_number_in_onnx(tmp_path, dynamo):
    schema = "pack(x: f32[m, n], to: dtype[U]) -> (y: U[m, n])"
    pack = ol.to_torch(ol.define(schema, lambda x, to: x.astype(to), library="packing"))
    export(lambda x, _: pack(x, torch.float8_e5m2), tmp_path / "packed.onnx", dynamo)
    [node] = onnx.load(tmp_path / "packed.onnx").graph.node
    assert node.attribute[0].i == onnx.TensorProto.FLOAT8E5M2
    [y] = rt.Predictor(tmp_path / "packed.onnx").run({"x": rows(5).numpy()}).values()
    np.testing.assert_array_equal(y.astype(np.float32), rows(5).to(torch.float8_e5m2).float())


def test_a_complex_tensor_is_not_exported_as_pairs_of_floats(layouts, tmp_path):
    read = ol.to_torch(layouts.read_dense)
    with pytest.raises(Exception, match=r"cannot be exported to ONNX with a torch\.complex64"):
        export(lambda x, _: read(torch.complex(x, x))[1], tmp_path / "complex.onnx", dynamo=True)
