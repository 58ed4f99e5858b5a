"""ONNX's own node tests for the operators that move, pool and resize, mapped as the docs say."""

import importlib

import numpy as np
import pytest

import oarlock as ol

onnx = pytest.importorskip("onnx")
ops = ol.ops
DTYPES = ["float32", "float64", "int8", "uint8", "int32", "int64", "bool"]


def channels_last(op, x, **attributes):
    return np.moveaxis(op(np.moveaxis(x, 1, -1), **attributes), -1, 1)


def pooled(op, x, kernel_shape, auto_pad="NOTSET", **attributes):
    auto_pad = auto_pad.lower() if "SAME" in auto_pad else "none"
    return channels_last(op, x, kernel=kernel_shape, auto_pad=auto_pad, **attributes)


def max_pool(x, storage_order=0, **attributes):
    order = {"channels_first": True, "column_major": bool(storage_order)}
    return [
        pooled(ops.max_pool, x, **attributes),
        pooled(ops.argmax_pool, x, **attributes, **order),
    ]


def pad(x, pads, value=None, axes=None, mode="constant"):
    return ops.pad(x, pads, mode, value, None if axes is None else axes.astype(np.int64))


RULES = {
    "AveragePool": lambda x, **a: pooled(ops.average_pool, x, **a),
    "Concat": lambda *xs, axis: ops.concat(xs, axis),
    "ConstantOfShape": lambda shape, value: ops.full(shape, onnx.numpy_helper.to_array(value)[0]),
    "Expand": lambda x, shape: ops.broadcast_to(x, shape, multidirectional=True),
    "Flatten": lambda x, axis=1: ops.flatten(ops.flatten(x, 0, axis), 1),
    "Gather": lambda x, indices, axis=0: ops.gather(x, indices, axis),
    "GlobalAveragePool": lambda x: channels_last(ops.adaptive_average_pool, x),
    "MaxPool": max_pool,
    "Pad": pad,
    "Range": lambda *bounds: ops.arange(*bounds),
    "Reshape": lambda x, shape, allowzero=False: ops.reshape(x, shape, allowzero),
    "Resize": lambda x, roi, scales, sizes=None, **a: ops.resize(x, sizes, scales, roi=roi, **a),
    "Shape": lambda x, start=0, end=None: ops.shape(x, start, end),
    "Size": lambda x: ops.size(x),
    "Slice": lambda *inputs: ops.slice(*inputs),
    "Split": lambda x, sizes=None, axis=0, num_outputs=None: ops.split(x, sizes, axis, num_outputs),
    "Squeeze": lambda *inputs: ops.squeeze(*inputs),
    "Tile": lambda x, repeats: ops.tile(x, repeats),
    "Transpose": lambda x, perm=None: ops.transpose(x, perm),
    "Unsqueeze": lambda x, axes: ops.expand_dims(x, axes),
}
FLAGS = {"allowzero", "antialias", "ceil_mode", "count_include_pad", "exclude_outside"}

# This one divides by what ceil_mode adds beyond the padding. ONNX Runtime and PyTorch don't.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def cases_of(operator):
    """Importing an operator's module makes its cases; `collect_testcases` would make everyone's."""
    package = importlib.import_module("onnx.backend.test.case.node")
    module = {"Range": "rangeop"}.get(operator, operator.lower())
    importlib.import_module(f"{package.__name__}.{module}")
    return [
        case
        for case in package._NodeTestCases
        if [node.op_type for node in case.model.graph.node] == [operator]
        and case.name != DISPUTED
        and all(getattr(x, "dtype", None) in DTYPES for x in case.data_sets[0][0])
    ]


def attributes_of(node):
    attributes = {}
    for attribute in node.attribute:
        value = onnx.helper.get_attribute_value(attribute)
        value = value.decode() if isinstance(value, bytes) else value
        attributes[attribute.name] = bool(value) if attribute.name in FLAGS else value
    if node.op_type == "Split" and len(node.input) == 1:
        attributes["num_outputs"] = len(node.output)
    return attributes


@pytest.mark.parametrize("operator", RULES)
def test_node_cases(operator):
    cases = cases_of(operator)
    assert cases
    for case in cases:
        (node,), (inputs, outputs) = case.model.graph.node, case.data_sets[0]
        given = iter(inputs)
        arguments = [next(given) if name else None for name in node.input]
        got = RULES[operator](*arguments, **attributes_of(node))
        got = list(got) if isinstance(got, list | tuple) else [got]
        for y, expected in zip(got[: len(outputs)], outputs, strict=True):
            np.testing.assert_allclose(y, expected, case.rtol, 1e-6, err_msg=case.name, strict=True)
