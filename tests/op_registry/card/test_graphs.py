"""Predictors on a card: its streams and memory, and feeds that are already there."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oarlock as ol
from oarlock import runtime as rt
from oarlock.op_registry import cuda

pytestmark = pytest.mark.gpu

X = np.arange(12, dtype=np.float32).reshape(3, 4) - 4
W = np.float32([1, 2, 3, 4])
KEPT = (-X * W * W)[X < 0]


@pytest.fixture
def graph(ops):
    """`negate` has only a CPU form, and `positive` starts a new segment."""
    nodes = [
        rt.Node("placed.scale", {"x": "x", "weight": "w"}, {}, {"y": "scaled"}),
        rt.Node("placed.negate", {"x": "scaled"}, {}, {"y": "negated"}),
        rt.Node("placed.scale", {"x": "negated", "weight": "weight"}, {}, {"y": "again"}),
        rt.Node("placed.flatten", {"x": "again"}, {}, {"y": "flat"}),
        rt.Node("placed.positive", {"x": "flat"}, {}, {"kept": "kept"}),
    ]
    outputs = [rt.Spec(name) for name in ("kept", "negated", "again", "flat", "x", "w")]
    return rt.Graph([rt.Spec("x"), rt.Spec("weight")], outputs, nodes, {"w": W})


def assert_right(outputs):
    expected = [KEPT, -X * W, -X * W * W, (-X * W * W).ravel(), X, W]
    for got, wanted in zip(outputs, expected, strict=True):
        assert_array_equal(got, wanted, strict=True)


def test_results_follow_the_feeds_to_the_card_or_to_the_host(graph, kind):
    predictor = rt.Predictor(graph, device="cuda")
    x = kind.put(X)
    for feeds in [{"x": x, "weight": W}, {"x": X, "weight": kind.put(W)}, {"x": x, "weight": W}]:
        outputs = predictor.run(feeds).values()
        assert {type(y) for y in outputs} == {type(x)}
        assert_right(map(kind.get, outputs))
    assert_right(predictor.run({"x": X, "weight": W}).values())
    assert_array_equal(kind.get(x), X)


def test_a_strided_feed_on_a_side_stream_is_awaited(graph, strided):
    with strided.side_stream():
        outputs = rt.Predictor(graph, device="cuda").run(
            {"x": strided.put(X.T.copy()).T, "weight": W}
        )
        assert_right(map(strided.get, outputs.values()))


def test_a_predictors_card_need_not_be_the_current_one(graph, strided, driver):
    feeds = {"x": strided.put(X.T.copy(), 1).T, "weight": strided.put(W, 1)}
    assert_right(map(strided.get, rt.Predictor(graph, device="cuda:1").run(feeds).values()))
    assert strided.current_card == 0


def test_a_feed_on_another_device_is_refused(graph, driver):
    feeds = {"x": cuda.to_device(X, 1), "weight": W}
    with pytest.raises(ValueError, match="the input x is on cuda:1, expected cuda:0"):
        rt.Predictor(graph, device="cuda").run(feeds)
    assert_right(y.numpy() for y in rt.Predictor(graph, device="cuda:1").run(feeds).values())


def test_a_run_waits_between_nodes_only_for_a_profile_or_a_timeout(ops, driver):
    def waits(length, timeout=None, profile=False):
        nodes = [
            rt.Node("placed.scale", {"x": f"v{i}", "weight": "w"}, {}, {"y": f"v{i + 1}"})
            for i in range(length)
        ]
        graph = rt.Graph([rt.Spec("v0")], [rt.Spec(f"v{length}")], nodes, {"w": W})
        predictor = rt.Predictor(graph, device="cuda", profile=profile)
        predictor.warm_up({"v0": X})
        driver.journal()
        predictor.run({"v0": X}, timeout)
        return sum(line.startswith("synchronize") for line in driver.journal())

    assert waits(1) == waits(5) == waits(5, timeout=600) - 5 == waits(5, profile=True) - 5


def test_a_failed_run_leaves_a_predictor_that_works_and_frees_all(graph, driver):
    gc.collect()
    before = driver.fake_blocks()
    predictor, feeds = rt.Predictor(graph, device="cuda"), {"x": X, "weight": W}
    predictor.warm_up(feeds)
    warm = driver.fake_blocks()
    driver.fake_fail_kernels(700)
    with pytest.raises(ol.KernelError, match="a CUDA kernel has failed"):
        predictor.run(feeds)
    driver.fake_fail_kernels(0)
    assert_right(predictor.run(feeds).values())
    assert driver.fake_blocks() == warm > before
    del predictor
    gc.collect()
    assert driver.fake_blocks() == before
