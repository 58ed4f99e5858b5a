"""Reads and rewrites the names by which a shared object finds its libraries.

Names and layouts are those of elf(5), for little-endian files.
"""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_PT_LOAD, _PT_DYNAMIC, _PT_PHDR = 1, 2, 6
_PF_R = 4
_DT_NEEDED, _DT_STRTAB, _DT_STRSZ, _DT_SONAME, _DT_RPATH, _DT_RUNPATH = 1, 5, 10, 14, 15, 29
_DT_VERNEED = 0x6FFFFFFE
_SHT_DYNSYM = 11
_STB_WEAK, _STB_GNU_UNIQUE = 2, 10
_LARGEST_PAGE = 1 << 16
_WORD = struct.Struct("<I")


class _Layout(NamedTuple):
    header: struct.Struct
    """e_phoff, e_phentsize and e_phnum."""
    segment: struct.Struct
    """The fields of `_Segment`."""
    entry: struct.Struct


_LAYOUTS = {
    b"\x7fELF\x01\x01": _Layout(*map(struct.Struct, ("<28xI10xHH", "<III4xII", "<II"))),
    b"\x7fELF\x02\x01": _Layout(*map(struct.Struct, ("<32xQ14xHH", "<I4xQQ8xQQ", "<QQ"))),
}


class _Segment(NamedTuple):
    kind: int
    offset: int
    address: int
    file_bytes: int
    memory_bytes: int


class Needs(NamedTuple):
    """What a shared object tells the dynamic loader."""

    libraries: list[str]
    soname: str = ""
    rpath: str = ""
    runpath: str = ""


class _Image:
    def __init__(self, data: bytes | mmap.mmap) -> None:
        self.data, layout = data, _LAYOUTS[data[:6]]
        self.table, size, count = layout.header.unpack_from(data)
        places = range(self.table, self.table + size * count, size)
        self.segments = [_Segment(*layout.segment.unpack_from(data, at)) for at in places]
        [dynamic] = (segment for segment in self.segments if segment.kind == _PT_DYNAMIC)
        self.entries: list[tuple[int, int]] = []
        """Each tag, and where in the file its value is."""
        for at in range(dynamic.offset, dynamic.offset + dynamic.file_bytes, layout.entry.size):
            if not (tag := layout.entry.unpack_from(data, at)[0]):
                break
            self.entries.append((tag, at + layout.entry.size // 2))
        self.places = dict(self.entries)
        self.strings = self.offset_of(self.word(self.places[_DT_STRTAB]))

    def word(self, at: int) -> int:
        return int(_WORD.unpack_from(self.data, at)[0])

    def offset_of(self, address: int) -> int:
        loads = (x for x in self.segments if x.kind == _PT_LOAD)
        [found] = (x for x in loads if 0 <= address - x.address < x.file_bytes)
        return found.offset + address - found.address

    def string(self, at: int) -> str:
        """The one that the word at this place points to."""
        start = self.strings + self.word(at)
        return os.fsdecode(self.data[start : self.data.find(b"\0", start)])

    def uses(self, *tags: int) -> Iterator[int]:
        """The places that point to strings of these kinds."""
        yield from (at for tag, at in self.entries if tag in tags)
        if _DT_NEEDED in tags and _DT_VERNEED in self.places:
            at, step = self.offset_of(self.word(self.places[_DT_VERNEED])), 1
            while step:
                yield at + 4  # vn_file
                at += (step := self.word(at + 12))


def needs_of(data: bytes | mmap.mmap) -> Needs:
    """Nothing, for what is no shared object: the loader has better words for that."""
    try:
        image = _Image(data)
        libraries = [image.string(at) for tag, at in image.entries if tag == _DT_NEEDED]
        places = map(image.places.get, (_DT_SONAME, _DT_RPATH, _DT_RUNPATH))
        return Needs(libraries, *(image.string(at) if at else "" for at in places))
    except (LookupError, ValueError, OverflowError, struct.error):
        return Needs([])


def needs_of_file(path: str) -> Needs:
    """Reads only the pages that it must."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            return needs_of(data)
    except (OSError, ValueError):
        return Needs([])


def without_folders(data: bytes) -> bytes:
    """The same shared object, which looks for its libraries in its own folder."""
    image, result = _Image(data), bytearray(data)
    for tags, head in (((_DT_NEEDED, _DT_SONAME), b""), ((_DT_RPATH, _DT_RUNPATH), b"$ORIGIN")):
        for at in image.uses(*tags):
            # What follows the last slash stays: a symbol's name may share those bytes.
            size, start = os.fsencode(image.string(at)).rfind(b"/") + 1, image.word(at)
            if size > len(head):
                place = image.strings + start
                result[place : place + size] = head.ljust(size, b"\0")
                _WORD.pack_into(result, at, start if head else start + size)
    return bytes(result)


def renamed(data: bytes, names: Mapping[str, str]) -> bytes:
    """A 64-bit shared object with other strings in place of these of its `Needs`.

    They may be longer, so a new segment at the end has the string table and the program headers.
    The result shares no symbol with another instance of itself.
    """
    image, result = _Image(data), bytearray(data)
    strings = bytearray(data[image.strings :][: image.word(image.places[_DT_STRSZ])])
    for at in image.uses(_DT_NEEDED, _DT_SONAME, _DT_RPATH, _DT_RUNPATH):
        if (name := names.get(image.string(at))) is not None:
            _WORD.pack_into(result, at, len(strings))
            strings += os.fsencode(name) + b"\0"
    _weaken_unique_symbols(result)

    header, count = struct.Struct("<IIQQQQQQ"), len(image.segments)
    offset = len(data) + -len(data) % 8
    end = max(x.address + x.memory_bytes for x in image.segments)
    address = end + -end % _LARGEST_PAGE + offset % _LARGEST_PAGE
    table_bytes = (count + 1) * header.size

    def segment(kind: int, size: int, alignment: int) -> bytes:
        return header.pack(kind, _PF_R, offset, address, address, size, size, alignment)

    result += bytes(offset - len(data))
    for index, old in enumerate(image.segments):
        at = image.table + index * header.size
        is_table = old.kind == _PT_PHDR
        result += segment(_PT_PHDR, table_bytes, 8) if is_table else data[at : at + header.size]
    result += segment(_PT_LOAD, table_bytes + len(strings), mmap.PAGESIZE) + strings
    struct.pack_into("<Q", result, image.places[_DT_STRTAB], address + table_bytes)
    struct.pack_into("<Q", result, image.places[_DT_STRSZ], len(strings))
    struct.pack_into("<Q", result, 32, offset)  # e_phoff
    struct.pack_into("<H", result, 56, count + 1)  # e_phnum
    return bytes(result)


def _weaken_unique_symbols(data: bytearray) -> None:
    """gcc makes one static of an inline function serve a process, whichever library brought it."""
    table, size, count = struct.unpack_from("<40xQ10xHH", data)
    for index in range(count):
        kind, offset, length = struct.unpack_from("<4xI16xQQ", data, table + index * size)
        for at in range(offset + 4, offset + length, 24) if kind == _SHT_DYNSYM else ():  # st_info
            if data[at] >> 4 == _STB_GNU_UNIQUE:
                data[at] = _STB_WEAK << 4 | data[at] & 0xF
