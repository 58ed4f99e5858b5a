"""`nn.Module`, and the walk that finds what one holds."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any, Self

import numpy as np

from oarlock.runtime.ir.graph import Array
from oarlock.runtime.tracing.guards import Place
from oarlock.runtime.tracing.traced import Traced
from oarlock.runtime.tracing.trees import MOST_DEPTH, key_of

_ARRAYS = (np.ndarray, Traced)  # While a step is traced, traced values stand in the arrays' places.


class Module:
    """A layer or a network: a class with a `__call__` that calls ops.

    Its floating-point arrays are its parameters, unless `buffers` names them, as `mean` or
    `tables.sine`. Arrays and other modules are found among its attributes, also in dicts and lists.
    To change a buffer, as a batch norm does, `__call__` assigns a new value to the attribute.
    """

    buffers: Container[str] = ()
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

    def _oarlock_trainable(self) -> list[tuple[Array, bool]]:
        """For `rt.trace`: each array, and False if it is a buffer."""
        contents = Contents(self)
        return [(x, name not in contents.buffers) for name, x in contents.arrays.items()]


_Scope = tuple[Module, str, bool]
"""The nearest module, the path from it, and whether that leads through one of its buffers."""


class Contents:
    """What a module holds now. What stands twice has the first of its names."""

    def __init__(self, root: Module) -> None:
        if not isinstance(root, Module):
            raise TypeError(f"expected an nn.Module, got {type(root).__name__}")
        self.modules: list[Module] = []
        self.arrays: dict[str, Array] = {}
        self.parameters: dict[str, Array] = {}
        self.buffers: set[str] = set()
        self.settings: list[object] = []
        """The other values, and what stands where."""
        self._places: list[tuple[str, Any, Any]] = []
        self._names: dict[int, str] = {}
        self._visit(root, "", (root, "", False), 0)

    def assign(self, values: Mapping[str, Any]) -> None:
        """Puts these values wherever the arrays of their names stood."""
        for name, holder, key in self._places:
            if name in values:
                holder[key] = values[name]

    def reassigned(self, since: Mapping[str, Any]) -> dict[str, Any]:
        """What now stands in the place of one of these values."""
        return {x: holder[key] for x, holder, key in self._places if holder[key] is not since[x]}

    def prefix_of(self, module: Module) -> str:
        """What the names of its arrays start with."""
        return self._names[id(module)]

    def places(self) -> set[Place]:
        """Where the arrays stand."""
        return {(id(holder), key) for _, holder, key in self._places}

    def _visit(self, holder: Any, prefix: str, scope: _Scope, depth: int) -> None:
        if depth > MOST_DEPTH:
            raise ValueError(f"{prefix[:60]}... is nested more than {MOST_DEPTH} deep")
        if isinstance(holder, Module):
            if id(holder) in self._names:
                self.settings.append(self._names[id(holder)])
                return
            self.settings.append(type(holder))
            self._names[id(holder)] = prefix
            self.modules.append(holder)
            scope, holder = (holder, "", False), vars(holder)
        module, path, in_buffer = scope
        buffers = module.buffers
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            self.settings.append(key)
            is_buffer = in_buffer or (f"{path}{key}" in buffers if buffers else False)
            if isinstance(value, _ARRAYS) or (is_buffer and isinstance(value, np.generic)):
                self._note(f"{prefix}{key}", holder, key, is_buffer, module.frozen)
            elif isinstance(value, (Module, dict, list, tuple)):
                within = module, f"{path}{key}.", is_buffer
                self._visit(value, f"{prefix}{key}.", within, depth + 1)
            else:
                self.settings.append(key_of(value))

    def _note(self, name: str, holder: Any, key: Any, is_buffer: bool, is_frozen: bool) -> None:
        if isinstance(holder, tuple):
            raise TypeError(f"{name} is an array in a tuple, which cannot change: use a list")
        array = holder[key]
        name = self._names.setdefault(id(array), name)
        if self.arrays.setdefault(name, array) is not array:
            raise ValueError(f"two of the module's arrays would both be named {name}")
        self._places.append((name, holder, key))
        self.settings.append(name)
        if is_buffer:
            self.buffers.add(name)
        elif not is_frozen and array.dtype.kind not in "iub":
            self.parameters[name] = array
