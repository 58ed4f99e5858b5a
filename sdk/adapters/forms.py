"""An op's form in a framework: a callable that reads like a function, and can be pickled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from oarlock.adapters import marshalling
from oarlock.op_registry.op import Op


class Form:
    """What `adapt(op)` returns. Its pickle is that call."""

    def __init__(self, adapt: Callable[[Op], Any], op: Op, function: Callable[..., Any]) -> None:
        self._adapt, self._op, self._function = adapt, op, function
        marshalling.named_after(op, self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._adapt, (self._op,)

    def __deepcopy__(self, memo: object) -> Form:
        return self

    def __repr__(self) -> str:
        return f"<{self._adapt.__name__} of {self._op!r}>"
