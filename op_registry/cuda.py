"""The cards of this machine. The driver is opened when something here is first asked."""

from __future__ import annotations

from typing import NamedTuple

from oarlock.op_registry import _native
from oarlock.op_registry.errors import BuildError


class Card(NamedTuple):
    """A CUDA device."""

    model: str
    arch: str
    """As nvcc names it: `sm_90`."""
    multiprocessors: int
    memory_bytes: int
    bytes_per_second: float
    """The peak bandwidth of its memory."""


def missing() -> str | None:
    """Why nothing can run on a card here, or None."""
    try:
        _native.cuda_driver()
    except BuildError as error:
        return str(error)
    return None


def cards() -> list[Card]:
    """The cards that this process may use, by their ids."""
    return [] if missing() else [Card(*fields) for fields in _native.cuda_driver()[1]]


def driver_version() -> tuple[int, int]:
    """The latest CUDA that the driver supports. Raises BuildError without a card."""
    number = _native.cuda_driver()[0]
    return number // 1000, number % 1000 // 10
