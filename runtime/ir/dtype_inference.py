"""The dtypes that a call's arguments give to the tensor parameters of its schema."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from oarlock.op_registry import dtypes
from oarlock.op_registry.schema import Param, Schema
from oarlock.runtime.ir.values import Value

Arguments: TypeAlias = Mapping[str, Any]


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
