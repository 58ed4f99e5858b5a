"""Writes records to the tuning file. Its format, and all reading, are the native core's."""

from __future__ import annotations

import contextlib
import os
import stat
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from oarlock.builder import hashing
from oarlock.op_registry import _native, locks
from oarlock.op_registry.files import is_stream, write_file


def save(lines: Sequence[str]) -> str | None:
    """Makes calls follow these records. Gives the file's path, or None if they are not in it."""
    path = os.fsdecode(_native.tuning_path())
    if not path:
        return None
    try:
        if is_stream(path):
            _write_into(path, list(lines))
        else:
            _merge_into(os.path.realpath(path), list(lines))
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        _native.remember_records(list(lines))
        message = (
            f"cannot save to the tuning file {path}: {why}; only this process keeps the result"
        )
        warnings.warn(message, stacklevel=3)
        return None
    _native.follow_tuning_file()
    return os.path.abspath(path)


def _write_into(stream: str, lines: list[str]) -> None:
    """A device or a pipe has no records to merge, and won't give these back."""
    text, _ = _native.merge_records(b"", lines)
    with contextlib.ExitStack() as stack:
        if Path(stream).is_fifo():  # Without a reader this fails, where the write would wait.
            stack.callback(os.close, os.open(stream, os.O_WRONLY | os.O_NONBLOCK))
        write_file(stream, text)
    _native.remember_records(lines)


def _merge_into(path: str, lines: list[str]) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with _locked(path) as file:
        text, was_damaged = _native.merge_records(os.fsencode(path), lines)
        mode = stat.S_IMODE(os.fstat(file.fileno()).st_mode)
        if was_damaged:
            old = file.read()
            write_file(f"{path}.damaged-{hashing.digest(old)[:8]}", old, mode)
        write_file(path, text)


@contextlib.contextmanager
def _locked(path: str) -> Iterator[BinaryIO]:
    """Locks the file itself, so that none is left beside it. An empty one is a valid one."""
    while True:
        with locks.file_lock(path) as descriptor, open(descriptor, "rb", closefd=False) as file:
            # The writer that we waited for has replaced it.
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                yield file
                return
