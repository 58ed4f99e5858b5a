"""What adapters share about a call: its arguments by name, and its form for the native code."""

from __future__ import annotations

import hashlib
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.adapters.shapes import Spec, Values, has_shape_function
from oarlock.op_registry import _native, dtypes
from oarlock.op_registry.introspection import library_of, schema_of
from oarlock.op_registry.op import Op
from oarlock.op_registry.schema import Param, Schema

_PROCESS = uuid.uuid4().hex
_DTYPE_NUMBERS = {name: number for number, name in enumerate(dtypes.NUMPY_NAMES)}


def require_op(adapter: str, op: object) -> None:
    """Refuses anything else, such as a whole library."""
    if not isinstance(op, Op):
        raise TypeError(f"{adapter} takes one op, such as lib.rms_norm, not {op!r}")


def identify(op: Op) -> str:
    """A name for the op's code, which the native side knows from now on.

    It is the same in every process for one source, and another after any edit. Frameworks write it
    into graphs, so their caches can't mix two builds up.
    """
    # A Python op has no fingerprint, and a cached graph holds what its shape function once said.
    opaque = _PROCESS if has_shape_function(schema_of(op)) else ""
    library = library_of(op)._handle
    parts = [op.name, op._handle.pinned, library.fingerprint or opaque, library.device_fingerprint]
    link: Op | None = op
    while link is not None:
        parts.append(link.schema)
        link = link.grad
    digest = hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
    return _native.lend_op(op._handle, f"{op.name}_{digest}")


def pinned_variant(op: Op) -> tuple[str, str]:
    """The variant and the target that `using` has fixed. Either may be empty."""
    name, _, target = op._handle.pinned.partition(" ")[0].partition("@")
    return name, target


def bind(op: Op, schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Values:
    """Every input by name, defaults included. A list of tensors becomes a list."""
    names = [param.name for param in schema.inputs]
    given = dict(zip(names, args, strict=False))
    if len(args) > len(names):
        raise TypeError(f"{op.__name__}: got {len(args)} arguments, expected at most {len(names)}")
    for name in kwargs:
        if name in given or name not in names:
            problem = f"{name} is given twice" if name in given else f"there is no parameter {name}"
            raise TypeError(f"{op.__name__}: {problem}: {schema}")
    given.update(kwargs)
    arguments = {}
    for param in schema.inputs:
        if param.name not in given and not param.has_default:
            raise TypeError(f"{op.__name__}: {param.name} is missing, expected {param.text}")
        value = given.get(param.name, param.default)
        arguments[param.name] = (
            list(value) if param.is_list and isinstance(value, list | tuple) else value
        )
    return arguments


def as_returned(results: Sequence[Any]) -> Any:
    """None, the one result or a tuple, as a direct call gives them."""
    return tuple(results) if len(results) > 1 else results[0] if results else None


def host_array(param: Param, value: Any) -> NDArray[Any]:
    """A `host` input as an array. Python's numbers take its dtype, as they do in a direct call."""
    array = np.asarray(value)
    if param.dtype and not hasattr(value, "dtype"):
        dtype = dtypes.to_numpy(param.dtype)
        if not array.size or np.can_cast(array.dtype, dtype, "same_kind"):
            array = array.astype(dtype)
            if param.dtype not in dtypes.DIFFERENTIABLE and not np.array_equal(array, value):
                raise ValueError(f"{param.name} is {value!r}, which {dtype} cannot hold")
        if param.dims:
            array = np.atleast_1d(array)
    return array


def encode(schema: Schema, arguments: Mapping[str, Any], wanted: Sequence[bool]) -> bytes:
    """A checked call as the 64-bit words that op_registry/binding/buffers.h describes.

    A Spec stands for a buffer that comes apart from them; a numpy array goes in whole.
    """
    words = [word for param in schema.inputs for word in _words(param, arguments[param.name])]
    return np.array([*words, *wanted], np.int64).tobytes()


def _words(param: Param, value: Any) -> Iterator[int]:
    if value is None:
        yield -1
        return
    if param.kind == "str":
        items = list(value.encode())
    elif param.kind == "float":
        items = np.array(value, np.float64).ravel().view(np.int64).tolist()
    elif param.kind == "dtype":
        items = [_DTYPE_NUMBERS[dtypes.parse(value) or ""]]
    elif param.kind in ("int", "bool"):
        items = np.ravel(value).tolist()
    else:
        items = value if param.is_list else [value]
    yield len(items)
    for item in items:
        if isinstance(item, Spec):
            yield from (len(item.shape), -1)
        elif param.kind == "shape":
            yield from (np.size(item), *np.ravel(item))
        elif param.kind == "tensor":
            yield from (item.ndim, _DTYPE_NUMBERS[dtypes.from_numpy(item.dtype)], *item.shape)
            yield from np.frombuffer(item.tobytes() + bytes(-item.nbytes % 8), np.int64)
        else:
            yield item
