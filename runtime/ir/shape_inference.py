"""What is known of an operation's outputs without running it.

Dtypes and sizes come from the schema, or for `[?]` from the op's own shape rule. Items follow the
arithmetic that exporters do on shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from oarlock import shape_rules
from oarlock.builtin_ops import catalog
from oarlock.op_registry import dtypes, expressions
from oarlock.op_registry.expressions import UNDEFINED, Algebra, Bindings
from oarlock.op_registry.registry import registry
from oarlock.op_registry.schema import Param, Schema
from oarlock.runtime.ir.graph import mapped
from oarlock.runtime.ir.values import MAX_RANK, Operation, Value
from oarlock.sizes import UNKNOWN, Size, Sizes, Undecided, broadcast, is_known, minimum

Arguments = dict[str, Any]

# The rule has given up, or the node is wrong, which the executor reports.
_NO_ANSWER = (Undecided, *UNDEFINED)
_SYMBOLS = Algebra(
    minimum, lambda a, b: max(a, b) if is_known((a, b)) else UNKNOWN, broadcast, is_known
)
_MOST_ITEMS = 2 * MAX_RANK
_MOST_HOST_VALUES = 1 << 16


def infer(call: Operation) -> None:
    """Fills in the dtype, the sizes and the items of each output."""
    schema, given = call.schema, call.attributes | call.inputs
    for param in schema.outputs:
        if (written := call.outputs.get(param.name)) is not None:
            dtype = param_dtype(schema, param, given)
            sizes = None if param.dims is None else _by_schema(call, param)
            for y in written if isinstance(written, list) else (written,):
                y.dtype, y.sizes, y.items = dtype, sizes, None
    try:
        if schema.open_outputs:
            _by_rule(call, given)
        if call.builtin in _ITEMS and call.writes and call.writes[0].ndim in (0, 1):
            items = _ITEMS[call.builtin](call)
            call.writes[0].items = items if len(items) <= _MOST_ITEMS else None
    except _NO_ANSWER:
        return


def param_dtype(schema: Schema, param: Param, given: Arguments) -> np.dtype[Any] | None:
    """The dtype that the arguments give a tensor parameter."""
    if param.dtype:
        return dtypes.to_numpy(param.dtype)
    bound = variable_dtype(schema, param.variable, given)
    if bound is None or not param.wide:
        return bound
    return dtypes.to_numpy(param.dtype_given(dtypes.from_numpy(bound)))


def variable_dtype(schema: Schema, variable: str | None, given: Arguments) -> np.dtype[Any] | None:
    """The dtype to which the arguments bind a variable such as `T`."""
    for param in schema.inputs:
        if param.variable != variable:
            continue
        argument = given.get(param.name, param.default)
        if param.kind == "dtype" and (name := dtypes.parse(argument)):
            return dtypes.to_numpy(name)
        for value in argument if isinstance(argument, list | tuple) else [argument]:
            if isinstance(value, Value | np.ndarray) and value.dtype is not None:
                return value.dtype
    return None


def bindings_of(call: Operation) -> Bindings:
    """What the schema's expressions read."""
    return expressions.bind_call(call.schema, call.attributes | mapped(call.inputs, _shape))


def _shape(x: Value) -> Any:
    return UNKNOWN if x.sizes is None else x.sizes


def _by_schema(call: Operation, output: Param) -> Sizes | None:
    schema = call.schema
    if schema.traits and schema.traits[0].name == "elementwise" and output.dims:
        # A shortcut, for the most common nodes.
        shapes = [x.sizes for x in call.reads if x.sizes is not None]
        if len(shapes) == len(call.reads) and (len(shapes) == 1 or output.dims[0].args):
            return broadcast(*shapes)
    try:
        shape = expressions.shape_of(output, bindings_of(call), schema.params, _SYMBOLS, None)
        return shape_rules.as_sizes((None, *shape[1:]) if output.bounded else shape)
    except (KeyError, *_NO_ANSWER):  # KeyError: a group of a tensor whose rank is unknown
        return None


def _by_rule(call: Operation, arguments: Arguments) -> None:
    rule = catalog.shape_rule(call.builtin) if call.builtin else _users_rule(call.op)
    if rule is None:
        return
    for name, x in call.inputs.items():
        param = call.schema.params[name]
        if isinstance(x, list):
            arguments[name] = [_host_values(param, y) if param.host else _shape(y) for y in x]
        else:
            arguments[name] = _host_values(param, x) if param.host else _shape(x)
    for name, returned in shape_rules.apply(rule, call.schema, arguments).items():
        if isinstance(ys := call.outputs.get(name), list):
            for y, shape in zip(ys, returned, strict=False):
                y.sizes = shape_rules.as_sizes(shape)
        elif ys is not None:
            ys.sizes = shape_rules.as_sizes(returned)


def _users_rule(op: str) -> shape_rules.ShapeRule | None:
    return None if op.startswith(f"{catalog.LIBRARY}.") else shape_rules.find(registry[op])


def _host_values(param: Param, x: Value) -> Any:
    """A number for a scalar, and a tuple for a vector."""
    rank = x.ndim
    is_mistyped = param.dtype == "i64" and x.dtype is not None and x.dtype.kind != "i"
    if is_mistyped or rank not in (0, 1) or (param.dims is not None and len(param.dims) != rank):
        return UNKNOWN
    if x.items is not None:
        return x.items if rank else x.items[0]
    if x.array is not None and x.array.size <= _MOST_HOST_VALUES:
        return tuple(x.array.tolist()) if rank else x.array.item()
    return UNKNOWN if x.length is None or x.length > _MOST_ITEMS else (UNKNOWN,) * x.length


def _items(x: Value) -> Sizes:
    if x.items is None:
        raise Undecided
    return x.items


def _integers(x: Value) -> list[int]:
    if (integers := x.integers()) is None:
        raise Undecided
    return integers


def _lined_up(call: Operation) -> Iterator[Sizes]:
    """The items of a call's inputs, broadcast against each other."""
    parts = [_items(call[param.name]) for param in call.schema.inputs]
    count = max(map(len, parts))
    return zip(*(items * count if len(items) == 1 else items for items in parts), strict=True)


def _unwrapped(call: Operation, items: Iterable[Any]) -> Sizes:
    """The items, if the output's dtype holds them. A size is taken to fit in 32 bits."""
    items, dtype = tuple(items), call.writes[0].dtype
    if dtype is None or dtype.kind != "i" or dtype.itemsize < 4:
        raise Undecided
    if any(n is UNKNOWN or (is_known(n) and abs(n) >= 2**31) for n in items):
        raise Undecided
    return items


def _is_equal(a: Size, b: Size) -> int:
    """Exporters ask whether a size is -1, which none is."""
    known = [n for n in (a, b) if isinstance(n, int)]
    if a is not b and len(known) < 2 and min(known, default=0) >= 0:
        raise Undecided
    return int(a == b)


def _sliced(call: Operation) -> Sizes:
    [start], [end] = _integers(call["starts"]), _integers(call["ends"])
    [step] = _integers(call["steps"]) if call["steps"] else [1]
    if step < 1:
        raise Undecided
    return _items(call["x"])[start:end:step]


_ITEMS: dict[str | None, Callable[[Operation], Sizes]] = {
    **dict.fromkeys(("expand_dims", "reshape", "squeeze"), lambda call: _items(call["x"])),
    "cast": lambda call: _unwrapped(call, _items(call["x"])),
    "concat": lambda call: tuple(item for x in call["xs"] for item in _items(x)),
    "equal": lambda call: tuple(_is_equal(*pair) for pair in _lined_up(call)),
    "gather": lambda call: tuple(_items(call["x"])[i] for i in _integers(call["indices"])),
    "multiply": lambda call: _unwrapped(call, (a * b for a, b in _lined_up(call))),
    "shape": lambda call: tuple(_shape(call["x"])[call["start"] : call["stop"]]),
    "slice": _sliced,
    "where": lambda call: tuple(a if int(test) else b for test, a, b in _lined_up(call)),
}
