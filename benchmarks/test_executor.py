"""The executor's own cost: for each node, for each run, and to load a long graph."""

import itertools
import time

import numpy as np
import pytest

import oarlock as ol
from oarlock import runtime as rt

FEEDS = {"x": np.ones(1, np.float32)}


def names(length):
    return ["x", *(f"v{i}" for i in range(1, length)), "y"]


def chain(length, op="oarlock.add"):
    """Additions of one element."""
    values, spec = names(length), (np.dtype(np.float32), (1,))
    nodes = [rt.Node(op, {"a": a, "b": "x"}, {}, {"y": y}) for a, y in itertools.pairwise(values)]
    return rt.Graph([rt.Spec("x", *spec)], [rt.Spec("y", *spec)], nodes)


def onnxruntime_chain(length):
    onnx, ort = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    make, values = onnx.helper, names(length)
    nodes = [make.make_node("Add", [a, "x"], [y]) for a, y in itertools.pairwise(values)]
    x, y = (make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = make.make_graph(nodes, "chain", [x], [y])
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", 17)], ir_version=8)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model.SerializeToString(), options)


@pytest.mark.parametrize("length", [1, 1000])
def test_a_run_of_tiny_nodes(race, length):
    ours, theirs = rt.Predictor(chain(length), threads=1), onnxruntime_chain(length)
    assert len(ours.graph.nodes) == length
    assert ours.run(FEEDS)["y"] == theirs.run(None, FEEDS)[0] == length + 1
    seconds = race(
        {"oarlock": lambda: ours.run(FEEDS), "onnxruntime": lambda: theirs.run(None, FEEDS)},
        calls=20 if length > 1 else 2000,
    )
    race.report("time over ONNX Runtime's", seconds["oarlock"] / seconds["onnxruntime"], at_most=1)


def test_the_overhead_of_a_node(race):
    source = """
        #include <oarlock/op.h>
        void add(ol::In<float> a, ol::In<float> b, ol::Out<float> y) { y[0] = a[0] + b[0]; }
        OL_OP(add, "(a: f32[1], b: f32[1]) -> (y: f32[1])", add);
    """
    predictor = rt.Predictor(chain(1000, ol.load_inline(source, name="bare").add.name))
    assert predictor.run(FEEDS)["y"] == 1001
    seconds = race({"1000 nodes": lambda: predictor.run(FEEDS)}, calls=50)
    race.report("us a node", seconds["1000 nodes"] / 1000 * 1e6, at_most=0.3)


@pytest.mark.parametrize("optimize", [False, True], ids=["plain", "optimized"])
def test_loading_is_linear_up_to_20000_nodes(race, tmp_path, optimize):
    def loader(length):
        path = tmp_path / f"{length}.oarlock"
        chain(length).save(path)

        def load():
            start = time.perf_counter()
            rt.Predictor(path, optimize=optimize).run(FEEDS)
            return time.perf_counter() - start

        return load

    seconds = race({f"{n} nodes": loader(n) for n in (2000, 20_000)}, rounds=3, self_timed=True)
    growth = seconds["20000 nodes"] / seconds["2000 nodes"] / 10
    race.report("time for each node, at 20,000 over at 2,000", growth, at_most=1.5)
