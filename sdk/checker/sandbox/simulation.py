"""The worker's end of the simulated device in `watcher/`: what it is told of a call, and finds."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Collection
from typing import NamedTuple

from numpy.lib.array_utils import byte_bounds

from oarlock.checker.arrays import Tensors


class Sighting(NamedTuple):
    """What the device saw. Places stand in the texts as `{at OFFSET...}`."""

    kind: str
    """That of the fault, if there was one. "too-large" is no failure of the op's."""
    message: str
    suspects: str
    """A line for each use of an undefined value, which is a fault if it reaches a result."""
    survived: tuple[tuple[str, str], ...]
    """The kind and message of each fault after which the call went on."""


class Device:
    """The one that a watched build of an op library is linked with."""

    def __init__(self, path: str) -> None:
        self._library = library = ctypes.CDLL(path)
        size, address = ctypes.c_size_t, ctypes.c_void_p
        library.oarlock_sim_begin.argtypes = (
            *(address, ctypes.c_uint64, ctypes.c_double, ctypes.c_int, ctypes.c_bool),
            ctypes.c_char_p,
        )
        library.oarlock_sim_watch.argtypes = (ctypes.c_char_p, address, size, size, ctypes.c_bool)

    def begin(
        self, steps: int, seconds: float, poison: int, backwards: bool, survives: Collection[str]
    ) -> None:
        """Starts a call. The process's timers go back to `seconds` as long as blocks end."""
        entry = ctypes.cast(self._library.oarlock_library_entry, ctypes.c_void_p)
        kinds = " ".join(survives).encode()
        self._library.oarlock_sim_begin(entry, steps, seconds, poison, backwards, kinds)

    def watch(self, tensors: Tensors, writable: Collection[str]) -> None:
        """Makes these the call's device memory."""
        for label, x in tensors.items():
            first, end = byte_bounds(x)
            self._library.oarlock_sim_watch(
                label.encode(), first, end - first, x.itemsize, label in writable
            )

    def end(self) -> Sighting:
        """Ends the call."""
        texts = (ctypes.c_char_p * 5)()
        self._library.oarlock_sim_end(texts)
        kind, message, *suspects, survived = ((x or b"").decode(errors="replace") for x in texts)
        parts = survived.split("\f")
        pairs = tuple(zip(parts[::2], parts[1::2], strict=False))
        return Sighting(kind, message, "\n".join(filter(None, suspects)), pairs)


device_of = functools.cache(Device)
