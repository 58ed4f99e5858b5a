"""Makes a call's arguments from sizes by dim name, as the command line gives them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from oarlock.checker.arrays import Arguments, Array
from oarlock.checker.inputs import cases
from oarlock.checker.inputs.space import Plan, Space, frozen
from oarlock.checker.references import find_reference
from oarlock.op_registry import dtypes, expressions, introspection
from oarlock.op_registry.op import Op
from oarlock.tuner import inputs

Sizes = Mapping[str, tuple[int, ...]]
"""For a dim or an int attribute, one number; for a group or a tensor, a shape."""

# Tuning holds about this many copies of an input at once, half of them in float64.
_COPIES = 16


def make_arguments(
    op: Op,
    sizes: Sizes,
    types: Mapping[str, str],
    values: Mapping[str, Any],
    arrays: Mapping[str, list[Array]],
) -> Arguments:
    """Seeded random tensors where `arrays` has none, in the domain that the reference declares.

    `types` binds dtype variables, and under "" all that are left; `values` sets attributes. What
    the op lacks is passed over, since it may be meant for another of the library's ops.
    """
    schema = introspection.schema_of(op)
    space = Space(schema, find_reference(op) or (lambda: None))
    params = space.params
    given = {k: v if params[k].is_list else v[-1] for k, v in arrays.items() if k in params}
    given |= {name: value for name, value in values.items() if name in params}

    choices = {name: options[0] for name, options in space.options.items()}
    choices |= {name: frozen(value) for name, value in values.items() if name in choices}
    choices |= {f"{name} is None": value is None for name, value in given.items()}
    bound: dict[str | None, Any] = {
        p.variable: given[p.name] for p in schema.inputs if p.kind == "dtype" and p.name in given
    }
    for name in arrays.keys() & params.keys():
        _bind(space, name, arrays[name][0].shape, choices)
        bound[params[name].variable] = arrays[name][0].dtype
    _apply_sizes(op, space, sizes, choices)
    wanted = {**types, **{k: v for k, v in bound.items() if k}}
    plan = Plan(_dtypes(op, wanted), choices, {}, seed=0)

    elements = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _COPIES // 4
    try:
        made = cases.make_arguments(space, plan, elements)
    except (cases.Unfit, *expressions.UNDEFINED) as error:
        if isinstance(error, cases.Unfit) and str(error):
            raise ValueError(f"{op.__name__}: these sizes make no input: {error}") from None
        raise ValueError(
            f"{op.__name__}: these sizes make no input for {schema}, "
            f"or one of more than {elements:.2g} elements, which this machine cannot hold"
        ) from None
    return inputs.copy_arguments(op, (), made | given)


def names_of(op: Op) -> set[str]:
    """What sizes can be given for; "" means any other name, as an axis of `...`."""
    space = Space(introspection.schema_of(op), lambda: None)
    return {*space.dims, *space.groups, *space.params, *[""] * ("..." in space.groups)}


def _bind(space: Space, name: str, shape: tuple[int, ...], choices: expressions.Bindings) -> None:
    expressions.bind(space.params[name], shape, choices)
    choices[f"shape({name})"] = shape


def _apply_sizes(op: Op, space: Space, sizes: Sizes, choices: expressions.Bindings) -> None:
    batch: list[int] = []
    for name, shape in sizes.items():
        param = space.params.get(name)
        if name in space.dims or (param and param.kind == "int" and not param.is_list):
            if len(shape) != 1:
                raise ValueError(f"{op.__name__}: {name} is one number, not the shape {shape}")
            choices[name] = shape[0]
        elif param and param.kind == "tensor":
            _bind(space, name, shape, choices)
        elif param or name in space.groups:
            choices[name] = shape
        else:
            batch += shape
    lacking = [f"{dim}=256" for dim in space.dims if dim not in choices]
    groups = [group for group in space.groups if not group.startswith("shape(")]
    # Else every tensor would be one number, which nobody means to time.
    if groups and not (batch or space.dims or any(group in choices for group in groups)):
        lacking.append("n=65536")
    for group in groups:
        choices.setdefault(group, tuple(batch))
    for param in space.tensors:
        if param.dims is None and f"shape({param.name})" not in choices:
            lacking += [f"{param.name}=64x256"] * (not expressions.is_absent(param, choices))
    if lacking:
        raise ValueError(
            f"{op.__name__}{space.schema} needs more sizes, as in --shape {','.join(lacking)}"
        )


def _dtypes(op: Op, wanted: Mapping[str, Any]) -> dict[str, str]:
    """Of the default variant's combinations, the first that has the most of what is wanted."""
    schema = introspection.schema_of(op)
    default = inputs.variants_for(op, every_target=False)[0]
    names = {variable: dtypes.parse(value) for variable, value in wanted.items()}
    for variable, name in names.items():
        if name is None:
            raise ValueError(f"{wanted[variable]} is not one of {', '.join(dtypes.NUMPY_NAMES)}")
    liked = names.get("") or "f32"
    usual = {p.variable: dtypes.parse(p.default) for p in schema.inputs if p.kind == "dtype"}
    options = [
        {x: each.get(x) or names.get(x) or liked for x in schema.variables}
        for each in default.dtypes or ({},)
    ]
    fitting = [x for x in options if all(names.get(k, v) == v for k, v in x.items())]
    if "" in names and schema.variables:
        fitting = [x for x in fitting if liked in x.values()]
    if not fitting:
        listed = "; ".join(", ".join(f"{k}={v}" for k, v in x.items()) for x in options)
        raise TypeError(f"{op.__name__} has no kernel for these dtypes; it takes {listed}")
    return max(fitting, key=lambda x: [v == (usual.get(k) or liked) for k, v in x.items()])
