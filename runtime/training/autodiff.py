"""Reverse mode, as a transformation of a graph. It knows an op's gradient from its schema alone."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from oarlock.op_registry import dtypes
from oarlock.op_registry.registry import registry
from oarlock.op_registry.schema import Param
from oarlock.runtime.execution.lowering import lower
from oarlock.runtime.ir.graph import Graph, ModelError, Node, Spec
from oarlock.runtime.ir.schemas import schema_of

# Inputs whose gradient is the output's own wherever they aren't broadcast, which saves a copy.
_PASSED_ON = {"oarlock.add": ("a", "b"), "oarlock.subtract": ("a",)}
# Gradients that read inputs and outputs, and are known not to test them for equality.
_BEARS_ROUNDING = {"oarlock.batch_norm_train"}


def differentiate(
    graph: Graph, loss: str, gradients: Mapping[str, str], stored: np.dtype[Any] | None = None
) -> Graph:
    """The graph with more outputs: the gradients of `loss`, a value of one element.

    `gradients` has the new output's name for each input to differentiate by. All inputs have
    dtypes and sizes. With `stored`, float32 activations wait for their gradient in that dtype.
    """
    backward = _Backward(graph, set(gradients), stored)
    if loss in backward.active:
        backward.receive(loss, backward.filled(loss, 1))
    for node in reversed(backward.forward):
        backward.visit(node)
    for name, output in gradients.items():
        # A view bears the name, since two inputs may have one value as their gradient.
        axes = backward.constant(np.zeros(0, np.int64))
        inputs: dict[str, Any] = {"x": backward.gradient(name), "axes": axes}
        backward.nodes.append(Node("oarlock.expand_dims", inputs, {}, {"y": output}, output))
    outputs = [*graph.outputs, *map(Spec, gradients.values())]
    return Graph([*graph.inputs], outputs, [*backward.in_order()], backward.constants)


def differentiable_inputs(op: str) -> set[str]:
    """The names of the op's inputs that a gradient can reach."""
    views = {param.view for param in schema_of(op).outputs if param.view}
    gradient = registry[op].grad
    yielded = gradient._handle.schema().outputs if gradient else ()
    return views | {param.source[1] for param in yielded if param.source}


class _Backward:
    """The nodes that follow the forward ones, and each value's gradient so far."""

    def __init__(self, graph: Graph, inputs: set[str], stored: np.dtype[Any] | None) -> None:
        self.forward = [replace(node, outputs={**node.outputs}) for node in graph.nodes]
        self.nodes: list[Node] = []
        self.constants = {**graph.constants}
        self.active = set(inputs)
        """The floating-point values that depend on those inputs."""
        self._stored = stored
        self._gradients: dict[str, str] = {}
        self._narrowed: dict[str, Node] = {}
        self._activations: set[str] = set()
        self._dtypes = {spec.name: np.dtype(spec.dtype) for spec in graph.inputs}
        self._dtypes |= {name: array.dtype for name, array in graph.constants.items()}
        self._shapes: dict[str, Any] = {name: x.shape for name, x in graph.constants.items()}
        for spec in (*graph.inputs, *lower(graph).describe(graph.inputs).values()):
            if spec.shape is not None and None not in spec.shape:
                self._shapes[spec.name] = spec.shape
        data = {spec.name for spec in graph.inputs} - inputs
        for node in self.forward:
            self._survey(node, data)
        taken = set(self._dtypes)
        self._names = (name for i in itertools.count() if (name := f"grad_{i}") not in taken)

    def in_order(self) -> Iterator[Node]:
        for node in self.forward:
            yield node
            yield from (self._narrowed[x] for x in node.writes() if x in self._narrowed)
        yield from self.nodes

    def visit(self, node: Node) -> None:
        """Hands the gradients of the node's outputs on to its inputs."""
        reached = {p for p, names in node.outputs.items() if self._gradients.keys() & _all(names)}
        if not reached:
            return
        wanted = [p for p, names in node.inputs.items() if self.active.intersection(_all(names))]
        for output in schema_of(node.op).outputs:
            if output.view and output.name in reached:
                x, y = str(node.inputs[output.view]), str(node.outputs[output.name])
                self.receive(x, self._call("reshape", x=self._gradients[y], shape=self._shape(x)))
                reached.remove(output.name)
        for param in _PASSED_ON.get(node.op, ()):
            x, y = str(node.inputs[param]), str(node.outputs["y"])
            if param in wanted and x in self._shapes and self._shapes[x] == self._shapes.get(y):
                self.receive(x, self._gradients[y])
                wanted.remove(param)
        if reached and wanted:
            self._call_gradient(node, reached, wanted)

    def receive(self, value: str, gradient: str) -> None:
        """A value that several nodes read gets the sum."""
        if value in self._gradients:
            gradient = self._call("add", a=gradient, b=self._gradients[value])
        self._gradients[value] = gradient

    def gradient(self, value: str) -> str:
        return self._gradients.get(value) or self.filled(value, 0)

    def filled(self, like: str, number: int) -> str:
        fill_value = self.constant(np.array(number, self._dtypes[like]))
        return self._call("full", shape=self._shape(like), fill_value=fill_value)

    def constant(self, array: np.ndarray[Any, Any]) -> str:
        self.constants[name := next(self._names)] = array
        return name

    def _survey(self, node: Node, data: set[str]) -> None:
        """Notes the outputs' dtypes, and what they depend on."""
        is_active = any(name in self.active for name in node.reads())
        follows_data = any(name in data for name in node.reads())
        for param in schema_of(node.op).outputs:
            for name in _all(node.outputs.get(param.name, [])):
                self._dtypes[name] = self._dtype(node, param)
                if is_active and dtypes.from_numpy(self._dtypes[name]) in dtypes.FLOATS:
                    self.active.add(name)
                if follows_data:
                    data.add(name)
                    if not param.view or node.inputs[param.view] in self._activations:
                        self._activations.add(name)

    def _dtype(self, node: Node, of: Param) -> np.dtype[Any]:
        if of.dtype:
            return dtypes.to_numpy(of.dtype)
        for param in schema_of(node.op).inputs:
            if param.variable != of.variable:
                continue
            if names := _all(node.inputs.get(param.name, [])):
                return dtypes.to_numpy(of.dtype_given(dtypes.from_numpy(self._dtypes[names[0]])))
            if param.kind == "dtype" and (named := node.attributes.get(param.name, param.default)):
                return dtypes.to_numpy(of.dtype_given(str(dtypes.parse(named))))
        raise ModelError(f"{node.op}: no argument gives {of.name} its dtype")

    def _call_gradient(self, node: Node, reached: set[str], wanted: list[str]) -> None:
        gradient = registry[node.op].grad
        if gradient is None:
            remedy = "" if node.op.startswith("oarlock.") else ": give it OL_GRAD, or grad="
            raise ModelError(f"grad: {node.op} has no gradient{remedy}")
        schema = gradient._handle.schema()
        sources = {param.source: param for param in (*schema.inputs, *schema.outputs)}
        for role, params, way in (("grad_output", reached, "from"), ("grad_input", wanted, "by")):
            if lacking := sorted(name for name in params if (role, name) not in sources):
                raise ModelError(
                    f"grad: {node.op} has no gradient {way} {lacking[0]}, through which the loss "
                    "depends on the parameters"
                )
        call = Node(gradient.name, name=f"{node.name}.grad" if node.name else "")
        # That of `max` looks for y in x, and that of `clip` for its bounds in y.
        roles = {x.source[0] for x in schema.inputs if x.source and x.kind == "tensor"}
        is_exact = roles >= {"input", "output"} and node.op not in _BEARS_ROUNDING
        for param in schema.inputs:
            self._pass(node, param, call, is_exact)
        for param in schema.outputs:
            assert param.source
            names = node.inputs.get(param.source[1])
            if names is not None and (param.source[1] in wanted or not param.optional):
                call.outputs[param.name] = _each(names, lambda _: next(self._names))
        self.nodes.append(call)
        for name in wanted:
            results = call.outputs[sources["grad_input", name].name]
            for value, result in zip(_all(node.inputs[name]), _all(results), strict=True):
                if value in self.active:
                    self.receive(value, result)

    def _pass(self, node: Node, param: Param, call: Node, is_exact: bool) -> None:
        """Gives the gradient's call one of its arguments, which `is_exact` keeps unrounded."""
        assert param.source
        role, name = param.source
        forward = schema_of(node.op)
        output = next((x for x in forward.outputs if x.name == name), None)
        if output and name not in node.outputs and not output.optional:
            node.outputs[name] = next(self._names)
            self._dtypes[str(node.outputs[name])] = self._dtype(node, output)
        names = (node.outputs if output else node.inputs).get(name)
        if names is None:
            if name in node.attributes:
                call.attributes[param.name] = node.attributes[name]
        elif role == "grad_output":
            call.inputs[param.name] = _each(names, self.gradient)
        elif role == "dtype":
            call.attributes[param.name] = self._dtypes[_all(names)[0]].name
        elif param.kind != "shape":
            call.inputs[param.name] = names if is_exact else _each(names, self._kept)
        elif isinstance(names, str) and names in self._shapes:
            # As numbers, a shape is no second reader that would keep its value from being fused.
            call.attributes[param.name] = [*self._shapes[names]]
        else:
            call.inputs[param.name] = names

    def _kept(self, value: str) -> str:
        """A forward value, as the gradient reads it. Statistics, of one dim, keep their digits."""
        is_narrowed = value in self._activations and len(self._shapes.get(value, ())) > 1
        if self._stored is None or not is_narrowed or self._dtypes[value] != np.float32:
            return value
        if value not in self._narrowed:
            cast = Node("oarlock.cast", {"x": value}, {"to": self._stored.name})
            self._narrowed[value] = replace(cast, outputs={"y": next(self._names)})
        return self._call("cast", {"to": "float32"}, x=str(self._narrowed[value].outputs["y"]))

    def _shape(self, value: str) -> str:
        if value in self._shapes:
            return self.constant(np.array(self._shapes[value], np.int64))
        return self._call("shape", x=value)

    def _call(self, builtin: str, attributes: dict[str, Any] | None = None, **inputs: str) -> str:
        y = next(self._names)
        self.nodes.append(Node(f"oarlock.{builtin}", {**inputs}, attributes or {}, {"y": y}))
        return y


def _all(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names


def _each(names: str | list[str], function: Any) -> str | list[str]:
    return str(function(names)) if isinstance(names, str) else [*map(function, names)]
