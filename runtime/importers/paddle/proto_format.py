"""Reads `.pdmodel` programs. Field numbers are those of Paddle's framework.proto."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.runtime.importers.paddle.program import (
    Operator,
    Program,
    Slot,
    integers,
    message,
    tensor_spec,
)
from oarlock.runtime.ir.graph import ModelError

NEWEST_MAJOR_VERSION = 3
_DENSE_TENSOR = 7
# What Paddle notes on every operator for its own use.
_BOOKKEEPING = {
    *("op_callstack", "op_device", "op_namescope", "op_role", "op_role_var"),
    "with_quant_attr",
}


def parse(data: bytes) -> Program:
    """Raises ModelError, or whatever a lookup in a garbled message does."""
    description = message(memoryview(data))
    if 1 not in description or 4 not in description:
        raise ModelError("it is truncated or not a Paddle program: it lacks a block or a version")
    major = message(description[4][-1]).get(1, [0])[-1] // 1_000_000
    if major > NEWEST_MAJOR_VERSION:
        raise ModelError(f"it is from Paddle {major}; the newest known is {NEWEST_MAJOR_VERSION}")
    program, block = Program(is_legacy=True), message(description[1][0])
    for variable in map(message, block.get(3, [])):
        name, kind = _text(variable[1][-1]), message(variable[2][-1])
        if kind[1][-1] == _DENSE_TENSOR:
            program.declared[name] = tensor_spec(name, message(kind[3][-1])[1][-1])
            program.parameters += [name] * bool(variable.get(3, [0])[-1])
    ends: dict[str, list[Any]] = {"feed": [], "fetch": []}
    for index, op in enumerate(map(message, block.get(4, []))):
        kind_name, inputs, outputs = _text(op[3][-1]), _slots(op.get(1, [])), _slots(op.get(2, []))
        named = ((_text(a[1][-1]), a) for a in map(message, op.get(4, [])))
        attributes = {name: _attribute(a) for name, a in named if name not in _BOOKKEEPING}
        if kind_name in ends:
            [slot] = outputs if kind_name == "feed" else inputs
            ends[kind_name].append((attributes["col"], slot.keys[0]))
        else:
            name = f"{kind_name}_{index}"
            program.operators.append(Operator(kind_name, inputs, attributes, outputs, name, True))
    program.inputs = [name for _, name in sorted(ends["feed"])]
    program.outputs = [(name, name) for _, name in sorted(ends["fetch"])]
    return program


def _text(data: memoryview) -> str:
    return str(data, "utf-8")


def _slots(variables: list[memoryview]) -> list[Slot]:
    pairs = [(_text(v[1][-1]), list(map(_text, v.get(2, [])))) for v in map(message, variables)]
    return [
        Slot(name.partition("@")[0], [*keys], len(keys) > 1 or "@VECTOR" in name)
        for name, keys in pairs
    ]


def _floats(dtype: str) -> Callable[[list[Any]], list[float]]:
    return lambda parts: np.frombuffer(b"".join(parts), dtype).tolist()


def _flags(parts: list[Any]) -> list[bool]:
    return [bool(number) for number in integers(parts)]


def _texts(parts: list[Any]) -> list[str]:
    return [_text(part) for part in parts]


def _scalars(parts: list[Any]) -> list[Any]:
    """A `Scalar` has its type, and its value in the field whose number is one more."""
    readers: dict[int, Callable[..., list[Any]]] = {1: _flags, 2: integers, 3: _floats("<f8")}
    return [readers[x[1][-1]](x[x[1][-1] + 1])[-1] for x in map(message, parts)]


# For each AttrType: the field with its value, how to read that, and whether it is a list.
_ATTRIBUTES: dict[int, tuple[int, Callable[[list[Any]], list[Any]], bool]] = {
    0: (3, integers, False),
    1: (4, _floats("<f4"), False),
    2: (5, _texts, False),
    3: (6, integers, True),
    4: (7, _floats("<f4"), True),
    5: (8, _texts, True),
    6: (10, _flags, False),
    7: (11, _flags, True),
    8: (12, integers, False),
    9: (13, integers, False),
    10: (14, integers, True),
    11: (15, integers, True),
    12: (16, _floats("<f8"), True),
    13: (17, _texts, False),
    14: (18, _texts, True),
    15: (19, _floats("<f8"), False),
    16: (20, _scalars, False),
    17: (21, _scalars, True),
}


def _attribute(attribute: dict[int, list[Any]]) -> Any:
    number, read, is_list = _ATTRIBUTES[attribute[2][-1]]
    values = read(attribute.get(number, []))
    return values if is_list else values[-1]
