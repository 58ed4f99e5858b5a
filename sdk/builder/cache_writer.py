"""Writing to the cache: its locks, its work folders, and keeping it under its size cap."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from oarlock.builder import hashing
from oarlock.builder.cache import builds_folder, cache_root
from oarlock.op_registry import locks
from oarlock.op_registry.files import is_part, scratch_folder

DEFAULT_CAP = "1G"
# An entry that was used this recently is kept even over the cap: somebody may be about to open it.
GRACE_SECONDS = 600
TRIM_INTERVAL_SECONDS = 60

# The root may hold a user's files too, so only what has these names is ever deleted.
_DIGEST = "[0-9a-f]{32}"
_ENTRY = re.compile(
    rf"builds-\d/(files|libraries|graphs|shipments|\w+-\w+-{_DIGEST})/{_DIGEST}"
    rf"|failures-\d/[^/]+-{_DIGEST}/(repro_[0-9a-f]{{12}}\.py|(cpu|cuda|cudasim)-\d+-.*\.json)"
)
_FILE_NAMES = {
    "files": r".*",
    "libraries": r"lib.*\.so.*",
    "graphs": rf"files\.json|{_DIGEST}(-[0-9a-f]{{8}})?\.oarlock",
}


class Entry(NamedTuple):
    """A folder or a file that is evicted as a whole."""

    last_use: float
    size_bytes: int
    path: Path


def size_cap() -> int:
    """OARLOCK_CACHE_SIZE, in bytes."""
    text = os.environ.get("OARLOCK_CACHE_SIZE") or DEFAULT_CAP
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)I?B?", text.strip().upper())
    if not match:
        raise ValueError(f"OARLOCK_CACHE_SIZE is {text!r}; expected a size such as 500M or 2G")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


@contextlib.contextmanager
def locked(slots: Iterable[str], *, wait: bool = True) -> Iterator[None]:
    """Keeps other threads and processes from writing to the slots. A lock dies with its holder.

    Deleting a lock file would let two processes hold it, so slots share 256 that are never deleted.
    """
    folder = Path(builds_folder(), ".locks")
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        for name in sorted({slot[-2:] for slot in slots}):  # One order, so no deadlock.
            operation = fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB)
            stack.enter_context(locks.file_lock(folder / name, operation))
        yield


@contextlib.contextmanager
def work_folder() -> Iterator[Path]:
    """A new folder on the cache's file system. The next one deletes what a killed user left."""
    parent = Path(builds_folder(), ".work")
    parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(parent) as folder:
        yield folder


def discard(entry: Path) -> None:
    """Removes an entry, so that nobody sees half of it. Processes that have it open keep it."""
    if entry.exists():
        with work_folder() as folder, contextlib.suppress(FileNotFoundError):
            entry.rename(folder / "discarded")


def entries(folder: str = "*") -> list[Entry]:
    """Those in one folder or in all, of every format version, the least recently used first."""
    root, found = Path(cache_root()), []
    for path in (*root.glob(f"builds-*/{folder}/*"), *root.glob(f"failures-*/{folder}/*")):
        is_named_as_ours = _ENTRY.fullmatch(path.relative_to(root).as_posix())
        if is_named_as_ours and not path.is_symlink() and not path.parent.is_symlink():
            with contextlib.suppress(OSError):  # Evicted meanwhile.
                if (contents := _contents(path)) or not any(path.iterdir()):
                    size_bytes = sum(file.lstat().st_size for file in contents)
                    found.append(Entry(path.stat().st_mtime, size_bytes, path))
    return sorted(found)


def _contents(entry: Path) -> list[Path]:
    """Those of an entry's files that have the names of ours."""
    if entry.parents[1].name.startswith("failures-"):
        return [entry] if entry.is_file() else []
    kind = entry.parent.name
    if kind == "shipments":
        return list(entry.rglob("*"))
    pattern = _FILE_NAMES.get(kind, rf"build\.json|{re.escape(kind.partition('-')[0])}\..*")
    return [x for x in entry.iterdir() if re.fullmatch(pattern, x.name) or is_part(x.name)]


def evict(entry: Path) -> None:
    """Deletes what is ours of an entry, and the folders that this leaves empty."""
    ours = _contents(entry)
    if entry.parent.name == "files":  # Ours have the contents that the folder is named after.
        ours = [x for x in ours if is_part(x.name) or hashing.file_digest(str(x)) == entry.name]
    if entry.is_dir() and set(entry.iterdir()) <= set(ours):
        discard(entry)
    else:
        for file in filter(Path.is_file, ours):
            file.unlink(missing_ok=True)
    if entry.parent.name not in (*_FILE_NAMES, "shipments"):
        with contextlib.suppress(OSError):  # It has other entries.
            entry.parent.rmdir()


def trim(cap_bytes: int, grace_seconds: float = GRACE_SECONDS) -> None:
    """Evicts the least recently used entries until the rest fit."""
    found = entries()
    excess = sum(entry.size_bytes for entry in found) - cap_bytes
    for entry in found:
        if excess <= 0:
            break
        with (
            contextlib.suppress(BlockingIOError, FileNotFoundError),
            locked([entry.path.parent.name], wait=False),
        ):
            if entry.path.stat().st_mtime <= time.time() - grace_seconds:
                evict(entry.path)
                excess -= entry.size_bytes


def trim_if_due() -> None:
    """Trims unless that was done a moment ago: it visits every entry."""
    marker, cap_bytes = Path(builds_folder(), ".trimmed"), size_cap()
    # The cache may be read-only, or shared with users whose files are not ours to touch.
    with contextlib.suppress(OSError):
        if not marker.exists() or abs(time.time() - marker.stat().st_mtime) > TRIM_INTERVAL_SECONDS:
            marker.parent.mkdir(exist_ok=True)
            marker.touch()
            trim(cap_bytes)


def clear() -> None:
    """Evicts every entry that is not being built right now. The rest of the root is left alone."""
    trim(-1, grace_seconds=float("-inf"))
    if Path(builds_folder(), ".work").is_dir():
        with work_folder():  # It deletes what killed builds left.
            pass
