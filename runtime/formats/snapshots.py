"""A file's contents in memory, as they were when it was opened.

A mapping follows its file, and faults once that is cut short. So what is mapped is a copy without a
name, which nobody else can write to. Unlike plain memory, its pages can be dropped and read again.
"""

from __future__ import annotations

import contextlib
import os
from mmap import ACCESS_READ
from mmap import mmap as Mapping
from pathlib import Path
from typing import BinaryIO

from oarlock.builder import cache
from oarlock.runtime.ir.graph import ModelError

# A smaller file is not worth a copy on disk.
_LEAST_BYTES = 1 << 20
_SHARE_OF_FREE_SPACE = 0.25


def snapshot(path: Path, *, mmap: bool = False) -> memoryview:
    """Read-only, and aligned to a page. With `mmap`, it is the file itself."""
    with path.open("rb") as file:
        before = os.fstat(file.fileno())
        if not before.st_size:
            return memoryview(b"")
        if mmap:
            return memoryview(Mapping(file.fileno(), 0, access=ACCESS_READ))
        copy = (
            _copy_on_disk(file, before.st_size, cache.builds_folder())
            or _copy_on_disk(file, before.st_size, os.environ.get("TMPDIR") or "/tmp")
            or _copy_in_memory(file, before.st_size)
        )
        after = os.fstat(file.fileno())
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise ModelError(f"{path} was written to while it was being read; load it again")
    return memoryview(copy).toreadonly()


def _copy_on_disk(file: BinaryIO, size: int, folder: str) -> Mapping | None:
    """None where the folder's file system cannot take it."""
    if size < _LEAST_BYTES:
        return None
    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)
        space = os.statvfs(folder)
        if size > _SHARE_OF_FREE_SPACE * space.f_bavail * space.f_frsize:
            return None
        with open(os.open(folder, os.O_TMPFILE | os.O_EXCL | os.O_RDWR, 0o600), "rb") as copy:
            done = 0
            while sent := os.sendfile(copy.fileno(), file.fileno(), done, size - done):
                done += sent
            if done == size:
                return Mapping(copy.fileno(), 0, access=ACCESS_READ)
    return None


def _copy_in_memory(file: BinaryIO, size: int) -> Mapping:
    copy = Mapping(-1, size)  # Being shared, it keeps its contents when its pages are dropped.
    file.readinto(copy)  # type: ignore[attr-defined]
    return copy
