"""The operator that users hold: PyTorch's own, with what the dispatcher has no rule for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from oarlock.adapters.pytorch import tracer
from oarlock.adapters.pytorch.overloads import Overloads
from oarlock.op_registry.op import Op

_OpOverload: Any = type(torch.ops.aten.clone.default)


class Operator(_OpOverload):  # type: ignore[misc]
    """An entry of `torch.ops` that follows autocast and TorchScript's tracer, and can be pickled.

    A wrapper won't do, since `torch.library.opcheck` and the like take only PyTorch's own class.
    Casting here leaves the dispatcher's autocast keys free: in PyTorch 2.9,
    `torch.library.register_autocast` fails on an operator that has a kernel for them.
    """

    @classmethod
    def adopt(cls, overloads: Overloads, to_torch: Callable[[Op], Any]) -> None:
        """Changes the class of the very object in `torch.ops`, which is what graphs call."""
        self = overloads.default
        self._oarlock_schema, self._oarlock_autocast = overloads.schema, overloads.autocast
        self._oarlock_recipe = to_torch, (overloads.op,)
        self.__class__ = cls

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            _hide_from_dynamo()
            return self(*args, **kwargs)
        dispatch = self.op
        if torch.jit.is_tracing():
            dispatch = tracer.following_sizes(dispatch, self.name(), self._oarlock_schema)
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled():  # The second is CUDA's.
            return self._oarlock_autocast.call(dispatch, *args, **kwargs)
        return dispatch(*args, **kwargs)

    def __reduce__(self) -> Any:
        return self._oarlock_recipe


def _hide_from_dynamo() -> None:
    """At a graph break the operator runs eagerly, and Dynamo would compile its kernels' Python.

    This waits until that first happens, since it imports Dynamo and slows every call.
    """
    Operator.__call__ = torch.compiler.disable(Operator.__call__)  # type: ignore[method-assign]
