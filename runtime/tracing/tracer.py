"""`rt.trace`: runs a function on examples, and records its calls of ops as a graph."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from oarlock.op_registry import dtypes
from oarlock.op_registry.op import Op
from oarlock.op_registry.registry import registry
from oarlock.op_registry.schema import Param
from oarlock.runtime.ir.constants import same_bits
from oarlock.runtime.ir.graph import Array, Graph, Node, Spec
from oarlock.runtime.ir.schemas import plain_attribute
from oarlock.runtime.tracing import trees
from oarlock.runtime.tracing.dynamic_dims import settle_dims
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
        graph = recording.finish(_named(function(*bound.args, **bound.kwargs)))
        for array, learns in getattr(function, "_oarlock_trainable", list)():
            if constant := recording.constant_of(array):
                graph.trainable[constant] = learns
    return settle_dims(graph, recording.read_axes)


class Recording:
    """The graph so far. Values get their names at the end, when the outputs have taken theirs."""

    def __init__(self) -> None:
        self.is_open = True
        self.inputs: dict[str, Traced] = {}
        self.read_axes: dict[str, set[int]] = {}
        """At the end: the sizes that the function has read, by their values' names."""
        self._constants: list[Traced] = []
        self._latest: dict[int, tuple[Any, Traced]] = {}
        """By an argument's id: the argument, so that the id stays its own, and its constant."""
        self._calls: list[tuple[str, dict[str, Any], dict[str, Any], dict[str, Any]]] = []

    def __enter__(self) -> Recording:
        return self

    def __exit__(self, *_: object) -> None:
        """Lets go of the examples now: the values' references to this make cycles."""
        self.is_open = False
        self.inputs, self._constants, self._latest, self._calls = {}, [], {}, []

    def stand_in(self, name: str, example: Any) -> Any:
        """A traced value for an array. Anything else stays as it is."""
        if not _is_tensor(example):
            return example
        if name in self.inputs:
            raise ValueError(f"trace: two inputs would both be named {name}")
        self.inputs[name] = Traced(self, _to_array(example, name), name)
        return self.inputs[name]

    def call(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the op on the examples, and records it."""
        if not self.is_open:
            raise TypeError(f"{op.__name__}: a traced value was kept past the end of its trace")
        schema = op._handle.schema()
        params = {param.name: param for param in schema.inputs}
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

        inputs, attributes, outputs = {}, {}, {}
        for name, argument in given.items():
            if params[name].kind != "tensor":
                attributes[name] = plain_attribute(params[name], argument)
            elif argument is not None:
                inputs[name] = _each(argument, params[name], self._value)
        returned = [param for param in schema.outputs if not param.saved]
        parts = [results] if len(returned) == 1 else results or ()
        for param, part in zip(returned, parts, strict=True):
            if part is not None:
                outputs[param.name] = _each(part, param, lambda x, _: Traced(self, x))
        self._calls.append((op.name, inputs, attributes, outputs))
        values = tuple(outputs.get(param.name) for param in returned)
        # A copy of each list: the function may change what it is given.
        values = tuple([*value] if isinstance(value, list) else value for value in values)
        return values[0] if len(values) == 1 else values or None

    def has_constant(self, array: Array) -> bool:
        """Whether an op was given this very array."""
        return id(array) in self._latest

    def constant_of(self, array: Array) -> str | None:
        """At the end: the name that it has as a constant."""
        return self._latest[id(array)][1].name if self.has_constant(array) else None

    def finish(self, results: dict[str, Any]) -> Graph:
        """The graph that gives these results, for the examples' shapes."""
        outputs = {name: self._output(name, result) for name, result in results.items()}
        taken = {*self.inputs, *outputs}
        counts: Counter[str] = Counter()

        def fresh(stem: str) -> str:
            while (name := f"{stem}_{counts[stem]}") in taken:
                counts[stem] += 1
            taken.add(name)
            return name

        graph = Graph()
        values = [*self.inputs.values()]
        for constant in self._constants:
            constant.name = constant.name or fresh("constant")
            graph.constants[constant.name] = constant.example
        for op, inputs, attributes, written in self._calls:
            node = fresh(op.rpartition(".")[2])
            for param, made in written.items():
                for value in made if isinstance(made, list) else [made]:
                    value.name = value.name or fresh(f"{node}.{param}")
                    values.append(value)
            graph.nodes.append(Node(op, _names(inputs), attributes, _names(written), node))
        graph.inputs = [_spec(value) for value in self.inputs.values()]
        graph.outputs = [_spec(value) for value in outputs.values()]
        self.read_axes = {x.name: x.read_axes for x in values if x.read_axes}
        return graph

    def _output(self, name: str, result: Any) -> Traced:
        if not isinstance(result, Traced) and not _is_tensor(result):
            raise TypeError(f"trace: the function's {name} is {result!r:.60}, expected an array")
        value = self._value(result, None)
        if name in self.inputs and value is not self.inputs[name]:
            raise ValueError(f"trace: the output {name} has the name of an input")
        if value.name and value.name != name:
            value = registry["oarlock.expand_dims"](value, ())  # A view, to bear the second name.
        value.name = name
        return value

    def _example(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._example(item) for item in argument]
        if not isinstance(argument, Traced):
            return _to_array(argument, "an argument") if _is_foreign(argument) else argument
        return self._value(argument, None).example

    def _value(self, argument: Any, param: Param | None) -> Traced:
        if isinstance(argument, Traced):
            if argument.recording is not self:
                raise TypeError("trace: a traced value comes from another trace")
            return argument
        if param and not _is_tensor(argument):
            array = _host_array(argument, param)
        else:
            array = _to_array(argument, "a constant")
        # The function may change an array between two calls.
        _, constant = self._latest.get(id(argument), (None, None))
        if constant is None or not same_bits(constant.example, array):
            self._constants.append(constant := Traced(self, np.array(array, order="C")))
            self._latest[id(argument)] = argument, constant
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


def _names(values: dict[str, Any]) -> dict[str, Any]:
    return {
        param: [x.name for x in value] if isinstance(value, list) else value.name
        for param, value in values.items()
    }


def _spec(value: Traced) -> Spec:
    return Spec(value.name, value.dtype, value.example.shape)
