"""The types that a call's arrays have on a JAX mesh.

A kernel sees whole arrays, or inside `shard_map` one device's. JAX takes the types of a custom
call on trust, and works out from them where a gradient must be summed over devices.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec

from oarlock.op_registry.schema import Param

Named = tuple[Param, Any]
"""An array, with the parameter or output that it is."""


class ManualAxes(NamedTuple):
    """How an array differs between the devices of a `shard_map`."""

    varying: frozenset[Hashable]
    reduced: frozenset[Hashable]
    unreduced: frozenset[Hashable]


# Before 0.10, a type has the varying axes as `vma`, and the others in its sharding.
_HAS_MANUAL_AXIS_TYPE = jax.__version_info__ >= (0, 10)


def manual_axes(array: Any) -> ManualAxes:
    """Those of the array's type."""
    given = jax.typeof(array)
    if _HAS_MANUAL_AXIS_TYPE:
        axes = given.manual_axis_type
        return ManualAxes(axes.varying, axes.reduced, axes.unreduced)
    spec, manual = given.sharding.spec, frozenset(given.sharding.mesh.manual_axes)
    return ManualAxes(given.vma, manual & spec.reduced, manual & spec.unreduced)


def unify(inputs: Sequence[Any]) -> list[Any]:
    """The inputs with one type: whole along explicit axes, and varying along the same manual ones.

    The transposes of these casts give each gradient its input's type.
    """
    types = [manual_axes(array) for array in inputs]
    manual = {axis for each in types for axis in each.varying | each.reduced}
    arrays = []
    for array, given in zip(inputs, types, strict=True):
        for axis in sorted(manual - given.varying, key=str):
            array = jax.lax.pcast(array, axis, to="varying")
        sharding = jax.typeof(array).sharding
        if sharding.mesh.explicit_axes:
            array = jax.sharding.reshard(array, NamedSharding(sharding.mesh, PartitionSpec()))
        arrays.append(array)
    return arrays


def result_type(shape: Sequence[int], dtype: Any, unified: Sequence[Any]) -> Any:
    """The type of what a kernel makes of inputs that `unify` gave."""
    if not unified:
        return jax.ShapeDtypeStruct(shape, dtype)
    types = [jax.typeof(array) for array in unified]
    mesh = next((x.sharding.mesh for x in types if not x.sharding.mesh.empty), None)
    sharding = mesh and NamedSharding(mesh, PartitionSpec())
    field = "manual_axis_type" if _HAS_MANUAL_AXIS_TYPE else "vma"
    return jax.ShapeDtypeStruct(
        shape, dtype, sharding=sharding, **{field: getattr(types[0], field)}
    )


def shard(param: Param, result: Any, inputs: Sequence[Named]) -> Any:
    """Splits each dim of a result along the explicit axes that split the same dim of an input."""
    mesh = jax.typeof(result).sharding.mesh
    if not mesh.explicit_axes:
        return result
    splits = [
        (names, size, (axes,) if isinstance(axes, str) else axes)
        for source, array in inputs
        for names, size, axes in zip(
            _dim_names(source, array.shape),
            array.shape,
            _partitions(jax.typeof(array).sharding.spec),
            strict=False,
        )
        if axes
    ]
    spec, free = [], set(mesh.explicit_axes)
    for names, size in zip(_dim_names(param, result.shape), result.shape, strict=True):
        fitting = (axes for of, n, axes in splits if of & names and n == size and free >= {*axes})
        spec.append(next(fitting, None))
        free -= {*(spec[-1] or ())}
    return jax.sharding.reshard(result, NamedSharding(mesh, PartitionSpec(*spec)))


def _partitions(spec: PartitionSpec) -> Sequence[Any]:
    """The axes that split each dim. Before 0.10, a spec was itself that sequence."""
    return tuple(getattr(spec, "partitions", spec))


def _dim_names(param: Param, shape: Sequence[int]) -> list[set[Hashable]]:
    """What the schema calls each dim. Those of a group count from its end, as they broadcast."""
    dims = param.dims or ()
    if param.dims is None or sum(dim.op in ("group", "broadcast") for dim in dims) > 1:
        return [{axis} for axis in range(len(shape))]  # They go by their places.
    names: list[set[Hashable]] = []
    for dim in dims:
        if dim.op in ("group", "broadcast"):
            groups = [group.value for group in dim.args or [dim]]
            names += [{(group, i) for group in groups} for i in range(len(dims) - len(shape), 1)]
        else:
            names.append({dim.value} if dim.op == "dim" else set())
    return names
