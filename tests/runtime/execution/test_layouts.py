"""`strided` and `aligned` in graphs. `facts` is a kernel's address, and then its strides."""

import numpy as np
import pytest
from graphs import ramp

import oarlock as ol
from oarlock import runtime as rt


@pytest.fixture(scope="module")
def lib(repo):
    return ol.load(repo / "tests/op_registry/layouts.cc")


def run(function, x, **options):
    return [*rt.Predictor(rt.trace(lambda x: function(x), x), **options).run({"x": x}).values()]


def test_a_feed_that_fits_all_its_readers_is_read_where_it_is(lib):
    x = ramp(3, 2, 8)[:, 1]
    y, rows, _, everything = run(lambda x: (*lib.read_rows(x), *lib.read_all(x)), x)
    np.testing.assert_array_equal(y, x)
    assert rows.tolist() == everything.tolist() == [x.ctypes.data, 16, 1]


@pytest.mark.parametrize("other", ["plain", "stricter", "view", "output"])
def test_a_feed_that_does_not_is_copied(lib, other):
    x = ramp(4, 3).T
    read = {
        "plain": lambda x: lib.read_dense(x)[0],
        "stricter": lambda x: lib.read_rows(x)[0],
        "view": lambda x: ol.ops.reshape(x, [3, 4]),
        "output": lambda x: x,
    }[other]
    for y in run(lambda x: (lib.read_all(x)[0], read(x)), x):
        np.testing.assert_array_equal(y, x)


def test_one_plan_serves_feeds_of_every_layout(lib):
    whole = ramp(8, 12)
    predictor = rt.Predictor(rt.trace(lambda x: lib.read_rows_16(x), whole[:4, :3]))
    views = whole[:4, :3], whole[:4, 1:4], whole[::-2, :3], whole[:3, :4].T, whole[:4, :3].copy()
    for x in (*views, whole.astype(">f4")[:4, :3], np.broadcast_to(whole[0, :3], (4, 3))):
        y, facts = predictor.run({"x": x}).values()
        np.testing.assert_array_equal(y, x)
        assert facts[0] % 16 == facts[1] % 4 == 0


@pytest.mark.parametrize("length", [1, 24, 1000])
def test_values_are_placed_where_their_readers_need_no_copy(lib, length):
    def function(x):
        kept, addresses = [], []
        for _ in range(5):  # Kept values push later ones to odd places in the arena.
            x, at = lib.twice(x)
            y, facts = lib.read_rows_4096(ol.ops.reshape(x, [1, -1]))
            x = lib.copy_floats(ol.ops.reshape(y, [-1]))
            kept.append(x)
            addresses += [at, facts]
        return *addresses, ol.ops.concat(kept)

    *addresses, y = run(function, ramp(length), optimize=False)
    np.testing.assert_array_equal(y, np.concatenate([ramp(length) * 2**i for i in range(1, 6)]))
    for at, facts in zip(addresses[::2], addresses[1::2], strict=True):
        assert at[1] == facts[0] and at[1] % 4096 == 0


def test_an_output_is_written_in_place_or_straight_into_its_aligned_array(lib):
    def function(x):
        for _ in range(3):
            x, at = lib.twice(x)
            yield at
        yield x

    _, second, third, y = run(lambda x: [*function(x)], ramp(5))
    np.testing.assert_array_equal(y, 8 * ramp(5))
    assert second[0] == second[1] and third[1] == y.ctypes.data
    [kept] = run(lib.positive, ramp(6))
    assert kept.tolist() == [1, 2, 3] and kept.ctypes.data % 256 == 0


@pytest.mark.parametrize("mmap", [False, True])
def test_weights_are_aligned_and_padded_once(lib, tmp_path, mmap):
    weights = {"a": ramp(5, 3), "b": -ramp(5, 3)}
    nodes = [
        rt.Node(lib.read_rows_4096.name, {"x": x}, {}, {"y": f"{x}.y", "facts": f"{x}.facts"})
        for x in weights
    ]
    outputs = [rt.Spec(name) for node in nodes for name in node.writes()]
    rt.Graph([], outputs, nodes, weights).save(tmp_path / "weights.oarlock")
    found = rt.Predictor(tmp_path / "weights.oarlock", mmap=mmap).run({})
    for name, weight in weights.items():
        np.testing.assert_array_equal(found[f"{name}.y"], weight)
        assert (found[f"{name}.facts"] % [4096, 2048, 2]).tolist() == [0, 1024, 1]
    # Copies that were made for each call would take turns in one block of scratch memory.
    assert found["a.facts"][0] != found["b.facts"][0]


def test_a_padded_weight_is_prepared(lib):
    [y] = run(lambda x: lib.unpack(x, ramp(5, 3)), np.array(2, np.float32))
    np.testing.assert_array_equal(y, 2 * ramp(15))


def test_gradients_pass_through_aligned_ops(lib):
    gradient = rt.grad(lambda x: ol.ops.sum(lib.twice(x)[0] * ramp(3, 3)))
    np.testing.assert_array_equal(gradient(ramp(3, 4)[:, 1:]), 2 * ramp(3, 3))


def test_a_complex_feed_is_aligned_to_its_whole_element(lib):
    x = np.arange(9, dtype=np.float32)[1:].view(np.complex64)
    y, facts = run(lib.read_dense, x)
    assert y.tolist() == x.tolist() and facts[0] % 8 == 0


def test_a_dtype_that_where_leaves_out_is_refused(lib):
    node = rt.Node(lib.copy_floats.name, {"x": "x"}, {}, {"y": "y"})
    predictor = rt.Predictor(rt.Graph([rt.Spec("x")], [rt.Spec("y")], [node]))
    with pytest.raises(TypeError, match="float64"):
        predictor.run({"x": np.ones(2)})
