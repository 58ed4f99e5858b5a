"""Builds a graph from calls that read like eager ones: `g.add(g.matmul(x, w), 1.0)`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from oarlock.builtin_ops import catalog
from oarlock.op_registry.errors import Error
from oarlock.op_registry.op import Op
from oarlock.op_registry.registry import registry
from oarlock.op_registry.schema import Param, Schema
from oarlock.runtime.ir.graph import Array, Graph, ModelError, Node, Spec, mapped
from oarlock.runtime.ir.schemas import bind, builtin_name, by_output, plain_attribute, schema_of
from oarlock.runtime.ir.shape_inference import infer, param_dtype
from oarlock.runtime.ir.values import Operands, Operation, Value, as_returned, listed

_RULE_ERRORS = (Error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class Builder:
    """Records operations in run order, and infers the dtypes and shapes of their outputs.

    Each built-in is a method that takes the op's arguments. A number, list or array may stand for
    a tensor, a constant value for an attribute, and None for a default unless the parameter takes
    None. Built-ins are known by their schemas, so recording compiles none of them.
    """

    def __init__(self) -> None:
        self.inputs: dict[Value, Spec] = {}
        self.operations: list[Operation] = []
        self._name, self._origin = "", 0
        """Of the operations that are added next."""
        self._inlined_names: set[str] = set()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in catalog.entries():
            raise AttributeError(f"there is no built-in op {name!r}")
        return functools.partial(self.call, f"{catalog.LIBRARY}.{name}")

    def input(self, spec: Spec) -> Value:
        """Adds an input to the graph."""
        x = Value(self, spec.dtype, spec.name)
        if spec.shape is not None:
            x.set_shape(spec.shape)
        self.inputs[x] = spec
        return x

    def constant(self, data: Any, dtype: Any = None, name: str | None = None) -> Value:
        """An array is not copied, and may be strided. The graph keeps only those that it reads."""
        x = Value(self, None, name)
        x.set_array(np.asarray(data, dtype))
        return x

    def returned_by(self, rule: str, result: Any) -> Value:
        """A rule's result as a value. It may be an array."""
        if not isinstance(result, Value | np.ndarray):
            raise ModelError(f"{rule} returned {result!r}, expected the result of an op")
        return result if isinstance(result, Value) else self.constant(result)

    def call(self, op: str, /, *args: Any, _list_size: int = 0, **kwargs: Any) -> Any:
        """Records a call of `library.op`. `_list_size` is the length of an output that is a list.

        Its underscore leaves the plain name to the op's own parameters.
        """
        schema = schema_of(op)
        inputs, attributes = self._arguments(schema, bind(op, schema, args, kwargs))
        outputs: Operands = {
            param.name: [Value(self) for _ in range(_list_size)] if param.is_list else Value(self)
            for param in schema.outputs
            if not param.saved
        }
        self.append(op, schema, inputs, attributes, outputs)
        return as_returned(outputs.values())

    def intercept(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Records a direct call of an op on this builder's values."""
        return self.call(op.name, *args, **kwargs)

    def append(
        self,
        op: str,
        schema: Schema,
        inputs: Operands,
        attributes: dict[str, Any],
        outputs: Operands,
    ) -> Operation:
        """Adds an operation exactly as given. Every operation is added through here."""
        call = Operation(
            op, builtin_name(op), schema, inputs, attributes, outputs, self._name, self._origin
        )
        is_constant = True
        for x in call.reads:
            x.readers += 1
            is_constant = is_constant and x.is_constant
        for y in call.writes:
            y.writer, y.is_constant = call, is_constant
        self._infer(call)
        self.operations.append(call)
        return call

    def inline(self, graph: Graph, inputs: Sequence[Value]) -> dict[str, Value]:
        """Adds the nodes of a valid graph, applied to these inputs. Gives its values by name."""
        named = {name: self.constant(array, name=name) for name, array in graph.constants.items()}
        named.update(zip((spec.name for spec in graph.inputs), inputs, strict=True))
        outer = self._name, self._origin
        for node in graph.nodes:
            self._name, self._origin = node.name, len(self.operations)
            schema = schema_of(node.op)
            attributes = {
                k: plain_attribute(schema.params[k], x) for k, x in node.attributes.items()
            }
            for name in node.writes():
                named[name] = Value(self, None, name)
            reads, writes = mapped(node.inputs, named.get), mapped(node.outputs, named.get)
            self.append(node.op, schema, reads, attributes, writes)
        self._name, self._origin = outer
        self._inlined_names.update(named)
        return named

    @contextlib.contextmanager
    def node(self, name: str, operator: str) -> Iterator[None]:
        """Names the operations inside after a node of the source model, as it does any error."""
        self._name = name
        try:
            yield
        except _RULE_ERRORS as error:
            raise ModelError(f"node {name!r} ({operator}): {error}") from error

    def contents(self, value: Value, what: str) -> Array:
        """The array of a constant value. The ops that lead to it run now, if they haven't yet."""
        pending = [value] if value.is_constant else []
        expanded: set[Operation] = set()
        while pending:
            call = pending[-1].writer
            if call is None or pending[-1].array is not None:
                pending.pop()
            elif call in expanded:
                _evaluate(call)
                pending.pop()
            else:
                expanded.add(call)
                pending += call.reads
        if value.array is None:
            raise ModelError(f"{what} must be a constant, but is computed from the model's inputs")
        return value.array

    def permuted(self, x: Value, perm: Sequence[int]) -> Value:
        """`transpose`, but a constant becomes a view of itself and adds no node."""
        if x.array is None:
            moved: Value = self.transpose(x, perm)
            return moved
        return self.constant(x.array.transpose(perm), name=x.name and f"{x.name}/transposed")

    def channels_last(self, x: Value, rank: int) -> Value:
        """`[n, c, ...]` as `[n, ..., c]`."""
        return self.permuted(x, [0, *range(2, rank), 1])

    def channels_first(self, x: Value, rank: int) -> Value:
        """`[n, ..., c]` as `[n, c, ...]`."""
        return self.permuted(x, [0, rank - 1, *range(1, rank - 1)])

    def finish(self, outputs: Sequence[tuple[Spec, Value]]) -> Graph:
        """The graph of the live operations. A value keeps its name, unless that is taken.

        The graph takes over the constants' arrays, and the builder is empty afterwards.
        """
        results = self._name_outputs(outputs)
        operations = [call for call in self.operations if call.is_live]
        self._name_values(operations, {*self.inputs, *results})
        graph = Graph([*self.inputs.values()], [spec for spec, _ in outputs])
        name_of, node_names = attrgetter("name"), Names(())
        for call in operations:
            reads, writes = mapped(call.inputs, name_of), mapped(call.outputs, name_of)
            attributes = mapped(call.attributes, lambda item: item)
            name = call.name and node_names.fresh(call.name)
            graph.nodes.append(Node(call.op, reads, attributes, writes, name))
        for x in [*(x for call in operations for x in call.reads), *results]:
            if x.array is not None and x.writer is None:
                graph.constants[str(x.name)], x.array = x.array, None
        self.clear()
        return graph

    def clear(self) -> None:
        """Breaks the reference cycles, so that arrays are freed without the garbage collector."""
        for call in self.operations:
            for y in call.writes:
                y.writer = None
        self.inputs, self.operations = {}, []

    def _infer(self, call: Operation) -> None:
        infer(call)

    def _name_outputs(self, outputs: Sequence[tuple[Spec, Value]]) -> list[Value]:
        """A value has one name, so an input or a repeated output is returned through a view."""
        results = [y.current() for _, y in outputs]
        names = [spec.name for spec, _ in outputs]
        claimed = {*self.inputs, *(y for y, x in zip(results, names, strict=True) if y.name == x)}
        for i, name in enumerate(names):
            if results[i].name != name and results[i] in claimed:
                self._name = name
                results[i] = self.expand_dims(results[i], [])
            results[i].name = name
            claimed.add(results[i])
        return results

    def _name_values(self, operations: list[Operation], named: set[Value]) -> None:
        """No new value gets a name that an inlined graph had, even if that one's value is gone."""
        taken = {str(x.name) for x in named}
        names, unclaimed = Names(taken | self._inlined_names), self._inlined_names - taken
        for call in operations:
            for param, part in (*call.inputs.items(), *call.outputs.items()):
                for x in listed(part):
                    if x in named:
                        continue
                    named.add(x)
                    if x.name in unclaimed:
                        unclaimed.remove(x.name)
                    else:
                        x.name = names.fresh(x.name or f"{call.name or call.op}/{param}")

    def _arguments(self, schema: Schema, given: dict[str, Any]) -> tuple[Operands, dict[str, Any]]:
        """A call's inputs and its attributes."""
        inputs: Operands = {}
        attributes: dict[str, Any] = {}
        for param in schema.inputs:
            if param.name not in given:
                continue
            argument = given[param.name]
            if param.kind not in ("tensor", "shape"):
                attributes[param.name] = self._attribute(param, argument)
            elif param.is_list:
                inputs[param.name] = [self._tensor(schema, param, x, given) for x in argument]
            else:
                inputs[param.name] = self._tensor(schema, param, argument, given)
        return inputs, attributes

    def _tensor(self, schema: Schema, param: Param, argument: Any, given: dict[str, Any]) -> Value:
        if isinstance(argument, Value):
            return argument.current()
        is_typed = isinstance(argument, np.ndarray) and not param.dtype
        value = self.constant(argument, None if is_typed else param_dtype(schema, param, given))
        if value.dtype is None or value.dtype.kind in "OSU":
            raise TypeError(f"{param.name} is {argument!r}, expected a tensor")
        if value.dtype.kind in "biu" and not is_typed and not _holds(value, argument):
            raise ValueError(f"{param.name} is {argument!r}, which {value.dtype} cannot hold")
        return value

    def _attribute(self, param: Param, argument: Any) -> Any:
        if isinstance(argument, Value):
            array = self.contents(argument, param.name)
            argument = array.ravel().tolist() if param.is_list else array.item()
        # Model formats write a flag as a number.
        is_flag = param.kind == "bool" and isinstance(argument, int)
        return plain_attribute(param, bool(argument) if is_flag else argument)


def _holds(constant: Value, numbers: Any) -> bool:
    """Whether the conversion to integers changed none of them. Most are short lists."""
    if type(numbers) is list and constant.items == tuple(numbers):
        return True
    return not np.any(constant.array != np.asarray(numbers))


def _evaluate(call: Operation) -> None:
    """Runs an operation whose inputs have their arrays, and gives the outputs theirs."""
    results = registry[call.op](**mapped(call.inputs, attrgetter("array")), **call.attributes)
    for y, array in zip(call.writes, call.per_output(by_output(call.schema, results)), strict=True):
        if array is not None:
            y.set_array(array)


class Names:
    """Hands out names that are unique, by numbering repeats."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.taken = set(taken)
        self._repeats: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self.taken:
            self._repeats[wanted] = self._repeats.get(wanted, 1) + 1
            name = f"{wanted}.{self._repeats[wanted]}"
        self.taken.add(name)
        return name
