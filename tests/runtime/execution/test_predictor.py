"""`rt.Predictor` as a server uses it: feeds, errors, timeouts, swaps and profiles."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from graphs import chain, graph, node, plain, ramp

import oarlock as ol
from oarlock import runtime as rt
from oarlock.builtin_ops import families
from oarlock.op_registry.registry import register

X = rt.Spec("x", np.dtype("float32"), ("batch", 4))


def scaling(k, spec=X, output="y"):
    return graph([node("scale", output, x=spec.name, k=k)], [output], [spec])


def test_outputs_come_in_the_order_of_the_graph():
    predictor = plain([node("flip", "a", x="x"), node("flip", "z", x="a")], ["z", "a"], [X])
    assert list(predictor.run({"x": ramp(1, 4)})) == [spec.name for spec in predictor.outputs]
    assert predictor.inputs == [X] and predictor.outputs[0].name == "z"


@pytest.mark.parametrize(
    "x",
    [
        ramp(4, 3).T,
        ramp(3, 4)[::-1],
        np.broadcast_to(ramp(4), (3, 4)),
        ramp(3, 4).astype(">f4"),
        np.frombuffer(b"\0" + ramp(3, 4).tobytes(), np.float32, offset=1).reshape(3, 4),
        ramp(0, 4),
    ],
    ids=["transposed", "reversed", "repeated", "swapped", "misaligned", "empty"],
)
def test_any_layout_of_a_feed_gives_the_right_answer(x):
    np.testing.assert_array_equal(rt.Predictor(scaling(3)).run({"x": x})["y"], 3 * x)


def test_feeds_may_be_scalars_and_dlpack_tensors():
    class Foreign:
        __dlpack__, __dlpack_device__ = ramp(2).__dlpack__, ramp(2).__dlpack_device__

    predictor = plain(chain("scale", 1), ["y"])
    assert predictor.run({"x": np.float32(3)})["y"] == 6
    assert predictor.run({"x": Foreign()})["y"].tolist() == [-4, -2]


@pytest.mark.parametrize(
    ("feeds", "error", "message"),
    [
        ({}, ValueError, r"the input x is missing; expected x: float32 \(batch, 4\)"),
        ({"X": ramp(1, 4)}, ValueError, "x is missing, there is no input X; expected x"),
        ({"x": ramp(1, 4), "z": 1}, ValueError, "there is no input z; expected x"),
        ({"x": np.ones((1, 4))}, TypeError, "x has dtype float64, expected float32"),
        ({"x": np.ones((1, 4), "u2")}, TypeError, "x has dtype uint16, expected float32"),
        ({"x": ramp(1, 5)}, ValueError, r"x has shape \(1, 5\), expected \(batch, 4\)"),
        ({"x": ramp(4)}, ValueError, r"x has shape \(4,\), expected \(batch, 4\)"),
        ({"x": [[1.0] * 4]}, TypeError, "x is of type list, expected a numpy array"),
        (ramp(1, 4), TypeError, "feeds is of type ndarray, expected x: .* in a dict"),
    ],
)
def test_a_wrong_feed_is_named_and_the_predictor_goes_on(feeds, error, message):
    predictor = rt.Predictor(scaling(2))
    with pytest.raises(error, match=message):
        predictor.run(feeds)
    assert predictor.run({"x": ramp(1, 4)})["y"].tolist() == [[-4, -2, 0, 2]]


def test_a_failure_names_its_node_and_the_predictor_goes_on():
    nodes = [node("add", "s", "sum", a="x", b="w"), node("checked", "y", "guard", x="s")]
    predictor = plain(nodes, ["s", "y"], w=ramp(3))
    with pytest.raises(ValueError, match=r"node sum: add: b has shape \(3,\)"):
        predictor.run({"x": ramp(4)})
    with pytest.raises(ol.KernelError, match="node guard: checked: x is negative"):
        predictor.run({"x": ramp(3)})
    assert predictor.run({"x": -ramp(3)})["y"].tolist() == [0, 0, 0]


def test_a_node_that_fails_on_constants_is_the_models_fault():
    with pytest.raises(rt.ModelError, match="node #0: checked: x is negative"):
        plain([node("checked", "y", x="w")], ["y"], w=ramp(3))


@pytest.mark.parametrize(
    ("options", "error"),
    [({"device": "tpu"}, ValueError), ({"threads": 0}, ValueError), ({"threads": 1.5}, TypeError)],
)
def test_bad_options_are_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        rt.Predictor(scaling(2), **options)


def test_a_timeout_ends_a_run_between_nodes():
    nodes = chain("nap", 10)
    for each in nodes:
        each.attributes["milliseconds"] = 20
    predictor, feeds = plain(nodes, ["y"]), {"x": ramp(2)}
    with pytest.raises(TimeoutError, match=r"before node #[0-3],"):
        predictor.run(feeds, timeout=0.05)
    assert predictor.run(feeds, timeout=float("inf"))["y"].tolist() == [-2, -1]
    for timeout in (-1, float("nan"), "1"):
        with pytest.raises((TypeError, ValueError), match="timeout is"):
            predictor.run(feeds, timeout=timeout)


def test_no_request_fails_while_models_are_swapped(tmp_path):
    predictor, done = rt.Predictor(scaling(1)), threading.Event()

    def serve(rows):
        seen = []
        while not done.is_set():
            y = predictor.run({"x": np.ones((rows, 4), np.float32)})["y"]
            assert y.min() == y.max()
            seen.append(y.max())
        return seen

    with ThreadPoolExecutor(3) as pool:
        servers = [pool.submit(serve, rows) for rows in (1, 50, 900)]
        try:
            for k in range(2, 12):
                scaling(k).save(tmp_path / "next.oarlock")
                predictor.swap(tmp_path / "next.oarlock", {"x": ramp(1, 4)})
                assert predictor.run({"x": ramp(1, 4)})["y"][0, 3] == k
        finally:
            done.set()
    assert all(server.result() == sorted(server.result()) for server in servers)


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (lambda: scaling(5, rt.Spec("z")), "needs the input z too; it has no input x"),
        (lambda: scaling(5, rt.Spec("x", X.dtype, (1, 4))), r"takes x: float32 \(1, 4\) in place"),
        (lambda: scaling(5, output="z"), "has no output y"),
        (lambda: graph([node("checked", "y", x="x")], ["y"]), "x is negative"),
    ],
)
def test_a_model_that_would_fail_requests_is_not_swapped_in(new, message):
    predictor = rt.Predictor(scaling(2))
    with pytest.raises(ol.Error, match=message):
        predictor.swap(new(), {"x": ramp(1, 4)})
    assert predictor.run({"x": ramp(1, 4)})["y"][0, 3] == 2


def test_a_predictor_keeps_the_code_that_it_was_made_with():
    def predictor(k):
        op = ol.define("times(x: f32[n]) -> (y: f32[n])", lambda x: k * x)
        return plain([rt.Node(op.name, {"x": "x"}, {}, {"y": "y"})], ["y"])

    old, new = predictor(2), predictor(3)
    assert [each.run({"x": ramp(1)})["y"][0] for each in (old, new)] == [-4, -6]


def test_the_families_that_a_graph_lacks_are_built_together(monkeypatch, request):
    # Else the registry would keep this test's loads, and `ol.ops` could no longer be traced.
    request.addfinalizer(lambda opened=families._opened: [*map(register, opened.values())])
    builds, build = [], families._build
    monkeypatch.setattr(families, "_opened", {})
    monkeypatch.setattr(families, "_build", lambda *x: builds.append(set(x[0])) or build(*x))
    nodes = [rt.Node("oarlock.abs", {"x": "x"}, {}, {"y": "a"})]
    nodes.append(rt.Node("oarlock.flatten", {"x": "a"}, {}, {"y": "y"}))
    assert rt.Predictor(graph(nodes, ["y"])).run({"x": ramp(2, 1)})["y"].tolist() == [2, 1]
    assert builds == [{"unary", "shapes"}]


def test_a_profile_has_each_nodes_time_as_a_table_and_a_trace(tmp_path):
    nodes = [node("flip", "a", "quick", x="x"), node("nap", "y", "slow", x="a", milliseconds=30)]
    predictor = rt.Predictor(graph(nodes, ["y"], [X]), profile=True)
    predictor.warm_up()
    assert predictor.profile().runs == 0
    for rows in (1, 2):
        predictor.run({"x": ramp(rows, 4)})
    profile = predictor.profile(reset=True)
    assert profile.runs == 2 and [row.name for row in profile.rows] == ["quick", "slow"]
    assert profile.rows[1].seconds >= 0.03 and profile.rows[1].outputs == "float32 (2, 4)"
    assert str(profile).splitlines()[1].split()[:2] == ["slow", "graph_ops.nap"]

    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(x["name"], x["ph"]) for x in events] == [("quick", "X"), ("slow", "X")] * 2
    assert events[2]["ts"] >= events[1]["ts"] + events[1]["dur"] >= 30_000
    assert predictor.profile().rows == []
    with pytest.raises(ValueError, match="profile=True"):
        rt.Predictor(scaling(2)).profile()
