"""Keeps optimised graphs in the cache, so that a model is imported and rewritten once.

    ROOT/builds-1/graphs/SLOT/{files.json, CONTENTS-CHECKSUM.oarlock}

SLOT covers the model's path and the options. `files.json` lists the files that the importer read,
and CONTENTS is the digest of them all and of our code's stamps. So a graph is only ever found by
what it was made of, and a newer one takes its place. CHECKSUM is the CRC-32 of the graph's file.
The least recently used slots go first.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import json
import mmap
import os
import sys
import time
import zlib
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from oarlock.builder import cache, hashing
from oarlock.builder.toolchain import INCLUDE_DIR
from oarlock.builtin_ops import catalog
from oarlock.op_registry import _native
from oarlock.op_registry.files import scratch_folder, write_file
from oarlock.runtime._executor import Executor
from oarlock.runtime.execution.lowering import build_families
from oarlock.runtime.formats import Sources, model_file
from oarlock.runtime.formats.snapshots import snapshot
from oarlock.runtime.importers import user_rules
from oarlock.runtime.importers.loading import load_listing
from oarlock.runtime.ir.graph import Graph, ModelError
from oarlock.runtime.ir.schemas import builtin_name
from oarlock.runtime.ir.validation import validate
from oarlock.runtime.passes import builtins_that_may_appear, has_user_rules, optimize

FORMAT_VERSION = 2
_LIST = "files.json"
# Graphs are large and quick to make again, so they must not push the builds out.
_SHARE_OF_THE_CAP = 0.5
# The coarsest clock of a file system. A file that is younger may have changed while it was read.
_SETTLED_SECONDS = 2
_CHUNK_BYTES = 1 << 22
# Every folder of Oarlock counts towards a graph but these, which run no code while one is made, or
# only as part of a native module. A folder that is added or renamed counts until it is listed here.
_UNINVOLVED = {
    "oarlock": ("adapters", "checker", "cli", "fleet", "templates", "tuner"),
    "oarlock.op_registry": ("binding", "core"),
    "oarlock.runtime": (
        *("bench", "binding", "capi", "core", "exporting"),
        *("nn", "quantization", "reports", "tracing", "training"),
    ),
}
_IMPORTED_AT = time.time()


def optimized(
    model: Graph | str | os.PathLike[str], sources: Sources, without: Collection[str], mmap: bool
) -> Graph:
    """`optimize` of a graph, or of the model at a path, with the built-ins that it needs open.

    A graph from the cache has its constants mapped, so they take no memory once they are packed.
    That file is ours, and is never written into. `mmap` is about the model's own files, which are
    added to `sources`.
    """

    def make() -> Graph:
        # No name holds the graph meanwhile, so that the passes can free the weights they replace.
        return optimize(_opened(model, sources, mmap), without=without)

    # A function cannot be told by its text: what it does may depend on anything.
    if isinstance(model, Graph) or user_rules.RULES or has_user_rules():
        return make()
    path = Path(model)
    start, stamp = time.time(), hashing.stamp(str(path))
    # Which model a folder stands for depends on what else lies there.
    listing = sorted(os.listdir(path)) if path.is_dir() else None
    # The compiler's settings reach the built-ins, which compute what is folded.
    options = [sorted(without), os.environ.get("CXX"), os.environ.get("CXXFLAGS")]
    key = hashing.digest_of(FORMAT_VERSION, __file__, str(path.absolute()), listing, options)
    slot = _folder() / key
    if graph := _find(slot, sources):
        return graph
    graph = make()
    if not (sources.files and sources.suffice) or not _is_own_code_running():
        return graph

    def is_unchanged() -> bool:
        latest = max(source.stat().st_ctime for source in sources.files)
        return latest < start - _SETTLED_SECONDS and stamp == hashing.stamp(str(path))

    try:
        return _store(slot, graph, sources.files, is_unchanged)
    except (OSError, ModelError):  # A cache that is full or read-only costs nothing but time.
        return graph


def _folder() -> Path:
    return Path(cache.builds_folder(), "graphs")


def _opened(model: Graph | str | os.PathLike[str], sources: Sources, mmap: bool) -> Graph:
    if isinstance(model, Graph):
        validate(model)
    graph = model if isinstance(model, Graph) else load_listing(model, sources, mmap)
    # Another library's op may have other code next time, and the passes may fold it away.
    if not all(builtin_name(node.op) for node in graph.nodes):
        sources.suffice = False
    # Else the passes would build them one by one, as they fold constants.
    build_families(graph, builtins_that_may_appear(graph))
    return graph


def _find(slot: Path, sources: Sources) -> Graph | None:
    try:
        [file] = slot.glob("*.oarlock")
        data = snapshot(file, mmap=True)
        with ThreadPoolExecutor(1) as background:
            checksum = background.submit(_checksum, data)
            name = _name_for(listed := json.loads((slot / _LIST).read_bytes()))
        if file.stem != f"{name}-{checksum.result()}":
            return None
        graph = model_file.decode(data)
    except (OSError, ModelError, TypeError, ValueError, RuntimeError):
        return None
    cache.mark_used(str(slot))
    sources.files += map(Path, listed)
    return graph


def _store(
    slot: Path, graph: Graph, sources: list[Path], is_unchanged: Callable[[], bool]
) -> Graph:
    from oarlock.builder import cache_writer

    room = _SHARE_OF_THE_CAP * cache_writer.size_cap() - sum(
        x.nbytes for x in graph.constants.values()
    )
    if room <= 0:
        return graph
    slot.mkdir(0o700, parents=True, exist_ok=True)  # The weights may be private.
    listed = [str(source.absolute()) for source in sources]
    name = _name_for(listed)
    if not is_unchanged():
        return graph
    for stale in slot.glob("*.oarlock"):
        stale.unlink(missing_ok=True)
    for entry in cache_writer.entries(slot.parent.name)[::-1]:
        is_rival = entry.path.parent == slot.parent and entry.path != slot
        if is_rival and (room := room - entry.size_bytes) < 0:
            cache_writer.evict(entry.path)
    with scratch_folder(slot) as aside:
        graph.save(file := aside / name)
        data = snapshot(file, mmap=True)
        file.rename(slot / f"{name}-{_checksum(data)}.oarlock")
    write_file(slot / _LIST, json.dumps(listed).encode())
    cache_writer.trim_if_due()
    return model_file.decode(data)


def _checksum(data: memoryview) -> str:
    value = 0
    for start in range(0, len(data), _CHUNK_BYTES):
        value = zlib.crc32(data[start : start + _CHUNK_BYTES], value)
        if isinstance(data.obj, mmap.mmap):  # Pages that were read count as our memory.
            data.obj.madvise(mmap.MADV_DONTNEED, start, _CHUNK_BYTES)
    return f"{value:08x}"


def _name_for(sources: Iterable[str]) -> str:
    digests = []
    for source in sources:
        if not os.path.isfile(os.fspath(source)):  # A pipe or a device would never end.
            raise FileNotFoundError(source)
        with open(source, "rb", buffering=0) as file:
            digests.append(hashlib.file_digest(file, "sha256").digest())
    return hashing.digest_of(digests, _own_code())


@functools.cache
def _own_files() -> list[str]:
    """Oarlock's sources and headers. In a checkout, its packages don't lie inside one another."""
    folders = {name: os.path.dirname(str(sys.modules[name].__file__)) for name in _UNINVOLVED}
    roots = {*folders.values(), str(catalog.FOLDER), INCLUDE_DIR}
    skipped = roots | {f"{folders[x]}/{name}" for x, names in _UNINVOLVED.items() for name in names}
    paths = []
    for folder, inner, names in (row for root in roots for row in os.walk(root)):
        inner[:] = [x for x in inner if x != "__pycache__" and f"{folder}/{x}" not in skipped]
        paths += [f"{folder}/{name}" for name in names if name.endswith((".py", ".cc", ".h"))]
    return sorted(paths)


@functools.cache
def _own_code() -> str:
    """By sizes and times, which an install or an edit changes. Reading it all takes 5 ms."""
    paths = [*_own_files(), str(_native.__file__), inspect.getfile(Executor)]
    stamps = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, paths)]
    return hashing.digest_of(stamps, np.__version__)


def _is_own_code_running() -> bool:
    """Not so once Oarlock is edited or upgraded under a process, which keeps what it imported."""
    stamps = map(hashing.stamp, _own_files())
    return all(stamp and not _IMPORTED_AT < stamp[-1] / 1e9 <= time.time() for stamp in stamps)
