"""Builds a graph from calls that read like eager ones: `g.add(g.matmul(x, w), 1.0)`."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from oarlock.builtin_ops import catalog
from oarlock.op_registry.errors import Error
from oarlock.op_registry.op import Op
from oarlock.op_registry.registry import registry
from oarlock.op_registry.schema import Param, Schema
from oarlock.runtime.ir.graph import Array, Graph, ModelError, Node, Spec, Values
from oarlock.runtime.ir.schemas import plain_attribute, schema_of
from oarlock.runtime.ir.values import Value, output_shape, param_dtype, tensors


class _Call(NamedTuple):
    op: str
    inputs: dict[str, Value | list[Value]]
    attributes: dict[str, Any]
    outputs: dict[str, Value | list[Value]]
    source: str


class Builder:
    """Records calls of ops. It knows the built-ins by their schemas, and so builds none of them.

    Each built-in is a method that takes the op's arguments. A number, list or array may stand for
    a tensor, a constant value for an attribute, and None for a default.
    """

    def __init__(self) -> None:
        self._inputs: list[Spec] = []
        self._calls: list[_Call] = []
        self._foldable: dict[Value, int] = {}
        self._source = ""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in catalog.entries():
            raise AttributeError(f"there is no built-in op {name!r}")
        return functools.partial(self.call, f"{catalog.LIBRARY}.{name}")

    def input(self, spec: Spec) -> Value:
        """Adds an input to the graph."""
        self._inputs.append(spec)
        sizes = tuple(n if isinstance(n, int) else None for n in spec.shape or ())
        shape = None if spec.shape is None else sizes
        return Value(self._deferred, spec.dtype, shape, name=spec.name)

    def constant(self, data: Any, dtype: Any = None, name: str | None = None) -> Value:
        """An array is not copied, and may be strided. The graph keeps only those that it reads."""
        array = np.asarray(data, dtype)
        return Value(self._deferred, array.dtype, array.shape, array, name)

    @contextlib.contextmanager
    def node(self, name: str, operator: str) -> Iterator[None]:
        """Names the calls inside after a node of the source model, and blames it for errors."""
        self._source = name
        try:
            yield
        except (
            Error,
            ArithmeticError,
            AttributeError,
            LookupError,
            TypeError,
            ValueError,
        ) as error:
            raise ModelError(f"node {name!r} ({operator}): {error}") from error

    def call(self, op: str, /, *args: Any, list_size: int = 0, **kwargs: Any) -> Any:
        """Records a call of `library.op`. `list_size` is the length of an output that is a list."""
        schema = schema_of(op)
        inputs, attributes = self._arguments(schema, bind(op, schema, args, kwargs))
        given = {**inputs, **attributes}
        outputs: dict[str, Value | list[Value]] = {}
        for param in schema.outputs:
            if not param.saved:
                dtype = param_dtype(schema, param, given)
                shape = output_shape(op, schema, param, given)
                count = list_size if param.is_list else 1
                made = [Value(self._deferred, dtype, shape) for _ in range(count)]
                outputs[param.name] = made if param.is_list else made[0]
        if all(map(self.is_constant, _all(inputs.values()))):
            self._foldable.update(dict.fromkeys(_all(outputs.values()), len(self._calls)))
        self._calls.append(_Call(op, inputs, attributes, outputs, self._source))
        results = tuple(outputs.values())
        return results[0] if len(results) == 1 else results

    def is_constant(self, value: Value) -> bool:
        """Whether it depends on no input of the graph."""
        return value.array is not None or value in self._foldable

    def contents(self, value: Value, what: str) -> Array:
        """The array of a constant value. The ops that lead to it run now, if they haven't yet."""
        if not self.is_constant(value):
            raise ModelError(f"{what} must be a constant, but is computed from the model's inputs")
        needed, pending = set(), [value]
        while pending:
            if (last := pending.pop()).array is None and self._foldable[last] not in needed:
                needed.add(self._foldable[last])
                pending += _all(self._calls[self._foldable[last]].inputs.values())
        for call in (self._calls[index] for index in sorted(needed)):
            results = registry[call.op](**_each(call.inputs, "array"), **call.attributes)
            parts = results if len(call.outputs) > 1 else [results]
            for made, part in zip(call.outputs.values(), parts, strict=True):
                arrays = part if isinstance(made, list) else [part]
                for output, array in zip(tensors(made), arrays, strict=True):
                    output.array = array
        assert value.array is not None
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
        """The graph. A value keeps its `name`, unless that is taken or an output renames it."""
        names = {spec.name for spec in self._inputs}
        fixed = {value for _, value in outputs if value.name in names}
        for spec, value in outputs:
            if value.name != spec.name and value in fixed:
                self._source = spec.name
                value = self.expand_dims(value, [])
            value.name = spec.name
            fixed.add(value)
        value_names, node_names = Names(names | {spec.name for spec, _ in outputs}), Names(())

        graph = Graph(self._inputs, [spec for spec, _ in outputs])
        written = {value for call in self._calls for value in _all(call.outputs.values())}
        for call in self._calls:
            for value in _all([*call.inputs.values(), *call.outputs.values()]):
                if value not in fixed and (value in written or value.array is not None):
                    value.name = value_names.fresh(value.name or f"{call.source}/value")
                fixed.add(value)
        sources = [call.source for call in self._calls]
        for i, call in enumerate(self._calls):
            is_alone = call.source not in sources[max(i - 1, 0) : i] + sources[i + 1 : i + 2]
            name = call.source if is_alone else f"{call.source}/{call.op.rpartition('.')[2]}"
            reads: Values = _each(call.inputs, "name")
            writes: Values = _each(call.outputs, "name")
            graph.nodes.append(
                Node(call.op, reads, call.attributes, writes, node_names.fresh(name))
            )
        read = [value for call in self._calls for value in _all(call.inputs.values())]
        for value in [*read, *(value for _, value in outputs)]:
            if value.name and value.array is not None and value not in written:
                graph.constants[value.name] = value.array
        # Values refer to their builder, and the cycle would keep unused weights alive.
        self._calls, self._foldable = [], {}
        return graph

    def _deferred(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.call(op.name, *args, **kwargs)

    def _arguments(
        self, schema: Schema, given: dict[str, Any]
    ) -> tuple[dict[str, Value | list[Value]], dict[str, Any]]:
        """A call's inputs and its attributes."""
        inputs: dict[str, Value | list[Value]] = {}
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
            return argument
        is_typed = isinstance(argument, np.ndarray) and not param.dtype
        value = self.constant(argument, None if is_typed else param_dtype(schema, param, given))
        if value.dtype is None or value.dtype.kind in "OSU":
            raise TypeError(f"{param.name} is {argument!r}, expected a tensor")
        if (
            value.dtype.kind in "biu"
            and not is_typed
            and np.any(value.array != np.asarray(argument))
        ):
            raise ValueError(f"{param.name} is {argument!r}, which {value.dtype} cannot hold")
        return value

    def _attribute(self, param: Param, argument: Any) -> Any:
        if isinstance(argument, Value):
            array = self.contents(argument, param.name)
            argument = array.ravel().tolist() if param.is_list else array.item()
        # Model formats write a flag as a number.
        is_flag = param.kind == "bool" and isinstance(argument, int)
        return plain_attribute(param, bool(argument) if is_flag else argument)


def bind(op: str, schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call by name, without those that are None."""
    names = [param.name for param in schema.inputs]
    if len(args) > len(names):
        raise TypeError(f"{op} takes {len(names)} arguments, but got {len(args)}")
    if kwargs and (unknown := sorted(kwargs.keys() - names[len(args) :])):
        raise TypeError(f"{op} got an unexpected {unknown[0]!r}; its schema is {schema.text}")
    given = dict(zip(names, args, strict=False), **kwargs)
    for param in schema.inputs:
        if param.mut:
            raise TypeError(f"{op} changes {param.name} in place, which no node of a graph may")
        if not (param.has_default or param.optional) and given.get(param.name) is None:
            raise TypeError(f"{op} got no {param.name!r}; its schema is {schema.text}")
    return {name: argument for name, argument in given.items() if argument is not None}


def _all(arguments: Iterable[Value | list[Value]]) -> list[Value]:
    return [value for argument in arguments for value in tensors(argument)]


def _each(arguments: dict[str, Value | list[Value]], field: str) -> dict[str, Any]:
    get = operator.attrgetter(field)
    return {
        param: [get(value) for value in values] if isinstance(values, list) else get(values)
        for param, values in arguments.items()
    }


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
