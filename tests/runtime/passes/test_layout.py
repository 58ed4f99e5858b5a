"""Transposes move through a user's op if, and only if, its schema declares that they may."""

import numpy as np
import pytest
from rewriting import IMAGE, conv, graph_of, names, normal, optimized

import oarlock as ol
from oarlock import runtime as rt

SOURCE = """#include <oarlock/op.h>
void leak(ol::In<float> x, double k, ol::Out<float> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] < 0 ? k * x[i] : x[i];
}
OL_OP(leak, "(x: f32[...], k: float = 0.5) -> (y: f32[...]) elementwise", leak);
"""


def define(schema, function, **options):
    return ol.define(f"mine{schema}", function, library="layout", **options)


def between(middle):
    """The optimised ops of conv, `middle`, conv, without the two transposes at the ends."""
    ops = optimized(lambda g, x: conv(g, middle(conv(g, x))), IMAGE)
    assert ops[:2] + ops[-2:] == ["transpose", "conv", "conv", "transpose"]
    return ops[2:-2]


@pytest.fixture(scope="module")
def leak():
    return ol.load_inline(SOURCE, name="leaky").leak


def test_a_compiled_activation_with_an_attribute(leak):
    assert between(lambda x: leak(x, k=0.1)) == [leak.name]


@pytest.mark.parametrize("shape", [(), (4, 1, 1), (1, 4, 1, 1), (10, 8), (8,)])
def test_broadcast_operands_and_a_scalar(shape):
    op = define(
        "(k: T[...k], x: T[...], top: T[]) -> (y: T[broadcast(..., ...k)]) elementwise",
        lambda k, x, top: np.minimum(np.where(x < 0, k * x, x), top),
    )
    assert between(lambda x: op(normal(*shape), x, np.float32(2))) == [op.name]


def test_a_list_of_operands_and_two_outputs():
    op = define(
        "(xs: list[T[n, c, h, w]]) -> (low: T[n, c, h, w], high: T[n, c, h, w]) elementwise",
        lambda xs: (np.min(xs, 0), np.max(xs, 0)),
    )
    assert between(lambda x: ol.ops.subtract(*op([x, -x]))) == ["negative", op.name, "subtract"]
    assert between(lambda x: op([x, x])[1]) == [op.name]


@pytest.mark.parametrize("axis", [1, 2, -1])
def test_an_op_along_an_axis(axis):
    op = define("(x: T[...], axis: int) -> (y: T[...]) along(x, axis)", np.cumsum)
    assert between(lambda x: op(x, axis)) == [op.name]


def test_a_reduction_whose_rank_comes_from_its_shape_rule():
    op = define(
        "(x: T[?], axes: list[int]) -> (y: T[?]) along(x, axes)",
        lambda x, axes: np.ptp(x, tuple(axes)),
        shape_rule=lambda x, axes: [n for i, n in enumerate(x) if i not in axes],
    )
    for axes, rest in (([2, 3], []), ([3], ["transpose"])):
        ops = optimized(lambda g, x, axes=axes: op(conv(g, x), axes), IMAGE)
        assert ops == ["transpose", "conv", op.name, *rest]


def test_an_op_that_declares_nothing_or_fails_the_condition_keeps_its_transposes():
    def scan(x, scans):
        return np.cumsum(x, -1) if scans else -x

    op = define("(x: T[...], scans: bool) -> (y: T[...])", scan)
    assert between(lambda x: op(x, False)) == ["transpose", op.name, "transpose"]
    op = define("(x: T[...], scans: bool) -> (y: T[...]) elementwise if not scans", scan)
    assert between(lambda x: op(x, True)) == ["transpose", op.name, "transpose"]
    assert between(lambda x: op(x, False)) == [op.name]


@pytest.mark.parametrize(
    ("parameter", "trait"),
    [("top: float | None = 0.5", "elementwise"), ("axis: int | None = -1", "along(x, axis)")],
)
def test_none_does_not_become_the_default(parameter, trait):
    op = define(
        f"(x: T[...], {parameter}) -> (y: T[...]) {trait}",
        lambda x, top=None, axis=None: x + (top is None and axis is None),
    )
    x = normal(1, 4, 3, 2)

    def function(x):
        return op(ol.ops.transpose(ol.ops.max_pool(x, [1]), [0, 3, 1, 2]), None)

    predictor = rt.Predictor(rt.trace(function, x))
    assert names(predictor.graph) == ["max_pool", op.name, "transpose"]
    np.testing.assert_array_equal(predictor.run({"x": x})["output"], function(x))


def test_parameters_may_have_the_names_that_the_builder_uses():
    op = define(
        "(call: T[...], list_size: int = 0) -> (y: T[...]) elementwise",
        lambda call, list_size: call + list_size,
    )
    assert between(lambda x: op(x, list_size=2)) == [op.name]
    graph = graph_of(lambda g, x: op(x, list_size=2), IMAGE)
    assert graph.nodes[0].attributes == {"list_size": 2}


def assert_has_no_inner_transposes(graph, op):
    predictor, feeds = rt.Predictor(graph), {"x": normal(2, 4, 5, 7)}
    assert names(predictor.graph) == ["transpose", "conv", op.name, "conv", "transpose"]
    for name, y in rt.Predictor(graph, optimize=False).run(feeds).items():
        np.testing.assert_allclose(predictor.run(feeds)[name], y, 1e-5, 1e-5)


def test_a_traced_graph(leak):
    def nchw(x):
        y = ol.ops.conv(ol.ops.transpose(x, [0, 2, 3, 1]), normal(3, 3, 4, 4))
        return ol.ops.transpose(y, [0, 3, 1, 2])

    assert_has_no_inner_transposes(
        rt.trace(lambda x: nchw(leak(nchw(x))), normal(1, 4, 6, 8)), leak
    )


def test_an_onnx_model(leak, tmp_path):
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17, "leaky": 1]>
    g (float[n, 4, h, w] x) => (float[n, 4, a, b] y) {
        first = Conv(x, weight)
        active = leaky.leak<k = 0.1>(first)
        y = Conv(active, weight)
    }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(4, 4, 3, 3), "weight"))
    onnx.save(model, tmp_path / "model.onnx")
    assert_has_no_inner_transposes(rt.load(tmp_path / "model.onnx"), leak)
