"""Looks at a shared object before the dynamic loader does, which would crash on a short one."""

import re
import struct

from oarlock.builder.toolchain import MACHINE
from oarlock.op_registry.errors import BuildError

# Names and layouts are those of elf(5), for 64-bit little-endian files.
_IDENT = b"\x7fELF\x02\x01"
_HEADER = struct.Struct("<16xHH12xQQ6xHHHH2x")
_SEGMENT = struct.Struct("<I4xQ16xQ16x")
_ET_DYN = 3
_PT_NOTE = 4
_MACHINES = {62: "x86_64", 183: "aarch64"}

# The end of the note that <oarlock/op.h> leaves for each source: type 1, its owner, the target.
_TARGET_NOTE = re.compile(rb"\x01\0\0\0oarlock\0(\w+)\0")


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
