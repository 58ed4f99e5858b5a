"""Pytrees: arrays in nested mappings, sequences and records, flattened to a list and back."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import inspect
import itertools
import types
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

MOST_DEPTH = 64

_EXACT = frozenset({type(None), bool, int, str, bytes, range, frozenset, types.MethodType})


class Leaf:
    """Neither an array nor a container. Two are equal if no function can tell them apart."""

    __slots__ = ("_key", "value")

    def __init__(self, value: Any) -> None:
        self.value, self._key = value, key_of(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Leaf) and self._key == other._key


TreeDef: TypeAlias = tuple[Any, ...] | Leaf | None
"""A tree without its arrays, which can be hashed: None for an array, `(type, keys, treedefs)` for a
container, and a leaf for anything else."""


def key_of(value: Any) -> object:
    """Tells 1 from 1.0 and 0.0 from -0.0. An object counts by its identity, so keep it alive."""
    kind = type(value)
    if kind in _EXACT:
        return kind, value
    return (kind, repr(value)) if isinstance(value, (float, complex, np.generic)) else id(value)


def flatten(tree: Any, arrays: list[Any], depth: int = 0) -> TreeDef:
    """Appends the tree's arrays, and whatever stands for one, to the list."""
    if isinstance(tree, (np.ndarray, np.generic)) or hasattr(type(tree), "_oarlock_call"):
        arrays.append(tree)
        return None
    _require_shallow(depth)
    if isinstance(tree, (list, tuple)):
        items = [flatten(item, arrays, depth + 1) for item in tree]
        return type(tree), range(len(tree)), tuple(items)
    if isinstance(tree, Mapping):
        items = [flatten(item, arrays, depth + 1) for item in tree.values()]
        return dict, tuple(tree), tuple(items)
    if hasattr(type(tree), "__dlpack__"):
        arrays.append(np.from_dlpack(tree))
        return None
    if _is_record(tree):
        fields = attributes(tree)
        items = [flatten(item, arrays, depth + 1) for item in fields.values()]
        return type(tree), tuple(fields), tuple(items)
    return Leaf(tree)


def unflatten(treedef: TreeDef, arrays: Iterator[Any]) -> Any:
    """The tree, with the next arrays in the places of its own."""
    if treedef is None:
        return next(arrays)
    if isinstance(treedef, Leaf):
        return treedef.value
    kind, keys, treedefs = treedef
    items = [unflatten(item, arrays) for item in treedefs]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    if issubclass(kind, (list, tuple)):
        return _sequence(kind, items)
    return _record(kind, dict(zip(keys, items, strict=True)))


def leaves(treedef: TreeDef, name: str) -> Iterator[tuple[str, Leaf | None]]:
    """Each leaf, or None for an array, with a name such as `params.dense.0`."""
    if not isinstance(treedef, tuple):
        yield name, treedef
        return
    for key, item in zip(treedef[1], treedef[2], strict=True):
        yield from leaves(item, f"{name}.{key}" if name else str(key))


def objects(treedef: TreeDef) -> Iterator[Any]:
    """The leaves' values, and the containers' types and keys."""
    if isinstance(treedef, Leaf):
        yield treedef.value
    elif treedef:
        yield from treedef[:2]
        for item in treedef[2]:
            yield from objects(item)


def substituted(
    tree: Any, name: str, substitute: Callable[[str, Any], Any], within: tuple[int, ...] = ()
) -> Any:
    """The tree with `substitute(name, leaf)` for each leaf. Only what changes is copied.

    An object counts as a record here unless it may be a model, which has a way to take its input.
    """
    _require_shallow(len(within))
    if id(tree) in within:
        return tree
    is_sequence = isinstance(tree, (list, tuple, deque, UserList))
    old: dict[Any, Any]
    if is_sequence:
        old = dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    elif isinstance(tree, Mapping):
        old = dict(tree.items())
    elif _is_record(tree) or _only_holds_data(tree):
        old = attributes(tree)
    else:
        return substitute(name, tree)
    within += (id(tree),)
    new = {key: substituted(x, f"{name}.{key}", substitute, within) for key, x in old.items()}
    if all(new[key] is x for key, x in old.items()):
        return tree
    if is_sequence:
        return _sequence(type(tree), [*new.values()])
    return _mapping(tree, new) if isinstance(tree, Mapping) else _record(type(tree), new)


def attributes(instance: Any) -> dict[str, Any]:
    """What an object holds in its `__dict__` and its slots."""
    found = dict(getattr(instance, "__dict__", ()))
    for name in slots(type(instance)):
        with contextlib.suppress(AttributeError):
            found[name] = getattr(instance, name)
    return found


def slots(kind: type) -> list[str]:
    """The names of the slots that the class and its bases declare."""
    members = (x for base in kind.__mro__ if "__slots__" in vars(base) for x in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _require_shallow(depth: int) -> None:
    if depth > MOST_DEPTH:
        raise ValueError(f"dicts, lists, tuples or records are nested more than {MOST_DEPTH} deep")


def _is_record(value: Any) -> bool:
    """What can be called is a model, and its arrays are its weights."""
    is_dataclass = dataclasses.is_dataclass(type(value))
    return (is_dataclass or isinstance(value, types.SimpleNamespace)) and not callable(value)


def _only_holds_data(value: Any) -> bool:
    """Whether it cannot be called, and none of its methods takes an argument but Python's own."""
    members = (x for base in type(value).__mro__[:-1] for x in vars(base).items())
    return not callable(value) and not any(itertools.starmap(_may_take_input, members))


def _may_take_input(name: str, member: Any) -> bool:
    if not isinstance(member, types.FunctionType):
        return callable(member) and not isinstance(member, (type, staticmethod))
    return not name.startswith("__") and len(inspect.signature(member).parameters) > 1


def _sequence(kind: Any, items: list[Any]) -> Any:
    return kind._make(items) if hasattr(kind, "_fields") else kind(items)


def _record(kind: Any, fields: dict[str, Any]) -> Any:
    """Made without `__init__`, which may check the arrays or derive from them."""
    record = kind.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def _mapping(old: Mapping[Any, Any], items: dict[Any, Any]) -> Mapping[Any, Any]:
    """Of the old one's type, if a copy of that is known to have items of its own."""
    if not isinstance(old, (dict, UserDict)):
        return items
    new = copy.copy(old)
    for key, item in items.items():
        new[key] = item
    # Some offer each item as an attribute too.
    mirrored = getattr(new, "__dict__", {})
    mirrored.update({x: items[x] for x in items.keys() & mirrored if mirrored[x] is old[x]})
    return new
