"""A schema in the words of PyTorch's dispatcher."""

from __future__ import annotations

import itertools
import math

from oarlock.adapters.shapes import has_shape_function
from oarlock.op_registry.schema import Param, Schema

# The type of one, and of a list. With `[1]`, one number stands for a list of one.
_TYPES = {
    "tensor": ("Tensor{alias}", "Tensor{alias}[]"),
    "shape": ("SymInt[]", "SymInt[][]"),
    "int": ("SymInt", "int[1]"),
    "float": ("float", "float[1]"),
    "bool": ("bool", ""),
    "str": ("str", ""),
    "dtype": ("ScalarType", ""),
}


def passes_as_ints(schema: Schema, param: Param) -> bool:
    """Whether a `host` input is a list of ints here, so that a tracer can see its values."""
    is_vector = param.dims is not None and [dim.op for dim in param.dims] in (["dim"], ["const"])
    is_read = param.host and not param.mut and has_shape_function(schema)
    return is_read and is_vector and param.dtype == "i64" and not param.is_list


def stand_ins(schema: Schema) -> list[Param]:
    """The inputs that take None for "not given": the dispatcher wants a default after a default."""
    tail = itertools.dropwhile(lambda param: not param.has_default, schema.inputs)
    return [p for p in tail if not (p.optional or (p.has_default and _default(p)))]


def number_type(schema: Schema, param: Param) -> tuple[str, bool] | None:
    """For a number or a flat list of them: "int", "float" or "bool", and whether it is a list."""
    if passes_as_ints(schema, param) or (param.kind == "shape" and not param.is_list):
        return "int", True
    return (param.kind, param.is_list) if param.kind in ("int", "float", "bool") else None


def plain_signature(name: str, schema: Schema, *, aliasing: bool) -> str:
    """The op as users call it. With `aliasing`, its views are declared as such."""
    aliases = {output.view: f"(v{output.view})" for output in schema.outputs if aliasing}
    arguments, defaults_began = [], False
    for param in schema.inputs:
        defaults_began |= param.has_default
        kind = _type(schema, param, aliases.get(param.name, ""))
        default = _default(param) if param.has_default else None
        if default is None and param.has_default and param.optional:
            raise TypeError(
                f"{name}: PyTorch cannot express the default of {param.name}: {param.text}. "
                "Make None its default, or leave `| None` out"
            )
        if default is None and defaults_began:  # See `stand_ins`.
            kind, default = kind.removesuffix("?") + "?", "None"
        arguments.append(f"{kind} {param.name}" + (f"={default}" if default else ""))
    returns = [
        f"Tensor{aliases.get(p.view, '')}{'[]' if p.is_list else '?' if p.optional else ''}"
        for p in schema.outputs
        if not p.saved
    ]
    return f"({', '.join(arguments)}) -> ({', '.join(returns)})"


def general_signature(schema: Schema) -> str:
    """The op for autograd and vmap: it returns every output, and takes leading batch dims."""
    arguments = [f"{_type(schema, param, '')} arg_{param.name}" for param in schema.inputs]
    returns = ["Tensor[]" if param.is_list else "Tensor" for param in schema.outputs]
    return f"({', '.join([*arguments, 'bool[] wanted', 'int levels'])}) -> ({', '.join(returns)})"


def _type(schema: Schema, param: Param, alias: str) -> str:
    kind = "SymInt[]" if passes_as_ints(schema, param) else _TYPES[param.kind][param.is_list]
    return kind.format(alias=f"(m{param.name}!)" if param.mut else alias) + "?" * param.optional


def _default(param: Param) -> str | None:
    """None if the dispatcher's grammar has no way to write it."""
    value = param.default
    if value is None:
        return "None"
    if param.kind == "str":
        plain = value.isascii() and value.isprintable() and not {'"', "\\"} & set(value)
        return f'"{value}"' if plain else None
    numbers = value if param.is_list else [value]
    if param.kind == "dtype" or (param.is_list and param.optional):
        return None
    return repr(value) if all(map(math.isfinite, numbers)) else None
