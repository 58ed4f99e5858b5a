"""Ops that are written in Python."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock import shape_rules, sizes
from oarlock.op_registry import _native, dtypes
from oarlock.op_registry.errors import KernelError, SchemaError
from oarlock.op_registry.library import Library
from oarlock.op_registry.op import Op
from oarlock.op_registry.registry import register
from oarlock.op_registry.schema import Param, Schema

Function = Callable[..., Any]


def define(
    schema: str,
    function: Function,
    *,
    grad: Function | tuple[str, Function] | None = None,
    shape: Function | None = None,
    shape_rule: Function | None = None,
    library: str = "python",
) -> Op:
    """Registers a Python function as the op `library.name`, and returns the op.

    `schema` starts with the op's name. `function` takes its parameters in order, changes the `mut`
    ones in place, and returns its outputs, `saved` ones too, in a tuple if there are several.

    `grad` names what it needs by its own parameters (any of the op's, its outputs, `grad_<output>`
    and `shape_<tensor>`), and returns the gradient of each float or complex input. A pair of
    OL_GRAD's string and a function says both outright.

    `shape` is for `T[?]` outputs. It takes the parameters, with shapes in place of all tensors but
    the `host` ones, and returns those outputs' shapes. `shape_rule` can stand in for it: that takes
    the parameters that it names, and works on a graph's symbolic sizes too.
    """
    name, parsed = _native.parse_schema(schema)
    if not name:
        raise SchemaError(f"the schema must start with the op's name, as in: scale{parsed.text}")
    if any(output.view for output in parsed.outputs):
        raise SchemaError(f"{name}: a view has no function, so ol.define cannot make one")
    if (open_outputs := parsed.open_outputs) and not (shape or shape_rule):
        raise SchemaError(f"{name}: the shape of {open_outputs[0]} is [?], so it needs shape=")
    _require_parameters(name, function, parsed)
    takes, gradient = (_grad_string(parsed, grad), grad) if callable(grad) else grad or (None, None)
    defined = make_library(library, schema, function, shape, takes, gradient, shape_rule)
    register(defined)
    return defined[name]


def make_library(
    library: str,
    schema: str,
    function: Function,
    shape: Function | None,
    takes: str | None,
    gradient: Function | None,
    shape_rule: Function | None,
) -> Library:
    """The library of a checked definition, unregistered. Its origin is this call, as a partial."""
    arguments = library, schema, function, shape, takes, gradient, shape_rule
    name, parsed = _native.parse_schema(schema)
    open_shapes = [output for output in parsed.outputs if output.dims is None]
    if shape_rule and not shape:
        shape = functools.partial(_by_rule, name, shape_rule, parsed)
    bounded = {output.name for output in parsed.outputs if output.bounded}
    handle = _native.define_library(
        library,
        schema,
        _kernel(name, function, bounded),
        _shape_function(name, shape, open_shapes) if shape else None,
        takes,
        _kernel(f"{name}_grad", gradient, set()) if gradient else None,
    )
    return Library(handle, origin=functools.partial(make_library, *arguments))


def _require_parameters(name: str, function: Function, schema: Schema) -> None:
    names = [param.name for param in schema.inputs]
    try:
        inspect.signature(function).bind(*names)
    except TypeError as error:
        message = f"{name}: the function cannot take ({', '.join(names)}): {error}"
        raise SchemaError(message) from None
    except ValueError:
        pass  # Some built-in functions don't tell their signature.


def _grad_string(schema: Schema, grad: Function) -> str:
    """OL_GRAD's string for a function that says by its parameters what it needs."""
    declared = {param.name for param in schema.inputs + schema.outputs}
    taken = [
        f"shape({name.removeprefix('shape_')})"
        if name.startswith("shape_") and name not in declared
        else name
        for name in inspect.signature(grad).parameters
    ]
    yielded = [
        f"grad_{param.name}{' | None' if param.optional else ''}"
        for param in schema.inputs
        if param.kind == "tensor" and not param.mut and _is_differentiable(param, schema)
    ]
    return f"({', '.join(taken)}) -> ({', '.join(yielded)})"


def _is_differentiable(param: Param, schema: Schema) -> bool:
    if param.variable is None:
        return param.dtype in dtypes.DIFFERENTIABLE
    if listed := schema.dtypes.get(param.variable):
        return any(dtype in dtypes.DIFFERENTIABLE for dtype in listed)
    # A dtype variable that no output has is taken to be an index's.
    return any(output.variable == param.variable for output in schema.outputs)


def _each(name: str, returned: Any, count: int) -> Sequence[Any]:
    """What a function returned for `count` outputs, as a sequence."""
    if count <= 1:
        return [returned][:count]
    if not isinstance(returned, tuple | list) or len(returned) != count:
        raise KernelError(f"{name}: the function must return a tuple of {count} outputs")
    return returned


def _kernel(name: str, function: Function, bounded: set[str]) -> Function:
    def run(arguments: dict[str, Any], outputs: dict[str, Any]) -> dict[str, int]:
        returned = function(*arguments.values())
        if len(outputs) == 1 and isinstance(returned, tuple) and len(returned) == 1:
            (returned,) = returned
        lengths = {}
        for (output, memory), value in zip(
            outputs.items(), _each(name, returned, len(outputs)), strict=True
        ):
            label = f"{name}: the function's {output}"
            if isinstance(memory, list):
                if not isinstance(value, tuple | list) or len(value) != len(memory):
                    raise KernelError(f"{label} must be a list of {len(memory)} arrays")
                for item_memory, item in zip(memory, value, strict=True):
                    _store(label, item, item_memory)
            elif memory is not None:
                if output in bounded and np.ndim(value):
                    lengths[output] = len(value)
                    memory = memory[: len(value)]
                _store(label, value, memory)
        return lengths

    return run


def _store(label: str, value: Any, memory: NDArray[Any]) -> None:
    if value is None:
        raise KernelError(f"{label} is None, expected an array of shape {memory.shape}")
    array = np.asarray(value)
    if array.shape != memory.shape:
        raise KernelError(f"{label} has shape {array.shape}, expected {memory.shape}")
    # numpy widens freely, so a result may be narrowed, but never to another kind of number.
    are_integers = array.dtype.kind in "iu" and memory.dtype.kind in "iu"
    if not are_integers and not np.can_cast(array.dtype, memory.dtype, "same_kind"):
        raise KernelError(f"{label} has dtype {array.dtype}, expected {memory.dtype}")
    if are_integers and array.size and not np.can_cast(array.dtype, memory.dtype):
        limits = np.iinfo(memory.dtype)
        for number in (int(array.min()), int(array.max())):
            if not limits.min <= number <= limits.max:
                raise KernelError(f"{label} has {number}, which {memory.dtype} cannot hold")
    if memory.dtype.name == "float8_e4m3fn" and array.dtype != memory.dtype:
        # It saturates in a kernel and in `cast`, where ml_dtypes would make NaN.
        array = np.clip(array.astype(np.float64), -448, 448)
    memory[...] = array


def _by_rule(name: str, rule: Function, schema: Schema, *arguments: Any) -> Any:
    named = shape_rules.with_numbers(dict(zip(schema.params, arguments, strict=True)))
    try:
        shapes = [*shape_rules.apply(rule, schema, named).values()]
        if not all(map(sizes.is_known, shapes)):
            raise sizes.Undecided
    except sizes.Undecided:
        raise KernelError(
            f"{name}: the shape rule leaves a size open, so it needs shape="
        ) from None
    return shapes[0] if len(shapes) == 1 else shapes


def _shape_function(name: str, shape: Function, outputs: list[Param]) -> Function:
    def run(arguments: dict[str, Any]) -> list[list[list[int]]]:
        returned = _each(name, shape(*arguments.values()), len(outputs))
        return [
            [[operator.index(dim) for dim in dims] for dims in (value if out.is_list else [value])]
            for out, value in zip(outputs, returned, strict=True)
        ]

    return run
