"""Unsigned integers, 8-bit floats and complex numbers in graphs."""

import numpy as np
import pytest

import oarlock as ol
from oarlock import runtime as rt
from oarlock.op_registry import dtypes
from oarlock.runtime.ir.constants import same_bits
from oarlock.runtime.reports.inspection import first_difference

LATER = [dtypes.to_numpy(x) for x in ("u16", "u32", "u64", "f8e4m3", "f8e5m2", "c64", "c128")]


def sample(dtype):
    return (np.arange(6).reshape(2, 3) * (1 + 2j if dtype.kind == "c" else 2)).astype(dtype)


@pytest.mark.parametrize("dtype", LATER, ids=str)
def test_they_are_traced_folded_saved_and_run(dtype, tmp_path):
    x = sample(dtype)

    def function(y):
        return ol.ops.concat([ol.ops.transpose(y), ol.ops.transpose(x[::-1])])

    rt.trace(function, x).save(tmp_path / "model.oarlock")
    [y] = rt.Predictor(tmp_path / "model.oarlock").run({"y": x}).values()
    assert same_bits(y, np.concatenate([x.T, x[::-1].T]))


def test_imaginary_parts_count_when_values_are_compared():
    x = sample(np.dtype(complex))
    graphs = [rt.trace(lambda x, step=step: x + step + 1, x) for step in (1j, -1j)]
    np.testing.assert_array_equal(rt.Predictor(graphs[0]).run({"x": x})["output"], x + 1 + 1j)
    assert first_difference(graphs[0], graphs[0], {"x": x})[1] is None
    assert "elements differ" in str(first_difference(*graphs, {"x": x})[1])
    assert same_bits(x.T, x.T.copy()) and not same_bits(x.T, x.T.conj())


def test_a_gradient_passes_through_complex_values_as_in_pytorch():
    phasor = ol.define(
        "phasor(x: f64[n]) -> (y: c128[n])",
        lambda x: np.exp(1j * x),
        grad=lambda y, grad_y: (grad_y.conj() * 1j * y).real,
        library="complex_graphs",
    )
    energy = ol.define(
        "energy(x: c128[n]) -> (y: f64[])",
        lambda x: np.square(np.abs(x)).sum(),
        grad=lambda x, grad_y: 2 * grad_y * x,
        library="complex_graphs",
    )
    angle, z = np.array([0.3, -2.0]), np.array([1 + 2j, -0.5j])

    def loss(params):
        return energy(phasor(params[0]) + params[1]) + energy(params[1])

    by_angle, by_z, unused = rt.grad(loss)([angle, z, z.copy()])
    np.testing.assert_allclose(by_angle, 2 * (z.conj() * 1j * np.exp(1j * angle)).real)
    np.testing.assert_allclose(by_z, 2 * np.exp(1j * angle) + 4 * z)
    np.testing.assert_array_equal(unused, np.zeros(2, complex), strict=True)
    with pytest.raises(TypeError, match="the loss has dtype complex128, expected a real"):
        rt.grad(phasor)(angle[:1])
    with pytest.raises(FloatingPointError, match=r"the input params\.1 has one"):
        rt.grad(loss)([angle, z * np.nan])


@pytest.mark.parametrize("dtype", LATER, ids=str)
@pytest.mark.parametrize("raw", [False, True])
def test_onnx_tensors_are_read(dtype, raw, tmp_path):
    from onnx_models import onnx, parse, save

    x, model = sample(dtype), parse("() => (y) {y = Transpose(w)}", 21)
    code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    data = x.tobytes() if raw else x.ravel()
    model.graph.initializer.append(onnx.helper.make_tensor("w", code, x.shape, data, raw))
    assert same_bits(rt.Predictor(save(model, tmp_path)).run({})["y"], x.T)


@pytest.mark.parametrize(
    ("to", "saturate", "expected"),
    [
        (17, 1, [448, 448, 448, -448, 448, np.nan]),
        (17, 0, [448, np.nan, np.nan, np.nan, np.nan, np.nan]),
        (19, 1, [448, 448, 57344, -57344, 57344, np.nan]),
        (19, 0, [448, 448, 57344, -np.inf, np.inf, np.nan]),
    ],
)
@pytest.mark.parametrize("source", ["float", "double"])
def test_onnx_casts_to_8_bit_floats_saturate_unless_told_not_to(source, to, saturate, expected):
    from onnx_models import parse

    model = parse(f"({source}[6] x) => (y) {{y = Cast<to={to}, saturate={saturate}>(x)}}", 21)
    x = np.array([464, 465, 61439, -61440, np.inf, np.nan], "f4" if source == "float" else "f8")
    np.testing.assert_array_equal(rt.onnx_backend.run_model(model, [x]).y.astype("f8"), expected)


def test_a_paddle_model_casts_as_paddle_does(tmp_path):
    paddle = pytest.importorskip("paddle")

    class Casts(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("poles", paddle.to_tensor([1 + 2j, -3j], "complex128"))

        def forward(self, x):
            small = [paddle.cast(x, name) for name in ("float8_e4m3fn", "float8_e5m2")]
            joined = paddle.concat([paddle.cast(x, "complex128"), self.poles])
            return *(paddle.cast(y, "float32") for y in small), joined

    x, spec = np.float32([0.3, -1e3, 1e6, np.inf]), paddle.static.InputSpec([4], "float32")
    expected = Casts()(paddle.to_tensor(x))
    static = paddle.jit.to_static(Casts(), input_spec=[spec], full_graph=True)
    paddle.jit.save(static, str(tmp_path / "casts"))
    found = rt.Predictor(tmp_path / "casts.json").run({"x": x}).values()
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs.numpy(), strict=True)
