"""The shared libraries that this process has loaded, and the files that back their memory."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
from ctypes import c_int, c_long, c_size_t, c_void_p
from typing import NamedTuple

from oarlock.builder import cache, hashing
from oarlock.op_registry import files, locks
from oarlock.op_registry.errors import BuildError

# Copying a larger library would slow every load of it.
_MOST_BYTES_TO_COPY = 16 << 20
_RTLD_DI_LINKMAP = 2
_MREMAP_MAYMOVE_FIXED = 3
_DELETED = " (deleted)"
_PROTECTIONS = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE, "x": mmap.PROT_EXEC}

_libc = ctypes.CDLL(None)
_libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_long]
_libc.mremap.argtypes = [c_void_p, c_size_t, c_size_t, c_int, c_void_p]
_libc.mprotect.argtypes = [c_void_p, c_size_t, c_int]
_libc.munmap.argtypes = [c_void_p, c_size_t]
_libc.mmap.restype = _libc.mremap.restype = c_void_p
_MAP_FAILED = c_void_p(-1).value

# By the loader's handle, the digest of each library that runs from a copy.
_digests: dict[int, str] = {}
_moving = locks.WorkLock()
# By their digests, the files in memory that replace a cache that cannot be used.
_in_memory: dict[str, str] = {}


class _Mapping(NamedTuple):
    start: int
    end: int
    permissions: str
    offset: int
    path: str


class Loaded(NamedTuple):
    """A shared library in this process."""

    handle: int
    path: str
    is_deleted: bool

    @property
    def is_replaced(self) -> bool:
        """Whether another file has taken the place of its own."""
        return self.is_deleted and self.handle not in _digests and os.path.isfile(self.path)

    def has_contents_of(self, path: str) -> bool:
        """Whether it is the code that this file has now."""
        if self.handle in _digests:
            return _digests[self.handle] == hashing.file_digest(path)
        return not self.is_deleted and (
            self.path == os.path.realpath(path)
            or hashing.file_digest(self.path) == hashing.file_digest(path)
        )


def loaded_as(name: str) -> Loaded | None:
    """What the loader would answer this name or path with, if it has it already."""
    try:
        handle = ctypes.CDLL(name, os.RTLD_NOLOAD)._handle
    except OSError:
        return None
    link_map = ctypes.POINTER(c_size_t)()
    _libc.dlinfo(c_void_p(handle), _RTLD_DI_LINKMAP, ctypes.byref(link_map))
    address = link_map[2]  # l_ld
    path = next((x.path for x in _mappings() if x.start <= address < x.end), "")
    return Loaded(handle, path.removesuffix(_DELETED), path.endswith(_DELETED))


def threads() -> set[str]:
    """The ids of this process's threads."""
    return set(os.listdir("/proc/self/task")) if os.path.isdir("/proc/self/task") else set()


def executable_copy(name: str, data: bytes) -> str:
    """A path under which dlopen gives this very code, and which nobody else writes to."""
    with contextlib.suppress(BuildError):
        is_new = not os.path.isdir(
            os.path.join(cache.builds_folder(), "files", hashing.digest(data))
        )
        copy = cache.store_file(name, data)
        if is_new:
            from oarlock.builder import cache_writer

            cache_writer.trim_if_due()
        if not os.statvfs(copy).f_flag & os.ST_NOEXEC:
            return copy
    if (digest := hashing.digest(data)) not in _in_memory:
        with open(os.memfd_create(name), "wb", closefd=False) as file:
            file.write(data)
            # dlopen knows a library by its path, and others may have used the plain spelling.
            _in_memory.setdefault(digest, f"/proc/self/./fd/{file.fileno()}")
    return _in_memory[digest]


def move_to_copy(path: str) -> None:
    """Backs a library's memory by a copy of its file. No thread may be running in it.

    Writing over a file takes away even the pages that a process has changed in private.
    """
    with _moving, contextlib.suppress(OSError):
        if not os.access(path, os.W_OK) or os.path.getsize(path) > _MOST_BYTES_TO_COPY:
            return
        # It is never closed: the loader knows a library by its inode, which no other may get.
        original = os.open(path, os.O_RDONLY)
        data, loaded = files.read(path), loaded_as(path)
        if not data or not loaded or loaded.is_deleted or loaded.handle in _digests:
            os.close(original)
            return
        with open(executable_copy(os.path.basename(path), data), "rb") as copy:
            for mapping in _mappings():
                if mapping.path == loaded.path and mapping.permissions[::3] == "rp":
                    _remap(mapping, copy.fileno())
        _digests[loaded.handle] = hashing.digest(data)


def _remap(old: _Mapping, descriptor: int) -> None:
    size, writable = old.end - old.start, mmap.PROT_READ | mmap.PROT_WRITE
    protection = sum(_PROTECTIONS.get(letter, 0) for letter in old.permissions)
    new = _libc.mmap(None, size, writable, mmap.MAP_PRIVATE, descriptor, old.offset)
    if new == _MAP_FAILED:
        return
    if _libc.memcmp(c_void_p(new), c_void_p(old.start), c_size_t(size)):  # It was relocated.
        ctypes.memmove(new, old.start, size)
    if (
        _libc.mprotect(new, size, protection)
        or _libc.mremap(new, size, size, _MREMAP_MAYMOVE_FIXED, old.start) == _MAP_FAILED
    ):
        _libc.munmap(new, size)


def _mappings() -> list[_Mapping]:
    found = []
    for line in os.fsdecode(files.read("/proc/self/maps") or b"").split("\n"):
        if len(fields := line.split(maxsplit=5)) == 6:
            start, end = (int(text, 16) for text in fields[0].split("-"))
            found.append(_Mapping(start, end, fields[1], int(fields[2], 16), fields[5]))
    return found
