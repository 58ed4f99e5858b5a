"""A pointwise convolution is joined to a depthwise one only where the joined op can stand in."""

import numpy as np
import pytest

import oarlock as ol
from oarlock import runtime as rt
from oarlock.runtime.passes import optimize

JOINED = "oarlock.pointwise_depthwise_conv"


def block(dtype=np.float32, first=(1, 1), second=(3, 3), channels=24, shows=False, **geometry):
    rng = np.random.default_rng(0)
    shapes = (1, 12, 13, 8), (*first, 8, channels), (*second, 1, channels), channels
    x, pointwise, depthwise, bias = (rng.standard_normal(shape).astype(dtype) for shape in shapes)

    def function(x):
        wide = ol.ops.hard_swish(ol.ops.conv(x, pointwise, bias))
        y = ol.ops.relu(ol.ops.conv(wide, depthwise, groups=channels, **geometry))
        return (y, wide) if shows else y

    return rt.trace(function, x), {"x": x}


@pytest.mark.parametrize(
    "layers", [{}, {"second": (5, 5), "strides": [2], "pads": [2]}, {"auto_pad": "same_lower"}]
)
def test_a_pair_becomes_one_node_with_the_same_result(layers):
    graph, feeds = block(**layers)
    joined, plain = rt.Predictor(graph), rt.Predictor(graph, optimize=False)
    assert [node.op for node in joined.graph.nodes] == [JOINED]
    [got], [expected] = joined.run(feeds).values(), plain.run(feeds).values()
    np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize(
    "layers",
    [
        {"dtype": np.float64},
        {"first": (1, 3)},
        {"second": (3, 7)},
        {"channels": 15},
        {"strides": [3]},
        {"dilations": [2]},
        {"shows": True},
    ],
    ids=str,
)
def test_other_layers_stay_apart(layers):
    assert [node.op for node in optimize(block(**layers)[0]).nodes] == ["oarlock.conv"] * 2


def test_the_joined_op_can_be_done_without():
    assert [node.op for node in optimize(block()[0], without=[JOINED]).nodes] == [
        "oarlock.conv"
    ] * 2
