"""Immutable copies of a graph's constants, which the owner of the original cannot change."""

from __future__ import annotations

import mmap
from typing import Any

import numpy as np

from oarlock.runtime.ir.graph import Array


class _Sealed(np.ndarray[Any, Any]):
    """The owner of data that only read-only views lead to."""


def sealed(array: Array) -> Array:
    """A read-only array of these contents that nobody can change. It is a copy if it must be."""
    if is_sealed(array):
        return array
    owner = _Sealed(array.shape, array.dtype)
    owner[...] = array
    owner.flags.writeable = False
    return owner.view(np.ndarray)


def is_sealed(array: Array) -> bool:
    """Whether it is from `sealed`, is of bytes, or lies in a model that was mapped on request."""
    return isinstance(_memory_of(array), (_Sealed, bytes)) or is_mapped(array)


def is_mapped(array: Array) -> bool:
    """Whether it lies in a read-only mapping of a file."""
    memory = _memory_of(array)
    return isinstance(memory, mmap.mmap) and memoryview(memory).readonly


def _memory_of(array: Any) -> Any:
    while type(array) is np.ndarray:
        array = array.base
    return array.obj if isinstance(array, memoryview) else array


def read_only(array: Array) -> Array:
    """For an array that has no other holder."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


class ArrayCopy:
    """An array, and a copy of what it held."""

    __slots__ = ("_data", "_form", "array")

    def __init__(self, array: Array) -> None:
        self.array, self._data, self._form = array, array.tobytes(), (array.dtype, array.shape)

    def holds(self) -> bool:
        """Whether it has the same bits. `startswith` compares a buffer without copying it."""
        array: Any = self.array
        return (array.dtype, array.shape) == self._form and self._data.startswith(
            array if array.flags.c_contiguous else array.tobytes()
        )


def same_bits(a: Array, b: Array) -> bool:
    """NaN equals itself, and 0.0 differs from -0.0."""
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    bits = f"u{min(a.itemsize, 8)}"  # With a last dim of 1, any array splits into smaller items.
    return bool((a[..., None].view(bits) == b[..., None].view(bits)).all())
