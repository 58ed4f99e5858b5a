"""Reverse mode, as a transformation of a graph. It knows an op's gradient from its schema alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from oarlock.op_registry import dtypes
from oarlock.op_registry.registry import registry
from oarlock.op_registry.schema import Param
from oarlock.runtime.execution.lowering import lower
from oarlock.runtime.ir.builder import Builder
from oarlock.runtime.ir.graph import Graph, ModelError, Spec, mapped
from oarlock.runtime.ir.schemas import schema_of
from oarlock.runtime.ir.shape_inference import param_dtype
from oarlock.runtime.ir.values import Operands, Operation, Value, listed

# Inputs whose gradient is the output's own wherever they aren't broadcast, which saves a copy.
_PASSED_ON = {"oarlock.add": ("a", "b"), "oarlock.subtract": ("a",)}
# Gradients that read inputs and outputs, and are known not to test them for equality.
_TOLERATES_ROUNDING = {"oarlock.batch_norm_train"}


def differentiate(
    graph: Graph, loss: str, gradients: Mapping[str, str], stored: np.dtype[Any] | None = None
) -> Graph:
    """The graph with more outputs: the gradients of `loss`, a value of one element.

    `gradients` has the new output's name for each input to differentiate by. All inputs have
    dtypes and sizes. With `stored`, float32 activations wait for their gradient in that dtype.
    """
    g = Builder()
    values = g.inline(graph, [*map(g.input, graph.inputs)])
    # The executor also runs the ops' shape functions, so it knows more sizes than inference does.
    for name, spec in lower(graph).describe(graph.inputs).items():
        values[name].set_shape(spec.shape or ())
    backward = _Backward(g, {values[name] for name in gradients}, stored)
    backward.propagate(values[loss])
    outputs = [(spec, values[spec.name]) for spec in graph.outputs]
    outputs += [(Spec(y), backward.gradient(values[x])) for x, y in gradients.items()]
    return g.finish(outputs)


def differentiable_inputs(op: str) -> set[str]:
    """The names of the op's inputs that a gradient can reach."""
    views = {param.view for param in schema_of(op).outputs if param.view}
    gradient = registry[op].grad
    yielded = gradient._handle.schema().outputs if gradient else ()
    return views | {param.source[1] for param in yielded if param.source}


class _Backward:
    """Adds the backward pass to a builder that holds the forward one."""

    def __init__(self, g: Builder, parameters: set[Value], stored: np.dtype[Any] | None) -> None:
        self._g, self._stored = g, stored
        self._gradients: dict[Value, Value] = {}
        self._narrowed: dict[Value, Value] = {}
        self._active = set(parameters)
        """The floating-point and complex values that depend on the parameters."""
        self._activations: set[Value] = set()
        """The values that are computed from the other inputs, and are no views of those."""
        data = g.inputs.keys() - parameters
        for call in g.operations:
            if not self._active.isdisjoint(call.reads):
                self._active.update(y for y in call.writes if _is_differentiable(y))
            if not data.isdisjoint(call.reads):
                data.update(call.writes)
                for param in call.schema.outputs:
                    if not param.view or call[param.view] in self._activations:
                        self._activations.update(listed(call.outputs.get(param.name)))

    def propagate(self, loss: Value) -> None:
        """Gives each active value its gradient."""
        operations = self._g.operations
        forward = operations[:]
        if loss in self._active:
            self._accumulate(loss, self._full_like(loss, 1))
        for call in reversed(forward):
            self._visit(call)
        # A narrowing cast runs right after its input's writer, so that the float32 can be freed.
        places: dict[Operation | None, int] = {call: i for i, call in enumerate(operations)}
        places |= {narrow.writer: places[x.writer] for x, narrow in self._narrowed.items()}
        operations.sort(key=places.__getitem__)

    def gradient(self, x: Value) -> Value:
        """Zeros, if the loss doesn't depend on it."""
        return self._gradients.get(x) or self._full_like(x, 0)

    def _visit(self, call: Operation) -> None:
        """Hands the gradients of the operation's outputs on to its inputs."""
        reached = {p for p, ys in call.outputs.items() if self._gradients.keys() & listed(ys)}
        if not reached:
            return
        wanted = [p for p, xs in call.inputs.items() if self._active.intersection(listed(xs))]
        for output in call.schema.outputs:
            if output.view and output.name in reached:
                x, [y] = call[output.view], listed(call.outputs[output.name])
                self._accumulate(x, self._g.reshape(self._gradients[y], self._shape(x)))
                reached.remove(output.name)
        for param in _PASSED_ON.get(call.op, ()):
            x, [y] = call[param], call.writes
            if param in wanted and _static_shape(x) is not None and x.shape == y.shape:
                self._accumulate(x, self._gradients[y])
                wanted.remove(param)
        if reached and wanted:
            self._call_gradient(call, reached, wanted)

    def _accumulate(self, x: Value, gradient: Value) -> None:
        """A value that several operations read gets the sum."""
        self._gradients[x] = gradient + self._gradients[x] if x in self._gradients else gradient

    def _call_gradient(self, call: Operation, reached: set[str], wanted: list[str]) -> None:
        gradient = registry[call.op].grad
        if gradient is None:
            remedy = "" if call.builtin else ": give it OL_GRAD, or grad="
            raise ModelError(f"grad: {call.op} has no gradient{remedy}")
        schema = gradient._handle.schema()
        sources = {param.source: param for param in (*schema.inputs, *schema.outputs)}
        for role, params, way in (("grad_output", reached, "from"), ("grad_input", wanted, "by")):
            if lacking := sorted(name for name in params if (role, name) not in sources):
                raise ModelError(
                    f"grad: {call.op} has no gradient {way} {lacking[0]}, through which the loss "
                    "depends on the parameters"
                )
        # That of `max` looks for y in x, and that of `clip` for its bounds in y.
        roles = {x.source[0] for x in schema.inputs if x.source and x.kind == "tensor"}
        is_exact = roles >= {"input", "output"} and call.op not in _TOLERATES_ROUNDING
        inputs: Operands = {}
        attributes: dict[str, Any] = {}
        for param in schema.inputs:
            self._pass(call, param, is_exact, inputs, attributes)
        by = {
            param.name: call.inputs[x]
            for param in schema.outputs
            if param.source
            and (x := param.source[1]) in call.inputs
            and (x in wanted or not param.optional)
        }
        outputs = mapped(by, lambda _: Value(self._g))
        added = self._g.append(gradient.name, schema, inputs, attributes, outputs)
        added.name = call.name and f"{call.name}.grad"
        for name in wanted:
            results = listed(outputs[sources["grad_input", name].name])
            for value, result in zip(listed(call[name]), results, strict=True):
                if value in self._active:
                    self._accumulate(value, result)

    def _pass(
        self,
        call: Operation,
        param: Param,
        is_exact: bool,
        inputs: Operands,
        attributes: dict[str, Any],
    ) -> None:
        """Gives the gradient's call one of its arguments, which `is_exact` keeps unrounded."""
        assert param.source
        role, name = param.source
        output = next((x for x in call.schema.outputs if x.name == name), None)
        if output and name not in call.outputs and not output.optional:
            dtype = param_dtype(call.schema, output, call.attributes | call.inputs)
            call.add_output(name, Value(self._g, dtype))
        operand = (call.outputs if output else call.inputs).get(name)
        if operand is None:
            if name in call.attributes:
                attributes[param.name] = call.attributes[name]
        elif role == "grad_output":
            inputs |= mapped({param.name: operand}, self.gradient)
        elif role == "dtype":
            attributes[param.name] = np.dtype(listed(operand)[0].dtype).name
        elif param.kind != "shape" and not is_exact:
            inputs |= mapped({param.name: operand}, self._saved)
        elif param.kind == "shape" and (shape := _static_shape(operand)) is not None:
            # As numbers, a shape is no second reader that would keep its value from being fused.
            attributes[param.name] = shape
        else:
            inputs[param.name] = operand

    def _saved(self, x: Value) -> Any:
        """A forward value, as the gradient reads it. Statistics, of one dim, keep their digits."""
        is_narrowed = x in self._activations and len(_static_shape(x) or ()) > 1
        if self._stored is None or not is_narrowed or x.dtype != np.float32:
            return x
        if x not in self._narrowed:
            self._narrowed[x] = self._g.cast(x, self._stored)
        return self._g.cast(self._narrowed[x], "float32")

    def _full_like(self, x: Value, number: int) -> Any:
        return self._g.full(self._shape(x), np.array(number, x.dtype))

    def _shape(self, x: Value) -> Any:
        shape = _static_shape(x)
        return self._g.shape(x) if shape is None else shape


def _is_differentiable(x: Value) -> bool:
    assert x.dtype is not None
    return dtypes.from_numpy(x.dtype) in dtypes.DIFFERENTIABLE


def _static_shape(x: Value | list[Value]) -> list[int | None] | None:
    """A single value's shape, if no size of it depends on data."""
    shape = x.shape if isinstance(x, Value) else None
    return None if shape is None or None in shape else [*shape]
