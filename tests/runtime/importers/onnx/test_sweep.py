"""Every import rule beside ONNX Runtime, over its attributes, opsets, dtypes and edge values.

A failure prints its model and feeds. `case(operator, seed)` makes them again.
"""

import contextlib
from typing import NamedTuple

import numpy as np
import pytest
from onnx_models import onnx
from onnx_nodes import NODES, Draw, code

from oarlock import runtime as rt
from oarlock.runtime.importers.onnx.importer import RULES

onnxruntime = pytest.importorskip("onnxruntime")

OPSETS = range(7, 28)
QUICK_SEEDS, WIDE_SEEDS = 30, 400
TOLERANCES = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-6}  # Attributes are float32.


class Case(NamedTuple):
    model: object
    feeds: dict
    steps: int

    def __str__(self):
        return f"{onnx.printer.to_text(self.model)[:3000]}\n{self.feeds!r:.1500}"


def case(operator, seed):
    """A model of one node. Each input is a weight, or is fed with fixed or with dynamic dims."""
    d = Draw(seed, operator, OPSETS)
    placed, named = NODES[operator](d)
    if operator in ("Clip", "Pad", "Slice") and len(d.schema.inputs) == 1:  # Those were attributes.
        names = {"Clip": "min max", "Pad": "pads value", "Slice": "starts ends axes"}[operator]
        for name, x in zip(names.split(), placed[1:], strict=False):
            named[name] = None if x is None else x.tolist()
        placed = placed[:1]
    for parameter in d.schema.inputs[len(placed) :]:
        given = named.get(parameter.name)
        placed.append(np.int64(given) if isinstance(given, list) else given)
    while placed and placed[-1] is None:
        placed.pop()
    names = ["" if x is None else f"x{i}" for i, x in enumerate(placed)]
    node = onnx.helper.make_node(operator, names, [f"y{i}" for i in range(d.outputs)])
    for name, attribute in d.schema.attributes.items():
        if (value := named.get(name)) is not None:
            value = onnx.numpy_helper.from_array(value) if type(value) is np.ndarray else value
            node.attribute.append(onnx.helper.make_attribute(name, value, None, attribute.type))

    graph, feeds = onnx.helper.make_graph([node], "g", [], []), {}
    for name, x in zip(names, placed, strict=True):
        if name and (name in d.constants or d.rng.random() < (0.1 if name == "x0" else 0.6)):
            graph.initializer.append(onnx.numpy_helper.from_array(x, name))
        elif name:
            feeds[name], shape = np.asarray(x), d.pick(x.shape, x.shape, [None] * x.ndim)
            graph.input.append(onnx.helper.make_tensor_value_info(name, code(x.dtype), shape))
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, node.output))
    opsets = [onnx.helper.make_opsetid("", d.opset)]
    return Case(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds, d.steps)


def theirs(model, feeds):
    """None for what ONNX Runtime has no kernel for, or finds invalid."""
    options, errors = onnxruntime.SessionOptions(), onnxruntime.capi.onnxruntime_pybind11_state
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    refusals = errors.Fail, errors.InvalidArgument, errors.NotImplemented, errors.RuntimeException
    with contextlib.suppress(*refusals):
        return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    return None


def assert_same(got, expected, steps):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if tolerance := TOLERANCES.get(expected.dtype.name):
        # A sum's error goes by its terms, which are about 1.
        np.testing.assert_allclose(got, expected, tolerance, tolerance)
    elif steps:
        np.testing.assert_allclose(got.astype(int), expected.astype(int), 0, steps)
        assert np.count_nonzero(got != expected) <= 2 + got.size // 3
    else:
        np.testing.assert_array_equal(got, expected)


def compare(drawn):
    """Whether ONNX Runtime ran it."""
    if (expected := theirs(drawn.model, drawn.feeds)) is None:
        return False
    for optimize in (False, True):
        outputs = rt.onnx_backend.prepare(drawn.model, optimize=optimize).run(drawn.feeds)
        for got, wanted in zip(outputs, expected, strict=True):
            assert_same(got, wanted, drawn.steps)
    return True


@pytest.mark.parametrize(
    "seeds", [QUICK_SEEDS, pytest.param(WIDE_SEEDS, marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize("operator", sorted(NODES))
def test_a_rule_gives_what_onnx_runtime_gives(operator, seeds):
    compared = 0
    for seed in range(seeds):
        drawn = case(operator, seed)
        try:
            compared += compare(drawn)
        except Exception as error:
            error.add_note(f"case({operator!r}, {seed}):\n{drawn}")
            raise
    assert compared >= seeds / 3


def test_every_rule_is_swept():
    assert NODES.keys() == RULES.keys()


@pytest.mark.parametrize("operator", sorted(NODES))
def test_every_attribute_and_input_is_swept(operator):
    schemas = [onnx.defs.get_schema(operator, n) for n in OPSETS if onnx.defs.has(operator, n)]
    left = {name for schema in schemas for name in schema.attributes}
    left -= {"sparse_value", "value_string", "value_strings"}  # ONNX Runtime gives no array.
    left |= {place for schema in schemas for place in range(len(schema.inputs))}
    for seed in range(WIDE_SEEDS):
        [node] = case(operator, seed).model.graph.node
        left -= {x.name for x in node.attribute} | {i for i, x in enumerate(node.input) if x}
        if not left:
            break
    assert not left
