"""Protobuf's wire format, read without a schema and without copying."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5


class Field(NamedTuple):
    """One field of a message. Positions count from the start of the whole buffer."""

    number: int
    wire_type: int
    head: int
    """Where its tag is."""
    start: int
    """Where its payload is, which for BYTES follows the length."""
    end: int


def read_varint(data: memoryview, at: int, end: int) -> tuple[int, int]:
    """An unsigned number, and the position after it."""
    number = 0
    for i in range(at, min(at + 10, end)):
        number |= (data[i] & 0x7F) << 7 * (i - at)
        if data[i] < 0x80:
            return number, i + 1
    raise ValueError(f"the number at byte {at} has no end")


def varint(number: int) -> bytes:
    """The encoding of an unsigned number."""
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def fields(data: memoryview, at: int, end: int) -> Iterator[Field]:
    """The fields of the message in `data[at:end]`. Raises ValueError where it is malformed."""
    while at < end:
        tag, start = read_varint(data, at, end)
        number, wire_type = tag >> 3, tag & 7
        if wire_type == VARINT:
            stop = read_varint(data, start, end)[1]
        elif wire_type == BYTES:
            size, start = read_varint(data, start, end)
            stop = start + size
        elif wire_type in (FIXED32, FIXED64):
            stop = start + (4 if wire_type == FIXED32 else 8)
        else:
            raise ValueError(f"byte {at} starts no field")
        if stop > end:
            raise ValueError(f"the field at byte {at} ends {stop - end} bytes after its message")
        if number == 0:
            raise ValueError(f"byte {at} starts no field")
        yield Field(number, wire_type, at, start, stop)
        at = stop
