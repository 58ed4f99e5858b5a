"""`nn.Module`, and the walk that finds what one holds."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, ClassVar, Self

import numpy as np

from oarlock.runtime.graph import Array
from oarlock.runtime.traced import Traced
from oarlock.runtime.trees import MOST_DEPTH

_ARRAYS = (np.ndarray, Traced)  # While a step is traced, traced values stand in the arrays' places.


class Module:
    """A layer or a network: a class with a `__call__` that calls ops.

    Its floating-point arrays are its parameters, unless `buffers` names them. Arrays and other
    modules are found among its attributes, also in dicts and lists. To change a buffer, as a batch
    norm does, `__call__` assigns a new value to the attribute.
    """

    buffers: ClassVar[tuple[str, ...]] = ()
    training = True
    frozen = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{type(self).__name__} has no __call__, which is a module's forward pass")

    def parameters(self) -> dict[str, Array]:
        """The arrays that learn, themselves and not copies, by names such as `layers.0.weight`."""
        return Contents(self).parameters

    def state(self) -> dict[str, Array]:
        """All its arrays: the parameters, the frozen ones, and the buffers."""
        return Contents(self).arrays

    def train(self, mode: bool = True) -> Self:
        """Sets `training` here and in every module within."""
        for module in Contents(self).modules:
            module.training = mode
        return self

    def eval(self) -> Self:
        """`train(False)`: dropout stops, and batch norms use their running statistics."""
        return self.train(False)

    def freeze(self, frozen: bool = True) -> Self:
        """Stops the parameters here and in every module within from learning, or lets them."""
        for module in Contents(self).modules:
            module.frozen = frozen
        return self


class Contents:
    """What a module holds now. What stands twice has the first of its names."""

    def __init__(self, root: Module) -> None:
        if not isinstance(root, Module):
            raise TypeError(f"expected an nn.Module, got {type(root).__name__}")
        self.modules: list[Module] = []
        self.arrays: dict[str, Array] = {}
        self.parameters: dict[str, Array] = {}
        self.settings: list[Any] = []
        """All else that a trace could depend on: the other values, and what stands where."""
        self._places: list[tuple[str, Any, Any]] = []
        self._names: dict[int, str] = {}
        self._visit(root, "", False, 0)

    def assign(self, values: Mapping[str, Any]) -> None:
        """Puts these values wherever the arrays of their names stood."""
        for name, holder, key in self._places:
            if name in values:
                holder[key] = values[name]

    def reassigned(self, since: Mapping[str, Any]) -> dict[str, Any]:
        """What now stands in the place of one of these values."""
        return {x: holder[key] for x, holder, key in self._places if holder[key] is not since[x]}

    def _visit(self, holder: Any, prefix: str, learns: bool, depth: int) -> None:
        if depth > MOST_DEPTH:
            raise ValueError(f"{prefix[:60]}... is nested more than {MOST_DEPTH} deep")
        buffers: tuple[str, ...] = ()
        if isinstance(holder, Module):
            if id(holder) in self._names:
                self.settings.append(self._names[id(holder)])
                return
            self.settings.append(type(holder))
            self._names[id(holder)] = prefix
            self.modules.append(holder)
            learns, buffers, holder = not holder.frozen, holder.buffers, vars(holder)
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            self.settings.append(key)
            if isinstance(value, _ARRAYS) or (key in buffers and isinstance(value, np.generic)):
                self._note(f"{prefix}{key}", holder, key, learns and key not in buffers)
            elif isinstance(value, (Module, dict, list, tuple)):
                self._visit(value, f"{prefix}{key}.", learns and key not in buffers, depth + 1)
            else:
                self.settings.append(value if isinstance(value, Hashable) else id(value))

    def _note(self, name: str, holder: Any, key: Any, learns: bool) -> None:
        if isinstance(holder, tuple):
            raise TypeError(f"{name} is an array in a tuple, which cannot change: use a list")
        array = holder[key]
        name = self._names.setdefault(id(array), name)
        if self.arrays.setdefault(name, array) is not array:
            raise ValueError(f"two of the module's arrays would both be named {name}")
        self._places.append((name, holder, key))
        self.settings.append(name)
        if learns and array.dtype.kind not in "iub":
            self.parameters[name] = array
