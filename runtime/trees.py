"""Arrays in nested dicts, lists and tuples: taken out in order, and put back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

MOST_DEPTH = 64

Outline: TypeAlias = tuple[Any, ...] | None
"""A tree without its arrays, which can be hashed: None for an array, `(type, keys, outlines)` for a
container, and `(type, value)` for anything else."""


def take_apart(tree: Any, arrays: list[Any], depth: int = 0) -> Outline:
    """Appends the tree's arrays, and whatever stands for one, to the list."""
    if isinstance(tree, np.ndarray | np.generic) or hasattr(type(tree), "_oarlock_call"):
        arrays.append(tree)
        return None
    if depth > MOST_DEPTH:
        raise ValueError(f"dicts, lists and tuples are nested more than {MOST_DEPTH} deep")
    if isinstance(tree, list | tuple):
        items = [take_apart(item, arrays, depth + 1) for item in tree]
        return type(tree), range(len(tree)), tuple(items)
    if isinstance(tree, Mapping):
        items = [take_apart(item, arrays, depth + 1) for item in tree.values()]
        return dict, tuple(tree), tuple(items)
    if hasattr(tree, "__dlpack__"):
        arrays.append(np.from_dlpack(tree))
        return None
    return type(tree), tree


def put_together(outline: Outline, arrays: Iterator[Any]) -> Any:
    """The tree, with the next arrays in the places of its own."""
    if outline is None:
        return next(arrays)
    if len(outline) == 2:
        return outline[1]
    kind, keys, outlines = outline
    items = [put_together(item, arrays) for item in outlines]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def leaves(outline: Outline, name: str) -> Iterator[tuple[str, Outline]]:
    """Each leaf's outline, with a name such as `params.dense.0`."""
    if outline is None or len(outline) == 2:
        yield name, outline
        return
    for key, item in zip(outline[1], outline[2], strict=True):
        yield from leaves(item, f"{name}.{key}" if name else str(key))
