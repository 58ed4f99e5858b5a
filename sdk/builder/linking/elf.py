"""Looks at a shared object without the dynamic loader, which would crash on a short one, and would
run constructors that may need another CPU.
"""

import re
import struct

from oarlock.builder.toolchain import MACHINE
from oarlock.op_registry.errors import BuildError

# Names and layouts are those of elf(5), for 64-bit little-endian files.
_IDENT = b"\x7fELF\x02\x01"
_HEADER = struct.Struct("<16xHH12xQQ6xHHHH2x")
_SEGMENT = struct.Struct("<I4xQ16xQ16x")
_SECTION = struct.Struct("<II8xQQQ24x")
_RELOCATION = struct.Struct("<Q8xQ")
_POINTER = struct.Struct("<Q")
_ET_DYN = 3
_PT_NOTE = 4
_SHT_RELA, _SHT_NOBITS = 4, 8
_MACHINES = {62: "x86_64", 183: "aarch64"}

# The end of the note that <oarlock/op.h> leaves for each source: type 1, its owner, the target.
_TARGET_NOTE = re.compile(rb"\x01\0\0\0oarlock\0(\w+)\0")
# Of <oarlock/abi.h>: where a record has its kind and its op, and what OL_OP and OL_GRAD declare.
_KIND_OFFSET, _OP_OFFSET = 4, 40
_SUFFIXES = {1: "", 2: "_grad"}


def targets_in(path: str, data: bytes) -> set[str]:
    """The targets that its sources were compiled for. Raises BuildError unless it is whole."""
    if not data.startswith(_IDENT[: len(data)]):
        raise BuildError(f"{path} is not a shared object for 64-bit Linux")

    def require(size: int) -> None:
        if len(data) < size:
            raise BuildError(f"{path} is truncated: it has {len(data)} bytes of at least {size}")

    require(_HEADER.size)
    kind, machine, phoff, shoff, phentsize, phnum, shentsize, shnum = _HEADER.unpack_from(data)
    if kind != _ET_DYN or phentsize != _SEGMENT.size:
        raise BuildError(f"{path} is not a shared object")
    if MACHINE in _MACHINES.values() and _MACHINES.get(machine) != MACHINE:
        built_for = _MACHINES.get(machine, "another architecture")
        raise BuildError(f"{path} was built for {built_for}, and this machine is {MACHINE}")
    require(max(phoff + phnum * phentsize, shoff + shnum * shentsize))
    targets = set()
    for kind, offset, size in _SEGMENT.iter_unpack(data[phoff : phoff + phnum * phentsize]):
        require(offset + size)
        if kind == _PT_NOTE:
            targets |= {x.decode() for x in _TARGET_NOTE.findall(data, offset, offset + size)}
    return targets


def ops_in(data: bytes) -> set[str]:
    """The names of the ops that a shared object from the builder declares."""
    *_, shoff, _, _, shentsize, shnum = _HEADER.unpack_from(data)
    sections = list(_SECTION.iter_unpack(data[shoff : shoff + shnum * shentsize]))
    names = sections[int.from_bytes(data[_HEADER.size - 2 : _HEADER.size], "little")][3]
    addends: dict[int, int] = {}
    records = range(0)
    for name, kind, address, offset, size in sections:
        if kind == _SHT_RELA and address:  # The loader's, not those of --emit-relocs.
            addends.update(_RELOCATION.iter_unpack(data[offset : offset + size]))
        elif data.startswith(b"oarlock_records\0", names + name):
            records = range(address, address + size, _POINTER.size)

    def in_file(address: int) -> int:
        stored = (x for x in sections if x[1] != _SHT_NOBITS and x[2])
        return next(int(x[3]) + address - int(x[2]) for x in stored if 0 <= address - x[2] < x[4])

    def follow(pointer: int) -> int:
        """Packed relocations leave their addends in place."""
        return addends.get(pointer) or int(_POINTER.unpack_from(data, in_file(pointer))[0])

    ops = set()
    for record in map(follow, records):
        if (suffix := _SUFFIXES.get(data[in_file(record) + _KIND_OFFSET])) is not None:
            start = in_file(follow(record + _OP_OFFSET))
            ops.add(data[start : data.index(0, start)].decode() + suffix)
    return ops
