"""Decides how each layer is rounded, and writes that into the graph as conversions.

The result is what a QDQ file of ONNX holds, so the same passes make integer layers of both.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from oarlock.runtime.ir.graph import Array, Graph
from oarlock.runtime.ir.values import Operation, Value
from oarlock.runtime.passes.editing import ANY_OP, Editor
from oarlock.runtime.passes.integer_layers import SEVEN_BITS
from oarlock.runtime.quantization.calibration import Statistics
from oarlock.runtime.quantization.layers import Layer

Grids = Mapping[str, tuple[Array, Array]]
"""By a value's name, its scale and zero point."""

_LIMITS = {7: SEVEN_BITS, 8: 127}
# A matmul rounds each row apart if one range for all would make its steps this many times larger.
_COARSER = 4


class Plan(NamedTuple):
    """A layer in its rounded form."""

    layer: Layer
    mode: str
    """`static`, `dynamic`, or `weights` for one that computes in float."""
    codes: Array
    scale: Array
    correction: Array | None
    """To add to the bias."""

    def weight_error(self) -> Array:
        """What rounding took from the weight."""
        shape = [-1 if axis == self.layer.axis else 1 for axis in range(self.codes.ndim)]
        error: Array = self.layer.weight - self.codes * self.scale.reshape(shape)
        return error


def mode_of(layer: Layer, seen: Statistics | None) -> str:
    """Rows of tokens differ too much for one range, and a convolution can't have one for each."""
    is_matmul = layer.node.op == "oarlock.matmul"
    if not layer.has_integer_form:
        return "weights"
    if not seen or not seen.rows:
        return "dynamic" if is_matmul else "weights"
    is_coarse = (seen.high - seen.low) ** 2 > _COARSER**2 * seen.squared_row_spans / seen.rows
    return "dynamic" if is_matmul and (seen.rank > 2 or is_coarse) else "static"


def plan_for(layer: Layer, seen: Statistics | None, weight_bits: int) -> Plan:
    """`seen` is of the layer's input."""
    mode = mode_of(layer, seen)
    limit = _LIMITS[8 if mode == "weights" else weight_bits]
    plan = Plan(layer, mode, *_rounded(layer.weight, layer.axis, limit), None)
    if mode == "weights" or not seen or not seen.rows:
        return plan
    # Rounding errors don't cancel against inputs whose mean is not 0, but the bias can undo that.
    error = np.moveaxis(plan.weight_error(), layer.axis, -1)
    groups = layer.node.attributes.get("groups", 1)
    by_group = error.reshape(-1, *error.shape[-2:]).sum(0).reshape(error.shape[-2], groups, -1)
    means = (seen.channel_sums / seen.rows).reshape(groups, -1)
    correction = np.einsum("gi,igo->go", means, by_group).ravel()
    return plan._replace(correction=correction.astype(np.float32))


def _rounded(weight: Array, axis: int, limit: int) -> tuple[Array, Array]:
    """The codes, and for each index of `axis` the scale that takes its largest to `limit`."""
    others = tuple(i for i in range(weight.ndim) if i != axis)
    peaks = np.abs(weight).max(others, keepdims=True)
    scale = np.where(peaks > 0, np.maximum(peaks / limit, np.finfo(np.float32).tiny), 1)
    return np.rint(weight / scale).astype(np.int8, order="C"), scale.astype(np.float32).ravel()


def values_in_bytes(static: Collection[Layer]) -> set[str]:
    """The inputs of these layers, and the residuals that one of them hands to another."""
    residuals = {str(layer.node.inputs.get("residual")) for layer in static}
    handed = residuals & {name for layer in static for name in layer.node.writes()}
    return handed | {layer.input for layer in static}


def with_conversions(graph: Graph, plans: Collection[Plan], grids: Grids) -> Graph:
    """Each reader gets conversions of its own, which the passes merge."""
    by_name = {plan.layer.node.name: plan for plan in plans}
    weights: dict[tuple[Any, ...], Value] = {}

    def convert(g: Editor, call: Operation) -> Any:
        if call.builtin == "shape" and call["x"].name in grids:  # It would keep the floats alive.
            return g.again(call, x=_statically(g, call["x"], grids))
        if not (plan := by_name.get(call.name)):
            return None
        layer, x, bias = plan.layer, call[plan.layer.input_param], call.inputs.get("bias")
        codes, axis, changes = plan.codes, layer.axis, dict[str, Any]()
        if call.arguments.get("transpose_b"):
            codes, axis, changes["transpose_b"] = np.ascontiguousarray(codes.T), 1, False
        key = call.op, call[layer.weight_param].name, layer.axis, plan.mode == "weights"
        shared = weights.setdefault(key, g.constant(codes))
        changes[layer.weight_param] = _beside(g.dequantize(shared, plan.scale, None, axis))
        if plan.mode == "dynamic":
            changes[layer.input_param] = _dynamically(g, x, len(codes))
        elif plan.mode == "static":
            changes[layer.input_param] = _statically(g, x, grids)
            if call["residual"] and call["residual"].name in grids:
                changes["residual"] = _statically(g, call["residual"], grids)
        if plan.correction is not None and (not bias or call["bias"].array is not None):
            changes["bias"] = plan.correction + (call["bias"].array if bias else 0)
        return g.again(call, **changes)

    g = Editor(graph)
    g.sweep({ANY_OP: [convert]})
    return g.graph()


def _beside(y: Any) -> Any:
    """Leaves the layer's name to the layer."""
    y.writer.name += f"/{y.writer.builtin}"
    return y


def _statically(g: Editor, x: Value, grids: Grids) -> Any:
    grid = grids[str(x.name)]
    return _beside(g.dequantize(_beside(g.quantize(x, *grid)), *grid))


def _dynamically(g: Editor, x: Value, width: int) -> Any:
    codes, scale, zero_point = g.dynamic_quantize(x, per_row=True)
    return _beside(g.dequantize(_beside(codes), scale, zero_point, block_size=width))
