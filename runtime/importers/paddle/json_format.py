"""Reads the `.json` programs of Paddle 3, in which values are numbered and inputs positional."""

from __future__ import annotations

import json
from collections.abc import Hashable
from typing import Any

from oarlock.op_registry import dtypes
from oarlock.runtime.importers.paddle.program import Operator, Program, Slot
from oarlock.runtime.ir.graph import ModelError, Spec

NEWEST_VERSION = 4
_PADDLE_DIALECT, _CUSTOM_DIALECT = "1", "3"
_ABSENT = 0


def parse(data: bytes) -> Program:
    """Raises ModelError, or whatever a lookup in a garbled document does."""
    document = json.loads(data)
    head = document.get("base_code") if isinstance(document, dict) else None
    if not isinstance(head, dict) or head.get("magic") != "pir":
        raise ModelError("it is not a Paddle program: it has no base_code with the magic 'pir'")
    if head["version"] > NEWEST_VERSION:
        raise ModelError(f"it has version {head['version']}; the newest known is {NEWEST_VERSION}")
    program, lists, fetched = Program(is_legacy=False), dict[int, list[Hashable]](), []
    for index, op in enumerate(document["program"]["regions"][0]["blocks"][0]["ops"]):
        if op["#"] == "p":
            program.parameters.append(_declare(program, op["O"]["%"], op["A"][3], op["O"]["TT"]))
            if op.get("OA", [])[2:3] == [1]:  # persistable, stop_gradient, trainable
                program.trained.add(program.parameters[-1])
            continue
        dialect, _, kind = op["#"].partition(".")
        reads, writes = ([value["%"] for value in op[side]] for side in "IO")
        attributes = {a["N"]: _attribute(a["AT"]) for a in op["A"]}
        scope = attributes.pop("struct_name", "")
        if op["#"] == "0.combine":
            lists[writes[0]] = reads
        elif op["#"] == "1.data":
            program.inputs.append(
                _declare(program, writes[0], attributes["name"], op["O"][0]["TT"])
            )
        elif op["#"] == "1.fetch":
            fetched.append((attributes["col"], attributes["name"], reads[0]))
        else:
            name = f"{scope}{kind}_{index}"
            outputs = [_output(program, lists, f"{name}.{i}", y) for i, y in enumerate(op["O"])]
            inputs = [Slot("", lists.get(x, [x] * (x != _ABSENT)), x in lists) for x in reads]
            is_custom = dialect == _CUSTOM_DIALECT
            kind = kind if is_custom or dialect == _PADDLE_DIALECT else op["#"]
            program.operators.append(Operator(kind, inputs, attributes, outputs, name, is_custom))
    program.outputs = [(_text(name), int(key)) for _, name, key in sorted(fetched)]
    return program


def _output(program: Program, lists: dict[int, list[Hashable]], name: str, value: Any) -> Slot:
    key, kind = value["%"], value["TT"]
    if kind["#"] != "0.t_vec":
        return Slot("", [_declare(program, key, name, kind)], False)
    lists[key] = [_declare(program, (key, i), f"{name}.{i}", t) for i, t in enumerate(kind["D"])]
    return Slot("", lists[key], True)


def _declare(program: Program, key: Hashable, name: str, kind: Any) -> Hashable:
    spec = Spec(_text(name))
    if kind["#"] == "0.t_dtensor":
        element, dims, *_ = kind["D"]
        spelled = element["#"].removeprefix("0.t_")  # such as f32, ui8 or f8e4m3fn
        short = dtypes.parse(spelled.replace("ui", "u").removesuffix("fn"))
        shape = tuple(None if int(n) < 0 else int(n) for n in dims)
        spec = Spec(name, dtypes.to_numpy(short) if short else None, shape)
    program.declared[key] = spec
    return key


def _text(name: Any) -> str:
    if not isinstance(name, str) or not name.isprintable():
        raise ValueError(f"{name!r:.80} is not a name")
    return name


def _attribute(attribute: Any) -> Any:
    if "VD" in attribute:  # JSON has no infinities and no NaN.
        return float(attribute["VD"])
    data = attribute.get("D")
    if attribute["#"] == "1.a_scalar":
        return data[1]
    return [_attribute(item) for item in data] if attribute["#"] == "0.a_array" else data
