"""Graphs that cannot run, and graphs as text."""

import numpy as np
import pytest
from graphs import chain, graph, node, plain, ramp

from oarlock import runtime as rt


def test_every_problem_is_listed_at_once():
    nodes = [
        rt.Node("mine.pool", {"x": "x"}, {}, {"y": "a"}),
        rt.Node("mine.pool", {"x": "x"}, {}, {"y": "b"}),
        rt.Node("oarlock.future", {"x": "x"}, {}, {"y": "b"}),
        node("scale", "c", "typed", x="ghost", k=[1], j=1),
        node("add", {"z": "d"}, a="x"),
        node("clear", {}, x="x"),
        rt.Node("graph_ops.flip", {"x": ["x"]}),
    ]
    with pytest.raises(rt.ModelError) as caught:
        plain(nodes, ["lost"], [rt.Spec("x", np.dtype("S4"), (-1,))], w=np.ones(1, object))
    for problem in (
        "lacks mine.pool (2 nodes): first load the op library 'mine'",
        "lacks oarlock.future (1 node): this version",
        "the input x has dtype |S4",
        "the input x has the shape (-1,)",
        "the constant w has dtype object",
        "the value b is defined 2 times",
        "nothing defines the output lost",
        "node typed (graph_ops.scale) reads ghost, which nothing defines",
        "k is [1], expected float",
        "there is no attribute j",
        "node #4 (graph_ops.add): b is missing",
        "there is no output z; there are: y",
        "it changes x in place",
        "x takes one name",
    ):
        assert problem in str(caught.value)


def test_a_cycle_is_told_from_a_wrong_order():
    with pytest.raises(rt.ModelError, match=r"node #0 .* reads v1 before the node that writes it"):
        plain(chain("flip", 2)[::-1], ["y"])
    with pytest.raises(rt.ModelError, match="form a cycle: loop -> loop"):
        plain([node("flip", "y", "loop", x="y")], ["y"])
    with pytest.raises(rt.ModelError, match=r"form a cycle: .{,100}$"):
        plain([*chain("flip", 20_000), node("flip", "x", x="y")], ["y"], [])


def test_a_graph_of_20000_nodes_is_saved_loaded_and_run(tmp_path):
    graph(chain("flip", 20_001), ["y"]).save(tmp_path / "long.oarlock")
    predictor = rt.Predictor(tmp_path / "long.oarlock")
    assert predictor.run({"x": ramp(3)})["y"].tolist() == [0, -1, -2]


def test_a_summary_has_nodes_shapes_and_parameters(capsys):
    nodes = [
        node("weigh", "a", "[b]one", x="x", weight="w"),
        node("flat", "b", x="a"),
        node("positives", "c", x="b"),
        node("flip", "y", x="c"),
    ]
    graph(nodes, ["y"], [rt.Spec("x", np.dtype("f4"), ("batch", 4))], w=ramp(4)).summary()
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == "input x: float32 (batch, 4)"
    assert lines[4:8] == [
        "[b]one graph_ops.weigh 4 float32 (batch, 4)",
        "#1 graph_ops.flat float32 (?,)",
        "#2 graph_ops.positives float32 (?,)",
        "#3 graph_ops.flip ?",
    ]
    assert lines[-1].startswith("4 parameters in 1 constant")


def test_a_summary_asks_for_sizes_that_it_cannot_guess(capsys):
    spec = rt.Spec("x", np.dtype("f4"), (None,))
    model = graph([node("add", "y", a="x", b="w")], ["y"], [spec], w=ramp(5))
    model.summary()
    assert "no shapes: pass sizes" in capsys.readouterr().out
    model.summary({"x": [5]})
    assert "5  float32 (5,)" in capsys.readouterr().out
