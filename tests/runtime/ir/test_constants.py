"""An array that changes after it has become a constant."""

import numpy as np
import pytest

import oarlock as ol
from oarlock import runtime as rt
from oarlock.runtime import nn

X = np.ones((2, 3), np.float32)


def packed_and_not(weight):
    """`matmul` packs the weight once, and `add` reads it in each run."""
    nodes = [
        rt.Node("oarlock.matmul", {"a": "x", "b": "w"}, {"transpose_b": True}, {"y": "packed"}),
        rt.Node("oarlock.add", {"a": "x", "b": "w"}, {}, {"y": "read"}),
    ]
    outputs = [rt.Spec("packed"), rt.Spec("read")]
    return rt.Graph([rt.Spec("x", X.dtype, X.shape)], outputs, nodes, {"w": weight})


def with_read_only_view(_):
    view = (owner := X.copy()).view()
    view.flags.writeable = False
    return owner, view


def with_mapping(path):
    np.save(path, X)
    return np.load(path, mmap_mode="r+"), np.asarray(np.load(path, mmap_mode="r"))


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("make", [lambda _: [X.copy()] * 2, with_read_only_view, with_mapping])
def test_a_predictor_keeps_the_values_that_it_was_made_with(make, optimize, tmp_path):
    owner, weight = make(tmp_path / "w.npy")
    predictor = rt.Predictor(packed_and_not(weight), optimize=optimize)
    owner[...] = 5
    got = predictor.run({"x": X})
    assert (got["packed"] == 3).all() and (got["read"] == 2).all()
    for array in predictor.graph.constants.values():
        with pytest.raises(ValueError, match="read-only"):
            array[...] = 0


def test_an_imported_module_keeps_its_constants():
    graph = packed_and_not(X.copy())
    model = nn.Imported(graph, weights=[])
    graph.constants["w"][...] = 5
    graph.nodes[1].op = "oarlock.subtract"
    packed, read = model(X)
    assert (packed == 3).all() and (read == 2).all()


def test_a_quantized_graph_shares_no_array_with_its_source():
    graph = packed_and_not(X.copy())
    constants = rt.quantize(graph).constants.values()
    assert not any(np.shares_memory(x, graph.constants["w"]) for x in constants)


def test_a_predictor_of_a_file_keeps_the_array_of_a_rewrite_rule(tmp_path):
    def pattern(x):
        return ol.ops.relu(x)

    rt.trace(pattern, X).save(tmp_path / "m.oarlock")
    shift = X.copy()
    rt.add_rewrite_rule(pattern, lambda x: ol.ops.add(x, shift))
    try:
        predictor = rt.Predictor(tmp_path / "m.oarlock")
    finally:
        rt.add_rewrite_rule(pattern, None)
    shift[...] = 5
    assert (predictor.run({"x": X})["output"] == 2).all()
