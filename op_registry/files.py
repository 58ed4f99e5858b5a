"""Reads files, and is the one way to write one: whole or not at all, and as private as it was.

New contents are made in a hidden *part* beside their place, and renamed. Its writer holds a lock on
it, which ends with the process. So a later writer can tell what a killed one left, and deletes it.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import stat
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

_PART = re.compile(r"\.oarlock-([0-9a-f]{8})-[0-9a-f]{16}\.part")
# A network file system may hide another machine's locks, so its parts must also be this old.
_ABANDONED_SECONDS = 3600
# A larger folder is searched for parts less often, so that filling it takes linear time.
_NAMES_PER_WRITE = 1000
_writes_until_search: dict[str, int] = {}
_ACL = "system.posix_acl_access"
_MOST_LINKS = 40  # as in Linux


def absolute(path: str) -> str:
    """An absolute path without `..`, which is resolved as the kernel would: through symlinks."""
    if os.pardir in path.split(os.sep):
        folder, name = os.path.split(path)
        path = os.path.join(os.path.realpath(folder), name)
    return os.path.abspath(path)


def read(path: str) -> bytes | None:
    """The file's contents, or None if there is no such file to read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return None


def write_file(path: str | os.PathLike[str], data: bytes, mode: int = 0o666) -> None:
    """Makes `data` the contents of the file, as `replacing` does."""
    with replacing(path, mode) as file:
        file.write(data)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that takes the path's place once the block has ended and all of it is on disk.

    Readers see the old contents or the new, and whoever has the old file open or mapped keeps it.
    Links are followed. An old file's permissions carry over; a new one gets `mode`, less the umask.
    A device, a pipe or an open descriptor such as /dev/stdout is written into, and not replaced.
    """
    path = os.fspath(path)
    try:
        stream = _open_stream(path) if is_stream(path) else None
        with stream or _replacing_file(os.path.realpath(path), mode) as file:
            yield file
    except OSError as error:
        is_ours = not isinstance(error.filename, str) or is_part(os.path.basename(error.filename))
        if error.errno is None or not is_ours:
            raise
        raise OSError(error.errno, error.strerror, path) from None


@contextlib.contextmanager
def replacing_together() -> Iterator[Callable[..., BinaryIO]]:
    """Gives a function with the arguments of `replacing`, which opens one file after another.

    None takes its place before all are written. They then do so from the last to the first.
    """
    opened: list[BinaryIO] = []

    def replace(path: str | os.PathLike[str], mode: int = 0o666) -> BinaryIO:
        if opened:
            opened.pop().close()  # A full disk shows here.
        opened.append(stack.enter_context(replacing(path, mode)))
        return opened[0]

    with contextlib.ExitStack() as stack:
        yield replace


@contextlib.contextmanager
def scratch_folder(parent: str | os.PathLike[str]) -> Iterator[Path]:
    """A new hidden folder, for what will be renamed into `parent`. It is deleted afterwards."""

    def create(path: str) -> int:
        os.mkdir(path)
        return os.open(path, os.O_RDONLY)

    with _part(os.fspath(parent), create) as (path, _):
        yield Path(path)


def is_part(name: str) -> bool:
    """Whether this is the name of a file or folder that a writer has not finished."""
    return _PART.fullmatch(name) is not None


def is_stream(path: str) -> bool:
    """Whether a writer opens this path itself. Only a regular file or a free name is replaced."""
    try:
        return not stat.S_ISREG(os.stat(path).st_mode) or _descriptor_at(path) is not None
    except FileNotFoundError:
        return not os.path.basename(path)


def _open_stream(path: str) -> BinaryIO:
    descriptor = _descriptor_at(path)  # Opening it anew would lose its position.
    return open(path if descriptor is None else os.dup(descriptor), "wb")


def _descriptor_at(path: str) -> int | None:
    """The descriptor of this process that a path such as /dev/stdout leads to."""
    for _ in range(_MOST_LINKS):
        if not os.path.islink(path):
            break
        folder, name = os.path.split(path)
        if os.path.realpath(folder) == os.path.realpath("/proc/self/fd"):
            return int(name)
        path = os.path.join(folder, os.readlink(path))
    return None


@contextlib.contextmanager
def _replacing_file(target: str, mode: int) -> Iterator[BinaryIO]:
    exists, folder = os.path.exists(target), os.path.dirname(target)
    if exists and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    def create(path: str) -> int:
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if exists else mode)

    with _part(folder, create) as (part, descriptor):
        with open(os.dup(descriptor), "wb") as file:
            yield file
        if exists:
            with contextlib.suppress(FileNotFoundError):
                _copy_permissions(target, descriptor)
        os.fsync(descriptor)
        os.replace(part, target)
    with contextlib.suppress(OSError), _closing(os.open(folder, os.O_RDONLY)) as descriptor:
        os.fsync(descriptor)  # The rename. Not every folder can be opened, or synced.


def _copy_permissions(source: str, descriptor: int) -> None:
    """The owner, group, access list and mode, as far as this user and file system can give them."""
    old = os.stat(source)
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    with contextlib.suppress(OSError):
        os.removexattr(descriptor, _ACL)  # The folder's default.
    with contextlib.suppress(OSError):
        os.setxattr(descriptor, _ACL, os.getxattr(source, _ACL))
    mode = old.st_mode & 0o777
    if os.fstat(descriptor).st_gid != old.st_gid:  # Another group gets what everybody had.
        mode = mode & 0o707 | (mode & 0o007) << 3
    with contextlib.suppress(PermissionError):  # FAT has no modes.
        os.fchmod(descriptor, mode)


@contextlib.contextmanager
def _part(folder: str, create: Callable[[str], int]) -> Iterator[tuple[str, int]]:
    """A part's path and locked descriptor. Unless it was renamed, it is deleted afterwards."""
    _delete_abandoned(folder)
    while True:
        path = os.path.join(folder, f".oarlock-{_machine()}-{os.urandom(8).hex()}.part")
        try:
            with _closing(create(path)) as descriptor:
                with contextlib.suppress(OSError):  # Where nobody can lock, nobody deletes.
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                if os.path.exists(path):  # Else another writer saw it before it was locked.
                    yield path, descriptor
                    return
        finally:
            _delete(path)


def _delete_abandoned(folder: str) -> None:
    if left := _writes_until_search.pop(folder, 0):
        _writes_until_search[folder] = left - 1
        return
    try:
        names = os.listdir(folder)
    except OSError:
        return
    if len(names) >= _NAMES_PER_WRITE:
        _writes_until_search[folder] = len(names) // _NAMES_PER_WRITE
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    for match in filter(None, map(_PART.fullmatch, names)):
        path = os.path.join(folder, match[0])
        with contextlib.suppress(OSError), _closing(os.open(path, flags)) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            age = time.time() - os.fstat(descriptor).st_mtime
            if match[1] == _machine() or age > _ABANDONED_SECONDS:
                _delete(path)


def _delete(path: str) -> None:
    if os.path.isdir(path):
        import shutil  # which takes a tenth as long as all of `import oarlock`

        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            os.unlink(path)


def _machine() -> str:
    return f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"


@contextlib.contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)
