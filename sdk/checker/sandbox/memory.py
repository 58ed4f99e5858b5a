"""Where the tensors of a call lie: at offsets and with strides, with poison all around them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from oarlock.checker.arrays import Array, offsets_of, span_of
from oarlock.op_registry import _native

# As large as any alignment, and than what a vector loop overshoots.
_PADDING_BYTES = 4096
# Of one tensor, for AddressSanitizer. Each costs a call.
_MOST_GAPS = 200


class _Block(NamedTuple):
    """Bytes of the probe's that a tensor doesn't fill."""

    label: str
    bytes: Array
    tensor: Array
    start: int
    poison: int

    def unused(self) -> Array:
        """Which bytes belong to no element."""
        x, unused = self.tensor, np.ones(self.bytes.size, bool)
        np.ndarray((*x.shape, x.itemsize), bool, unused, self.start, (*x.strides, 1))[...] = False
        return unused

    def describe(self, position: int) -> str:
        """Where an unused byte is."""
        x, offset = self.tensor, position - self.start
        starts = offsets_of(x.shape, x.strides)
        if offset < 0:
            return f"{-offset} bytes before the start of {self.label}"
        if offset > starts.max():
            return f"{offset - starts.max() - x.itemsize} bytes past the end of {self.label}"
        before = np.unravel_index(np.where(starts < offset, starts, -1).argmax(), x.shape)
        return f"into a gap of {self.label}, the one after {self.label}{list(map(int, before))}"


class Memory:
    """The arguments and outputs of one call.

    `gaps` is the poison between the elements of a strided tensor. With `padded`, an access just
    outside a tensor meets no guard page.
    """

    def __init__(self, probe: _native.Probe, poison: int, gaps: int, padded: bool) -> None:
        self._probe, self._poison, self._gaps = probe, poison, gaps
        self._padding = _PADDING_BYTES * padded
        self._blocks: list[_Block] = []

    def place(
        self,
        label: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        alignment: int = 0,
        shift: int = 0,
        strides: tuple[int, ...] | None = None,
    ) -> Array:
        """A poisoned tensor. With `shift`, its address is a multiple of that, and of no more."""
        if 0 in shape or not (shift or strides or self._padding):
            placed: Array = self._probe.place(label, shape, dtype, alignment)
            return placed
        count = span_of(shape, strides) if strides else math.prod(shape)
        start = self._padding + shift
        size = start + count * dtype.itemsize + self._padding
        alignment = max(alignment, dtype.itemsize, min(2 * shift, _PADDING_BYTES))
        block = self._probe.place(label, (size,), np.dtype(np.uint8), alignment)
        in_bytes = strides and tuple(step * dtype.itemsize for step in strides)
        tensor: Array = np.ndarray(shape, dtype, block, start, in_bytes)
        if strides:
            block[...] = self._gaps
        poison = self._gaps if strides else self._poison
        self._blocks.append(_Block(label, block, tensor, start, poison))
        return tensor

    def damage(self, only_gaps: bool = False) -> str:
        """Where the call wrote outside a tensor's elements. Empty if nowhere."""
        for block in self._blocks:
            changed = block.bytes != block.poison
            if block.tensor.flags.c_contiguous:
                changed[block.start : block.start + block.tensor.nbytes] = False
            else:
                changed &= block.unused()
            if only_gaps:
                changed[: block.start] = changed[changed.size - self._padding :] = False
            if changed.any():
                return block.describe(int(changed.argmax()))
        return "" if only_gaps else self._probe.damage()

    @contextlib.contextmanager
    def gaps_forbidden(self) -> Iterator[None]:
        """Under AddressSanitizer, an access to a gap is reported, if its 8-byte cells show it."""
        blocks = self._blocks if _sanitizer("poison") else []
        for block in blocks:
            edges = np.flatnonzero(np.diff(block.unused(), prepend=False, append=False))
            for first, end in edges.reshape(-1, 2)[:_MOST_GAPS].tolist():
                _sanitizer("poison")(block.bytes.ctypes.data + first, end - first)
        try:
            yield
        finally:
            for block in blocks:
                _sanitizer("unpoison")(block.bytes.ctypes.data, block.bytes.size)


@functools.cache
def _sanitizer(verb: str) -> Any:
    """A function of <sanitizer/asan_interface.h>, if this process runs under it."""
    function = getattr(ctypes.CDLL(None), f"__asan_{verb}_memory_region", None)
    if function:
        function.argtypes = ctypes.c_void_p, ctypes.c_size_t
    return function
