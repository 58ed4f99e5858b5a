"""The builder that importers, passes, the tracer and autodiff share."""

import gc
import weakref

import numpy as np
import pytest

from oarlock import runtime as rt
from oarlock.runtime.ir.builder import Builder

F32 = np.dtype(np.float32)
X = np.array([[1, -2], [3, 4]], F32)


def run(graph):
    return rt.Predictor(graph, optimize=False).run({"x": X})


def every_operator(x):
    return {"y": (2 - abs(-x) ** 2 / 4) @ (+x) * x + 1}


def test_operators_give_a_built_graph_and_a_traced_one_the_same_nodes():
    g = Builder()
    results = every_operator(g.input(rt.Spec("x", F32, (2, 2))))
    built = g.finish([(rt.Spec(name), y) for name, y in results.items()])
    traced = rt.trace(every_operator, X)
    assert [node.op for node in built.nodes] == [node.op for node in traced.nodes]
    for name, expected in every_operator(X).items():
        np.testing.assert_allclose(run(built)[name], expected, rtol=1e-6)
        np.testing.assert_allclose(run(traced)[name], expected, rtol=1e-6)


def test_a_rule_cannot_branch_on_a_value_by_mistake():
    with pytest.raises(TypeError, match="'>' not supported"):
        max(Builder().input(rt.Spec("x", F32)), 0)


def test_a_power_takes_no_modulus():
    with pytest.raises(TypeError):
        rt.trace(lambda x: pow(x, 2, 3), X)


def test_a_node_may_name_a_list_of_values_with_a_tuple():
    node = rt.Node("oarlock.concat", {"xs": ("x", "x")}, {"axis": 0}, {"y": "y"})
    graph = rt.Graph([rt.Spec("x", F32, (2, 2))], [rt.Spec("y")], [node])
    np.testing.assert_array_equal(rt.Predictor(graph).run({"x": X})["y"], [*X, *X])


def test_a_graph_may_be_inlined_twice():
    body = rt.trace(lambda v: v * v + X, X)
    g = Builder()
    y = g.input(rt.Spec("x", F32, (None, 2)))
    for _ in range(2):
        y = g.inline(body, [y])["output"]
    assert (y.dtype, y.shape) == (F32, (2, 2))
    graph = g.finish([(rt.Spec("y"), y)])
    assert len({node.name for node in graph.nodes}) == 4
    np.testing.assert_array_equal(run(graph)["y"], (X * X + X) ** 2 + X)


def test_an_input_or_a_repeated_output_is_returned_through_a_view():
    g = Builder()
    y = -(x := g.input(rt.Spec("x", F32, (2, 2))))
    graph = g.finish([(rt.Spec("same"), x), (rt.Spec("a"), y), (rt.Spec("b"), y)])
    assert [node.op.partition(".")[2] for node in graph.nodes] == ["negative", *["expand_dims"] * 2]
    np.testing.assert_array_equal([*run(graph).values()], [X, -X, -X])


def test_contents_computes_a_deep_constant_with_shared_parts_and_refuses_a_variable():
    g = Builder()
    y = g.constant(X)
    for _ in range(2000):
        y = y + y - y
    np.testing.assert_array_equal(g.contents(y, "y"), X)
    with pytest.raises(rt.ModelError, match="z must be a constant"):
        g.contents(y + g.input(rt.Spec("x", F32)), "z")


def test_a_finished_builder_holds_no_array_in_a_reference_cycle():
    g, weight = Builder(), X.copy()
    is_alive = weakref.ref(weight)
    gc.disable()
    try:
        g.finish([(rt.Spec("y"), g.input(rt.Spec("x", F32)) * weight)])
        del weight
        assert is_alive() is None
    finally:
        gc.enable()


def test_a_traced_value_does_not_pass_for_a_mapping():
    assert rt.trace(lambda x: x if hasattr(x, "items") else -x, X).nodes[0].op == "oarlock.negative"
