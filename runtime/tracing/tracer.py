"""`rt.trace`: runs a function on examples, and records its calls of ops as a graph."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from oarlock.op_registry import dtypes
from oarlock.op_registry.op import Op
from oarlock.op_registry.registry import registry
from oarlock.op_registry.schema import Param, Schema
from oarlock.runtime.ir.builder import Builder
from oarlock.runtime.ir.constants import same_bits
from oarlock.runtime.ir.graph import Array, Graph, Spec
from oarlock.runtime.ir.schemas import by_output, plain_attribute
from oarlock.runtime.ir.values import Operands, Operation, as_returned
from oarlock.runtime.tracing import trees
from oarlock.runtime.tracing.dynamic_dims import mark_dynamic_dims
from oarlock.runtime.tracing.traced import Traced


def trace(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """The graph of the ops that `function` calls on these example arguments.

    Arrays among them, also in mappings, lists, tuples and records such as dataclasses, become
    inputs that are named after the parameters. Any other array that an op is given is copied, as a
    constant. The function returns a value, a tuple of them, or a dict that names them.
    """
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"trace: {error}") from None
    with Recording() as recording:
        for name, example in bound.arguments.items():
            bound.arguments[name] = trees.substituted(example, name, recording.stand_in)
        if not recording.inputs:
            raise TypeError("trace: expected at least one array among the arguments")
        graph = recording.graph(_named(function(*bound.args, **bound.kwargs)))
        for array, learns in getattr(function, "_oarlock_trainable", list)():
            if constant := recording.constant_of(array):
                graph.trainable[constant] = learns
    return mark_dynamic_dims(graph, recording.read_axes)


class Recording(Builder):
    """A builder that also runs each op on examples, in place of inferring what it gives."""

    def __init__(self) -> None:
        super().__init__()
        self.is_open = True
        self.read_axes: dict[str, set[int]] = {}
        """At the end: the sizes that the function has read, by their values' names."""
        self._stand_ins: dict[str, Traced] = {}
        self._constants: dict[int, tuple[Any, Traced]] = {}
        """By an argument's id: the argument, so that the id stays its own, and its latest copy."""
        self._counts: dict[str, int] = {}
        self._schemas: dict[Op, Schema] = {}

    def __enter__(self) -> Recording:
        return self

    def __exit__(self, *_: object) -> None:
        self.is_open, self._stand_ins, self._constants = False, {}, {}
        self.clear()

    def stand_in(self, name: str, example: Any) -> Any:
        """An input of the graph, for an array. Anything else stays as it is."""
        if not _is_tensor(example):
            return example
        if name in self._stand_ins:
            raise ValueError(f"trace: two inputs would both be named {name}")
        x = self._stand_ins[name] = Traced(self, _to_array(example, name), name)
        self.inputs[x] = Spec(name, x.dtype, x.example.shape)
        return x

    def call(self, op: str, /, *args: Any, _list_size: int = 0, **kwargs: Any) -> Any:
        return self.intercept(registry[op], args, kwargs)

    def intercept(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the op on the examples, and records it."""
        if not self.is_open:
            raise TypeError(f"{op.__name__}: a traced value was kept past the end of its trace")
        if (schema := self._schemas.get(op)) is None:
            schema = self._schemas[op] = op._handle.schema()
        params = schema.params
        given = dict(zip(params, args, strict=False), **kwargs)
        if "out" not in params and given.pop("out", None) is not None:
            raise TypeError(f"trace: {op.name} has an out=, but a graph owns its memory")
        for param in schema.inputs:
            if param.mut:
                raise TypeError(
                    f"trace: {op.name} changes {param.name} in place (mut), which no node of a "
                    "graph may"
                )
        _require_registered(op)
        results = op(**{name: self._example(argument) for name, argument in given.items()})

        inputs: Operands = {}
        attributes = {}
        for name, argument in given.items():
            if params[name].kind != "tensor":
                attributes[name] = plain_attribute(params[name], argument)
            elif argument is not None:
                inputs[name] = _each(argument, params[name], self._value)
        self._name = self._numbered(op.name.rpartition(".")[2])
        returned = by_output(schema, results)
        outputs = {
            param.name: _each(returned[param.name], param, self._result)
            for param in schema.outputs
            if returned.get(param.name) is not None
        }
        self.append(op.name, schema, inputs, attributes, outputs)
        return as_returned([outputs.get(name) for name in returned]) if returned else None

    def has_constant(self, array: Array) -> bool:
        """Whether an op was given this very array."""
        return id(array) in self._constants

    def constant_of(self, array: Array) -> str | None:
        """At the end: the name that it has as a constant."""
        return self._constants[id(array)][1].name if self.has_constant(array) else None

    def graph(self, results: dict[str, Any]) -> Graph:
        """The graph that gives these results, for the examples' shapes."""
        outputs = [self._output(name, result) for name, result in results.items()]
        values: list[Any] = [*self.inputs, *(y for call in self.operations for y in call.writes)]
        graph = self.finish(outputs)
        self.read_axes = {x.name: x.read_axes for x in values if x.read_axes}
        return graph

    def _infer(self, call: Operation) -> None:
        """The examples have the dtypes and the shapes."""

    def _numbered(self, stem: str) -> str:
        count = self._counts.get(stem, 0)
        self._counts[stem] = count + 1
        return f"{stem}_{count}"

    def _result(self, example: Array, param: Param) -> Traced:
        return Traced(self, example, self._numbered(f"{self._name}.{param.name}"))

    def _output(self, name: str, result: Any) -> tuple[Spec, Traced]:
        if not isinstance(result, Traced) and not _is_tensor(result):
            raise TypeError(f"trace: the function's {name} is {result!r:.60}, expected an array")
        y = self._value(result, None)
        if self._stand_ins.get(name, y) is not y:
            raise ValueError(f"trace: the output {name} has the name of an input")
        return Spec(name, y.dtype, y.example.shape), y

    def _example(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._example(item) for item in argument]
        if not isinstance(argument, Traced):
            return _to_array(argument, "an argument") if _is_foreign(argument) else argument
        return self._value(argument, None).example

    def _value(self, argument: Any, param: Param | None) -> Traced:
        if isinstance(argument, Traced):
            if argument.builder is not self:
                raise TypeError("trace: a traced value comes from another trace")
            return argument
        if param and not _is_tensor(argument):
            array = _host_array(argument, param)
        else:
            array = _to_array(argument, "a constant")
        # The function may change an array between two calls.
        _, constant = self._constants.get(id(argument), (None, None))
        if constant is None or not same_bits(constant.example, array):
            constant = Traced(self, np.array(array, order="C"), self._numbered("constant"))
            constant.array = constant.example
            self._constants[id(argument)] = argument, constant
        return constant


def _named(result: Any) -> dict[str, Any]:
    if isinstance(result, Mapping):
        if not all(isinstance(name, str) and name for name in result):
            raise TypeError(f"trace: the function's outputs are named {[*result]}, expected strs")
        return dict(result)
    if isinstance(result, tuple | list):
        names = getattr(result, "_fields", [f"output_{i}" for i in range(len(result))])
        return dict(zip(names, result, strict=True))
    return {"output": result}


def _require_registered(op: Op) -> None:
    if op._handle.pinned:
        raise TypeError(f"trace: {op.name} is pinned by using(), but a graph names only the op")
    if registry.get(op.name) is not op._library[op.__name__]:
        raise TypeError(f"trace: a later load has replaced {op.name}, so a graph would run that")


def _is_foreign(argument: Any) -> bool:
    return hasattr(argument, "__dlpack__") and not isinstance(argument, np.ndarray)


def _is_tensor(argument: Any) -> bool:
    return isinstance(argument, np.ndarray | np.generic) or _is_foreign(argument)


def _to_array(tensor: Any, what: str) -> Array:
    array: Array = np.from_dlpack(tensor) if _is_foreign(tensor) else np.asarray(tensor)
    if dtypes.parse(array.dtype) is None:
        raise TypeError(f"trace: {what} has dtype {array.dtype}, which no op takes")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _host_array(numbers: Any, param: Param) -> Array:
    """Python's numbers, as a call reads them for a `host` input."""
    if isinstance(numbers, list | tuple) and any(isinstance(x, Traced) for x in numbers):
        raise TypeError(f"trace: {param.name} is a list of traced values: join them with concat")
    array = np.array(numbers, dtypes.to_numpy(param.dtype) if param.dtype else None)
    return np.atleast_1d(array) if param.dtype == "i64" and param.dims != () else array


def _each(argument: Any, param: Param, convert: Callable[[Any, Param], Traced]) -> Any:
    return [convert(x, param) for x in argument] if param.is_list else convert(argument, param)
