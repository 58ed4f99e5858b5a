"""An op's form in a framework: a callable that acts like a function, and can be pickled."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from oarlock.op_registry.introspection import schema_of
from oarlock.op_registry.op import Op


class Form:
    """What `adapt(op)` returns. Its pickle is that call.

    It has the op's name, help and signature, without `out=`.
    """

    def __init__(self, adapt: Callable[[Op], Any], op: Op, function: Callable[..., Any]) -> None:
        self._adapt, self._op, self._function = adapt, op, function
        functools.update_wrapper(self, op, ("__name__", "__qualname__", "__doc__"), ())
        signature = inspect.signature(op)
        parameters = [signature.parameters[param.name] for param in schema_of(op).inputs]
        self.__signature__ = signature.replace(parameters=parameters)
        self.__code__ = function.__code__  # `paddle.jit.to_static` asks for it.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._adapt, (self._op,)

    def __deepcopy__(self, memo: object) -> Form:
        return self

    def __repr__(self) -> str:
        return f"<{self._adapt.__name__} of {self._op!r}>"
