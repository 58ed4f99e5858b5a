"""The cards of this machine, and arrays on them. The driver is opened when first needed.

Everything here works on the legacy default stream.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from oarlock.op_registry import _native
from oarlock.op_registry.errors import BuildError

if TYPE_CHECKING:
    from concurrent.futures import Executor

# DLPack's kDLCUDA and kDLCUDAManaged, and its number for the legacy default stream.
DEVICE_TYPES = (2, 13)
DEFAULT_STREAM = 1

_POLL_SECONDS = 1e-3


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


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A dense array on a card. Any framework takes it by DLPack."""

    address: int = field(repr=False)
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    card: int
    owner: object = field(repr=False)
    is_borrowed: bool = field(default=False, repr=False)
    """Whether another framework owns the memory, and frees it on a stream of its own."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def numpy(self) -> NDArray[Any]:
        """A copy in host memory. Waits for the card."""
        array = np.empty(self.shape, self.dtype)
        _native.cuda_download(self.card, array.ctypes.data, self.address, self.nbytes)
        return array

    def reshape(self, shape: tuple[int, ...]) -> DeviceArray:
        """A view with as many elements."""
        return replace(self, shape=self._model().reshape(shape).shape)

    def first_rows(self, count: int) -> DeviceArray:
        """A view of them."""
        return replace(self, shape=self._model()[:count].shape)

    def assign(self, source: DeviceArray) -> None:
        """Copies an array of its size on its card over it."""
        if (source.nbytes, source.card) != (self.nbytes, self.card):
            raise ValueError(f"cannot copy {source} over {self}")
        _native.cuda_copy(self.card, self.address, source.address, self.nbytes)

    def _model(self) -> NDArray[Any]:
        return np.broadcast_to(np.empty((), self.dtype), self.shape)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DEVICE_TYPES[0], self.card

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("an array on a card is exported only as it is")
        if stream is not None and stream > DEFAULT_STREAM:
            _native.CudaEvent(self.card, 0, False).hold_back(self.card, stream)
        versioned = max_version is not None and max_version[0] >= 1
        return _native.export_device_memory(self.address, self._model(), self.card, self, versioned)


def empty(shape: tuple[int, ...], dtype: DTypeLike, card: int = 0) -> DeviceArray:
    """An uninitialised array. Raises MemoryError if the card has no room."""
    dtype = np.dtype(dtype)
    address, owner = _native.cuda_allocate(card, math.prod(shape) * dtype.itemsize)
    return DeviceArray(address, tuple(shape), dtype, card, owner)


def to_device(array: NDArray[Any], card: int = 0) -> DeviceArray:
    """A copy of the array."""
    dense = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    result = empty(dense.shape, dense.dtype, card)
    _native.cuda_upload(card, result.address, dense.ctypes.data, dense.nbytes)
    return result


def is_device_tensor(tensor: Any) -> bool:
    """Whether it is a DLPack tensor on a card."""
    try:
        return tensor.__dlpack_device__()[0] in DEVICE_TYPES
    except (AttributeError, BufferError, RuntimeError, ValueError):
        return False  # Whoever goes on to export it says what is wrong.


def seconds(function: Callable[[], object], card: int = 0) -> float:
    """How long the work that the function queues takes, by the card's own clock."""
    start = _native.CudaEvent(card, 0, True)
    function()
    return _native.CudaEvent(card, 0, True).seconds_since(start)


_keepers: list[Executor] = []
os.register_at_fork(after_in_child=_keepers.clear)


def keep_until(event: _native.CudaEvent, owners: list[object]) -> None:
    """Empties the list once the card has reached the event. The caller doesn't wait."""

    def wait() -> None:
        while not event.has_passed():
            time.sleep(_POLL_SECONDS)
        owners.clear()

    if not _keepers:
        from concurrent.futures import ThreadPoolExecutor

        _keepers.append(ThreadPoolExecutor(1, "oarlock-cuda"))
    _keepers[0].submit(wait)
