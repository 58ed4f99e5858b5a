"""`rt.trace`."""

import collections
import copy
import dataclasses
import json
import operator
import pickle
import struct
import types

import numpy as np
import pytest
from graphs import ops, ramp

import oarlock as ol
from oarlock import runtime as rt
from oarlock.runtime.execution import lowering


def run(graph, **feeds):
    return rt.Predictor(graph, optimize=False).run(feeds)


def test_an_output_is_as_dynamic_as_the_inputs_that_broadcast_to_it():
    graph = rt.trace(lambda a, b, c: a + b + c, ramp(2, 5), ramp(2, 5), ramp(2, 5))
    assert [x.shape for x in (*graph.inputs, *graph.outputs)] == [(None, None)] * 4


def test_inputs_are_named_after_parameters_and_other_arrays_are_constants():
    weight = ramp(4)

    def model(x, extra, *, k):
        y = ops().weigh(ops().add(x, extra["bias"]), weight)
        return ops().scale(ops().weigh(y, weight=weight), k)

    graph = rt.trace(model, ramp(2, 4), {"bias": ramp(2, 4)}, k=np.float32(3).item())
    assert [str(x) for x in graph.inputs] == ["x: float32 (?, 4)", "extra.bias: float32 (?, 4)"]
    assert [str(x) for x in graph.outputs] == ["output: float32 (?, 4)"]
    assert len(graph.constants) == 1 and graph.nodes[-1].attributes == {"k": 3.0}
    x = ramp(5, 4)
    expected = model(x, {"bias": x}, k=3)
    weight[:] = 0
    np.testing.assert_array_equal(run(graph, x=x, **{"extra.bias": x})["output"], expected)


def test_an_array_that_changes_between_calls_is_two_constants():
    def model(x):
        step = np.ones(2, np.float32)
        x = ops().add(x, step)
        step *= 10
        return ops().add(x, step)

    assert run(rt.trace(model, ramp(2)), x=ramp(2))["output"].tolist() == [9, 10]


def test_outputs_may_be_named_repeated_inputs_or_constants():
    def model(x):
        first, second = ops().halves(x)
        return {"b": second, "a": first, "again": first, "same": x, "fixed": ramp(1)}

    got = {name: y.tolist() for name, y in run(rt.trace(model, ramp(8)), x=ramp(2)).items()}
    assert got == {"b": [-1], "a": [-2], "again": [-2], "same": [-2, -1], "fixed": [-2]}
    assert list(run(rt.trace(lambda x: ops().halves(x), ramp(2)), x=ramp(4))) == [
        "output_0",
        "output_1",
    ]


def test_lists_host_numbers_and_operators_are_recorded():
    def model(x):
        left, right = ol.ops.split(ol.ops.reshape(x, [-1, 4]), [1, 3], axis=1)
        return ramp(4) - ol.ops.concat([right * 2, -left], axis=1) / 4

    graph = rt.trace(model, ramp(8))
    np.testing.assert_array_equal(run(graph, x=ramp(12))["output"], model(ramp(12)))


def test_shapes_that_depend_on_data_stay_open():
    graph = rt.trace(lambda x: ops().ramp(ops().count_positives(ops().positives(x))), ramp(5))
    assert graph.outputs[0].shape == (None,)
    assert run(graph, x=ramp(7))["output"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("read", "shape"),
    [
        (lambda x: x.ndim + len(x.shape), (None, None)),
        (lambda x: x.shape[-1], (None, 4)),
        (len, (2, None)),
        (lambda x: ops().flip(x).shape[0], (2, None)),
        (lambda x: ops().flat(x).size, (2, 4)),
        (lambda x: np.prod(x.shape), (2, 4)),
        (lambda x: sum(x.shape), (2, 4)),
    ],
)
def test_a_size_that_the_function_reads_is_fixed(read, shape):
    graph = rt.trace(lambda x: ops().scale(x, 1 / read(x)), ramp(2, 4))
    assert graph.inputs[0].shape == shape


def matched(shape):
    match shape:
        case (2, 4):
            return True


@pytest.mark.parametrize(
    "read",
    [
        *(lambda s: s > (2, 3), lambda s: (2, 5) > s, lambda s: s <= (2, 4), lambda s: s == (2, 4)),  # noqa: SIM300
        *(lambda s: [s] != [(2, 4)], lambda s: 7 in s, lambda s: s.index(4), lambda s: s.count(2)),
        *(hash, str, repr, list, max, sorted, matched, copy.copy, copy.deepcopy, json.dumps),
        *("{}".format, "%d %s".__mod__, "%.1f %x".__mod__, lambda s: struct.pack("qq", *s)),
        *(lambda s: s[::-1], lambda s: [*reversed(s)], lambda s: s + s, lambda s: (1,) + s),  # noqa: RUF005
        *(lambda s: s * 2, lambda s: 2 * s, lambda s: pickle.loads(pickle.dumps(s))),
        *(np.array, np.zeros, np.broadcast_shapes, ramp(8).reshape, np.float32, np.indices),
        lambda s: np.random.default_rng(0).random(s),
        lambda s: np.unravel_index(5, s),
        lambda s: operator.iadd([1], s),
        lambda s: ol.ops.full(s, np.float32(1)),
        lambda s: ol.ops.reshape(ramp(8), s),
    ],
)
def test_any_way_of_reading_a_shape_gives_the_tuples_result_and_fixes_it(read):
    seen = []
    graph = rt.trace(lambda x: seen.append(read(x.shape)) or ops().flip(x), ramp(2, 4))
    np.testing.assert_equal(seen[0], read((2, 4)))
    assert graph.inputs[0].shape == (2, 4)


def test_printing_a_value_reads_no_size():
    seen = []
    graph = rt.trace(lambda x: seen.append(f"{x}") or copy.deepcopy(x) + x, ramp(7, 9))
    assert seen == ["<traced float32 of rank 2>"] and graph.inputs[0].shape == (None, None)


def test_a_rank_that_follows_from_a_size_fixes_it():
    graph = rt.trace(lambda x: x * ol.ops.squeeze(x).ndim, ramp(2, 1))
    assert graph.inputs[0].shape == (2, 1)


def test_a_read_size_that_only_a_far_larger_input_changes_fixes_it():
    graph = rt.trace(lambda x: x * len(ol.ops.slice(x, [0], [2**40], [0], [100])), ramp(4, 3))
    assert graph.inputs[0].shape == (4, None)


@dataclasses.dataclass(frozen=True)
class Record:
    mask: object
    k: int = 1


class Bare:
    def __init__(self, mask):
        self.mask, self.itself = mask, self


class Batch(Bare):
    def __getitem__(self, index):
        return self.mask[index]

    def count(self):
        return len(self.mask)


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


@pytest.mark.parametrize(
    "holder",
    [
        *(collections.OrderedDict, collections.UserDict, collections.ChainMap),
        *(types.MappingProxyType, lambda items: collections.defaultdict(list, items)),
    ],
)
def test_the_arrays_of_any_mapping_are_inputs(holder):
    extra = holder({"mask": (mask := ramp(3))})
    graph = rt.trace(lambda x, extra: x * extra["mask"], ramp(3), extra)
    assert [x.name for x in graph.inputs] == ["x", "extra.mask"] and not graph.constants
    assert extra["mask"] is mask


@pytest.mark.parametrize(
    "holder",
    [
        *(collections.namedtuple("Named", "mask"), Record, Bare, Batch, Attributes),
        types.SimpleNamespace,
    ],
)
def test_the_arrays_of_any_record_are_inputs(holder):
    extra = holder(mask=(mask := ramp(3)))
    graph = rt.trace(lambda x, extra: x * extra.mask, ramp(3), extra)
    assert [x.name for x in graph.inputs] == ["x", "extra.mask"] and not graph.constants
    assert extra.mask is mask


def test_a_model_among_the_arguments_keeps_its_weights():
    graph = rt.trace(lambda model, x: model(x), rt.nn.Linear(3, 2), ramp(4, 3))
    assert [x.name for x in graph.inputs] == ["x"] and len(graph.constants) == 2
    net = type("Net", (Bare,), {"forward": lambda self, x: x * self.mask[::-1]})(ramp(3))
    graph = rt.trace(lambda net, x: net.forward(x), net, ramp(3))
    assert [x.name for x in graph.inputs] == ["x"]


def test_the_number_of_plans_does_not_grow_with_the_arguments(monkeypatch):
    def network(layers, x):
        for w, b in layers:
            x = x @ w + b
        return x * x.shape[1]

    plans, describe = [], lowering.Lowered.describe
    monkeypatch.setattr(lowering.Lowered, "describe", lambda *xs: plans.append(1) or describe(*xs))
    counts = []
    for n in 20, 60:
        plans.clear()
        graph = rt.trace(network, [(ramp(4, 4), ramp(4)) for _ in range(n)], ramp(4, 4))
        counts.append(len(plans))
        assert graph.inputs[-1].shape[0] is None and graph.outputs[0].shape == (None, 4)
    assert counts[0] == counts[1]


def test_each_of_many_inputs_is_dynamic_unless_its_size_is_read():
    def total(xs):
        return sum(map(ol.ops.sum, xs)) / len(xs[70]) / len(-xs[80])

    graph = rt.trace(total, [ramp(n + 2) for n in range(100)])
    assert [x.name for x in graph.inputs if x.shape != (None,)] == ["xs.70", "xs.80"]


def test_dims_that_change_a_read_size_only_together_are_fixed():
    graph = rt.trace(lambda x, y: x / len(x + y), ramp(4, 3), ramp(4, 3))
    assert [spec.shape for spec in graph.inputs] == [(4, None), (4, None)]


def stale(x):
    old, _ = (ol.define("same(x: f32[n]) -> (y: f32[n])", lambda x: x) for _ in range(2))
    return old(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops().clear(x), r"changes x in place \(mut\)"),
        (lambda x: ops().flip(x, out=ramp(4)), "out="),
        (lambda x: ops().flip(ramp(4), out=x), "out="),
        (lambda x: ops().flip.using("default")(x), "pinned"),
        (stale, "a later load has replaced"),
        (np.exp, "only ops can read"),
        (lambda x: x if x > 0 else -x, "control flow"),
        (lambda x: x[0], "only ops can read"),
        (lambda x: ops().scale(x, len(ops().positives(x))), "depends on data"),
        (lambda x: None, "output is None"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused(function, message):
    with pytest.raises(TypeError, match=message):
        rt.trace(lambda x: function(x), ramp(4))


def test_a_value_belongs_to_its_own_trace():
    kept = []
    rt.trace(lambda x: kept.append(x) or ops().flip(x), ramp(2))
    with pytest.raises(TypeError, match="past the end"):
        ops().flip(kept[0])
    with pytest.raises(TypeError, match="another trace"):
        rt.trace(lambda x: ops().add(x, kept[0]), ramp(2))


def test_a_method_of_numpys_points_to_the_ops():
    with pytest.raises(AttributeError, match=r"has no reshape: pass it to an op of ol\.ops"):
        rt.trace(lambda x: x.reshape(-1), np.ones(3, np.float32))
