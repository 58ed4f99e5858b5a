"""From a plan to the arguments of a call."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from hypothesis.strategies import SearchStrategy

from oarlock.checker.arrays import Arguments, Array, flatten, is_float
from oarlock.checker.inputs import indexing, strategies, values, views
from oarlock.checker.inputs.indexing import Indexing
from oarlock.checker.inputs.space import Plan, Space
from oarlock.checker.inputs.values import Unfit as Unfit
from oarlock.checker.references import Indices, Offsets
from oarlock.op_registry import dtypes
from oarlock.op_registry.expressions import Bindings, bind, is_absent
from oarlock.op_registry.schema import Param

MOST_ELEMENTS = 1 << 21


def make_arguments(space: Space, plan: Plan, most_elements: int = MOST_ELEMENTS) -> Arguments:
    """The same arguments for the same plan. Raises Unfit."""
    given = {k: _drawn(space.domain.narrowed[k], x) for k, x in space.buffers(plan).items()}
    given |= _example(space, plan.drawn) if plan.drawn else {}

    choices, bound = dict(plan.choices), dict(plan.dtypes)
    for name, value in given.items():
        _learn(space.params[name], value, choices, bound)
    arguments: Arguments = {}
    # Attributes come first, since the bound of a tensor's indices may read one.
    for param in sorted(space.schema.inputs, key=lambda param: param.kind == "tensor"):
        rng = np.random.default_rng([plan.seed, zlib.crc32(param.name.encode())])
        if param.kind == "dtype":
            arguments[param.name] = dtypes.to_numpy(bound[param.variable or ""])
        elif param.kind != "tensor":
            choices[param.name] = arguments[param.name] = _attribute(space, param, choices, rng)
        else:
            if param.name in given:
                wanted = given[param.name]
            elif plan.drawn:
                wanted = _default(param)
            else:
                wanted = _shapes(space, param, choices, rng)
            dtype = dtypes.to_numpy(param.dtype or bound[param.variable or ""])
            regime = plan.regimes.get(param.name, "normal")
            if space.domain.finite:
                regime = values.FINITE_STAND_INS.get(regime, regime)
            several = param.is_list and wanted is not None
            made = []
            for item in wanted if several else [wanted]:
                if isinstance(item, tuple) and math.prod(item) > most_elements:
                    raise Unfit
                x = _tensor(space, param, choices, regime, dtype, rng, item)
                if x is not None and isinstance(item, tuple) and _may_repeat(space, param):
                    x = views.repeating(param, x, plan.views.get(param.name))
                made.append(x)
            arguments[param.name] = made if several else made[0]
    floats = (x for x in flatten(arguments).values() if is_float(x.dtype))
    if space.domain.finite and not all(np.isfinite(x).all() for x in floats):
        raise Unfit("a strategy gives NaN or infinity, which finite=True rules out")
    return {name: arguments[name] for name in space.params}


def _may_repeat(space: Space, param: Param) -> bool:
    kind = space.domain.narrowed.get(param.name)
    return not (isinstance(kind, Offsets) or (isinstance(kind, Indices) and kind.unique))


def _drawn(strategy: SearchStrategy[Any] | None, buffer: bytes) -> Any:
    if strategy is None or not (found := strategies.example(strategy, buffer)):
        raise Unfit
    return found.value


def _example(space: Space, buffer: bytes) -> Mapping[str, Any]:
    example = _drawn(space.domain.inputs, buffer)
    if not isinstance(example, Mapping) or not set(example) <= set(space.params):
        found = list(example) if isinstance(example, Mapping) else type(example).__name__
        raise ValueError(
            f"@ol.reference: inputs gives {found}, expected a dict of {', '.join(space.params)}"
        )
    return example


def _default(param: Param) -> Any:
    if not param.has_default:
        raise ValueError(f"@ol.reference: inputs gives no {param.name}, which has no default")
    return param.default


def _learn(param: Param, value: Any, choices: Bindings, bound: dict[str, str]) -> None:
    """Lets a value from a strategy decide the choices and dtypes that it shows."""
    if param.kind == "dtype" and param.variable:
        bound[param.variable] = dtypes.parse(value) or bound[param.variable]
    elif param.kind != "tensor":
        choices[param.name] = value
    elif value is not None:
        for item in value if param.is_list else [value]:
            bind(param, item if isinstance(item, tuple) else np.shape(item), choices)
            if isinstance(item, np.ndarray | np.generic) and param.variable:
                planned = dtypes.to_numpy(bound[param.variable])
                if not _converts(item, planned):
                    bound[param.variable] = dtypes.parse(item.dtype) or bound[param.variable]


def _converts(x: Any, dtype: np.dtype[Any]) -> bool:
    """Whether a strategy's array still is what it meant in another dtype."""
    if is_float(x.dtype) != is_float(dtype) or (x.dtype.kind == "c" and dtype.kind != "c"):
        return False
    return is_float(dtype) or np.array_equal(x.astype(dtype), x)


def _attribute(space: Space, param: Param, choices: Bindings, rng: np.random.Generator) -> Any:
    value = choices[param.name] if param.name in choices else _default(param)
    narrowed = space.domain.narrowed.get(param.name)
    if isinstance(narrowed, Indexing) and value is not None:
        shape, dtype = np.shape(value), np.dtype(np.int64)
        value = indexing.draw(space.schema, narrowed, choices, "normal", shape, dtype, rng)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


def _shapes(space: Space, param: Param, choices: Bindings, rng: np.random.Generator) -> Any:
    if is_absent(param, choices):
        return None
    shape = space.shape(param, choices)
    if not param.is_list:
        return shape
    shapes = [list(shape) for _ in range(choices[f"len({param.name})"])]
    # Items that may differ do so along one axis, along all, or not at all.
    if param.dims is None and shape:
        named = choices.get("axis", choices.get("dim"))
        one = named if isinstance(named, int) else int(rng.choice([0, -1]))
        axes = [[one % len(shape)], [one % len(shape)], range(len(shape)), []][rng.integers(4)]
        for item in shapes[1:]:
            for axis in axes:
                item[axis] = int(rng.integers(6))
    return [tuple(item) for item in shapes]


def _tensor(
    space: Space,
    param: Param,
    choices: Bindings,
    regime: str,
    dtype: np.dtype[Any],
    rng: np.random.Generator,
    wanted: Any,
) -> Array | None:
    """`wanted` is None, a shape to fill, or the values themselves."""
    if wanted is None:
        return None
    with np.errstate(all="ignore"):
        if not isinstance(wanted, tuple):
            return np.asarray(wanted).astype(dtype, order="C")
        if min(wanted, default=0) < 0:
            raise Unfit
        narrowed = space.domain.narrowed.get(param.name)
        if isinstance(narrowed, Indexing):
            return indexing.draw(space.schema, narrowed, choices, regime, wanted, dtype, rng)
        if narrowed is not None:
            pool = np.array([x.value for x in space.pools[param.name] if x.value is not None])
            kind = "floats" if is_float(dtype) else "integers"
            # A plain range can take the regimes' ties and scales, which its own examples lack.
            if re.fullmatch(rf"{kind}\([^()]*\)", repr(narrowed)):
                return values.fill_between(pool, regime, wanted, dtype, rng)
            return values.fill_from(pool, regime, wanted, dtype, rng)
        return values.fill(regime, wanted, dtype, rng)
