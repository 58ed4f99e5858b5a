"""Digests of data and files, and the stamps that tell without reading that a file is unchanged."""

import hashlib
import os


def digest(data: bytes) -> str:
    """128 bits of SHA-256, in hex."""
    return hashlib.sha256(data).hexdigest()[:32]


def digest_of(*values: object) -> str:
    """The digest of some plain data."""
    return digest(ascii(values).encode())


def file_digest(path: str) -> str | None:
    """The digest of the file's contents, or None without a file."""
    try:
        with open(path, "rb", buffering=0) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError:
        return None


def stamp(path: str) -> list[int] | None:
    """Inode, size, mtime and ctime, or None without a file. No edit can keep the ctime."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def size_and_time(path: str) -> list[int] | None:
    """The part of a stamp that survives a copy of the file system, as in a container's image."""
    found = stamp(path)
    return found and found[1:3]
