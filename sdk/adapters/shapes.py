"""The shapes and dtypes of a call's outputs, for a framework that asks before there is data."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from oarlock.op_registry import dtypes, expressions, introspection
from oarlock.op_registry.expressions import Algebra as Algebra
from oarlock.op_registry.op import Op
from oarlock.op_registry.schema import Param, Schema

Values = dict[str, Any]
"""Arguments or outputs by name, in the schema's order. A list of tensors is a list."""

Shape = tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class Spec:
    """A tensor without its data. The dtype is named as a schema does; a dim may be symbolic."""

    shape: Shape
    dtype: str


class Slot:
    """Where a tensor was taken out."""


def each(function: Callable[[Any], Any], values: Mapping[str, Any], kind: Any) -> Values:
    """The values, with the function applied to those of one type, in lists too."""
    mapped = {}
    for name, value in values.items():
        if isinstance(value, list):
            mapped[name] = [function(item) if isinstance(item, kind) else item for item in value]
        else:
            mapped[name] = function(value) if isinstance(value, kind) else value
    return mapped


def leaves(values: Mapping[str, Any], kind: Any) -> list[tuple[str, Any]]:
    """What `each` would visit, in its order, each with its parameter's name."""
    found = []
    for name, value in values.items():
        if isinstance(value, list):
            found += [(name, item) for item in value if isinstance(item, kind)]
        elif isinstance(value, kind):
            found.append((name, value))
    return found


def refill(values: Mapping[str, Any], kind: Any, items: Iterable[Any]) -> Values:
    """The values, with these items in place of their `leaves`."""
    return each(functools.partial(next, iter(items)), values, kind)


def split(values: Mapping[str, Any], kind: Any) -> tuple[Values, list[Any]]:
    """The values with Slots in place of their leaves, and those leaves."""
    taken: list[Any] = []

    def take(item: Any) -> Slot:
        taken.append(item)
        return Slot()

    return each(take, values, kind), taken


def has_shape_function(schema: Schema) -> bool:
    """Whether some output's shape comes from OL_SHAPE. A gradient's is that of its input."""
    return any(output.dims is None and output.source is None for output in schema.outputs)


def infer(op: Op, schema: Schema, arguments: Mapping[str, Any]) -> Values:
    """Checks a call whose tensors are Specs or numpy arrays, and gives a Spec for each output."""

    def stand_in(spec: Spec) -> Any:
        return np.broadcast_to(np.ones((), dtypes.to_numpy(spec.dtype)), spec.shape)

    def writable(spec: Spec) -> Any:
        return np.empty(spec.shape, dtypes.to_numpy(spec.dtype))  # Its pages are never touched.

    changed = {param.name: arguments[param.name] for param in schema.inputs if param.mut}
    stand_ins = each(stand_in, arguments, Spec) | each(writable, changed, Spec)
    outputs = introspection.infer(op, stand_ins)
    return each(lambda pair: Spec(pair[0], dtypes.from_numpy(pair[1])), outputs, tuple)


def model_of(schema: Schema, output: Param) -> Param | None:
    """In a gradient op: the input that has the shape of this output, if there is one."""
    sources = [(role, output.source[1]) for role in ("input", "shape") if output.source]
    return next((param for param in schema.inputs if param.source in sources), None)


def is_void(schema: Schema, output: Param, arguments: Mapping[str, Any]) -> bool:
    """Whether the output is the gradient of an absent input."""
    model = model_of(schema, output)
    return model is not None and arguments[model.name] is None


class Symbols:
    """Evaluates a schema's shapes over symbolic sizes.

    It compares no sizes, so it ties a traced graph to none. The call checks them when it runs.
    """

    def __init__(self, schema: Schema, arguments: Mapping[str, Any], algebra: Algebra) -> None:
        self._schema = schema
        self._arguments = arguments
        self._algebra = algebra
        self._dtypes: dict[str | None, str | None] = {}
        shapes = {}
        for param in schema.inputs:
            value = arguments[param.name]
            if param.kind == "dtype" and value is not None:
                self._dtypes[param.variable] = dtypes.parse(value)
            for _, spec in leaves({param.name: value}, Spec):
                self._dtypes[param.variable] = spec.dtype
            if found := self._shapes(param):
                shapes[param.name] = found if param.is_list else found[0]
        self._bindings = expressions.bind_call(schema, {**arguments, **shapes})

    def dtype(self, output: Param) -> str | None:
        """None if the call leaves its variable unbound."""
        bound = self._dtypes.get(output.variable)
        return output.dtype or (bound and output.dtype_given(bound))

    def output(self, output: Param) -> Spec | list[Spec] | None:
        """An output that doesn't need the shape function. A bounded one has its bound."""
        dtype, model = self.dtype(output), model_of(self._schema, output)
        if dtype is None or is_void(self._schema, output, self._arguments):
            return None
        if model is not None:
            specs = [Spec(shape, dtype) for shape in self._shapes(model)]
            return specs if output.is_list else specs[0]
        shape = expressions.shape_of(output, self._bindings, self._schema.params, self._algebra)
        return Spec(shape, dtype)

    def _shapes(self, param: Param) -> list[Shape]:
        value = self._arguments[param.name]
        if value is None or param.kind not in ("tensor", "shape"):
            return []
        items = value if param.is_list else [value]
        if param.kind == "shape":
            return [tuple(item) for item in items]
        # A `host` vector may be a list of ints.
        return [(len(item),) if isinstance(item, list) else item.shape for item in items]
